"""Keeps the windows that watch a server's requests. It launches requests with their breakpoints, and
tells them of refusals. A paused request goes on once no window is left that could resume it.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from engine.protocol import commands, events, wire
from engine.protocol.debugging import Breakpoints
from engine.protocol.errors import EngineError
from engine.protocol.source import decode_source, source_digest
from engine.protocol.values import Program, Sender
from workbench.server.backlog import Entry, ServedRun
from workbench.server.users import Identity

_MOST_BYTES = 1 << 20  # A window's breakpoints can have this size.
_REFUSALS_A_SECOND = 20  # A flood of wrong requests must not push the runs' events out of the backlog.
_LONGEST_TEXT = 500


class _Window(NamedTuple):
    who: Identity
    wish: commands.DebugRequests | None

    def sees(self, account: str | None) -> bool:
        return self.who.admin or self.who.account == account


class Onlookers:
    """Use it only on the server's event loop. `post` sends a command without waiting for its reply."""

    def __init__(self, post: Callable[[commands.Command[Any], Sender | None], None]) -> None:
        self._post = post
        self._windows: dict[int, _Window] = {}  # The key is a connection. The latest to ask comes last.
        self._live: dict[ServedRun, None] = {}  # These are the runs of requests, and the runs under them.
        self._debugged: set[ServedRun] = (
            set()
        )  # These began with a window's breakpoints, and still have them.
        self._left: set[ServedRun] = set()  # The last window that saw these has gone.
        self._refusals: deque[float] = deque(maxlen=_REFUSALS_A_SECOND)

    def attend(self, connection: int, who: Identity, wish: commands.DebugRequests | None = None) -> None:
        """Notes that a window is connected, and whether it debugs requests. Raises EngineError."""
        if wish and len(wire.encode(wish)) > _MOST_BYTES:
            raise EngineError(f"The breakpoints for requests can have {_MOST_BYTES >> 20} MiB.")
        self._windows.pop(connection, None)
        self._windows[connection] = _Window(who, wish if wish and wish.breakpoints else None)
        for run in [run for run in self._debugged if not self._wish_for(run.account)]:
            self._release(run)

    def leave(self, connection: int) -> None:
        if not (window := self._windows.pop(connection, None)):
            return
        for run in self._live:
            if window.sees(run.account) and not self._is_seen(run):
                self._left.add(run)
                self._release(run)
            elif run in self._debugged and not self._wish_for(run.account):
                self._release(run)

    def breakpoints_for(self, who: Identity, program: Program) -> Breakpoints | None:
        """Returns the breakpoints with which to launch a request, or None if no window debugs it."""
        if not ((wish := self._wish_for(who.account)) and wish.breakpoints):
            return None
        try:
            own = source_digest(decode_source(program.source)[0])
        except ValueError:  # A component has no lines.
            return replace(wish.breakpoints, lines=[])
        # Any other text of the window's may turn out to be a module of the program.
        lines = [
            replace(each, module="" if digest == own else digest)
            for digest, points in wish.lines.items()
            for each in points
        ]
        return replace(wish.breakpoints, lines=lines)

    def report_refusal(
        self, route: str, client: str, status: int, message: str, sender: Sender | None
    ) -> None:
        """Without a `sender`, only administrators hear of it."""
        now, times = time.monotonic(), self._refusals
        if self._windows and (len(times) < _REFUSALS_A_SECOND or now - times[0] > 1):
            times.append(now)
            route, client, message = (
                text[:_LONGEST_TEXT].encode(errors="replace").decode() for text in (route, client, message)
            )
            self._post(commands.ReportRefusal(route, client, status, message), sender)

    def take(self, batch: list[events.Event], entries: list[Entry], /) -> None:
        for event, entry in zip(batch, entries, strict=True):
            if not ((run := entry.run) and run.top.brief_start):
                continue
            if type(event) is events.RunStarted:
                self._live[run] = None
                if event.debugged and (run is run.top or run.top in self._debugged):
                    self._debugged.add(run)
                    if not self._wish_for(run.account):  # The window stopped while the launch was under way.
                        self._left.add(run)
                        self._release(run)
            elif type(event) is events.RunPaused and run in self._left and not self._is_seen(run):
                self._release(run)  # A step was under way when its window went.
            elif type(event) is events.RunEnded:
                self._live.pop(run, None)
                self._debugged.discard(run)
                self._left.discard(run)

    def lose_engine(self, report: str) -> None:
        self._live, self._debugged, self._left = {}, set(), set()

    def remove(self, account: str) -> None:
        """A removed user's windows leave as their connections close."""

    def _wish_for(self, account: str | None) -> commands.DebugRequests | None:
        wishes = (window.wish for window in reversed(self._windows.values()) if window.sees(account))
        return next(filter(None, wishes), None)

    def _is_seen(self, run: ServedRun) -> bool:
        return any(window.sees(run.account) for window in self._windows.values())

    def _release(self, run: ServedRun) -> None:
        """The engine refuses to resume a run that is not paused, which does no harm."""
        halt = run.landmarks.get(events.RunPaused)
        if halt or run in self._debugged:
            self._debugged.discard(run)
            self._post(commands.SetBreakpoints(run.id, Breakpoints(exceptions=False)), None)
            self._post(commands.Resume(run.id), None)
