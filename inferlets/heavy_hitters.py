"""Heavy-hitter eviction (H2O): perplexity against the size of the KV cache.

Half of a budget holds the latest tokens, and half those that have had the
most attention so far. Watch the Pages panel: a context never outgrows it.
"""

import math

import inferlet

TEXT = (
    "Mara kept bees behind the old mill. Every spring, Mara counted the hives, and "
    "every autumn she sold the honey at the market in Dunmore. One year the river "
    "rose, the mill flooded, and the hives were carried off. The people of Dunmore "
    "missed the honey, so they built new hives on the hill above the old mill. Now "
    "Mara keeps bees on the hill, and every autumn she sells the honey in Dunmore."
)


async def perplexity(tokens: list[int], budget: int) -> float:
    ctx, loss = inferlet.Context(), 0.0
    scores: dict[int, float] = {}  # the attention that each cached token has had
    for index, token in enumerate(tokens[:-1]):
        ctx.append(token)
        weights = await ctx.attention()
        loss -= (await (await ctx.logits()).logprob([tokens[index + 1]]))[0]
        scores = {at: scores.get(at, 0) + weights[at] for at in (*scores, index)}
        if len(scores) > budget:
            older = list(scores)[: len(scores) - budget // 2]
            del scores[victim := min(older, key=scores.__getitem__)]
            ctx.hide(victim, victim + 1)
            ctx.compact()
    value = math.exp(loss / (len(tokens) - 1))
    inferlet.log(budget=budget, perplexity=value)
    return value


async def main(
    text: inferlet.File | None = None,
    budgets: list[int] = [8, 16, 32, 128],
    max_tokens: int = 96,
) -> list[float]:
    with inferlet.Context() as ctx:
        ctx.fill(text.text() if text else TEXT)
    tokens = ctx.tokens[:max_tokens]
    return await inferlet.map(lambda budget: perplexity(tokens, budget), budgets)
