"""Ask how likely each of some answers is, instead of generating one.

The prompt is computed once, and each candidate takes one pass.
Tokens colours the candidates by how much they surprised the model.
"""

import asyncio
import math

import inferlet


async def main(
    prompt: str = "The largest planet in the solar system is",
    candidates: list[str] = ["Jupiter", "Saturn", "the Earth", "a gas giant"],
) -> dict[str, float]:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    logprobs = await asyncio.gather(*(ctx.score(f" {text}") for text in candidates))
    scores = dict(zip(candidates, map(sum, logprobs), strict=True))
    best = max(scores.values(), default=0)
    total = sum(math.exp(score - best) for score in scores.values())
    for text, score in scores.items():
        print(f"{math.exp(score - best) / total:6.1%}  {text}")
    return scores
