"""Continue a text, token by token.

Select a token to see what else the model might have said there,
and which line asked for it.
"""

import inferlet


async def main(
    prompt: str = "Travel guide. The capital of France is",
    max_tokens: int = 48,
    temperature: float = 0.0,
) -> None:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    print(prompt, end="")
    async for text in ctx.stream(max_tokens, temperature):
        print(text, end="")
    print()
