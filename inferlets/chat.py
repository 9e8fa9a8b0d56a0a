"""Talk with the model. Type in the console, or on stdin.

The context keeps its KV pages between turns, so each turn
computes only the new tokens.
"""

import inferlet


async def main(
    system: str = "You are a helpful assistant. Answer briefly.",
    max_tokens: int = 256,
    temperature: float = 0.6,
) -> None:
    ctx = inferlet.Context()
    ctx.system(system)
    while True:
        try:
            ctx.user(await inferlet.receive())
        except EOFError:
            return
        async for text in ctx.stream(max_tokens, temperature, top_p=0.9):
            print(text, end="")
        print()
