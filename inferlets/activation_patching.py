"""Activation patching: which heads carry the answer to the last position?

Each head in turn gives the corrupt prompt its output from the clean one. An effect
of 1 restores the logit difference. GPT-2's name movers are 9.9, 9.6 and 10.0.
"""

import itertools

import inferlet


async def main(
    clean: str = "When Mary and John went to the store, John gave a drink to",
    corrupt: str = "When Anna and Tom went to the store, Tom gave a drink to",
    answer: str = "Mary",
    rival: str = "John",
) -> dict[str, float]:
    source, target = inferlet.Context(), inferlet.Context()
    source.fill(clean)
    target.fill(corrupt)
    model, layers = source.model, source.model.attention_layers
    spellings = [model.tokenize(f" {w}", continues=True) for w in (answer, rival)]
    for ids in zip(*spellings, strict=False):
        if ids[0] != ids[1]:  # These are the two tokens to compare.
            break
        source.append(ids[0])
        target.append(ids[0])
    else:
        raise ValueError("the answer and the rival must differ in a token")

    async def difference(ctx: inferlet.Context) -> float:
        right, wrong = await (await ctx.logits()).logprob(ids)
        return right - wrong

    z = await source.read("z", layers, -1)  # [layer, head, head_size]
    high, low = await difference(source), await difference(target)
    print(f"Logit difference: {high:.2f} clean, {low:.2f} corrupt")
    if abs(high - low) < 0.01:
        raise ValueError("the two prompts must differ in their logit difference")

    async def restore(place: tuple[int, int]) -> tuple[str, float]:
        layer, head = place
        with target.fork() as ctx:
            ctx.patch("z", layer, z[layers.index(layer), head], -1, head)
            effect = (await difference(ctx) - low) / (high - low)
            inferlet.log(layer=layer, head=head, effect=effect)
        return f"{layer}.{head}", effect

    heads = list(itertools.product(layers, range(model.heads)))
    effects = await inferlet.map(restore, heads, limit=64)
    return dict(sorted(effects, key=lambda each: -each[1])[:5])
