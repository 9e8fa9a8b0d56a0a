"""Attend to the first few tokens and the latest ones, and go on for ever.

Models park spare attention on their first tokens. Keeping those makes
a sliding window work. Hidden tokens turn pale, and pages level off.
"""

import inferlet


async def main(
    prompt: str = "Once upon a time, a fox set out to see the world.",
    sink: int = 4,
    window: int = 64,
    max_tokens: int = 160,
    temperature: float = 0.7,
) -> str:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    for _ in range(max_tokens):
        token = await (await ctx.logits()).sample(temperature, top_p=0.9)
        if token in ctx.model.stop_ids:
            break
        # Hide first, so that the token is computed only once, in its window.
        ctx.hide(sink, max(len(ctx.tokens) + 1 - window, 0))
        ctx.drop_hidden()
        ctx.append(token)
    return ctx.model.detokenize(ctx.tokens)
