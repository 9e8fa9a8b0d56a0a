"""Checks the current tab after each pause in typing, and moves the cursor among its problems."""

from functools import partial

from PySide6.QtGui import QAccessible, QAccessibleAnnouncementEvent
from PySide6.QtWidgets import QWidget

from workbench.assist.client import Assistant
from workbench.assist.messages import Answer, SignatureHelp
from workbench.state.workspace.templates import TEMPLATES
from workbench.ui.editor.assistant_requests import Asker, question_about
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.popups import Card
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub
from workbench.ui.widgets.basic import single_shot

_TYPING_PAUSE_MS = 500


class Checks:
    def __init__(self, hub: Hub, editors: Editors, assistant: Assistant, window: QWidget) -> None:
        self._editors = editors
        self._asker = Asker(hub, assistant)
        self._pause = single_shot(window, _TYPING_PAUSE_MS, self._check)
        self._checked: object = None  # The marks are for this tab, with these texts.
        self._waiting_step: bool | None = None
        self._failed = False
        self.card = Card(hub.theme, window, "Problem at the cursor")
        editors.edited.connect(self._check_soon)
        editors.current_changed.connect(self._check_soon)

    @property
    def waiting(self) -> bool:
        return self._pause.isActive() or self._asker.waiting

    def step(self, forward: bool) -> None:
        """Goes to the next or previous problem, and shows its message. A check that is due comes first."""
        if self._pause.isActive():
            self._pause.stop()
            self._check()
        if self._asker.waiting:
            self._waiting_step = forward
        elif tab := self._editors.current:
            self._go(tab, forward)

    def close(self) -> None:
        self._pause.stop()
        self._asker.cancel()

    def _check_soon(self) -> None:
        # Colouring the text counts as an edit too, and must not put off the check.
        if self._state() != self._checked:
            self._checked, self._waiting_step = self._state(), None
            self._asker.cancel()
            self._pause.start()

    def _state(self) -> object:
        tab = self._editors.current
        return tab and (tab.id, tab.path, tab.text_version)

    def _check(self) -> None:
        if not (tab := self._editors.current):
            return
        self._failed = False
        # The examples and templates have no problems, so looking at them need not start the assistant.
        if tab.is_component or (tab.example and not tab.unsaved) or tab.text in TEMPLATES.values():
            tab.show_problems([])
        else:
            self._asker.ask(question_about("problems", tab, self._editors), partial(self._take, tab))

    def _take(self, tab: Tab, answer: Answer) -> None:
        self._failed = answer.problems is None
        tab.show_problems(answer.problems or [])
        forward, self._waiting_step = self._waiting_step, None
        if forward is not None:
            self._go(tab, forward)

    def _go(self, tab: Tab, forward: bool) -> None:
        cursor, text = tab.textCursor(), ""
        heading = "This file could not be checked" if self._failed else "No problems were found"
        tab.marks.typed_at = None
        if marks := tab.problems:
            starts = sorted({mark.span.selectionStart() for mark in marks})
            order = starts if forward else starts[::-1]
            here = cursor.position()
            start = next((each for each in order if each != here and (each > here) == forward), order[0])
            cursor.setPosition(start)
            tab.setTextCursor(cursor)
            heading = f"Problem {starts.index(start) + 1} of {len(starts)}"
            text = "\n".join(mark.message for mark in marks if mark.span.selectionStart() == start)
        tab.setFocus()
        tab.ensureCursorVisible()
        right = tab.mapTo(tab.window(), tab.rect().topRight()).x()
        self.card.show_above(SignatureHelp(heading, text), tab.rect_in_window(cursor), right)
        QAccessible.updateAccessibility(QAccessibleAnnouncementEvent(tab, f"{heading}. {text}"))
