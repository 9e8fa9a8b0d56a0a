"""DoLa: decode by contrasting the last layer with an earlier one.

At each step it takes the early layer that disagrees most with the last,
and prefers the tokens that have gained most since.
"""

import asyncio

import inferlet


async def main(
    prompt: str = "The capital of Australia is",
    alpha: float = 0.1,
    every: int = 4,
    max_tokens: int = 24,
) -> str:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    start, layers = len(ctx.tokens), range(0, ctx.model.layers - 1, every)
    for _ in range(max_tokens):
        early = [(await ctx.hidden(layer)).logits() for layer in layers]
        final = await ctx.logits()
        distances = await asyncio.gather(*map(final.js, early))
        premature = early[distances.index(max(distances))]
        contrast = final.log_softmax() - premature.log_softmax()
        token = await contrast.keep(await final.above(alpha)).sample(0)
        if token in ctx.model.stop_ids:
            break
        ctx.append(token)
    text = ctx.model.detokenize(ctx.tokens[start:], continues=True)
    inferlet.log(text=text)
    return text
