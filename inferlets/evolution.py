"""Train an adapter without gradients: try perturbations, and follow the best.

The reward is for expecting good news. Plots shows it rise, also on
prompts that training never sees. The result is saved as a checkpoint.
"""

import asyncio
import random
from statistics import fmean

import inferlet

TRAINING = ["The film was", "My day has been", "The food here is", "His speech was"]
HELD_OUT = ["The weather is", "Our trip was", "That book is", "The ending felt"]


async def reward(adapter: inferlet.Adapter, seed: int, prompts: list[str]) -> float:
    async def optimism(prompt: str) -> float:
        ctx = inferlet.Context()
        ctx.use_adapter(adapter, seed)
        ctx.fill(prompt)
        good, bad = await ctx.score(" wonderful"), await ctx.score(" terrible")
        return sum(good) - sum(bad)

    return fmean(await asyncio.gather(*map(optimism, prompts)))


async def main(
    generations: int = 8,
    population: int = 16,
    sigma: float = 0.02,
    checkpoint: str = "optimist",
) -> dict[str, float]:
    adapter = inferlet.Adapter(rank=2, alpha=4, population=population, sigma=sigma)
    before = after = await reward(adapter, 0, HELD_OUT)
    inferlet.plot("held-out reward", before)
    for generation in range(generations):
        seeds = [random.getrandbits(63) for _ in range(population)]
        prompts = random.sample(TRAINING, 2)
        scores = await asyncio.gather(*(reward(adapter, s, prompts) for s in seeds))
        adapter.update(seeds, scores)
        after = await reward(adapter, 0, HELD_OUT)
        inferlet.plot("training reward", fmean(scores))
        inferlet.plot("held-out reward", after)
        print(f"generation {generation + 1}: held-out reward {after:.2f}")
    await adapter.save(checkpoint)
    restored = await reward(inferlet.Adapter.load(checkpoint), 0, HELD_OUT)
    return {"before": before, "after": after, "restored": restored}
