"""Connects the current editor tab to completion, hints, hovering, checks, definitions and zoom."""

from collections.abc import Awaitable, Callable
from functools import partial

from PySide6.QtCore import QEvent, QObject, QPoint, Qt
from PySide6.QtGui import QHelpEvent, QKeyEvent, QTextCursor
from PySide6.QtWidgets import QToolTip, QWidget

from workbench.assist.client import Assistant
from workbench.assist.messages import Answer
from workbench.ui.editor.assistant_requests import Asker, offset_of, question_about
from workbench.ui.editor.checks import Checks
from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.editor.completer import Completer
from workbench.ui.editor.definitions import Definitions
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.popups import Card, help_markup
from workbench.ui.editor.tab import Tab
from workbench.ui.editor.zoom import Zoom
from workbench.ui.hub import Hub
from workbench.ui.widgets.basic import plain_tooltip, single_shot

_Type = QEvent.Type
_HINT_PAUSE_MS = 60
_DISMISSING = _Type.FocusOut, _Type.Wheel, _Type.MouseButtonPress


class Assistance(QObject):
    def __init__(
        self,
        hub: Hub,
        editors: Editors,
        window: QWidget,
        value_under: Callable[[CodeEdit, QTextCursor], Awaitable[str]],
    ) -> None:
        super().__init__(window)
        self._value_under = value_under
        self._hub = hub
        self._editors = editors
        self._editor: Tab | None = None
        self.assistant = Assistant()
        self.completer = Completer(hub, editors, self.assistant, window)
        self.checks = Checks(hub, editors, self.assistant, window)
        self.zoom = Zoom(hub, editors)
        self.definitions = Definitions(hub, editors, self.assistant, self.zoom)
        self.hint = Card(hub.theme, window, "Signature of the call")
        self._for_hint, self._for_hover = Asker(hub, self.assistant), Asker(hub, self.assistant)
        self._hinting = False  # the hint follows the cursor until that leaves the call
        self._hint_pause = single_shot(window, _HINT_PAUSE_MS, self._fetch_hint)
        editors.current_changed.connect(self._attach)
        hub.theme.changed.connect(self._dismiss)

    def show_hint(self) -> None:
        self._hinting = True
        self._hint_pause.start()

    async def sdk_name(self, tab: Tab) -> str | None:
        """Returns the SDK's public name under the cursor, such as "Context.generate.temperature"."""
        answer = await self.assistant.ask(question_about("sdk name", tab, self._editors))
        return answer.sdk_name

    def close(self) -> None:
        self._dismiss()
        self.checks.close()
        self.assistant.close()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        kind, editor = event.type(), self._editor
        if editor is None:
            return False
        if kind == _Type.KeyPress and isinstance(event, QKeyEvent):
            return self._take_key(event)
        if kind == _Type.ToolTip and isinstance(event, QHelpEvent) and watched is editor.viewport():
            return self._hover(editor, event)
        if kind in _DISMISSING or (kind == _Type.Resize and watched is editor):
            self._dismiss()
        elif kind in (_Type.MouseMove, _Type.Leave):
            self._for_hover.cancel()
        return False

    def _attach(self) -> None:
        self._dismiss()
        if old := self._editor:
            old.removeEventFilter(self)
            old.viewport().removeEventFilter(self)
            old.cursorPositionChanged.disconnect(self._follow_cursor)
            old.typed.disconnect(self._on_typed)
            old.definition_wanted.disconnect(self._go_to_definition)
            old.zoom_wanted.disconnect(self._zoom_by)
        tab = self._editors.current
        self._editor = new = None if tab and tab.is_component else tab
        if new:
            new.installEventFilter(self)
            new.viewport().installEventFilter(self)
            new.viewport().setMouseTracking(True)
            new.cursorPositionChanged.connect(self._follow_cursor)
            new.typed.connect(self._on_typed)
            new.definition_wanted.connect(self._go_to_definition)
            new.zoom_wanted.connect(self._zoom_by)

    def _go_to_definition(self) -> None:
        if self._editor:
            self.definitions.go(self._editor)

    def _zoom_by(self, points: int) -> None:
        self.zoom.step(points)

    def _dismiss(self) -> None:
        self.completer.close()
        self.checks.card.hide()
        self._for_hover.cancel()
        self._hide_hint()

    def _take_key(self, event: QKeyEvent) -> bool:
        self._for_hover.cancel()
        problem_shown = self.checks.card.isVisible()
        self.checks.card.hide()
        if self.completer.take_key(event):
            return True
        if event.key() == Qt.Key.Key_Escape:
            shown = self.hint.isVisible() or problem_shown
            self._dismiss()
            return shown
        return False

    def _on_typed(self, text: str) -> None:
        if self._editor:
            self.completer.typed(self._editor)
            if text in "(,=":
                self.show_hint()

    def _follow_cursor(self) -> None:
        self.checks.card.hide()
        self.completer.follow_cursor()
        if self._hinting:
            self._for_hint.cancel()
            self._hint_pause.start()

    def _fetch_hint(self) -> None:
        if editor := self._editor:
            question = question_about("call", editor, self._editors)
            self._for_hint.ask(question, partial(self._take_hint, editor))

    def _take_hint(self, editor: CodeEdit, answer: Answer) -> None:
        if not answer.help:
            self._hide_hint()
            return
        line = editor.rect_in_window(editor.textCursor())
        if self.hint.isVisible() and self.hint.help and self.hint.help.signature == answer.help.signature:
            line.moveLeft(self.hint.x())  # it holds still while the arguments are typed
        self.hint.show_above(answer.help, line, editor.mapTo(editor.window(), editor.rect().topRight()).x())
        if self.completer.list.isVisible():
            self.completer.list.raise_()

    def _hide_hint(self) -> None:
        self._hinting = False
        self._hint_pause.stop()
        self._for_hint.cancel()
        self.hint.hide()

    def _hover(self, editor: Tab, event: QHelpEvent) -> bool:
        """Code with a problem is left to the editor, which shows the message."""
        if editor.problem_under(event.pos()):
            return False
        cursor = editor.cursorForPosition(event.pos())
        box, reach = editor.cursorRect(cursor), editor.fontMetrics().horizontalAdvance("0")
        if box.adjusted(-reach, 0, reach, 0).contains(event.pos()):
            question = question_about("hover", editor, self._editors, offset_of(cursor))
            place = QPoint(event.globalPos())
            show_value = partial(self._show_value, editor, cursor, place)
            self._for_hover.ask(question, partial(self._take_hover, editor, place), unless=show_value)
        else:  # the nearest text is far away
            QToolTip.hideText()
        return True

    async def _show_value(self, editor: CodeEdit, cursor: QTextCursor, place: QPoint) -> bool:
        if value := await self._value_under(editor, cursor):
            QToolTip.showText(place, plain_tooltip(value), editor)
        return bool(value)

    def _take_hover(self, editor: CodeEdit, place: QPoint, answer: Answer) -> None:
        QToolTip.showText(place, help_markup(answer.help, self._hub.theme) if answer.help else "", editor)
