"""The fields in which the user writes a message, or edits a turn."""

from collections.abc import Callable

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QKeyEvent, QTextCursor
from PySide6.QtWidgets import QWidget

from workbench.state.chat.tree import Turn
from workbench.ui.chat.line import Look, font_of
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import TextField, column, configure, exact_text, plain_label, push, row

_Modifier = Qt.KeyboardModifier


class MessageField(TextField):
    """Enter emits `entered`, and Shift+Enter breaks the line. With `multiline`, it takes Ctrl+Enter instead."""

    entered = Signal()
    escaped = Signal()

    def __init__(self, name: str, most_lines: int, multiline: bool = False) -> None:
        super().__init__(most_lines, padding=GAP)
        self._multiline = multiline
        self.setAccessibleName(name)
        self.setFont(font_of(Look()))
        self._fit()
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAsNeeded)

    def show_text(self, text: str) -> None:
        if text != exact_text(self):
            self.setPlainText(text)
            self.moveCursor(QTextCursor.MoveOperation.End)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        enter, held = event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter), event.modifiers()
        if enter and (
            held & _Modifier.ControlModifier or not (self._multiline or held & _Modifier.ShiftModifier)
        ):
            self.entered.emit()
        elif enter:
            self.insertPlainText("\n")
            self.ensureCursorVisible()
        elif event.key() == Qt.Key.Key_Escape:
            self.escaped.emit()
        else:
            super().keyPressEvent(event)


class TurnEditor(QWidget):
    """Takes a turn's place. `finish` gets whether to save, and whether the model should then go on."""

    resized = Signal()

    def __init__(self, turn: Turn, finish: Callable[[bool, bool], None], parent: QWidget) -> None:
        super().__init__(parent)
        self.turn = turn
        self.setCursor(Qt.CursorShape.ArrowCursor)
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        answer = turn.role == "assistant"
        self.thinking, self.content = MessageField("Thinking", 8, True), MessageField("Text", 16, True)
        self.save = push("Save", "Keeps the turns that follow", lambda: finish(True, False))
        tip = "The model goes on with this text" if answer else "The model answers this text"
        self.go_on = push(
            "Save and continue" if answer else "Save and answer", tip, lambda: finish(True, True)
        )
        configure(main := self.save if answer else self.go_on, objectName="primary")
        main.setToolTip(f"{main.toolTip()} (Ctrl+Enter)")
        buttons = row(push("Cancel", "Esc", lambda: finish(False, False)), self.save, self.go_on, spacing=1)
        buttons.insertStretch(0)
        labels = plain_label("Thinking", "muted"), plain_label("Answer", "muted")
        self.setLayout(column(labels[0], self.thinking, labels[1], self.content, buttons, spacing=1))
        for each in (*labels, self.thinking):
            each.setVisible(bool(turn.reasoning))
        for field, text in ((self.thinking, turn.reasoning), (self.content, turn.content)):
            field.show_text(text)
            field.entered.connect(main.click)
            field.escaped.connect(lambda: finish(False, False))
            field.textChanged.connect(self.resized)

    @property
    def texts(self) -> tuple[str, str]:
        """The content and the reasoning."""
        return exact_text(self.content), exact_text(self.thinking)
