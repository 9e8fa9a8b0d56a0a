import inferlet


async def main() -> str:
    ctx = inferlet.Context()
    ctx.user(
        "My sister Maria lives in Lisbon and keeps a parrot. "
        "My brother Tom lives in Oslo and keeps a dog. "
        "Which city does my brother live in?"
    )
    return await ctx.generate(24, temperature=0)
