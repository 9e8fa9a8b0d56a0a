"""Aligns two token sequences, so that their common parts can be shown side by side."""

from difflib import SequenceMatcher
from typing import NamedTuple

from workbench.state.tokens.branches import Token

MOST_ALIGNED = 4000  # difflib takes quadratic time, so only this many tokens past the common start align.
_SHORTEST_MATCH = 3  # Shorter matches are taken to be coincidence.


class Block(NamedTuple):
    same: bool
    left: list[Token]
    right: list[Token]


def align(left: list[Token], right: list[Token]) -> list[Block]:
    """Compares tokens by their bytes, so that the two sequences may come from different models."""
    ours, theirs = [token.piece for token in left], [token.piece for token in right]
    pairs = enumerate(zip(ours, theirs, strict=False))
    shared = next((index for index, (one, other) in pairs if one != other), min(len(ours), len(theirs)))
    window = slice(shared, shared + MOST_ALIGNED)
    found = SequenceMatcher(None, ours[window], theirs[window], autojunk=False).get_matching_blocks()
    matches = [(shared + a, shared + b, size) for a, b, size in found if size >= _SHORTEST_MATCH]
    blocks, at, other_at = [], 0, 0
    for a, b, size in [(0, 0, shared), *matches, (len(left), len(right), 0)]:
        blocks.append(Block(False, left[at:a], right[other_at:b]))
        blocks.append(Block(True, left[a : a + size], right[b : b + size]))
        at, other_at = a + size, b + size
    return [block for block in blocks if block.left or block.right]
