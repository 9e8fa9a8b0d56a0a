"""Lines up a second prompt with the first, so that each position knows where its patch comes from."""

import difflib
from typing import NamedTuple

from workbench.state.spelling import counted
from workbench.state.tokens.branches import Pieces


class SecondPrompt(NamedTuple):
    """`changes` gives the tokens that stand in the place of each changed position of the first prompt.

    The last of those tokens is the position's partner. A position that gets no tokens has none.
    """

    changes: dict[int, list[int]]
    first_length: int

    @property
    def start(self) -> int:
        """The first position that differs. Before it, both prompts have the same activations."""
        return min(self.changes)

    def has_partner(self, position: int) -> bool:
        return self.changes.get(position) != []

    @property
    def remark(self) -> str:
        """Says how the prompts were lined up, unless they have the same number of tokens."""
        length = self.first_length + sum(len(tokens) - 1 for tokens in self.changes.values())
        if length == self.first_length:
            return ""
        alone = sum(not tokens for tokens in self.changes.values())
        return (
            f"The second prompt has {counted(length, 'token')}, and this one {self.first_length:,}. "
            "Equal text is lined up, and so are the ends of what differs."
        ) + f" That leaves {counted(alone, 'token')} of this prompt unpatched." * bool(alone)


def line_up(first: list[int], second: list[int], pieces: Pieces) -> SecondPrompt:
    """Neither prompt may be empty. The last tokens, which make the predictions, are always partners."""

    def text(ids: list[int]) -> str:
        return b"".join(pieces[each] for each in ids).decode(errors="replace")

    # The model may have spelled a text with other tokens than the tokenizer does. That is no difference.
    kept: list[int] = []
    for _, low, high, left, right in _blocks(first, second):
        kept += first[low:high] if text(first[low:high]) == text(second[left:right]) else second[left:right]
    if len(kept) == len(first):
        partners = dict(enumerate(range(len(first))))
    else:
        partners = {len(first) - 1: len(kept) - 1}
        for _, low, high, left, right in _blocks(first[:-1], kept[:-1]):
            partners.update(zip(reversed(range(low, high)), reversed(range(left, right)), strict=False))
    changes, taken = {}, 0
    for position, token in enumerate(first):
        end = partners.get(position, taken - 1) + 1
        if (tokens := kept[taken:end]) != [token]:
            changes[position] = tokens
        taken = end
    return SecondPrompt(changes, len(first))


def _blocks(first: list[int], second: list[int]) -> list[tuple[str, int, int, int, int]]:
    return list(difflib.SequenceMatcher(None, first, second, autojunk=False).get_opcodes())
