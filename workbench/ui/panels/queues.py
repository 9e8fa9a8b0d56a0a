"""The Queues panel shows what waits in each queue and why, and which passes each batch held."""

from itertools import islice
from typing import NamedTuple, get_args

from engine.protocol.commands import SetPriority
from engine.protocol.values import Priority
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted, duration, label
from workbench.state.traffic.activity import PAGES, BatchRecord, PassRecord, QueueState
from workbench.state.traffic.scheduling import Scheduling, Work
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, run_column, text_column
from workbench.ui.panels.panel import Panel
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.widgets.basic import ElidedLabel, button, choices, column, row, strip
from workbench.ui.widgets.table import Column, Table

_PRIORITIES: tuple[Priority, ...] = get_args(Priority)
_MOST_COMMANDS, _MOST_BATCHES = 8, 500  # shown for one queue; shown in all


class QueueLine(NamedTuple):
    """A queue with its first command, one of its later commands, or a run without a queue."""

    run: RunState
    queue: QueueState | None
    work: Work | None
    state: str
    heads: bool = True

    @property
    def headed(self) -> QueueState | None:
        """The queue, if this is the first of its lines."""
        return self.queue if self.heads else None


def _idle(run: RunState) -> str:
    if run.halted:
        return "paused in the debugger"
    if run.traffic.scheduling.paused:
        return "the engine is paused"
    if PAGES in run.activity.waits and "pages" not in run.awaited:
        return "idle, or waits its turn for pages"
    if waits := run.activity.waits:
        return "blocked: waits for " + " and ".join(waits)
    return "idle" if run.activity.pending else "idle: its own code runs, sleeps or awaits another run"


def entries(runs: list[RunState], scheduling: Scheduling) -> list[QueueLine]:
    found = []
    for run in runs:
        queues = [queue for queue in run.activity.queues.values() if queue.pending or not queue.closed]
        found += [QueueLine(run, None, None, _idle(run))] * (not queues)
        for queue in queues:
            pending = list(islice(queue.pending, _MOST_COMMANDS))
            for index, work in enumerate(pending):
                found.append(QueueLine(run, queue, work, scheduling.reason(work), not index))
            found += [QueueLine(run, queue, None, _idle(run) + "; evicted" * queue.evicted)] * (not pending)
    return found


def _command(entry: QueueLine) -> str:
    work = entry.work
    if not isinstance(work, PassRecord):
        return work.name if work else ""
    size = (f"{work.done:,} of " if 0 < work.done < work.size else "") + counted(work.size, "token")
    return f"{work.name}, {size}" + f", {work.again:,} again" * bool(work.again)


def _inputs(part: tuple[PassRecord, int]) -> str:
    record = part[0]
    return "".join(label(record.branch.pieces[token]) for token in record.trace.event.tokens[:40])


_QUEUE_COLUMNS: list[Column[QueueLine]] = [
    text_column("Queue", "Each context is one", lambda each: each.headed.name if each.headed else "", 11),
    text_column("Priority", "", lambda each: each.headed.priority if each.headed else "", 6),
    Column(
        "Depth",
        f"Its pending commands, of which the first {_MOST_COMMANDS} are listed",
        lambda each: f"{len(each.headed.pending):,}" if each.headed else "",
        4,
        lambda each: each.queue and len(each.queue.pending),
    ),
    text_column("Command", "", _command, 26),
    text_column("State", "Why it waits", lambda each: each.state, 24, grows=True),
]
_BATCH_COLUMNS: list[Column[BatchRecord]] = [
    count_column(
        "Batch", f"The latest {_MOST_BATCHES}, or those up to the selected one", lambda each: each.number
    ),
    count_column("Passes", "", lambda each: each.size),
    count_column("Tokens", "", lambda each: each.tokens),
    count_column(
        "Replayed", "Earlier tokens that ran again, to rebuild recurrent states", lambda each: each.replayed
    ),
    Column(
        "Took",
        "",
        lambda each: duration(each.end - each.start),
        8,
        lambda each: each.end - each.start,
        grows=True,
    ),
]


