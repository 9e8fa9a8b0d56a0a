import inferlet


async def main() -> str:
    ctx = inferlet.Context()
    ctx.fill("When John and Mary went to the store,")
    ctx.fill(" John gave a drink to")
    return await ctx.generate(1, temperature=0)
