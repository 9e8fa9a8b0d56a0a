"""Follows passes and other commands from their queues into batches, and says why each waits."""

from typing import get_args

from engine.protocol import events
from engine.protocol.values import Priority
from workbench.state.traffic.activity import ActiveRun, BatchRecord, CommandRecord, PassRecord, QueueState
from workbench.state.traffic.intervals import Intervals

Work = PassRecord | CommandRecord
_LEVELS = get_args(Priority)


class Scheduling:
    def __init__(self) -> None:
        self.batches: dict[str, Intervals[BatchRecord]] = {}
        self.in_flight: dict[str, tuple[float, list[Work]]] = {}  # Each model's batch has its start and work.
        self.passes: dict[int, PassRecord] = {}  # These passes have not ended yet.
        self.paused = False  # It is set while the whole engine is paused.
        self._commands: dict[int | None, CommandRecord] = {}

    def forget_engine(self) -> None:
        pending: list[Work] = [*self.passes.values(), *self._commands.values()]
        for work in pending:
            self._end(work)
        for table in (self.passes, self._commands, self.in_flight):
            table.clear()
        self.paused = False

    def forget_runs(self, runs: set[ActiveRun]) -> None:
        """Drops the work of these runs. The batches that it ran in stay, and keep their sizes."""
        self.passes = {key: each for key, each in self.passes.items() if each.queue.run not in runs}
        self._commands = {key: each for key, each in self._commands.items() if each.queue.run not in runs}
        low = min(run.started for run in runs)
        # A pass can run after its run has ended, if another run needs it.
        high = max((each.batch.end for run in runs for each in run.passes if each.batch), default=low)
        for track in self.batches.values():
            for index in track.within(low, high)[0]:
                parts = track.items[index].passes
                parts[:] = [part for part in parts if part[0].queue.run not in runs]

    def submit(self, record: PassRecord) -> None:
        trace = record.trace
        writes = (*(last for last, _ in trace.spans), *trace.vectors)
        needs = (self.passes.get(write.trace.event.pass_id) for write in writes if write)
        record.needs = tuple(dict.fromkeys(filter(None, needs)))
        self.passes[record.id] = record
        self._begin(record)

    def queue(self, event: events.CommandQueued, queue: QueueState) -> None:
        self._commands[event.seq] = command = CommandRecord(queue, event.name, event.priority, event.time)
        self._begin(command)

    def end_command(self, event: events.CommandEnded) -> None:
        if command := self._commands.pop(event.cause, None):
            self._end(command)

    def start(self, event: events.BatchStarted) -> None:
        passes = (self.passes.get(number) for number, _ in event.passes)
        work = [*passes, *map(self._commands.get, event.commands)]
        self.in_flight[event.model] = event.time, [each for each in work if each]

    def ran(self, event: events.BatchRan) -> BatchRecord:
        self.in_flight.pop(event.model, None)
        parts = [(self.passes[number], size) for number, size in event.passes if number in self.passes]
        start, tokens = event.time - event.seconds, sum(size for _, size in event.passes)
        batch = BatchRecord(
            event.batch, event.model, start, event.time, parts, len(event.passes), tokens, event.replayed
        )
        self.batches.setdefault(event.model, Intervals()).add(start, event.time, batch)
        for record, size in parts:
            activity = record.queue.run.activity
            since = record.batch.end if record.batch else record.submitted
            if start > since:
                activity.queued.add(since, start, record, record.queue.id)
            activity.running.add(start, event.time, record, record.queue.id)
            if record.done < record.again or event.replayed:
                activity.recomputing.add(start, event.time, record, record.queue.id)
            if record.waited is None:
                record.waited = max(start - since, 0)
                if any(need.queue is not record.queue for need in record.needs):
                    activity.dependent.add(since, start, record)
            record.done += size
            record.seconds += event.seconds
            record.replayed += event.replayed
            record.batch = batch
            if record.done >= record.size:
                self._end(self.passes.pop(record.id))
        return batch

    def abandon(self, run: ActiveRun) -> list[PassRecord]:
        """Ends a run's pending work. Returns the passes that are dropped, unless other runs need them."""
        dropped = []
        for queue in run.activity.queues.values():
            for work in list(queue.pending):
                self._end(work)
                if isinstance(work, PassRecord) and not self.is_running(work):
                    self.passes.pop(work.id, None)
                    dropped.append(work)
        return dropped

    def is_running(self, work: Work) -> bool:
        return work in self.in_flight.get(work.queue.model, (0, ()))[1]

    def reason(self, work: Work) -> str:
        """Returns why the work has not ended yet."""
        if self.is_running(work):
            return "running"
        if self.paused:
            return "the engine is paused"
        ahead = next(iter(work.queue.pending), work)
        for earlier in (*(work.needs if isinstance(work, PassRecord) else ()), ahead):
            if earlier is not work and earlier in earlier.queue.pending:
                other = f" of #{earlier.queue.run.number}" * (earlier.queue.run is not work.queue.run)
                return f"waits for {earlier.name}{other}"
        _, batch = self.in_flight.get(work.queue.model, (0, []))
        flying = [each for each in batch if each in each.queue.pending]
        top = max(flying, key=lambda each: _LEVELS.index(each.priority), default=work)
        if _LEVELS.index(top.priority) > _LEVELS.index(work.priority):
            return f"waits for higher priority: {top.name} of #{top.queue.run.number}"
        return "waits for the batch in flight" if flying else "about to run"

    @staticmethod
    def _begin(work: Work) -> None:
        work.queue.pending[work] = None
        work.queue.priority = work.priority
        work.queue.run.activity.pending += 1

    @staticmethod
    def _end(work: Work) -> None:
        if work in work.queue.pending:
            del work.queue.pending[work]
            work.queue.run.activity.pending -= 1
