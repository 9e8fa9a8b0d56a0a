"""Finds text in a token view, even where a match spans several tokens."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QLineEdit, QWidget

from workbench.ui.hub import Hub
from workbench.ui.text.view import TokenView
from workbench.ui.text.wrapping import Place, Text
from workbench.ui.widgets.basic import IconButton, configure, plain_label, row, single_shot

_MOST_MATCHES = 5000
_LIVE_MS = 500  # between searches while the text grows


def _matches(text: Text, wanted: str) -> Iterator[tuple[Place, Place]]:
    """The first and the last token of each. Case does not count."""
    pattern = re.compile(re.escape(wanted), re.IGNORECASE)
    for number, section in enumerate(text.sections):
        pieces = [token.piece for token in section.tokens]
        whole = b"".join(pieces).decode(errors="surrogateescape")
        ends = list(itertools.accumulate(map(len, pieces)))
        seen = size = 0
        for match in pattern.finditer(whole):
            start = size + len(whole[seen : match.start()].encode(errors="surrogateescape"))
            seen, size = match.end(), start + len(match[0].encode(errors="surrogateescape"))
            yield (number, bisect_right(ends, start)), (number, bisect_left(ends, size))


class SearchBar(QWidget):
    def __init__(self, hub: Hub, view: TokenView) -> None:
        super().__init__()
        self._view = view
        self._searched: object = None
        self._rest = single_shot(self, _LIVE_MS, self.refresh)
        self.wanted = configure(
            QLineEdit(), placeholderText="Find in the text", accessibleName="Find in the text"
        )
        self.count = plain_label(role="muted")
        buttons = (
            IconButton(hub.theme, "arrow-up", "Previous match", lambda: self.step(backward=True)),
            IconButton(hub.theme, "arrow-down", "Next match", self.step),
            IconButton(hub.theme, "close", "Close", self.dismiss),
        )
        self.setLayout(row(self.wanted, self.count, *buttons, margin=1, spacing=1))
        self.wanted.textChanged.connect(lambda: self.step(stay=True))
        self.hide()

    def open(self) -> None:
        self.show()
        self.wanted.setFocus()
        self.wanted.selectAll()
        self.refresh()

    def dismiss(self) -> None:
        self.hide()
        self.refresh()
        self._view.setFocus()

    def step(self, backward: bool = False, stay: bool = False) -> None:
        """Select the next match, going round at the end."""
        self._rest.stop()
        self.refresh()
        if starts := [first for first, _ in self._view.matches]:
            here = self._view.place or (0, -1)
            index = bisect_left(starts, here) - backward if backward or stay else bisect_right(starts, here)
            first, last = self._view.matches[index % len(starts)]
            self._view.select(first, anchor=last)
            self.refresh()

    def refresh(self) -> None:
        view, wanted = self._view, "" if self.isHidden() else self.wanted.text()
        sections = view.text.sections if wanted else []
        ends = [section.tokens[-1] for section in sections if section.tokens]
        resting = wanted and self._rest.isActive()
        if self._searched != (searched := (wanted, view.text, ends)) and not resting:
            self._searched = searched
            found = itertools.islice(_matches(view.text, wanted), _MOST_MATCHES)
            view.matches = list(found) if wanted else []
            view.viewport().update()
            if wanted:
                self._rest.start()
        starts = [first for first, _ in view.matches]
        place = f"{starts.index(view.place) + 1} of " if view.place and view.place in starts else ""
        total = f"{len(starts):,}{'+' * (len(starts) == _MOST_MATCHES)}"
        self.count.setText(place + total if starts else "No match" if wanted else "")

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape:
            self.dismiss()
        elif event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.step(backward=bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier))
        else:
            super().keyPressEvent(event)
