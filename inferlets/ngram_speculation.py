"""Guess that the text will repeat itself, and check the guesses at once.

The text is the same as without guesses. Under Passes, one pass now
yields several tokens wherever the answer quotes the prompt.
"""

from functools import partial

import inferlet

PROMPT = """Add type hints to this function:

def average(numbers):
    total = 0
    for number in numbers:
        total += number
    return total / len(numbers)"""


def look_up(
    tokens: list[int], longest: int = 15, rivals: int = 2
) -> list[list[int]]:
    """What followed the last tokens when they came up before.

    A wrong guess costs time, so a longer match earns a longer guess.
    """
    ends, guesses = list(range(len(tokens))), []
    for n in range(1, longest):
        ends = [end for end in ends if end >= n and tokens[end - n] == tokens[-n]]
        if ends and n > 1:
            guesses = [tokens[end : end + n + 1] for end in ends[-rivals:]]
    return guesses


async def main(prompt: str = PROMPT, max_tokens: int = 64) -> str:
    ctx = inferlet.Context()
    ctx.user(prompt)
    rivals = 2 if ctx.model.supports("masks") else 1  # rivals form a masked tree
    drafter = partial(look_up, rivals=rivals)
    return await ctx.generate(max_tokens, temperature=0, drafter=drafter)
