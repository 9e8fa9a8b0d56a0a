"""Lists the candidates for a token in a table, with bars for the model's and the sampler's probability."""

from functools import partial

from PySide6.QtCore import QModelIndex, Qt
from PySide6.QtGui import QColor

from workbench.state.spelling import figure, label, percent
from workbench.state.tokens.rivals import Rival
from workbench.ui.panels.columns import number_column
from workbench.ui.style.theme import Theme, tint
from workbench.ui.widgets.table import Column, Table


def chance(rival: Rival) -> str:
    if rival.stage:
        return "✕ " + rival.stage.replace("-sigma", "σ")  # The whole name would not fit a narrow panel.
    return "?" if rival.chance is None else percent(rival.chance)


def _rank(rank: int | None) -> str:
    return f"{rank:,}" if rank else "?"


def _describe(verb: str, rival: Rival) -> str:
    facts = [f"id {rival.id}", f"bytes {rival.piece.hex(' ')}", f"probability {rival.probability:.6g}"]
    facts += [] if rival.logit is None else [f"logit {figure(rival.logit, 4)}"]
    facts += [f"removed by {rival.stage}"] if rival.stage else []
    return "\n".join([label(rival.piece), *facts, *[f"Click the token to {verb}."] * bool(verb)])


class RivalTable(Table[Rival]):
    def __init__(self, theme: Theme, verb: str = "explore from it") -> None:
        """`verb` is what a click on a token does, if anything."""
        self.chosen = -1
        self._theme = theme
        columns: list[Column[Rival]] = [
            number_column("Rank", "Under the model", lambda r: r.rank, _rank, 6, spare=1),
            Column(
                "Token", f"Click one to {verb}" * bool(verb), self._name, 14, lambda r: r.piece, words=True
            ),
            number_column("Id", "In the vocabulary", lambda r: r.id, str, 6, spare=4),
            Column("Bytes", "In hexadecimal", lambda r: r.piece.hex(), 8, words=True, spare=5),
            number_column("Logit", "The model's output", lambda r: r.logit, figure, 6, spare=3),
            Column(
                "Model",
                "The model's own probability. ≈ marks one that was computed again and may differ from the run's",
                lambda r: "≈" * r.approximate + percent(r.probability),
                8,
                lambda r: r.probability,
                self._model_bar,
                grows=True,
            ),
            Column(
                "Sum",
                "Cumulative mass: the model's probability for this token and all likelier ones",
                lambda r: "" if r.cumulative is None else percent(r.cumulative),
                6,
                lambda r: r.cumulative,
                spare=2,
            ),
            Column(
                "Sampler",
                "The probability of being drawn, or the stage that removed the token. ? was not recorded",
                chance,
                9,
                lambda r: r.chance,
                lambda r: (r.chance or 0, tint(theme.colours.muted, 0.35)),
                grows=True,
            ),
        ]
        super().__init__(theme, "Rival tokens", columns)
        self.is_marked = lambda rival: rival.id == self.chosen
        self.is_faint = lambda rival: rival.stage is not None
        self.describe = partial(_describe, verb)
        self.setMouseTracking(bool(verb))
        self.entered.connect(self._point)

    def show_rivals(self, rivals: list[Rival], chosen: int, sampled: bool) -> None:
        self.chosen = chosen
        highest = max((rival.rank or 0 for rival in rivals), default=0)
        self.columns[0] = self.columns[0]._replace(characters=len(f"{highest:,}"))
        self.leave_out(*["Sampler"] * (not sampled))
        self.show_rows(rivals)

    def _name(self, rival: Rival) -> str:
        return ("✓" if rival.id == self.chosen else " ") + label(rival.piece)

    def _model_bar(self, rival: Rival) -> tuple[float, QColor]:
        return rival.probability, tint(self._theme.colours.likely, 0.6 if rival.id == self.chosen else 0.4)

    def _point(self, index: QModelIndex) -> None:
        link = self.columns[index.column()].title == "Token"
        self.viewport().setCursor(Qt.CursorShape.PointingHandCursor if link else Qt.CursorShape.ArrowCursor)
