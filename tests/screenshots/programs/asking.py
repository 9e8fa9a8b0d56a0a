import inferlet


async def ask(ctx: inferlet.Context, country: str) -> str:
    ctx.fill(f" {country} is")
    top = await ctx.distribution(top_k=5)
    best = top.ids[0]
    ctx.append(best)
    city = ctx.model.detokenize([best]).strip()
    more = await ctx.generate(8, temperature=0)
    return city + more
