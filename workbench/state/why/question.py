"""Defines what the Why panel can ask."""

from typing import NamedTuple

from engine.protocol.points import Point
from workbench.state.spelling import label
from workbench.state.tokens.branches import Odds, Token
from workbench.state.tokens.rivals import Ranking
from workbench.state.why.second_prompt import SecondPrompt
from workbench.state.why.spans import Unit
from workbench.state.why.subject import Span, Subject, name_of


class Map(NamedTuple):
    """A map of the model's inside. Its columns are heads if the point is `z`, and positions otherwise."""

    name: str
    point: Point
    last_only: bool = False  # The heads change only at the prompt's last token.

    @property
    def of_heads(self) -> bool:
        return self.point == "z"

    @property
    def across(self) -> str:
        return "Head" if self.of_heads else "Position"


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

    @property
    def measure(self) -> str:
        rival = "" if self.rival is None else f" − log p({label(self.answer[0].branch.pieces[self.rival])})"
        return f"log p({name_of(self.answer)}){rival}"

    @property
    def invitation(self) -> str:
        """Says what the Explain button would do."""
        parts, change = self.parts, f"the change in {self.measure}"
        if not isinstance(parts, Map):
            return f"Explain leaves out each {parts} in turn, and colours it by {change}."
        what = "each head's output" if parts.of_heads else f"{parts.point} at each layer and position"
        if self.second is None:
            return f"Explain sets {what} to zero in turn, and maps {change}."
        return (
            f"Change the second prompt above. Explain then replaces {what} in turn with that prompt's, "
            f"and maps {change}."
        )

    def inspected(self, ranking: Ranking | None) -> float | None:
        """Returns the measure as Tokens and Distribution give it, if they know all its parts.

        `ranking` is the whole distribution at the first token's place.
        """

        def at_first(odds: Odds) -> float | None:
            if odds.logprob is None and ranking:
                return float(ranking.logprobs[ranking.places[odds.token]])
            return odds.logprob

        first, *rest = self.answer
        parts = [at_first(first.own), *(token.own.logprob for token in rest)]
        if self.rival is not None:
            against = at_first(Odds(self.rival, first.distribution, None))
            parts.append(against and -against)
        return None if None in parts else sum(filter(None, parts))


class Plan(NamedTuple):
    """A question in terms of tokens. `spans` are those to leave out, or the columns of a map by position."""

    question: Question
    subject: Subject
    spans: list[Span]
    second: SecondPrompt | None = None


Cell = tuple[int, int]  # This is a layer and a column. The spans of a prompt are the columns of layer 0.
