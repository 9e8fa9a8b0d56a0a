"""The Console panel shows the selected run's output, and sends messages to the run."""

import itertools
import re
import time
from collections.abc import Iterable

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QColor, QFont, QKeyEvent, QMouseEvent, QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QLineEdit, QPlainTextEdit

from engine.protocol.values import MAX_MESSAGE, Site
from workbench.state.session.run_state import HaltedRun, RunState, offshoots_of, original_of
from workbench.state.session.transcript import KEPT_CHARACTERS, ConsoleEntry, Kind
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Action, Hub
from workbench.ui.panels.controls import style_as_output
from workbench.ui.panels.panel import Panel
from workbench.ui.widgets.basic import ButtonRow, IconButton, column, configure, row
from workbench.ui.widgets.files import choose_blob, save_blob

# A prefix, so that colour is not the only signal, and the name of a theme colour.
_LOOKS: dict[Kind, tuple[str, str]] = {
    "stdout": ("", "text"),
    "stderr": ("", "warning"),
    "sent": ("← ", "text"),
    "received": ("› ", "accent"),
    "blob": ("← ", "text"),
    "broadcast": ("⇉ ", "muted"),
    "notice": ("Warning: ", "warning"),
    "value": ("⇒ ", "success"),
    "error": ("", "error"),
    "status": ("", "muted"),
    "logged": ("◆ ", "muted"),
    "intervention": ("✎ ", "keyword"),
    "tool": ("⇄ ", "accent"),
    "tool error": ("⇄ ", "error"),
}
_STREAMS = ("stdout", "stderr")
_GREETING_SECONDS = 2  # a run that listens at once gets the focus; later, the user may be typing elsewhere
_MOST_LINKS = 3
_LONGEST_LINE = 10_000  # Qt lays out a whole line again whenever it grows


class _Log(QPlainTextEdit):
    link_clicked = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        style_as_output(self, "Output")
        self.setTextInteractionFlags(
            self.textInteractionFlags() | Qt.TextInteractionFlag.TextSelectableByKeyboard
        )
        self.setAccessibleDescription(
            "Enter follows the link on the cursor's line, or the nearest one above it."
        )
        self.setMouseTracking(True)
        self.following = True  # stay at the end, until the user scrolls away from it
        # Qt sets the bar's value itself after it has changed the range, so following has to wait.
        self.verticalScrollBar().rangeChanged.connect(self.follow, Qt.ConnectionType.QueuedConnection)
        self.verticalScrollBar().actionTriggered.connect(self._on_scroll)

    def follow(self) -> None:
        if self.following:
            self.verticalScrollBar().setValue(self.verticalScrollBar().maximum())

    def _on_scroll(self) -> None:
        self.following = self.verticalScrollBar().sliderPosition() >= self.verticalScrollBar().maximum()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            before = self.verticalScrollBar().value()
            super().keyPressEvent(event)
            if self.verticalScrollBar().value() != before:
                self._on_scroll()
        elif link := self._nearest_link():
            self.link_clicked.emit(link)

    def _nearest_link(self) -> str:
        """The cursor starts at the end, so the nearest link above it is a traceback's innermost frame."""
        block = self.textCursor().block()
        while block.isValid():
            if link := next(filter(None, (each.format.anchorHref() for each in block.textFormats())), ""):
                return link
            block = block.previous()
        return ""

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        super().mouseMoveEvent(event)
        on_link = self.anchorAt(event.position().toPoint())
        self.viewport().setCursor(
            Qt.CursorShape.PointingHandCursor if on_link else Qt.CursorShape.IBeamCursor
        )

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        if not self.textCursor().hasSelection() and (link := self.anchorAt(event.position().toPoint())):
            self.link_clicked.emit(link)


