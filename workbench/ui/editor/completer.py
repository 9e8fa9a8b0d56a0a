"""Completes the word at the cursor. Names are fetched once for each word, and filtered as it grows."""

import keyword
import re
from dataclasses import dataclass, field, replace

from msgspec import structs
from PySide6.QtCore import Qt
from PySide6.QtGui import QKeyEvent, QTextCursor
from PySide6.QtWidgets import QWidget

from workbench.assist.client import Assistant
from workbench.assist.messages import Answer, Name, Question
from workbench.ui.editor.assistant_requests import Asker, offset_of, question_about, text_before
from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.highlighting import qt_length
from workbench.ui.editor.popups import Card, NameList
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub

_Key = Qt.Key
_Move = QTextCursor.MoveOperation
_STEPS: dict[int, int] = {_Key.Key_Up: -1, _Key.Key_Down: 1, _Key.Key_PageUp: -8, _Key.Key_PageDown: 8}
_INVITING = re.compile(r"(\b[^\W\d]\w*\.?|[)\]}'\"]\.)$")  # a name or an attribute; not `1.` or `...`


def matching(names: list[Name], typed: str) -> list[Name]:
    """The word itself comes first, then names in its own case. Private names wait for their underscore."""
    found = [name for name in names if name.text.lower().startswith(typed.lower())]
    found = [name for name in found if typed or not name.text.startswith("_")]
    return sorted(
        found, key=lambda name: (name.text.removesuffix("=") != typed, not name.text.startswith(typed))
    )


def _head(editor: CodeEdit) -> str:
    return text_before(editor.textCursor(), _Move.StartOfBlock)


def _typed(editor: CodeEdit) -> str:
    return re.split(r"\W", _head(editor))[-1]


@dataclass(frozen=True)
class _Word:
    editor: CodeEdit
    start: int  # as Qt counts
    question: Question
    demanded: bool
    names: list[Name] = field(default_factory=list)


class Completer:
    def __init__(self, hub: Hub, editors: Editors, assistant: Assistant, window: QWidget) -> None:
        self._editors = editors
        self.list = NameList(hub.theme, window)
        self.details = Card(hub.theme, window, "Details of the completion")
        self._for_names, self._for_details = Asker(hub, assistant), Asker(hub, assistant)
        self._word: _Word | None = None
        self._chosen = False  # the user has moved in the list
        self.list.currentRowChanged.connect(self._fetch_details)
        self.list.itemClicked.connect(lambda _: self._accept())

    @property
    def waiting(self) -> bool:
        return self._for_names.waiting

    def typed(self, editor: Tab) -> None:
        if self._word is None and _INVITING.search(_head(editor)[-200:]):
            self.open(editor, demanded=False)

    def open(self, editor: Tab, demanded: bool = True) -> None:
        self.close()
        cursor, typed = editor.textCursor(), _typed(editor)
        question = question_about("names", editor, self._editors, offset_of(cursor) - len(typed))
        self._word = _Word(editor, cursor.position() - qt_length(typed), question, demanded)
        self._for_names.ask(question, self._take_names)

    def close(self) -> None:
        self._word = None
        self._for_names.cancel()
        self._hide()

    def follow_cursor(self) -> None:
        if not (word := self._word):
            return
        cursor, typed = word.editor.textCursor(), _typed(word.editor)
        erased = not (typed or word.demanded or _head(word.editor).endswith("."))
        if erased or cursor.hasSelection() or cursor.position() - qt_length(typed) != word.start:
            self.close()
            return
        names = matching(word.names, typed)
        if not names or (not word.demanded and [name.text for name in names] == [typed]):
            self._hide()
            return
        self._chosen = False
        cursor.setPosition(word.start)
        self.list.show_names(names, word.editor.rect_in_window(cursor))

    def take_key(self, event: QKeyEvent) -> bool:
        """Whether the list has used the key."""
        modifiers = event.modifiers() & ~Qt.KeyboardModifier.KeypadModifier
        if not self._word or self.list.isHidden() or modifiers:
            return False
        key, typed = event.key(), _typed(self._word.editor)
        complete = typed == self.list.current.removesuffix("=") or keyword.iskeyword(typed)
        whole = complete and not self._chosen
        if key in _STEPS:
            self._chosen = True
            self.list.step(_STEPS[key])
        elif key == _Key.Key_Escape:
            self._word = replace(self._word, names=[])  # so it stays away for the rest of this word
            self._hide()
        elif key == _Key.Key_Tab or (key in (_Key.Key_Return, _Key.Key_Enter) and not whole):
            self._accept()
        else:
            return False
        return True

    def _hide(self) -> None:
        self._for_details.cancel()
        self.list.hide()
        self.details.hide()

    def _take_names(self, answer: Answer) -> None:
        if self._word:
            self._word = replace(self._word, names=answer.names)
            self.follow_cursor()

    def _fetch_details(self, row: int) -> None:
        if self._word and row >= 0:
            question = structs.replace(self._word.question, about="details", name=self.list.current)
            self._for_details.ask(question, self._show_details)

    def _show_details(self, answer: Answer) -> None:
        if answer.help and (answer.help.doc or answer.help.signature not in ("", self.list.current)):
            self.details.show_beside(answer.help, self.list.geometry(), self.list.upward)
        else:
            self.details.hide()

    def _accept(self) -> None:
        if word := self._word:
            name, cursor = self.list.current, word.editor.textCursor()
            self.close()
            # Where the rest of the name follows the cursor already, it is not written twice.
            following = cursor.block().text()[len(_head(word.editor)) :]
            rest = re.findall(r"^\w*=?" if name.endswith("=") else r"^\w*", following)[0]
            end = cursor.position() + (qt_length(rest) if name.endswith(rest) else 0)
            cursor.setPosition(word.start)
            cursor.setPosition(end, QTextCursor.MoveMode.KeepAnchor)
            cursor.insertText(name)
            word.editor.setTextCursor(cursor)
