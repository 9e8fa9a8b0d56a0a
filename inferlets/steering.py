"""Steer with a vector: the mean difference between contrasting prompts.

Each scale is a fork of one context, and all of them share batches.
"""

import asyncio

import inferlet

PAIRS = [
    ("I love this, it is wonderful", "I hate this, it is terrible"),
    ("What a joyful, delightful day", "What a miserable, dreadful day"),
    ("They smiled and were so happy", "They wept and were so angry"),
]


async def state(text: str, layer: int) -> inferlet.Vector:
    with inferlet.Context() as ctx:
        ctx.fill(text)
        return await ctx.hidden(layer)


async def main(
    prompt: str = "The meeting this morning was",
    layer: int | None = None,
    scales: list[float] = [-1, 0, 1],
    max_tokens: int = 24,
) -> list[str]:
    ctx = inferlet.Context()
    at = ctx.model.layers // 2 if layer is None else layer
    states = await asyncio.gather(*(state(t, at) for pair in PAIRS for t in pair))
    mood = (sum(states[2::2], states[0]) - sum(states[3::2], states[1])) / len(
        PAIRS
    )
    ctx.fill(prompt)

    async def answer(scale: float) -> str:
        fork = ctx.fork()
        fork.steer(at, mood, scale)
        text = await fork.generate(max_tokens, temperature=0)
        inferlet.log(scale=scale, text=text)
        return text

    return await inferlet.map(answer, scales)
