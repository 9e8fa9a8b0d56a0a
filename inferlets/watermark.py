"""Mark text by favouring a secret half of the vocabulary, and detect it.

The half changes with the previous token. The detector needs the key,
but no model. Plots shows its z-score for marked and for plain text.
"""

import asyncio
import hashlib
import itertools
import math
import random

import inferlet


def is_green(key: str, previous: int, token: int) -> bool:
    return hashlib.sha256(f"{key} {previous} {token}".encode()).digest()[0] < 128


def detect(key: str, tokens: list[int]) -> float:
    """Standard deviations above chance. Past 4, the text is marked."""
    pairs = set(itertools.pairwise(tokens))
    green = sum(is_green(key, *pair) for pair in pairs)
    return (2 * green - len(pairs)) / math.sqrt(len(pairs) or 1)


async def write(ctx: inferlet.Context, key: str, bias: float, count: int) -> str:
    tokens, rng = ctx.tokens[-1:], random.Random(random.random())
    boost, stops = math.exp(bias), ctx.model.stop_ids
    for _ in range(count):
        top = await ctx.distribution(top_k=40)
        weights = [
            0 if t in stops else p * boost ** is_green(key, tokens[-1], t)
            for t, p in zip(top.ids, top.probs, strict=True)
        ]
        tokens += rng.choices(top.ids, weights)
        ctx.append(tokens[-1])
        inferlet.plot("z, marked" if bias else "z, plain", detect(key, tokens))
    return ctx.model.detokenize(tokens[1:])


async def main(
    prompt: str = "The old lighthouse keeper had a secret.",
    key: str = "open sesame",
    bias: float = 3.0,
    max_tokens: int = 96,
) -> dict[str, float]:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    calls = [write(ctx.fork(), key, each, max_tokens) for each in (bias, 0)]
    texts = await asyncio.gather(*calls)
    print(*texts, sep="\n\n")
    marked, plain = (detect(key, ctx.model.tokenize(text)) for text in texts)
    return {"marked": round(marked, 1), "plain": round(plain, 1)}
