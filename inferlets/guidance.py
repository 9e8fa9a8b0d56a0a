"""Classifier-free guidance: lean further into what the prompt asks for.

Two contexts get the same answer, and only one has seen the topic.
Select a token to see the guided distribution beside both of them.
"""

import inferlet


async def main(
    prompt: str = "Write one sentence about a volcano.",
    neutral: str = "Write one sentence.",
    scale: float = 1.5,
    max_tokens: int = 48,
    temperature: float = 0.7,
) -> str:
    asked, plain = inferlet.Context(), inferlet.Context()
    asked.user(prompt)
    plain.user(neutral)
    answer = []
    for _ in range(max_tokens):
        c, u = await asked.logits(), await plain.logits()  # one batch
        token = await (u + scale * (c - u)).sample(temperature)
        if token in asked.model.stop_ids:
            break
        asked.append(token)
        plain.append(token)
        answer.append(token)
    text = asked.model.detokenize(answer)
    inferlet.log(text=text)
    return text
