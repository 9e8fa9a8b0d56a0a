"""Soft thinking: feed back a blend of the likeliest tokens, instead of one of them.

Each thought is the mean of their embeddings, weighted by their probabilities.
With a top_k of 1, this is greedy decoding. The answer is in ordinary tokens.
"""

import inferlet


async def main(
    prompt: str = "Tom has 3 bags of 4 apples. How many apples does he have?",
    thoughts: int = 64,
    top_k: int = 10,
    temperature: float = 0.6,
    max_tokens: int = 12,
) -> str:
    if temperature <= 0:
        raise ValueError("temperature must be above 0; a top_k of 1 is greedy")
    ctx = inferlet.Context()
    ctx.user(prompt)
    model, gist = ctx.model, ""
    for step in range(thoughts):
        next_ = await ctx.distribution(top_k)
        if next_.ids[0] in model.stop_ids:
            break
        weights = (inferlet.Array(next_.probs).log() / temperature).softmax()
        ctx.append(weights @ model.embeddings(next_.ids))
        likeliest = model.detokenize(next_.ids[:1], continues=True)
        inferlet.log(step=step, likeliest=likeliest, weight=weights[0])
        gist += likeliest
    print(gist)
    ctx.fill("\nSo the answer is")
    return await ctx.generate(max_tokens, temperature=0)
