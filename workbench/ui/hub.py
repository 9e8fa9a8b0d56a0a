"""What all parts of the window share: the session, the one selection, and requests to each other."""

import asyncio
import sys
import time
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, QTimer, Signal

from engine.protocol.values import Site
from workbench.client.sweep import Sweep
from workbench.recordings.playback import Playback
from workbench.state.analysis.token_path import Trail
from workbench.state.run_info import RunInfo
from workbench.state.session.run_state import RunState
from workbench.state.session.session import Selection, Session
from workbench.state.tokens.branches import Token
from workbench.state.traffic.activity import PassRecord
from workbench.state.traffic.findings import Evidence
from workbench.state.traffic.pools import Page
from workbench.state.workspace.settings import Settings
from workbench.ui.style.theme import Theme

Action = tuple[str, Callable[[], object]]  # a button's text, and what it does

# The model needs the cores more than the views need a high rate, so frames that cost more come less often.
_FRAME_MS, _SLOWEST_FRAME_MS, _CPU_SHARE = 50, 1000, 0.06
_LONG_SWEEP = 200
_position = attrgetter("position")


@dataclass(frozen=True)
class Alert:
    """A banner above the editor. A newer one on the same topic replaces it."""

    topic: str
    text: str
    error: bool = False
    action: Action | None = None
    progress: tuple[int, int | None] | None = None  # done, total
    closable: bool = True
    offers: tuple[Action, ...] = ()  # ways out, in a row under the text
    brief: bool = False  # It goes by itself after a few seconds.


