"""A field for a rival token, which lists the likeliest ones and searches the whole vocabulary."""

from contextlib import suppress

from PySide6.QtCore import QModelIndex, QSize, QStringListModel, Qt, Signal
from PySide6.QtGui import QFocusEvent, QKeyEvent, QMouseEvent
from PySide6.QtWidgets import QCompleter, QLineEdit

from workbench.state.spelling import label, percent
from workbench.state.tokens.branches import Token
from workbench.state.tokens.rivals import Finder, Ranking, recorded, token_named
from workbench.ui.style.theme import GAP, code_font
from workbench.ui.widgets.basic import configure

_Key = Qt.Key
_LISTED = 32
_NONE = "no rival"


class RivalField(QLineEdit):
    changed = Signal()  # `rival` or `problem` has changed.
    entered = Signal()  # The user has picked a rival from the list, or pressed Enter.

    def __init__(self) -> None:
        super().__init__()
        tip = "A rival token. Pick a likely one, or type any token or its #id."
        configure(self, accessibleName="Rival", placeholderText=_NONE, toolTip=tip)
        self.setFont(code_font())
        self.rival: int | None = None
        self.problem = ""  # This says why the typed text is no rival.
        self._token: Token | None = None
        self._whole: tuple[Ranking, Finder] | None = None
        self._offered: list[int | None] = []
        self._list = QStringListModel(self)
        completer = self._completer = QCompleter(self._list, self)
        completer.setCompletionMode(QCompleter.CompletionMode.UnfilteredPopupCompletion)
        completer.setMaxVisibleItems(10)
        completer.setWidget(self)
        popup = completer.popup()
        assert popup
        self.popup = configure(popup, objectName="popup", font=code_font())
        popup.clicked.connect(self._pick)
        self.textEdited.connect(lambda _: self._offer())

    def sizeHint(self) -> QSize:
        return QSize(26 * GAP, super().sizeHint().height())

    def show_token(self, token: Token | None, rival: int | None) -> None:
        self._token, self._whole = token, None
        self.popup.hide()
        self._set(rival)

    def know(self, whole: tuple[Ranking, Finder] | None) -> None:
        """Until it knows the whole vocabulary, it offers only the recorded rivals."""
        if whole is not self._whole:
            self._whole = whole
            if self.popup.isVisible():
                self._offer()

    def commit(self) -> bool:
        """Takes the typed text for a token. "John" means " John" if the selected token begins with a space."""
        if not (self.isModified() and self._token):
            return True
        text, whole, found = self.text(), self._token.branch.pieces.whole, []
        names = (
            (f" {text}", text)
            if self._token.piece[:1] == b" " and text[:1] not in " ·"
            else (text, f" {text}")
        )
        for name in names if text and whole else ():
            with suppress(ValueError):
                found.append(token_named(name, whole.pieces if whole else []))
        if found[:1] == [self._token.id]:
            self.problem = "The rival must differ from the token itself."
        elif text and not found:
            self.problem = f"No single token is “{text}”. Pick one from the list, such as its first part."
        else:
            self._set(found[0] if found else None)
        self.changed.emit()
        return not self.problem

    def mousePressEvent(self, event: QMouseEvent) -> None:
        super().mousePressEvent(event)
        if not self.isModified():
            self.selectAll()
        self._offer()

    def focusOutEvent(self, event: QFocusEvent) -> None:
        super().focusOutEvent(event)
        if event.reason() != Qt.FocusReason.PopupFocusReason:
            self.commit()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, listing = event.key(), self.popup.isVisible()
        if key in (_Key.Key_Return, _Key.Key_Enter):
            if listing and self.popup.currentIndex().isValid():
                self._pick(self.popup.currentIndex())
                return
            self.popup.hide()
            if self.commit():
                self.entered.emit()
        elif key == _Key.Key_Escape:
            self.popup.hide()
            self._set(self.rival)
            self.changed.emit()
        elif key == _Key.Key_Down and not listing:
            self._offer()
        else:
            super().keyPressEvent(event)

    def _set(self, rival: int | None) -> None:
        self.rival, self.problem = rival, ""
        self.setText(label(self._token.branch.pieces[rival]) if self._token and rival is not None else "")

    def _pick(self, index: QModelIndex) -> None:
        self.popup.hide()
        self._set(self._offered[index.row()])
        self.entered.emit()

    def _offer(self) -> None:
        if not (token := self._token):
            return
        query = self.text() if self.isModified() else ""
        if self._whole:
            ranking, finder = self._whole
            ids = finder.find(query, ranking)[0] if query else ranking.ids[:_LISTED].tolist()
            if query and not ids:  # A word of several tokens is offered by its start.
                starts = (finder.find(query[:end], ranking)[0] for end in range(min(len(query), 16), 0, -1))
                ids = next(filter(None, starts), [])
            rivals = [ranking.rival(each) for each in ids[:_LISTED]]
        else:
            rivals = [each for each in recorded(token, alone=True) if query in label(each.piece)]
        rivals = [each for each in rivals if each.id != token.id]
        clears = self.rival is not None and not query
        self._offered = [*[None] * clears, *(each.id for each in rivals)]
        lines = [f"{percent(each.probability):>7}  {label(each.piece)}" for each in rivals]
        self._list.setStringList([_NONE] * clears + lines)
        box = self.rect()
        box.setWidth(56 * GAP)
        self._completer.complete(box)
        self.popup.setCurrentIndex(QModelIndex())
