"""Keep the few likeliest continuations at every step, not just the best.

Each beam is a fork, so Tokens shows the whole tree that was tried.
Under Passes, the beams of one step share a batch.
"""

import asyncio
import functools
import math

import inferlet


async def main(
    prompt: str = "The best way to learn a language is",
    width: int = 3,
    max_tokens: int = 12,
) -> str:
    root = inferlet.Context()
    root.fill(prompt)
    start, stop_ids = len(root.tokens), root.model.stop_ids
    beams, ended = [(0.0, root)], []
    for _ in range(max_tokens):
        tops = await asyncio.gather(*(ctx.distribution(width) for _, ctx in beams))
        candidates = [
            (score + math.log(probability), token, ctx)
            for (score, ctx), top in zip(beams, tops, strict=True)
            for token, probability in zip(top.ids, top.probs, strict=True)
            if probability > 0
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        beams = []  # those that nobody forks give their pages back
        for score, token, parent in candidates[:width]:
            if token in stop_ids:
                ended.append((score, parent))
            else:
                beams.append((score, child := parent.fork()))
                child.append(token)
    decode = functools.partial(root.model.detokenize, continues=True)
    results = [(score, decode(ctx.tokens[start:])) for score, ctx in beams + ended]
    for score, text in sorted(results, reverse=True):
        print(f"{score:8.3f}  {text!r}")
    return prompt + max(results)[1]
