"""Draft several answers at once, and merge them in pairs as they finish.

Unlike in a tree, a thought has two parents. Under Passes, merges join
the batches of drafts that are still running.
"""

import asyncio

import inferlet


async def main(
    question: str = "Give one reason to ride a bicycle.",
    drafts: int = 4,
    max_tokens: int = 48,
) -> str:
    root = inferlet.Context()
    root.system("You write clearly, and never more than two sentences.")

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
            request = f"Summarize this text:\n\n{finished.pop()} {finished.pop()}"
            running.add(asyncio.create_task(think(request, 0)))
    return "".join(finished)
