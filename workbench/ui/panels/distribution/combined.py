"""Shows a distribution that the inferlet has combined from others, beside those operands."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QWidget

from workbench.figures.data import Bars
from workbench.state.spelling import label, percent
from workbench.state.tokens.branches import Combination, Pieces
from workbench.state.tokens.combinations import Contender, Share, contenders
from workbench.ui.panels.distribution.columns import chance
from workbench.ui.panels.distribution.figure import contender_bars
from workbench.ui.panels.distribution.pinned import PinningFrame
from workbench.ui.style.theme import GAP, Theme, code_font, tint
from workbench.ui.widgets.basic import column, plain_label, plain_tooltip
from workbench.ui.widgets.table import Column, Table

_MOST_OPERANDS, _OWN_COLUMNS = 12, 4


def _share(share: Share) -> str:
    return "<" * (not share.exact) + percent(share.value)


def _is_out(row: Contender) -> bool:
    return not row.rival and row.combined.exact


class CombinedView(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._theme, self._chosen = theme, -1
        self._names: list[str] = []
        self.formula, self.key = plain_label(wrap=True), plain_label(role="muted", wrap=True)
        self.formula.setFont(code_font())
        columns: list[Column[Contender]] = [
            Column(
                "Rank",
                "In the combined distribution",
                lambda row: f"{row.rival.rank:,}" if row.rival and row.rival.rank else "",
                3,
                lambda row: row.rival and row.rival.rank,
                spare=_MOST_OPERANDS + 1,
            ),
            Column(
                "Token", "Click one to explore from it", self._name, 11, lambda row: row.piece, words=True
            ),
            Column(
                "Combined",
                "The softmax of the formula. A token that is out was barred by keep() or ban()",
                lambda row: "✕ out" if _is_out(row) else _share(row.combined),
                7,
                lambda row: row.combined.value,
                lambda row: self._bar(row.combined, theme.colours.likely),
                grows=True,
            ),
            Column(
                "Sampler",
                "The probability of being drawn, or the stage that removed the token",
                lambda row: chance(row.rival) if row.rival else "",
                8,
                lambda row: row.rival and row.rival.chance,
                lambda row: self._bar(Share((row.rival and row.rival.chance) or 0), theme.colours.muted),
                grows=True,
            ),
            *map(self._operand, range(_MOST_OPERANDS)),
        ]
        self.table: Table[Contender] = Table(theme, "Combined distribution", columns)
        self.table.is_marked = lambda row: row.id == self._chosen
        self.table.is_faint = lambda row: not row.rival
        self.table.describe = self._describe
        self.frame = PinningFrame(theme, self.table)
        heading = column(self.formula, self.key)
        heading.setContentsMargins(2 * GAP, 0, 2 * GAP, GAP)
        self.setLayout(layout := column(heading, self.frame))
        layout.setStretch(1, 1)

    def show_combination(self, combination: Combination, pieces: Pieces, chosen: int) -> None:
        table, self._chosen = self.table, chosen
        self._names = [
            f"{operand.name}: {combination.source(index)}"
            for index, operand in enumerate(combination.operands)
        ]
        self.formula.setText(combination.formula)
        listed = self._names[:_MOST_OPERANDS] + ["…"] * (len(self._names) > _MOST_OPERANDS)
        self.key.setText(" · ".join(listed))
        self.key.setToolTip(plain_tooltip("\n".join(self._names)))
        table.columns[_OWN_COLUMNS:] = map(self._operand, range(_MOST_OPERANDS))
        for index, operand in enumerate(combination.operands[:_MOST_OPERANDS]):
            table.columns[_OWN_COLUMNS + index] = self._operand(index)._replace(
                title=f"{operand.name}: {combination.brief(index)}",
                help="The softmax of this operand alone. < is a bound: the token was not among those recorded",
            )
        table.model().headerDataChanged.emit(Qt.Orientation.Horizontal, 0, len(table.columns) - 1)
        table.leave_out("", *["Sampler"] * (not combination.choice))
        table.show_rows(contenders(combination, pieces))

    def bars(self) -> Bars:
        return contender_bars(self.table.rows, self._chosen, self._names, self.formula.text())

    def _operand(self, index: int) -> Column[Contender]:
        share = partial(_operands_share, index)
        return Column(
            "",
            "",
            lambda row: _share(share(row)),
            7,
            lambda row: share(row).value,
            lambda row: self._bar(share(row), self._theme.colours.accent),
            grows=True,
            spare=max(index - 1, 0),
        )

    @staticmethod
    def _bar(share: Share, colour: str) -> tuple[float, QColor]:
        return share.value * share.exact, tint(colour, 0.35)

    def _name(self, row: Contender) -> str:
        return ("✓" if row.id == self._chosen else " ") + label(row.piece)

    def _describe(self, row: Contender) -> str:
        shares = zip(["combined", *self._names], [row.combined, *row.operands], strict=True)
        lines = (f"{_share(share)}\t{name}" for name, share in shares)
        return "\n".join([f"{label(row.piece)}   id {row.id}", *lines])


def _operands_share(index: int, row: Contender) -> Share:
    """A column without an operand is hidden, but the table may still be sorted by it."""
    return row.operands[index] if index < len(row.operands) else Share(0.0)
