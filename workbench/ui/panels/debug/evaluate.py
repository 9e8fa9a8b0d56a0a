"""The Evaluate panel is a Python console in the chosen stack frame."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QColor, QKeyEvent, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QPlainTextEdit

from engine.protocol.errors import EngineError
from workbench.state.lines import line_in
from workbench.state.spelling import one_line
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import style_as_output
from workbench.ui.panels.debug.halted import HaltedPanel, when
from workbench.ui.style.theme import code_font
from workbench.ui.widgets.basic import ButtonRow, IconButton, TextField, column, configure, exact_text, row

_KEPT_ENTRIES = 400
_Key = Qt.Key


class _Prompt(TextField):
    entered = Signal(str)
    cleared = Signal()
    accepted = Signal()  # Enter was pressed in the empty prompt.

    def __init__(self) -> None:
        super().__init__(most_lines=6)
        configure(self, accessibleName="Python to run in the chosen frame")
        self.setFont(code_font())
        self._history: list[str] = []
        self._place = 0

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, text, line = event.key(), exact_text(self), self.textCursor().blockNumber()
        if key in (_Key.Key_Return, _Key.Key_Enter):
            if event.modifiers() & Qt.KeyboardModifier.ShiftModifier or text.endswith(":"):
                self.insertPlainText("\n" + "    " * text.endswith(":"))
            elif text.strip():
                self._history += [text] * (self._history[-1:] != [text])
                self._place = len(self._history)
                self.clear()
                self.entered.emit(text)
            elif not event.isAutoRepeat():
                self.accepted.emit()
        elif key == _Key.Key_L and event.modifiers() == Qt.KeyboardModifier.ControlModifier:
            self.cleared.emit()
        elif key == _Key.Key_Up and not line:
            self._recall(-1)
        elif key == _Key.Key_Down and line == self.blockCount() - 1:
            self._recall(1)
        else:
            super().keyPressEvent(event)

    def _recall(self, step: int) -> None:
        if 0 <= self._place + step <= len(self._history):
            self._place += step
            self.setPlainText("".join(self._history[self._place : self._place + 1]))
            self.moveCursor(QTextCursor.MoveOperation.End)


class EvaluatePanel(HaltedPanel):
    title = "Evaluate"
    subject = "A Python console in the chosen frame appears"

    def __init__(self, hub: Hub, debugger: Debugger) -> None:
        super().__init__(hub, debugger)
        self._entries: list[tuple[str, str]] = []  # a text, and the name of its colour
        self._place: object = None
        self.log = QPlainTextEdit()
        style_as_output(self.log, "Results")
        self.input, self.remedy = _Prompt(), ButtonRow()
        self.tools.append(IconButton(hub.theme, "eraser", "Clear (Ctrl+L)", self._clear))
        self.set_content(column(self.log, footing := row(self.input, self.remedy), margin=1, spacing=1))
        footing.setStretch(0, 1)
        self.setFocusProxy(self.input)
        self.input.entered.connect(lambda source: hub.spawn(self._execute(source)))
        self.input.accepted.connect(lambda: debugger.continue_live() if debugger.change else None)
        self.input.cleared.connect(self._clear)
        hub.theme.changed.connect(self._draw)

    def refresh(self) -> None:
        frames = self._debugger.frames
        halted = frames.halted if frames.halted and frames.halted.halt.inspectable else None
        change = self._debugger.change
        self.remedy.show_actions(
            [("Continue live, and run it", self._debugger.continue_live)] if change else ()
        )
        if not (self._entries or self.inspectable()):
            return
        # It keeps the focus and its text while the run moves.
        self.input.setPlaceholderText(
            "The run is not paused in Python"
            if not halted
            else f"Enter continues live, and runs {one_line(change.statement)}"
            if change
            else "An expression, as it was then"
            if halted.past
            else "An expression or a statement. Shift+Enter breaks the line"
        )
        self.input.viewport().update()  # Qt does not repaint when one placeholder replaces another.
        self.show_content(self._where() if halted else "")

    def _where(self) -> str:
        frames = self._debugger.frames
        assert frames.halted
        frame = frames.frame
        return when(frames.halted) + (
            f" · {frame.function}, {line_in(frame.module, frame.line)}" if frame else ""
        )

    async def _execute(self, source: str) -> None:
        debugger, frames = self._debugger, self._debugger.frames
        if not (frames.halted and frames.halted.halt.inspectable):
            self.input.setPlainText(source)
            self._add("There is no frame to run it in. Pause a run, or go to a token.", "error")
            return
        run = frames.halted.run
        if self._place != (place := (frames.halted, frames.chosen)):
            self._place = place
            self._add(self._where().replace(" now", "", 1), "muted")
        self._add(">>> " + source.replace("\n", "\n... "), "accent")
        try:
            result = await frames.execute(source)
        except EngineError as error:
            self._add(str(error), "error")
            return
        if result.output:
            self._add(result.output.removesuffix("\n"), "text")
        if result.value:
            self._add(
                frames.tokens.beside(run, source, result.value), "error" if result.value.error else "text"
            )
        if result.needs_present:
            self._add("The past cannot be changed, but a new run can go on from here.", "warning")
            debugger.offer_change(source)

    def _add(self, text: str, colour: str) -> None:
        self._entries = [*self._entries[-_KEPT_ENTRIES:], (text, colour)]
        self._draw()

    def _clear(self) -> None:
        self._entries, self._place = [], None
        self._draw()
        self.refresh()

    def _draw(self) -> None:
        self.log.clear()
        cursor, look = QTextCursor(self.log.document()), QTextCharFormat()
        cursor.beginEditBlock()
        for index, (text, colour) in enumerate(self._entries):
            look.setForeground(QColor(getattr(self.hub.theme.colours, colour)))
            cursor.insertText("\n" * bool(index) + text, look)
        cursor.endEditBlock()
        self.log.moveCursor(QTextCursor.MoveOperation.End)
