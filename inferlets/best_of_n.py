"""Ask several times at once and keep the likeliest answer.

The prompt is computed once. The forks share its pages, and
their passes share batches.
"""

import asyncio
import math
from statistics import fmean

import inferlet


async def main(
    prompt: str = "Why is the sky blue? Answer in one sentence.",
    n: int = 4,
    max_tokens: int = 64,
    temperature: float = 0.8,
) -> str:
    ctx = inferlet.Context()
    ctx.user(prompt)
    forks = [ctx.fork() for _ in range(n)]
    calls = [f.generate(max_tokens, temperature, top_p=0.95) for f in forks]
    answers = await asyncio.gather(*calls)
    scored = [(fmean(a.logprobs or [-math.inf]), a) for a in answers]
    for score, answer in scored:
        print(f"{score:6.2f}  {answer!r}")
    return max(scored)[1]
