"""Split a task in two until each part is small, then merge the results.

The model chooses between splitting and solving, and names the parts.
Each call is a fork, so Tokens shows the recursion.
"""

import asyncio

import inferlet

PART = r" [A-Z][a-z]+( [a-z]+){1,12}[.:,\n]"


async def solve(
    root: inferlet.Context, task: str, depth: int, max_tokens: int
) -> str:
    ctx = root.fork()
    ctx.user(f'Does "{task}" take several steps? Answer Yes or No.')
    if depth and await ctx.generate(temperature=0, choices=["Yes", "No"]) == "Yes":
        ctx.user("Name its two main steps, in a few words each.")
        parts = []
        for number in ("1.", "\n2."):
            ctx.fill(number)
            parts.append((await ctx.generate(20, 0, regex=PART)).strip(" .:,\n"))
        print(f"{task} -> {' + '.join(parts)}")
        calls = [solve(root, part, depth - 1, max_tokens) for part in parts]
        results = await asyncio.gather(*calls)
        request = "\n".join([*results, "Sum this up in a sentence."])
    else:
        request = f"Say in one sentence how to do this: {task}"
    ctx = root.fork()
    ctx.user(request)
    return await ctx.generate(max_tokens, 0, stop="\n")


async def main(
    task: str = "Plan a birthday party",
    depth: int = 2,
    max_tokens: int = 40,
) -> str:
    root = inferlet.Context()
    root.system(f"You help with this goal: {task}.")
    return await solve(root, task, depth, max_tokens)