class ConsolePanel(Panel):
    title = "Console"

    def __init__(self, hub: Hub, debugger: Debugger) -> None:
        super().__init__(hub)
        self._debugger = debugger
        self._run: RunState | None = None
        self._greeted: RunState | None = None
        self._past: HaltedRun | None = None
        self._next = 0
        self.log = _Log()
        self.input = configure(QLineEdit(), accessibleName="Message to the run", maxLength=MAX_MESSAGE)
        self.attach = IconButton(
            hub.theme, "paperclip", "Send a file as a blob", lambda: hub.spawn(self._send_file())
        )
        self.attach.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.kin = ButtonRow()
        footing = row(self.input, self.attach, self.kin, spacing=1)
        footing.setStretch(0, 1)
        self.set_content(column(self.log, footing, margin=1, spacing=1))
        self.log.link_clicked.connect(self._follow)
        self.input.returnPressed.connect(self._send)
        hub.theme.changed.connect(self._forget)

    def refresh(self) -> None:
        run = self.hub.selection.run
        if run is None:
            self.show_empty("What a run prints, sends and returns appears here.")
            return
        self.kin.show_actions(self._links(run))
        self.log.setPlaceholderText(
            "Nothing had been printed by then. The past does not show messages." * self._debugger.away
        )
        if (halted := self._debugger.halted) and halted.past:
            self._show_past(halted)
            return
        if self._past:
            if self._debugger.seeking:
                return
            self._past = self._run = None
        transcript = run.transcript
        overgrown = self.log.document().characterCount() > 3 * KEPT_CHARACTERS
        if run is not self._run or self._next < transcript.start or overgrown:
            if self._run and run is not self._run:
                self.input.clear()  # it was meant for the other run
            self._run, self._next = run, transcript.start
            self.log.clear()
            self.log.following = True
        if self._next < transcript.count:
            self._append_new(run)
        waiting = run.controllable and not (run.halted or run.request) and "message" in run.awaited
        self.input.setEnabled(run.controllable)
        self.attach.setEnabled(run.controllable)
        self.input.setPlaceholderText(_invitation(run))
        clipped = " · only the latest output is kept" if transcript.clipped else ""
        self.show_content(f"#{run.number} {run.program} · seed {run.seed}{clipped}")
        if waiting and self._greeted is not run and time.time() - run.started < _GREETING_SECONDS:
            self._greeted = run
            self.input.setFocus()

    def _show_past(self, halted: HaltedRun) -> None:
        assert halted.visit
        if halted is not self._past:
            self._past, self._run, visit = halted, halted.run, halted.visit
            ending = visit.failure.message if visit.failure else ""
            if visit.value is not None:
                ending = f"⇒ {visit.value}"
            self.log.clear()
            self.log.following = True
            text = visit.output + "\n" * bool(ending and visit.output[-1:] not in "\n") + ending
            _insert(QTextCursor(self.log.document()), text, QTextCharFormat())
        self.input.setEnabled(False)
        self.attach.setEnabled(False)
        self.input.setPlaceholderText("This is the past")
        self.show_content(f"past of #{halted.run.number} · what it had printed by then")

    def _links(self, run: RunState) -> list[Action]:
        """Returns links to the run's original and its latest what-ifs, each at the token where they part."""

        def link(kind: str, other: RunState, moment: int | None) -> Action:
            return f"{kind} #{other.number}", lambda: self.hub.select(
                other, other.tree.moments.token_from(moment)
            )

        runs = self.hub.runs
        what_ifs = offshoots_of(run, runs)[-_MOST_LINKS:]
        links = [link("What-if", other, other.tree.moments.first_halt) for other in what_ifs]
        if run.origin and (original := original_of(run, runs)):
            links.insert(0, link("Original", original, run.origin.moment.entry))
        return links

    def _forget(self) -> None:
        self._run = self._past = None
        self.refresh()

    def _append_new(self, run: RunState) -> None:
        cursor = QTextCursor(self.log.document())
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.beginEditBlock()
        for kind, group in itertools.groupby(run.transcript.since(self._next), key=lambda entry: entry.kind):
            prefix, colour = _LOOKS[kind]
            look = QTextCharFormat()
            look.setForeground(QColor(getattr(self.hub.theme.colours, colour)))
            if kind == "blob":
                _insert_blobs(cursor, prefix, group, look)
                continue
            if kind in _STREAMS:
                text = "".join(entry.text for entry in group)
            else:
                lines = "".join(f"{prefix}{entry.text}\n" for entry in group)
                text = "\n" * (not cursor.atBlockStart()) + lines
            if kind in ("error", "stderr"):
                _insert_with_links(cursor, text, look, run)
            else:
                _insert(cursor, text, look)
        if not run.live:
            cursor.deletePreviousChar()
        cursor.endEditBlock()
        self._next = run.transcript.count
        self.log.follow()

    def _send(self) -> None:
        if self._run:
            self.hub.message_entered.emit(self._run, self.input.text())
            self.input.clear()

    async def _send_file(self) -> None:
        if (run := self._run) and (data := await choose_blob(self.hub, self)) is not None:
            self.hub.message_entered.emit(run, data)

    def _follow(self, link: str) -> None:
        kind, number, *file = link.split(" ", 2)
        if self._run and kind == "blob":
            self.hub.spawn(save_blob(self.hub, self, (self._run.number, int(number))))
        elif self._run:
            self._debugger.sources.go_to(self._run, Site(file[0], int(number)))


def _invitation(run: RunState) -> str:
    if run.status == "disconnected":
        return "The window has left this run's server"
    if not run.live:
        return "The run has ended"
    if not run.controllable:
        return "This is a recording"
    if run.halted:
        return "The run is paused; a message waits for it"
    if "message" in run.awaited:
        return "The run is waiting: type a message and press Enter"
    if call := next(iter(run.activity.open_calls.values()), None):
        return f"The run is waiting for {call.awaited}"
    if "blob" in run.awaited:
        return "The run is waiting for a blob: send a file with the clip"
    return f"The run is waiting for free {min(run.awaited)}" if run.awaited else "Send a message"


def _link(look: QTextCharFormat, target: str) -> QTextCharFormat:
    link = QTextCharFormat(look)
    link.setAnchor(True)
    link.setAnchorHref(target)
    link.setFontUnderline(True)
    link.setFontWeight(QFont.Weight.Bold)
    return link


def _insert_blobs(
    cursor: QTextCursor, prefix: str, entries: Iterable[ConsoleEntry], look: QTextCharFormat
) -> None:
    for entry in entries:
        cursor.insertText("\n" * (not cursor.atBlockStart()) + f"{prefix}{entry.text}  ", look)
        cursor.insertText("Save…", _link(look, f"blob {entry.blob}"))
        cursor.insertText("\n", look)


def _insert(cursor: QTextCursor, text: str, look: QTextCharFormat) -> None:
    if cursor.positionInBlock() > _LONGEST_LINE:
        text = "\n" + text
    if len(text) > _LONGEST_LINE:
        lines = text.split("\n")
        steps = (
            line[at : at + _LONGEST_LINE] for line in lines for at in range(0, len(line) or 1, _LONGEST_LINE)
        )
        text = "\n".join(steps)
    cursor.insertText(text, look)


def _insert_with_links(cursor: QTextCursor, text: str, look: QTextCharFormat, run: RunState) -> None:
    done, files = 0, {run.program, *(each.file for each in run.modules.values())}
    for place in re.finditer(r'File "([^\n]{1,1024}?)", line (\d{1,9})', text):
        if place[1] in files:
            _insert(cursor, text[done : place.start()], look)
            cursor.insertText(place[0], _link(look, f"line {place[2]} {place[1]}"))
            done = place.end()
    _insert(cursor, text[done:], look)
