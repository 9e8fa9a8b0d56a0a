"""Write an outline first, then all of its points at the same time.

Under Passes, the points share their batches, so three paragraphs take
little longer than one.
"""

import asyncio

import inferlet

HEADING = r" [A-Z][a-z]+( [a-z]+){0,9}[.:,\n]"


async def main(
    question: str = "How do I stay healthy?",
    points: int = 3,
    max_tokens: int = 48,
) -> str:
    ctx = inferlet.Context()
    ctx.user(f"{question} List {points} points of a few words each.")
    headings = []
    for number in range(1, points + 1):
        ctx.fill(f"{number}.")
        heading = await ctx.generate(16, temperature=0, regex=HEADING)
        headings.append(heading.strip(" .:,\n"))

    async def expand(heading: str) -> str:
        with ctx.fork() as point:
            point.user(f'Explain "{heading}" in one sentence.')
            return f"{heading}: {await point.generate(max_tokens, 0)}"

    return "\n".join(await asyncio.gather(*map(expand, headings)))
