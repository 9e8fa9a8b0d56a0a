"""The box that opens at a selected token, and lists what else the model might have said there."""

import math

from PySide6.QtCore import QEvent, QObject, Qt, Signal
from PySide6.QtGui import QContextMenuEvent, QKeyEvent
from PySide6.QtWidgets import QFrame, QWidget

from workbench.state.chat.picks import KEPT_RIVALS, Candidate, Pick
from workbench.state.spelling import label, percent
from workbench.ui.panels.distribution.columns import RivalTable
from workbench.ui.style.theme import GAP, Theme
from workbench.ui.text.extents import fenced
from workbench.ui.widgets.basic import ElidedLabel, IconButton, column, configure, plain_label, strip

_STEPS = {Qt.Key.Key_Left: -1, Qt.Key.Key_Right: 1}


class RivalsBox(QFrame):
    picked = Signal(Candidate)
    stepped = Signal(int)  # The user wants the previous token (-1), or the next one (1).
    dismissed = Signal()
    menu_wanted = Signal()

    def __init__(self, theme: Theme, parent: QWidget) -> None:
        super().__init__(parent)
        configure(self, objectName="palette", accessibleName="Rivals")
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        self.setCursor(Qt.CursorShape.ArrowCursor)
        self.summary, self.hint = ElidedLabel(), plain_label(role="muted")
        self.table = RivalTable(theme, "go on from it")
        self.table.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.table.setContextMenuPolicy(
            Qt.ContextMenuPolicy.NoContextMenu
        )  # The box offers the token's menu.
        self.table.installEventFilter(self)
        self.table.picked_row.connect(lambda rival: self.picked.emit(Candidate.of(rival)))
        heading = strip(
            self.summary,
            IconButton(theme, "chevron-left", "Previous token (Left)", lambda: self.stepped.emit(-1)),
            IconButton(theme, "chevron-right", "Next token (Right)", lambda: self.stepped.emit(1)),
            IconButton(theme, "close", "Close (Esc)", self.dismissed.emit),
            spacing=1,
        )
        heading.setStretch(0, 1)
        self.setLayout(column(heading, self.table, strip(self.hint)))
        self.setFixedWidth(92 * GAP)
        self.hide()

    def show_pick(self, pick: Pick) -> None:
        odds = "" if pick.logprob is None else f"   {percent(math.exp(pick.logprob))}"
        self.summary.setText(fenced(label(pick.piece)) + odds + " · your pick" * pick.yours)
        rivals = [each.rival() for each in pick.rivals]
        self.table.show_rivals(rivals, pick.id, any(each.chance is not None for each in rivals))
        self.table.setVisible(bool(rivals))
        row = self.table.verticalHeader().defaultSectionSize()
        header = self.table.horizontalHeader().sizeHint().height()
        self.table.setFixedHeight(header + row * min(len(rivals), KEPT_RIVALS + 1))
        self.hint.setText(
            "Click a token, or press Enter, to go on from it."
            if rivals
            else "The model was given this token."
        )
        if own := next((each for each in self.table.rows if each.id == pick.id), None):
            self.table.put_cursor(own)
        self.adjustSize()

    def eventFilter(self, _: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.KeyPress and isinstance(event, QKeyEvent) and event.key() in _STEPS:
            self.stepped.emit(_STEPS[Qt.Key(event.key())])
            return True
        return False

    def contextMenuEvent(self, _: QContextMenuEvent) -> None:
        self.menu_wanted.emit()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape:
            self.dismissed.emit()
        elif event.key() in _STEPS:
            self.stepped.emit(_STEPS[Qt.Key(event.key())])
