"""Chooses the events that each remote client gets, and keeps results until their owner has read them."""

import time
from bisect import bisect_left
from collections.abc import Iterable

from engine.protocol import events
from engine.protocol.spaces import Name
from workbench.server.backlog import Backlog, Entries, Entry, ServedRun, name_in
from workbench.server.users import Identity

_BATCH_BYTES = 1 << 20
RESULTS = {
    *(events.RunStarted, events.RunEnded, events.Output, events.Logged, events.Plotted, events.Notice),
    *(events.MessageSent, events.MessageReceived, events.BlobSent, events.BlobReceived),
    *(events.ToolCalled, events.ToolReturned, events.ModuleWanted, events.ModuleRead),
    events.BreakpointLogged,
}


class OwnFeed:
    """Keeps every event of a client's own runs, with no gap, for `run --connect` and `Engine.connect`."""

    def __init__(self, backlog: Backlog, connection: int) -> None:
        self.entries = Entries()
        self._backlog, self._connection = backlog, connection
        # For each run and pass, this counts the tokens that have yet to run.
        self._passes: dict[int | None, dict[int, int]] = {}
        self._commands: set[int | None] = set()
        self._ran_last = False  # The latest batch had one of this client's passes.
        for event in backlog.snapshot.events():
            if not isinstance(event, events.ResourcesChanged | events.StoreChanged):
                self.entries.add(Entry.of(event))

    def take(self, event: events.Event, entry: Entry) -> None:
        if entry.run and entry.run.connection == self._connection:
            entry.run.top.reader = self.entries
            match event:
                case events.PassSubmitted(reused=False):
                    self._passes.setdefault(event.run, {})[event.pass_id] = len(event.tokens)
                case events.CommandQueued():
                    self._commands.add(event.seq)
                case events.RunEnded():
                    self._passes.pop(event.run, None)
        elif not (entry.scope == "engine" or entry.subject == self._connection or self._is_own_batch(event)):
            return
        self.entries.add(entry)

    def read(self, position: int) -> tuple[list[Entry], int]:
        """Returns the next entries, and the position to read from after them."""
        entries = self.entries.read(position, _BATCH_BYTES)
        return entries, entries[-1].seq + 1 if entries else self._backlog.end

    def _is_own_batch(self, event: events.Event) -> bool:
        """Other clients' batches are left out, because they would pile up while this client is behind."""
        if isinstance(event, events.CommandEnded) and event.cause in self._commands:
            self._commands.remove(event.cause)
            return True
        if isinstance(event, events.StatesChanged):
            return self._ran_last
        if not isinstance(event, events.BatchStarted | events.BatchRan):
            return False
        waiting = self._passes.values()
        own = [(left, key, size) for left in waiting for key, size in event.passes if key in left]
        if isinstance(event, events.BatchStarted):
            return bool(own) or not self._commands.isdisjoint(event.commands)
        for left, key, size in own:
            left[key] -= size
            if left[key] <= 0:
                del left[key]
        self._ran_last = bool(own)
        return self._ran_last


class WindowFeed:
    """Reads the shared backlog for a window. For dropped stretches, it gives landmarks and results."""

    def __init__(self, backlog: Backlog, who: Identity, connection: int) -> None:
        self._backlog, self._who, self._connection, unread = backlog, who, connection, backlog.unread
        self._joined = backlog.end
        # The window also gets runs from before it joined: live ones, and its user's with unread results.
        earlier = [*backlog.live.values(), *(run for run in unread if run.account == who.account)]
        self._earlier = {run.start for run in earlier if who.admin or run.account == who.account}
        self._first = min(self._earlier, default=self._joined)
        # The window has yet to get the ends of these runs. It may need their starts after the backlog has
        # forgotten them.
        self._open = {entry.run for entries in unread.values() for entry in entries.items if entry.run}

    def read(self, position: int) -> tuple[list[Entry], int]:
        """Returns the next entries, and the position to read from after them."""
        if position < (start := max(self._first, self._backlog.start)):
            entries, position = self._bridge(position, start)
        else:
            found = self._backlog.entries.read(position, _BATCH_BYTES)
            entries, position = list(filter(self._sees, found)), found[-1].seq + 1
        for entry in entries:
            if entry.run and entry.kind in (events.RunStarted, events.RunEnded):
                (self._open.add if entry.kind is events.RunStarted else self._open.discard)(entry.run)
        return entries, position

    def _bridge(self, low: int, high: int) -> tuple[list[Entry], int]:
        """Returns a batch of what remains of the dropped events from `low` up to `high`, and its end."""
        backlog, kept = self._backlog, Entries()
        runs = list(filter(self._sees_run, {*backlog.live.values(), *backlog.ended, *self._open}))
        results = [entries for run, entries in backlog.unread.items() if self._sees_run(run)]
        lasting = (event for event in backlog.snapshot.events() if low <= event.seq < high)
        sources: list[Iterable[Entry]] = [
            (Entry.of(event) for event in lasting if not (name := name_in(event)) or self._sees_name(name)),
            *(run.landmarks.values() for run in runs),
            *(entries.read(low, _BATCH_BYTES) for entries in results),
        ]
        found = {entry.seq: entry for source in sources for entry in source if low <= entry.seq < high}
        for seq in sorted(found):
            kept.add(found[seq])
        entries = kept.read(low, _BATCH_BYTES)
        end = high if kept.waiting < _BATCH_BYTES else entries[-1].seq + 1
        if (first := max(low, self._first)) < end:
            lossy = [run for run in runs if first <= run.released_row and run.start < end]
            for run, last in [(None, end - 1), *((run.id, min(run.released_row, end - 1)) for run in lossy)]:
                index = bisect_left(entries, last + 1 if run else first, key=lambda entry: entry.seq)
                near = entries[max(index - 1, 0)].time if entries else time.time()
                gap = events.Gap(first, last, seq=last if run else first, time=near, run=run)
                entries.insert(index, Entry.of(gap))
        return entries, end

    def _sees_run(self, run: ServedRun) -> bool:
        allowed = self._who.admin or run.account == self._who.account
        return allowed and (run.start >= self._joined or run.start in self._earlier)

    def _sees_name(self, name: Name) -> bool:
        return self._who.admin or name.is_open_to(self._who.space)

    def _sees(self, entry: Entry) -> bool:
        if entry.scope in ("engine", "batch") or entry.subject == self._connection:
            return True
        if entry.run and self._sees_run(entry.run):
            return True
        if entry.scope == "account":
            return self._who.admin or entry.subject == self._who.account
        if isinstance(name := entry.subject, Name):
            if entry.scope == "space":
                return self._sees_name(name)
            return self._who.admin or (self._who.account, name) in self._backlog.listeners
        return self._who.admin and not entry.run
