"""Describes a distribution as a figure for the page."""

import math
from collections.abc import Sequence
from typing import TypeVar

from workbench.figures.data import Axis, Bars
from workbench.state.spelling import label
from workbench.state.tokens.combinations import Contender, Share
from workbench.state.tokens.rivals import Rival

_MOST_TOKENS, _MOST_OPERANDS = 10, 4
_PROBABILITY = Axis("Probability", 0)

_Row = TypeVar("_Row", Rival, Contender)


def _first(rows: Sequence[_Row], chosen: int) -> tuple[list[_Row], list[str]]:
    """Returns the first rows and the chosen token's, with their labels."""
    kept = [row for index, row in enumerate(rows) if index < _MOST_TOKENS or row.id == chosen]
    return kept, ["✓ " * (row.id == chosen) + label(row.piece) for row in kept]


def rival_bars(rivals: Sequence[Rival], chosen: int) -> Bars:
    rows, labels = _first(rivals, chosen)
    values = [("Model", [row.probability for row in rows])]
    if any(row.chance is not None for row in rows):
        values.append(("Sampler", [math.nan if row.chance is None else row.chance for row in rows]))
    return Bars(labels, values, _PROBABILITY, "Token")


def contender_bars(contenders: Sequence[Contender], chosen: int, names: Sequence[str], formula: str) -> Bars:
    """`names` are those of the operands. A probability that was not recorded has no bar."""

    def known(share: Share) -> float:
        return share.value if share.exact else math.nan

    rows, labels = _first(contenders, chosen)
    values = [("Combined", [known(row.combined) for row in rows])]
    for index, name in enumerate(names[:_MOST_OPERANDS]):
        values.append((name, [known(row.operands[index]) for row in rows]))
    return Bars(labels, values, _PROBABILITY, "Token", formula)