class Hub(QObject):
    changed = Signal()  # the session or the selection, at a capped rate
    selected = Signal(Selection)
    noticed = Signal(Alert)
    notice_ended = Signal(str)
    open_requested = Signal(Path)
    line_requested = Signal(RunState, Site)  # put the cursor on a line of the run's source
    source_requested = Signal(str)  # open it in a new tab
    stop_requested = Signal(RunState)
    repeat_requested = Signal(RunState, bool)  # and whether a summary will do
    resume_requested = Signal(RunState)  # go on with its sweep
    panel_requested = Signal(str)  # open the panel, and leave the focus where it is
    focus_requested = Signal(str)  # open the panel, and give it the keyboard
    layout_requested = Signal(str)
    panel_offered = Signal(str)  # open it, unless the user has closed it in this layout
    request_search_wanted = Signal()
    score_requested = Signal()
    why_requested = Signal()  # explain the selected tokens
    token_menu_opening = Signal(object)  # add the commands for the selected tokens to this menu
    explored = Signal(RunState)  # an exploration has begun
    message_entered = Signal(RunState, object)  # a text or a blob

    def __init__(self, settings: Settings, parent: QObject) -> None:
        super().__init__(parent)
        self.settings = settings
        self.session = Session()
        self.sweeps: dict[str, Sweep] = {}  # These are under way. The key is their series.
        self.playback: Playback | None = None  # This is the recording that is open.
        self.remote = False  # The engine is a server's.
        self.selection = Selection()
        self.focus: Evidence | None = None  # what was selected, if that was not a token
        self.marked: frozenset[Token] = frozenset()  # the tokens of the selected row of results
        self.anchor: Token | None = None  # A selected range began here, and ends at the selected token.
        self._trail = Trail()
        self._spent, self._cost = time.thread_time(), 0.0
        self.theme = Theme(settings.theme, self)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._frame = QTimer(self, singleShot=True, interval=_FRAME_MS)
        self._frame.timeout.connect(self._next_frame)
        self.theme.changed.connect(self.changed)

    @property
    def in_long_sweep(self) -> bool:
        """Some views go through all runs for each frame, so a sweep that has made many gets fewer frames."""
        return any(sweep.finished > _LONG_SWEEP for sweep in self.sweeps.values())

    def touch(self) -> None:
        """Views will catch up with the session shortly."""
        if not (self.session.live or self.in_long_sweep) and self._frame.interval() > _FRAME_MS:
            self._frame.start(_FRAME_MS)
        if not self._frame.isActive():
            self._frame.start()

    def select(self, run: RunInfo | None, token: Token | None = None, focus: Evidence | None = None) -> None:
        self._select(Selection(RunState.of(run) if run else None, token), focus, frozenset())

    def select_tokens(self, tokens: list[Token]) -> None:
        """The moment is that of the first one that the model predicted."""
        first = next((token for token in tokens if token.distribution), tokens[0])
        self._select(Selection(RunState.of(first.branch.run), first), None, frozenset(tokens))

    def _select(
        self,
        selection: Selection,
        focus: Evidence | None,
        marked: frozenset[Token],
        anchor: Token | None = None,
    ) -> None:
        self.selection, self.focus, self.marked, self.anchor = selection, focus, marked, anchor
        self.session.selected = selection.run
        self.selected.emit(selection)
        self.changed.emit()

    def select_token(self, token: Token, anchor: Token | None = None) -> None:
        self._select(Selection(RunState.of(token.branch.run), token), None, frozenset(), anchor)

    @property
    def selected_tokens(self) -> list[Token]:
        """The selected range or marked tokens, if they follow one another in a text, or else the selected token."""
        if not (token := self.selection.token):
            return []
        ends = sorted((token, self.anchor or max(self.marked, key=_position, default=token)), key=_position)
        found = [ends[1]]
        while found[-1].position > ends[0].position and (previous := found[-1].previous):
            found.append(previous)
        return found[::-1] if found[-1] is ends[0] else [token]

    def select_evidence(self, run: RunInfo | None, evidence: Evidence) -> None:
        """With the token that goes best with it."""
        token = None
        if isinstance(evidence, PassRecord):
            token = evidence.token
        elif isinstance(evidence, Page):
            token = next((each for each in evidence.tokens if each.branch.run in self.runs), None)
        self.select(token.branch.run if token else run, token, evidence)

    @property
    def record(self) -> PassRecord | None:
        """The selected pass, or that of the selected token."""
        run, token = self.selection
        if isinstance(self.focus, PassRecord):
            return self.focus
        return run.find_pass(token.pass_id) if run and token else None

    @property
    def shown(self) -> Session:
        """The one whose traffic the panels show: a recording's, while one of its runs is selected."""
        run, playback = self.selection.run, self.playback
        return playback.session if playback and run and run.recording else self.session

    @property
    def now(self) -> float:
        """The present of that session."""
        if self.shown.recording and (playback := self.playback):
            return playback.moment
        return time.time() if self.shown.live else self.shown.traffic.time

    @property
    def runs(self) -> list[RunState]:
        return [*self.session.runs, *(self.playback.session.runs if self.playback else ())]

    @property
    def tip(self) -> Token | None:
        """The end of the path through the selected token: the one that panels with room for only one show."""
        self._trail.follow(self._trail.tip_for(*self.selection))
        return self._trail.tip

    def can_resume(self, run: RunState) -> bool:
        """Returns whether the run belongs to a sweep that has ended before all its settings had finished."""
        facts, series = run.top.provenance, run.top.series
        if not facts.place or facts.series in self.sweeps or any(each.controllable for each in series):
            return False
        begun = {each.provenance.place for each in series}
        return len(begun) < facts.place[1] or any(each.status != "finished" for each in series)

    def complain(self, topic: str, text: str) -> None:
        self.noticed.emit(Alert(topic, text, error=True))

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that ends with the window at the latest."""
        task = asyncio.ensure_future(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)
        return task

    def close(self) -> None:
        self._frame.stop()
        for task in self._tasks:
            task.cancel()

    def _next_frame(self) -> None:
        spent, self._spent = self._spent, time.thread_time()
        self._cost = (self._cost + min(self._spent - spent, 0.1)) / 2
        computing = any(run.activity.pending or run.summary for run in self.session.live.values())
        wanted = int(1e3 * self._cost / _CPU_SHARE) if computing or self.in_long_sweep else 0
        self._frame.setInterval(min(max(wanted, _FRAME_MS), _SLOWEST_FRAME_MS))
        self.changed.emit()

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.complain("bug", f"Internal error: {traceback.format_exception_only(error)[-1].strip()}")
            sys.excepthook(type(error), error, error.__traceback__)
