"""Contrastive decoding: prefer what an expert predicts and an amateur does not.

The amateur is a second model with the same vocabulary, if one is loaded.
If not, it is the expert itself, seeing only the last few tokens.
"""

import inferlet


async def main(
    prompt: str = "The lighthouse keeper opened the door and",
    alpha: float = 0.1,
    beta: float = 0.5,
    window: int = 2,
    max_tokens: int = 48,
) -> str:
    names = inferlet.models()
    expert, amateur = (
        inferlet.Context(),
        inferlet.Context(inferlet.model(names[-1])),
    )
    expert.fill(prompt)
    start = len(expert.tokens)
    amateur.extend(expert.tokens)
    for _ in range(max_tokens):
        if len(names) == 1 and amateur.model.supports("masks"):
            amateur.hide(0, -window)
        elif len(names) == 1:  # it cannot hide tokens, so it starts again
            amateur.rewind(len(amateur.tokens))
            amateur.extend(expert.tokens[-window:])
        strong, weak = await expert.logits(), await amateur.logits()
        plausible = await strong.above(alpha)
        token = await ((1 + beta) * strong - beta * weak).keep(plausible).sample(0)
        if token in expert.model.stop_ids:
            break
        expert.append(token)
        amateur.append(token)
    text = expert.model.detokenize(expert.tokens[start:], continues=True)
    inferlet.log(text=text)
    return text
