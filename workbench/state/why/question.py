"""Defines what the Why panel can ask."""

from typing import NamedTuple

from engine.protocol.points import Point
from workbench.state.tokens.branches import Token
from workbench.state.why.second_prompt import SecondPrompt
from workbench.state.why.spans import Unit
from workbench.state.why.subject import Span, Subject


class Map(NamedTuple):
    """A map of the model's inside. Its columns are heads if the point is `z`, and positions otherwise."""

    name: str
    point: Point
    last_only: bool = False  # The heads change only at the prompt's last token.

    @property
    def of_heads(self) -> bool:
        return self.point == "z"


MAPS = [
    Map("Heads", "z"),
    Map("Heads at the last token", "z", True),
    Map("Residual stream by position", "resid_pre"),
    Map("Attention by position", "attn_out"),
    Map("MLP by position", "mlp_out"),
]


class Question(NamedTuple):
    """All that a result depends on. Two equal questions have the same results."""

    answer: tuple[Token, ...]
    rival: int | None
    parts: Unit | Map  # These are changed in turn.
    second: str | None = None  # A map patches from this prompt. Without one, it sets its parts to zero.


class Plan(NamedTuple):
    """A question in terms of tokens. `spans` are those to leave out, or the columns of a map by position."""

    question: Question
    subject: Subject
    spans: list[Span]
    second: SecondPrompt | None = None


Cell = tuple[int, int]  # This is a layer and a column. The spans of a prompt are the columns of layer 0.
