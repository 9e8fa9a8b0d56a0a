"""Guess that the text will repeat itself, and check the guesses at once.

The text is the same as without guesses. Under Passes, one pass now
yields several tokens wherever the answer quotes the prompt.
"""

import inferlet

PROMPT = """Add type hints to this function:

def average(numbers):
    total = 0
    for number in numbers:
        total += number
    return total / len(numbers)"""


def look_up(tokens: list[int], length: int = 6, rivals: int = 2) -> list[list[int]]:
    """What followed the last few tokens when they came up before."""
    for n in (3, 2):
        ends = range(len(tokens) - 1, n - 1, -1)
        if found := [end for end in ends if tokens[end - n : end] == tokens[-n:]]:
            return [tokens[end : end + length] for end in found[:rivals]]
    return []


async def main(prompt: str = PROMPT, max_tokens: int = 64) -> str:
    ctx = inferlet.Context()
    ctx.user(prompt)
    return await ctx.generate(max_tokens, temperature=0, drafter=look_up)
