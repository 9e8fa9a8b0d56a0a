"""Attend only to the latest tokens, so that memory stays bounded.

Hidden tokens turn pale, and the KV pages in the status bar level off.
The text decays once its first token is hidden: attention_sink cures that.
"""

import inferlet


async def main(
    prompt: str = "Once upon a time, a fox set out to see the world.",
    window: int = 64,
    max_tokens: int = 96,
    temperature: float = 0.7,
) -> None:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    print(prompt, end="")
    for _ in range(max_tokens):
        ctx.hide(0, -window)
        ctx.drop_hidden()
        piece = await ctx.generate(1, temperature, top_p=0.9)
        if piece.finish_reason == "stop":
            break
        print(piece, end="")
        inferlet.plot("surprise", -piece.logprobs[0])
    print()
