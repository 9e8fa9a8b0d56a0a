"""The Request panel shows what a client sent, the prompt that the model read, and the response."""

import itertools
import re

from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QKeyEvent, QKeySequence, QResizeEvent
from PySide6.QtWidgets import QApplication, QSplitter, QTabBar, QWidget

from workbench.state.analysis.request_texts import Prompt, indented, outcome_of, prompt_of, response_of
from workbench.state.session.run_state import RunState
from workbench.state.session.served import ServedRequest
from workbench.state.spelling import counted, one_line
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import filter_field
from workbench.ui.panels.panel import Panel
from workbench.ui.servers.requests import Requests
from workbench.ui.style.theme import GAP, ink
from workbench.ui.widgets.basic import IconButton, button, column, configure, plain_label, row, strip
from workbench.ui.widgets.reader import Mark, Reader

_MOST_MATCHES, _MOST_MARKED = 5000, 300
# A wide panel has three columns, and a tall one has two. A smaller one shows one pane at a time.
_THREE_COLUMNS, _TWO_COLUMNS, _TWO_ROWS = 250 * GAP, 170 * GAP, 90 * GAP


class _Pane(QWidget):
    def __init__(self, hub: Hub, title: str, *more: QWidget) -> None:
        super().__init__()
        self.title, self.reader = title, Reader(title)
        self.exact: str | None = None  # If this is set, it is copied in place of the text that is shown.
        self.marks: list[Mark] = []
        self.heading, self.note = plain_label(title, "heading"), plain_label("", "muted", True, True)
        self.copy = IconButton(hub.theme, "content-copy", f"Copy the {title.lower()}", self._copy)
        footing = strip(self.note, *more, self.copy)
        footing.setStretch(0, 1)
        self.heading.setContentsMargins(2 * GAP, 0, 0, 0)
        self.setLayout(column(self.heading, self.reader, footing, grow=self.reader))

    def _copy(self) -> None:
        QApplication.clipboard().setText(self.reader.text if self.exact is None else self.exact)


def _split(*parts: QWidget) -> QSplitter:
    splitter = QSplitter(childrenCollapsible=False, handleWidth=1)
    for part in parts:
        splitter.addWidget(part)
    return splitter


