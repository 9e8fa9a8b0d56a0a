import asyncio

from asking import ask

import inferlet


async def main() -> list[str]:
    ctx = inferlet.Context()
    ctx.fill("Travel guide. The capital of")
    countries = ["France", "Italy", "Japan"]
    calls = [ask(ctx.fork(), each) for each in countries]
    return await asyncio.gather(*calls)
