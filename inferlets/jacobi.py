"""Guess a whole block, and let each pass improve all of its guesses at once.

No second model is needed, and the text is that of greedy decoding.
Plots shows how many tokens each pass settles.
"""

import inferlet


class Jacobi:
    def __init__(self, size: int) -> None:
        self.size = size
        self.guesses: list[int] = []

    def draft(self, tokens: list[int]) -> list[list[int]]:
        """Last pass's predictions, filled up with whatever came last."""
        return [(self.guesses + tokens[-self.size :])[: self.size]]

    def review(self, accepted: list[int], predictions: list[list[int]]) -> None:
        self.guesses = predictions[0][len(accepted) - 1 :]
        inferlet.plot("tokens a pass", len(accepted))


async def main(
    prompt: str = "| Day | Open |\n| Monday | yes |\n| Tuesday | yes |\n",
    block: int = 6,
    max_tokens: int = 32,
) -> str:
    ctx = inferlet.Context()
    ctx.fill(prompt)
    return await ctx.generate(max_tokens, temperature=0, drafter=Jacobi(block))
