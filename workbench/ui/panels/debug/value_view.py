"""Shows one variable in detail: a context's text and pages, a distribution's chart, or a long text."""

import itertools

from PySide6.QtGui import QResizeEvent, QTextCursor
from PySide6.QtWidgets import QFrame, QPlainTextEdit, QWidget

from engine.protocol.debugging import ContextValue, Variable
from workbench.state.analysis.variables import rivals_of, text_of
from workbench.state.session.run_state import HaltedRun, RunState
from workbench.state.spelling import bits, counted
from workbench.state.tokens.branches import Token
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import style_as_output
from workbench.ui.panels.distribution.columns import RivalTable
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import ElidedLabel, button, column, configure, plain_tooltip, strip

_LONG = 24  # characters. The tree has room for less


def _ranges(numbers: list[int]) -> str:
    stretches = (
        [number for _, number in stretch]
        for _, stretch in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    )
    return ", ".join(f"{each[0]}–{each[-1]}" if len(each) > 1 else str(each[0]) for each in stretches)


class _Text(QPlainTextEdit):
    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self.ensureCursorVisible()  # a context is read from its end


class ValueView(QWidget):
    def __init__(self, hub: Hub) -> None:
        super().__init__()
        self.pages: list[int] = []
        self._hub = hub
        self._tip: Token | None = None
        self._model = ""
        self.summary = ElidedLabel()
        self.pages_button = button("Pages", "Show its pages in the pool", self._show_pages)
        self.text = _Text()
        style_as_output(self.text, "The whole value")
        self.chart = RivalTable(hub.theme, "")
        self.chart.setAccessibleName("The distribution's tokens")
        heading = strip(self.summary, self.pages_button, spacing=1)
        heading.setStretch(0, 1)
        rule = configure(QFrame(), objectName="rule", maximumHeight=1, minimumHeight=1)
        self.setLayout(column(rule, heading, self.text, self.chart))
        for view in (self.text, self.chart):
            view.setMinimumHeight(8 * GAP)
        self.hide()

    def show_value(self, halted: HaltedRun, variable: Variable | None, tokens: str = "") -> None:
        """`tokens` is the text of the variable's token ids."""
        self._tip, self.pages = None, []
        if not (
            variable and (variable.context or variable.distribution or len(variable.text + tokens) > _LONG)
        ):
            self.hide()
            return
        if variable.context:
            self._show_context(halted, variable.context)
        elif value := variable.distribution:
            self.summary.setText(
                f"{counted(len(value.ids), 'token')} · {bits(value.entropy):.2f} bits of entropy"
            )
            self.chart.show_rivals(rivals_of(halted.run, value), -1, False)
        else:
            size = f" · {counted(variable.children, 'item')}" * bool(variable.children)
            self.summary.setText((variable.type or "No value") + size)
            self.text.setPlainText(f"{tokens}\n{variable.text}" if tokens else variable.text)
        self.summary.setToolTip(plain_tooltip(self.summary.text()))
        self.pages_button.setVisible(bool(self.pages and self._tip))
        self.chart.setVisible(variable.distribution is not None)
        self.text.setVisible(variable.distribution is None)
        self.show()

    def select(self) -> None:
        """In the other panels."""
        if self._tip:
            self._hub.select_token(self._tip)

    def _show_context(self, halted: HaltedRun, value: ContextValue) -> None:
        moments, self._model = halted.run.tree.moments, value.model
        self._tip, self.pages = moments.tip(value, halted.horizon), moments.pages(value, halted.horizon)
        branch = moments.branch_of(value.handle)
        pages = f"page{'s' * (len(self.pages) > 1)} {_ranges(self.pages)}" if self.pages else "no pages"
        facts = [f"Context {branch.number}"] if branch else []
        facts += [counted(value.length, "token"), "closed" if value.closed else pages]
        self.summary.setText(" · ".join(facts))
        self.text.setPlainText(text_of(halted.run, value))
        self.text.moveCursor(QTextCursor.MoveOperation.End)

    def _show_pages(self) -> None:
        if tip := self._tip:
            pool = RunState.of(tip.branch.run).traffic.pools.get(self._model)
            self._hub.select(tip.branch.run, tip, pool.pages.get(self.pages[-1]) if pool else None)
            self._hub.focus_requested.emit("Pages")
