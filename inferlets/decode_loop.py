"""What generate() does, written out: read a distribution, pick, append.

Change the line that picks, and you have a sampler of your own.
Tokens shows each pick among its rivals.
"""

import random

import inferlet


async def main(
    prompt: str = "Name three rivers of Europe.",
    max_tokens: int = 48,
    top_k: int = 1,
) -> str:
    ctx = inferlet.Context()
    ctx.user(prompt)
    answer: list[int] = []
    while len(answer) < max_tokens:
        next_ = await ctx.distribution(top_k)
        (token,) = random.choices(next_.ids, next_.probs)
        if token in ctx.model.stop_ids:
            break
        inferlet.plot("entropy", next_.entropy)
        ctx.append(token)
        answer.append(token)
    return ctx.model.detokenize(answer)
