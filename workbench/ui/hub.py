"""What all parts of the window share: the session, the one selection, and requests to each other."""

import asyncio
import sys
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QObject, QTimer, Signal

from workbench.state.branches import Token
from workbench.state.runs import RunState
from workbench.state.session import Selection, Session
from workbench.state.settings import Settings
from workbench.state.trail import Trail
from workbench.ui.theme import Theme

if TYPE_CHECKING:
    from workbench.ui.inspector import Inspector

Action = tuple[str, Callable[[], object]]  # a button's text, and what it does

_FRAME_MS = 50  # the model needs the cores more than the views need a higher rate


@dataclass(frozen=True)
class Notice:
    """A banner above the editor. A newer one on the same topic replaces it."""

    topic: str
    text: str
    error: bool = False
    action: Action | None = None
    progress: tuple[int, int | None] | None = None  # done, total
    closable: bool = True


class Hub(QObject):
    changed = Signal()  # the session or the selection, at a capped rate
    selected = Signal(Selection)
    noticed = Signal(Notice)
    notice_ended = Signal(str)
    open_requested = Signal(Path)
    line_requested = Signal(RunState, int)  # put the cursor on a line of the run's program
    source_requested = Signal(str)  # open it in a new tab
    stop_requested = Signal(RunState)
    score_requested = Signal()
    explored = Signal(RunState)  # an exploration has begun
    message_entered = Signal(RunState, object)  # a text or a blob

    inspector: "Inspector"  # the window sets it

    def __init__(self, settings: Settings, parent: QObject) -> None:
        super().__init__(parent)
        self.settings = settings
        self.session = Session()
        self.selection = Selection()
        self._trail = Trail()
        self.theme = Theme(settings.theme, self)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._frame = QTimer(self, singleShot=True, interval=_FRAME_MS)
        self._frame.timeout.connect(self.changed)
        self.theme.changed.connect(self.changed)

    def touch(self) -> None:
        """Views will catch up with the session shortly."""
        if not self._frame.isActive():
            self._frame.start()

    def select(self, run: RunState | None, token: Token | None = None) -> None:
        self.selection = Selection(run, token)
        self.selected.emit(self.selection)
        self.changed.emit()

    def select_token(self, token: Token) -> None:
        self.select(token.branch.run, token)

    @property
    def tip(self) -> Token | None:
        """The end of the path through the selected token: the one that panels with room for only one show."""
        self._trail.follow(self._trail.tip_for(*self.selection))
        return self._trail.tip

    def complain(self, topic: str, text: str) -> None:
        self.noticed.emit(Notice(topic, text, error=True))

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

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.complain("bug", f"Internal error: {traceback.format_exception_only(error)[-1].strip()}")
            sys.excepthook(type(error), error, error.__traceback__)
