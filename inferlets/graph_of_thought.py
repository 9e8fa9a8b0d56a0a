"""Draft several answers at once, and merge them in pairs as they finish.

Unlike in a tree, a thought has two parents. Under Passes, merges join
the batches of drafts that are still running.
"""

import asyncio

import inferlet


async def main(
    question: str = "Why do people keep cats?",
    drafts: int = 4,
    max_tokens: int = 48,
) -> str:
    root = inferlet.Context()
    root.system(f"Answer in one or two sentences. The question is: {question}")

    async def think(request: str, temperature: float) -> str:
        with root.fork() as ctx:
            ctx.user(request)
            return await ctx.generate(max_tokens, temperature, top_p=0.9)

    running = {asyncio.create_task(think(question, 0.9)) for _ in range(drafts)}
    finished: list[str] = []
    while running:
        done, running = await asyncio.wait(running, return_when="FIRST_COMPLETED")
        for task in done:
            print("-", task.result())
            finished.append(task.result())
        while len(finished) >= 2:
            pair = f"1. {finished.pop()}\n2. {finished.pop()}"
            request = f"{pair}\n\nCombine these two answers into one."
            running.add(asyncio.create_task(think(request, 0)))
    return "".join(finished)