class RequestPanel(Panel):
    title = "Request"

    def __init__(self, hub: Hub, requests: Requests) -> None:
        super().__init__(hub)
        self._run: RunState | None = None
        self._prompt = Prompt()
        self._read: object = None  # The prompt was read from the run in this state.
        self._marked: object = None
        self._shape: object = None
        self._matches: list[tuple[_Pane, int, int]] = []
        self._match = -1
        self.miss_button = button("Show", "Go to the token at which the prefix cache failed", self._show_miss)
        self.sent, self.response = _Pane(hub, "Body"), _Pane(hub, "Response")
        self.prompt = _Pane(hub, "Prompt", self.miss_button)
        self.panes = self.sent, self.prompt, self.response
        self.tabs = configure(QTabBar(), accessibleName="Part of the request", drawBase=False)
        configure(self.tabs, objectName="even")
        for pane in self.panes:
            self.tabs.addTab(pane.title)
        self._results = _split(self.prompt, self.response)
        self._columns = splitter = _split(self.sent, self._results)
        self.wanted_text, self.found = filter_field("Find", "Find in the request"), plain_label(role="muted")
        self.wanted_text.setMaximumWidth(60 * GAP)
        self.open_button = button("Open as chat", "", lambda: hub.spawn(requests.open_selected()))
        controls = row(self.tabs, self.wanted_text, self.found, self.open_button, margin=1)
        controls.insertStretch(3)
        self.set_content(column(controls, splitter, grow=splitter))
        self.setFocusProxy(self.sent.reader)
        self.tabs.currentChanged.connect(self._arrange)
        self.wanted_text.textChanged.connect(self._search)
        hub.request_search_wanted.connect(self._begin_search)

    def refresh(self) -> None:
        run = self.hub.selection.run and self.hub.selection.run.top
        if run is not self._run:
            self._run, self._read, self._match = run, None, -1
            for pane in self.panes:
                pane.reader.show_text("")
                pane.exact = None
        if not (run and (request := run.request)):
            self.show_empty(
                "Select a request under Runs to see what its client sent, its prompt and its response."
            )
            return
        self._show_body(request)
        self._show_prompt(run)
        self.response.reader.show_text(response_of(request))
        self.response.note.setText(outcome_of(run, request))
        self.open_button.setText("Open in Text" if request.raw else "Open as chat")
        self.open_button.setEnabled(request.input is not None)
        self._mark()
        http, place = request.http, request.place and f"answer {request.place}"
        user = f"by {run.user}" * (run.user not in (None, "anonymous"))
        facts = f"#{run.number} {http.route}", place, http.client, user, http.id
        self.show_content(one_line(" · ".join(filter(None, facts))))

    def step(self, backward: bool = False) -> None:
        """Selects the next match, going round at the end."""
        if self._matches:
            self._match = (max(self._match, 0) - 1 if backward else self._match + 1) % len(self._matches)
            self._go_to(*self._matches[self._match])
            self._show_count()

    def event(self, event: QEvent) -> bool:
        """While the focus is in here, the keys for finding are not the editor's."""
        if not isinstance(event, QKeyEvent) or event.type() == QEvent.Type.KeyRelease:
            return super().event(event)
        entered = self.wanted_text.hasFocus() and event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter)
        finding = event.matches(QKeySequence.StandardKey.Find)
        if not (finding or entered or event.key() == Qt.Key.Key_F3):
            return super().event(event)
        if event.type() == QEvent.Type.KeyPress and finding:
            self._begin_search()
        elif event.type() == QEvent.Type.KeyPress:
            self.step(backward=bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier))
        event.accept()
        return True

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._arrange()

    def _arrange(self) -> None:
        tall = self.width() >= _TWO_COLUMNS and self.height() >= _TWO_ROWS
        wide = tall or self.width() >= _THREE_COLUMNS
        self.tabs.setVisible(not wide)
        self._results.setVisible(wide or self.tabs.currentIndex() > 0)
        for index, pane in enumerate(self.panes):
            pane.setVisible(wide or index == self.tabs.currentIndex())
            pane.heading.setVisible(wide)
        if (wide, tall) != self._shape:
            self._shape = wide, tall
            self._results.setOrientation(Qt.Orientation.Vertical if tall else Qt.Orientation.Horizontal)
            self._results.setSizes([3 * self.width(), (2 if tall else 3) * self.width()])
            self._columns.setSizes([self.width(), (1 if tall else 2) * self.width()])

    def _show_body(self, request: ServedRequest) -> None:
        if self.sent.exact is not request.body:
            self.sent.exact = request.body
            self.sent.reader.show_text(indented(request.body))
            size = f"{counted(len(request.body.encode(errors='replace')), 'byte')}, shown with indents"
            self.sent.note.setText(size if request.body else "The window did not get the body.")

    def _show_prompt(self, run: RunState) -> None:
        """Once the model has drawn, the prompt is settled, and is not read again for every frame."""
        state = bool(run.tree.generated) or (run.tree.edition, len(run.passes))
        if state != self._read:
            self._read, self._prompt = state, prompt_of(run, self.hub.runs)
            self.prompt.reader.show_text(self._prompt.text)
            self.miss_button.setVisible(self._prompt.missed is not None)
            self.tabs.setTabText(1, title := self.prompt.title + " · cache miss" * self._prompt.avoidable)
            self.prompt.heading.setText(title)
        none = "No prompt yet." if run.live else "The window has no tokens of this run."
        self.prompt.note.setText(self._prompt.account or none * (not self._prompt.text))

    def _mark(self) -> None:
        wanted, colours, prompt = self.wanted_text.text(), self.hub.theme.colours, self._prompt
        marked = (
            wanted,
            colours,
            self._run,
            self._read,
            wanted and [len(each.reader.text) for each in self.panes],
        )
        if marked == self._marked:
            return
        self._marked, pattern = marked, re.compile(re.escape(wanted), re.IGNORECASE)
        found = ((pane, *each.span()) for pane in self.panes for each in pattern.finditer(pane.reader.text))
        self._matches = list(itertools.islice(found, _MOST_MATCHES)) if wanted else []
        self.prompt.marks = [
            (0, prompt.cached, ink(colours.success, 0.13)),
            (*prompt.miss, ink(colours.warning, 0.45) if prompt.avoidable else ink(colours.muted, 0.25)),
        ]
        for pane in self.panes:
            own = [
                (start, end, ink(colours.accent, 0.3)) for each, start, end in self._matches if each is pane
            ]
            pane.reader.show_marks([*pane.marks, *own[:_MOST_MARKED]])
        self._show_count()

    def _begin_search(self) -> None:
        self.wanted.emit()
        self.refresh()
        self.wanted_text.setFocus()
        self.wanted_text.selectAll()

    def _search(self) -> None:
        self._match = -1
        self._mark()
        self.step()

    def _show_count(self) -> None:
        count = len(self._matches)
        place, total = f"{self._match + 1} of " * (0 <= self._match < count), f"{count:,}"
        none = "No match" * bool(self.wanted_text.text())
        self.found.setText(place + total + "+" * (count == _MOST_MATCHES) if count else none)

    def _go_to(self, pane: _Pane, start: int, end: int) -> None:
        self.tabs.setCurrentIndex(self.panes.index(pane))
        pane.reader.go_to(start, end)

    def _show_miss(self) -> None:
        if missed := self._prompt.missed:
            self._go_to(self.prompt, self._prompt.miss[0], self._prompt.miss[0])
            self.hub.select_token(missed)
