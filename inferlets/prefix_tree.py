"""Eight prompts that share their beginnings, each part computed once.

Under Passes, New counts what was computed and Cached what was shared.
"""

import asyncio

import inferlet

LEVELS = [
    ["A fact about", "A short poem about"],
    [" the sea,", " the moon,"],
    [" for a child:", " for a scientist:"],
]


async def grow(
    ctx: inferlet.Context, prompt: str, depth: int, max_tokens: int
) -> dict[str, str]:
    if depth == len(LEVELS):
        return {prompt: await ctx.generate(max_tokens, temperature=0)}
    branches = []
    for part in LEVELS[depth]:
        child = ctx.fork()
        child.fill(part)
        branches.append(grow(child, prompt + part, depth + 1, max_tokens))
    results = await asyncio.gather(*branches)
    return {path: text for leaves in results for path, text in leaves.items()}


async def main(
    preamble: str = "From a book of short readings on nature.\n\n",
    max_tokens: int = 24,
) -> None:
    root = inferlet.Context()
    root.fill(preamble)
    for prompt, text in (await grow(root, "", 0, max_tokens)).items():
        print(prompt, " ".join(text.split()))
