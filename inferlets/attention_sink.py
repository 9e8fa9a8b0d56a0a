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
) -> None:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    print(prompt, end="")
    for _ in range(max_tokens):
        ctx.hide(sink, -window)
        ctx.drop_hidden()
        piece = await ctx.generate(1, temperature, top_p=0.9)
        if piece.finish_reason == "stop":
            break
        print(piece, end="")
    print()