class QueuesPanel(Panel):
    title = "Queues"
    shows_all_runs = True

    def __init__(self, hub: Hub, link: EngineLink) -> None:
        super().__init__(hub)
        self._link = link
        self._entry: QueueLine | None = None
        self._batch: BatchRecord | None = None
        self._record: PassRecord | None = None
        theme = hub.theme
        runs: Column[QueueLine] = run_column(theme, lambda each: each.run if each.heads else None)
        self.queues = Table(theme, "Queues", [runs, *_QUEUE_COLUMNS])
        self.batches = Table(theme, "Batches", _BATCH_COLUMNS)
        pass_columns: list[Column[tuple[PassRecord, int]]] = [
            run_column(theme, lambda part: part[0].queue.run),
            count_column("Pass", "", lambda part: part[0].id),
            count_column("Tokens", "Of that pass, in this batch", lambda part: part[1]),
            text_column("Inputs", "Of the whole pass", _inputs, 12, grows=True),
        ]
        self.passes = Table(theme, "Passes of the batch", pass_columns)
        self.queues.is_marked = lambda each: bool(self._entry and each[:2] == self._entry[:2])
        self.queues.is_faint = lambda each: each.state.startswith("idle")
        self.batches.is_marked = lambda each: each is self._batch
        self.passes.is_marked = lambda part: part[0] is self._record
        self.priority = choices("The priority of the chosen queue", _PRIORITIES, self._set_priority)
        self.stop_button = button(
            "Stop its run", "", lambda: hub.stop_requested.emit(self._entry.run) if self._entry else None
        )
        self._chosen = ElidedLabel("muted")
        controls, lower = strip(self._chosen, self.priority, self.stop_button), row(self.batches, self.passes)
        controls.setStretch(0, 1)
        lower.setStretch(0, 2)
        lower.setStretch(1, 4)
        self.set_content(layout := column(self.queues, controls, lower))
        layout.setStretch(0, 3)
        layout.setStretch(2, 2)
        self.queues.picked_row.connect(self._pick)
        self.batches.picked_row.connect(
            lambda batch: self._pick_pass(batch.passes[0][0], batch) if batch.passes else None
        )
        self.passes.picked_row.connect(lambda part: self._pick_pass(part[0], self._batch))

    def refresh(self) -> None:
        session = self.hub.shown
        scheduling = session.traffic.scheduling
        if not session.runs:
            self.show_empty(
                "While runs go on, their queues are listed here, with what waits in each and why."
            )
            return
        self.queues.show_rows(rows := entries(list(session.live.values()), scheduling))
        if (record := self.hub.record) is not self._record:
            self._record, self._batch = record, record.batch if record else None
        end = self._batch.end if self._record and self._batch else self.hub.now
        latest = [each for track in scheduling.batches.values() for each in track.until(end, _MOST_BATCHES)]
        latest.sort(key=lambda each: -each.number)
        self._batch = self._batch if self._record else next(iter(latest), None)
        self.batches.leave_out(*["Replayed"] * (not session.traffic.tally.replayed))
        self.batches.show_rows(latest)
        self.passes.show_rows(self._batch.passes if self._batch else [])
        entry = self._entry = next(filter(self.queues.is_marked, rows), None)
        self.priority.setEnabled(bool(entry and entry.queue and entry.run.controllable))
        self.stop_button.setEnabled(bool(entry and entry.run.controllable))
        if entry and entry.queue and not self.priority.view().isVisible():
            self.priority.setCurrentText(entry.queue.priority)
        chosen = entry and f"#{entry.run.number}" + (f", {entry.queue.name}" if entry.queue else "")
        hint = "Select a queue to change its priority." if rows else "No run is going on."
        self._chosen.setText(chosen or hint)
        pending = sum(run.activity.pending for run in session.live.values())
        self.show_content(f"{counted(len(session.live), 'run')} · {counted(pending, 'command')} pending")

    def _pick(self, entry: QueueLine) -> None:
        self._entry = entry
        self.hub.select(entry.run)

    def _pick_pass(self, record: PassRecord, batch: BatchRecord | None) -> None:
        self._record, self._batch = record, batch
        self.hub.select_evidence(record.queue.run, record)

    def _set_priority(self) -> None:
        if (entry := self._entry) and entry.queue:
            priority = _PRIORITIES[self.priority.currentIndex()]
            self._link.command(SetPriority(entry.run.id, entry.queue.id, priority))
