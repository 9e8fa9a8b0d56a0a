"""Finds and replaces text in the current editor tab."""

from collections.abc import Iterator
from itertools import islice

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeyEvent, QTextCursor, QTextDocument
from PySide6.QtWidgets import QLineEdit, QPushButton, QToolButton, QWidget

from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.style.theme import Theme
from workbench.ui.widgets.basic import IconButton, configure, plain_label, row

_MOST_SHOWN = 1000


class FindBar(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._editor: CodeEdit | None = None
        self.wanted = configure(QLineEdit(), placeholderText="Find", accessibleName="Find")
        self.replacement = configure(
            QLineEdit(), placeholderText="Replace with", accessibleName="Replace with"
        )
        self.count = plain_label(role="muted")
        self._case = configure(
            QToolButton(), text="Aa", checkable=True, toolTip="Match case", accessibleName="Match case"
        )
        self.replace_button, self.replace_all_button = QPushButton("Replace"), QPushButton("All")
        self.replace_all_button.setAccessibleName("Replace all")
        earlier = IconButton(theme, "arrow-up", "Previous match", lambda: self.step(backward=True))
        later = IconButton(theme, "arrow-down", "Next match", self.step)
        close = IconButton(theme, "close", "Close", self.dismiss)
        finding = self.wanted, self.count, self._case, earlier, later
        replacing = self.replacement, self.replace_button, self.replace_all_button
        self.setLayout(row(*finding, *replacing, close, margin=1, spacing=1))
        self.wanted.textChanged.connect(self._search_as_typed)
        self._case.toggled.connect(self._search_as_typed)
        self.replacement.returnPressed.connect(self._replace)
        self.replace_button.clicked.connect(self._replace)
        self.replace_all_button.clicked.connect(self._replace_all)
        self.hide()

    def attach(self, editor: CodeEdit | None) -> None:
        self._editor = editor
        for control in (self.replacement, self.replace_button, self.replace_all_button):
            control.setVisible(not (editor and editor.isReadOnly()))
        self.refresh()

    def open(self, replacing: bool = False) -> None:
        selected = self._editor.textCursor().selectedText() if self._editor else ""
        self.show()
        if selected and "\u2029" not in selected:
            self.wanted.setText(selected)
        field = self.replacement if replacing and self.wanted.text() else self.wanted
        field.setFocus()
        field.selectAll()
        self.refresh()

    def dismiss(self) -> None:
        self.hide()
        self.refresh()
        if self._editor:
            self._editor.setFocus()

    def step(self, backward: bool = False) -> None:
        """Select the next match, going round at the end."""
        if not self._editor:
            return
        edge = QTextCursor(self._editor.document())
        edge.movePosition(QTextCursor.MoveOperation.End if backward else QTextCursor.MoveOperation.Start)
        for start in (self._editor.textCursor(), edge):
            if not (found := self._find(start, backward)).isNull():
                self._editor.setTextCursor(found)
                break
        self.refresh()

    def refresh(self) -> None:
        if not self._editor:
            return
        matches = [] if self.isHidden() else list(islice(self._matches(), _MOST_SHOWN))
        self._editor.show_matches(matches)
        here = self._editor.textCursor()
        total = f"{len(matches)}{'+' * (len(matches) == _MOST_SHOWN)}"
        place = f"{matches.index(here) + 1} of " if here in matches else ""
        self.count.setText(place + total if matches else "No match" if self.wanted.text() else "")

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape:
            self.dismiss()
        elif event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter) and self.focusWidget() is self.wanted:
            self.step(backward=bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier))
        else:
            super().keyPressEvent(event)

    def _find(self, start: QTextCursor, backward: bool = False) -> QTextCursor:
        flags = QTextDocument.FindFlag(0)
        if backward:
            flags |= QTextDocument.FindFlag.FindBackward
        if self._case.isChecked():
            flags |= QTextDocument.FindFlag.FindCaseSensitively
        return start.document().find(self.wanted.text(), start, flags)

    def _matches(self) -> Iterator[QTextCursor]:
        assert self._editor
        cursor = QTextCursor(self._editor.document())
        while not (cursor := self._find(cursor)).isNull():
            yield cursor

    def _search_as_typed(self) -> None:
        if self._editor:
            cursor = self._editor.textCursor()
            cursor.setPosition(cursor.selectionStart())
            self._editor.setTextCursor(cursor)
            self.step()

    def _replace(self) -> None:
        if self._editor and self._editor.textCursor() in self._matches():
            self._editor.insertPlainText(self.replacement.text())
        self.step()

    def _replace_all(self) -> None:
        if self._editor:
            undo_step = self._editor.textCursor()
            undo_step.beginEditBlock()
            for match in self._matches():  # each search goes on from the end of the last replacement
                match.insertText(self.replacement.text())
            undo_step.endEditBlock()
