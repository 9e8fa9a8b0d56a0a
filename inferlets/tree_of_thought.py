"""Think in steps, try several thoughts at each, and go on from the best.

The model rates each thought by how likely it is to approve of it.
Tokens shows the tree; the ratings are its short forks.
"""

import asyncio
import math
from typing import NamedTuple

import inferlet

STEPS = [
    "Name one idea, in one sentence.",
    "What is its first step, in one sentence?",
]


class Path(NamedTuple):
    rating: float
    thoughts: list[str]
    ctx: inferlet.Context


async def extend(path: Path, max_tokens: int) -> Path:
    ctx = path.ctx.fork()
    thought = await ctx.generate(max_tokens, temperature=0.8, top_p=0.9, stop="\n")
    with ctx.fork() as judge:
        judge.user("Is that good advice? Answer Yes or No.")
        yes, no = sum(await judge.score("Yes")), sum(await judge.score("No"))
    return Path(1 / (1 + math.exp(no - yes)), [*path.thoughts, thought], ctx)


async def main(
    problem: str = "How can a town waste less water?",
    branches: int = 3,
    keep: int = 2,
    max_tokens: int = 40,
) -> str:
    root = inferlet.Context()
    root.system(f"We are working on this problem: {problem}")
    paths = [Path(1, [], root)]
    for step in STEPS:
        with inferlet.span(step):
            for path in paths:
                path.ctx.user(step)
            tries = [extend(path, max_tokens) for path in paths * branches]
            paths = await asyncio.gather(*tries)
        paths.sort(key=lambda path: -path.rating)
        for path in paths:
            print(f"{path.rating:4.0%}  {path.thoughts[-1]}")
        print()
        del paths[keep:]
    return "\n".join(paths[0].thoughts)
