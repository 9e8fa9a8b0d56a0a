"""Records one run's queues, passes and waits over time."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from engine.protocol import events
from engine.protocol.values import Priority, Site
from workbench.state.run_info import RunInfo
from workbench.state.tokens.branches import Branch, Token, Trace
from workbench.state.tokens.token_tree import TokenTree
from workbench.state.traffic.calls import ToolCallRecord
from workbench.state.traffic.intervals import Intervals

_STEPS_PER_DOUBLING = 16  # This is the resolution of the histogram of times between tokens.

_STARVED_SECONDS = 1.0

# These are some of the things that a run can wait for.
PAUSED, MODULE, PAGES = "the debugger", "a module", "free pages"


def waiting_for(what: str) -> str:
    return "paused" if what == PAUSED else f"waits for {what}"


@dataclass(eq=False, repr=False)
class QueueState:
    """A queue. A context of the SDK is one too, and then has its `branch`."""

    run: "ActiveRun"
    id: int
    name: str
    model: str
    branch: Branch | None
    priority: Priority = "normal"
    pages: tuple[int, ...] = ()
    pending: "dict[PassRecord | CommandRecord, None]" = field(default_factory=dict)
    closed: bool = False
    evicted: bool = False  # It is set from an eviction until the queue's next pass.
    count: int = 0  # This counts the queue's passes.
    first: "PassRecord | None" = None
    last: "PassRecord | None" = None


@dataclass(eq=False, slots=True, repr=False)
class CommandRecord:
    """A queued command other than a pass."""

    queue: QueueState
    name: str
    priority: Priority
    submitted: float


@dataclass(eq=False, slots=True, repr=False)
class PassRecord:
    """`token` is the token that was picked from the pass's logits, or else the pass's last input."""

    id: int
    index: int
    branch: Branch
    size: int
    cached: int
    site: Site | None
    submitted: float
    token: Token | None
    trace: Trace
    queue: QueueState
    priority: Priority
    pages: tuple[int, ...] = ()
    needs: "tuple[PassRecord, ...]" = ()  # It reads the results of these passes, which had not yet run.
    done: int = 0
    batch: "BatchRecord | None" = None  # This is the last batch that the pass ran in.
    waited: float | None = None
    seconds: float = 0.0
    replayed: int = 0  # Its batches have replayed so many tokens, for this pass or for others.

    @property
    def name(self) -> str:
        return f"pass {self.id}"

    @property
    def reused(self) -> bool:
        """Whether its KV came from the prefix cache. Such a pass is never pending, and is in no batch."""
        return self.trace.event.reused

    @property
    def again(self) -> int:
        """The number of inputs that it computes again, because its context was evicted."""
        return 0 if self.reused else self.trace.event.again


class BatchRecord(NamedTuple):
    number: int
    model: str
    start: float
    end: float
    passes: list[tuple[PassRecord, int]]  # Each pass comes with its number of tokens in this batch.
    size: int  # This counts all its passes, including those of runs that this client does not know.
    tokens: int
    replayed: int  # A hybrid model ran so many earlier tokens again, to rebuild recurrent states.


class Span(NamedTuple):
    name: str
    site: Site | None


class Eviction(NamedTuple):
    event: events.ContextEvicted
    name: str  # It names the context.


class Tally:
    """Exact counts for one run, or for all runs."""

    def __init__(self) -> None:
        self.picked = self.computed = self.saved = self.passes = self.batch_mates = 0
        self.reused = self.again = 0  # These tokens are a part of `saved`, and a part of `computed`.
        self.batch_tokens = self.replayed = 0  # These count whole batches, with other runs' passes.
        self.first_pick = self.last_pick = 0.0
        self.firsts: list[float] = []  # These are the runs' times to their first token.
        self._gaps: Counter[int] = Counter()

    def note_pick(self, time: float, gap: float | None) -> None:
        self.picked += 1
        self.first_pick, self.last_pick = self.first_pick or time, time
        if gap:
            self._gaps[round(_STEPS_PER_DOUBLING * math.log2(max(gap, 1e-6)))] += 1

    @property
    def rate(self) -> float | None:
        seconds = self.last_pick - self.first_pick
        return (self.picked - 1) / seconds if seconds > 0 else None

    def gap(self, share: float) -> float | None:
        """Returns a quantile of the time between a context's tokens, accurate to about 2%."""
        left = share * self._gaps.total()
        for step in sorted(self._gaps):
            if (left := left - self._gaps[step]) <= 0:
                return float(2 ** (step / _STEPS_PER_DOUBLING))
        return None


