"""A small model guesses a few tokens, and the large one checks them at once.

Load both: --model LARGE --model HuggingFaceTB/SmolLM2-135M-Instruct.
Plots shows how many tokens each pass of the large model yields.
"""

import inferlet


class SmallModel:
    def __init__(self, model: inferlet.Model, length: int) -> None:
        self.ctx, self.length = inferlet.Context(model), length

    async def draft(self, tokens: list[int]) -> list[list[int]]:
        kept = len(tokens) - 1 if self.ctx.tokens else 0  # all but the newest agree
        self.ctx.rewind(max(len(self.ctx.tokens) - kept, 0))  # its rejected guesses
        self.ctx.extend(tokens[len(self.ctx.tokens) :])
        return [(await self.ctx.generate(self.length, temperature=0)).ids]

    def review(self, accepted: list[int], predictions: list[list[int]]) -> None:
        inferlet.plot("tokens a pass", len(accepted))


async def main(
    prompt: str = "List the planets of the solar system in order.",
    draft_length: int = 4,
    max_tokens: int = 48,
) -> str:
    large, small = inferlet.model(), inferlet.model(inferlet.models()[-1])
    if small is large:
        print("With one model loaded, it drafts for itself and saves no time.")
    if small.vocab_size != large.vocab_size:
        raise ValueError(f"{small.name} has another vocabulary than {large.name}")
    ctx = inferlet.Context(large)
    ctx.user(prompt)
    drafter = SmallModel(small, draft_length)
    return await ctx.generate(max_tokens, temperature=0, drafter=drafter)