class RunActivity:
    def __init__(self) -> None:
        self.queues: dict[int, QueueState] = {}
        self.bare_queues: list[QueueState] = []  # These queues are not contexts.
        self.queued: Intervals[PassRecord] = Intervals()
        self.running: Intervals[PassRecord] = Intervals()
        self.recomputing: Intervals[PassRecord] = Intervals()  # These intervals are in `running` too.
        self.evictions: Intervals[Eviction] = Intervals()
        self.page_waits: Intervals[str] = Intervals()  # Only some of the run's tasks may have waited.
        self.evicted_pages = 0
        self.worked = 0.0  # The run last submitted or ran a pass at this time.
        self.lacked = 0.0  # The run last began to wait for pages at this time.
        self.dependent: Intervals[PassRecord] = Intervals()  # These passes waited for another queue.
        self.guest: Intervals[None] = Intervals()
        self.spans: Intervals[Span] = Intervals()
        self.pauses: Intervals[str] = Intervals()
        self.calls: Intervals[ToolCallRecord] = Intervals()
        self.open_calls: dict[int, ToolCallRecord] = {}
        self.answered = 0.0  # The launcher last gave the run a result or a module at this time.
        self.open_spans: dict[int, tuple[float, Span]] = {}
        self.waits: dict[str, float] = {}  # This maps what it awaits, such as "a message", to the start time.
        self.resumed = 0.0  # The run, or the whole engine, last resumed at this time.
        self.pending = 0
        self.unread = 0  # This counts the texts and blobs in the run's mailbox.
        self.posted = False  # One has reached that mailbox.
        self.pages = self.most_pages = 0
        self.tally = Tally()

    def wait(self, what: str, waiting: bool, time: float) -> None:
        if waiting:
            self.waits.setdefault(what, time)
            self.lacked = time if what == PAGES else self.lacked
        elif what in self.waits:
            (self.page_waits if what == PAGES else self.pauses).add(self.waits.pop(what), time, what)
            self.resumed = time if what == PAUSED else self.resumed

    def is_starved(self, now: float) -> bool:
        """Returns whether the run waits for pages, and none of its tasks gets on meanwhile."""
        return PAGES in self.waits and not self.pending and self.worked < now - _STARVED_SECONDS

    def call(self, event: events.ToolCalled) -> ToolCallRecord:
        self.open_calls[event.call] = call = ToolCallRecord(event)
        self.wait(call.awaited, True, event.time)
        return call

    def end_call(self, number: int, answer: str, time: float) -> None:
        call = self.open_calls.pop(number)
        call.answer, self.answered = answer, time
        self.calls.add(call.event.time, time, call)
        self.wait(call.awaited, any(each.awaited == call.awaited for each in self.open_calls.values()), time)

    def end_import(self, time: float) -> None:
        if MODULE in self.waits:
            self.wait(MODULE, False, time)
            self.answered = time

    def end(self, time: float) -> None:
        for number in list(self.open_calls):
            self.end_call(number, "The run ended before it returned.", time)
        for what in list(self.waits):
            self.wait(what, False, time)
        for start, span in self.open_spans.values():
            self.spans.add(start, time, span)
        self.open_spans.clear()
        self.unread = 0


class ActiveRun(RunInfo):
    """A run as the traffic sees it."""

    def __init__(
        self,
        number: int,
        started: events.RunStarted,
        parent: Self | None,
        recording: Path | None,
        tree: TokenTree,
    ) -> None:
        super().__init__(number, started, parent, recording)
        self.tree, self.activity = tree, RunActivity()
        self.passes: list[PassRecord] = []
        self.blobs_sent = 0
        self.awaited: set[str] = set()  # It holds "message", "blob", "reader", or a kind of resource.

    def note_wait(self, what: str, waiting: bool) -> None:
        (self.awaited.add if waiting else self.awaited.discard)(what)
        if self.status in ("running", "waiting"):
            self.status = "waiting" if self.awaited else "running"

    def note_work(self, time: float) -> None:
        self.activity.worked = time
        if "pages" in self.awaited:
            self.note_wait("pages", False)

    def find_pass(self, pass_id: int | None) -> PassRecord | None:
        index = bisect_left(self.passes, pass_id or 0, key=lambda record: record.id)
        return next((record for record in self.passes[index : index + 1] if record.id == pass_id), None)
