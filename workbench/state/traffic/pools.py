"""Tracks one model's pages, with their contents and holders, and its prefix cache, states and exports."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.protocol import events
from engine.protocol.spaces import Name
from engine.protocol.values import ModelInfo, ResourceKind
from workbench.state.tokens.branches import Token
from workbench.state.traffic.activity import ActiveRun, PassRecord, QueueState
from workbench.state.traffic.holdings import Holdings

Holder = QueueState | ActiveRun | str  # A holder is a context, a run with a pointer, or an export's name.

_HISTORY = 24


class Happening(NamedTuple):
    time: float
    what: str
    run: ActiveRun | None
    record: PassRecord | None = None


class ExportState(NamedTuple):
    numbers: list[int]
    run: ActiveRun | None


@dataclass(eq=False, slots=True, repr=False)
class Page:
    number: int
    slots: list[tuple[PassRecord, int] | None]  # Each written slot has its pass and row.
    holders: Counter[Holder] = field(default_factory=Counter)
    history: deque[Happening] = field(default_factory=lambda: deque(maxlen=_HISTORY))
    filled: int = 0

    @property
    def owner(self) -> ActiveRun | None:
        """The run that has held the page for longest."""
        return next(filter(None, map(run_of, self.holders)), None)

    @property
    def exported(self) -> bool:
        return any(isinstance(holder, str) for holder in self.holders)

    @property
    def tokens(self) -> list[Token]:
        written = filter(None, self.slots[: self.filled])
        return [token for record, row in written if (token := record.trace.inputs[row])]


def run_of(holder: Holder) -> ActiveRun | None:
    return holder.run if isinstance(holder, QueueState) else None if isinstance(holder, str) else holder


def is_evictable(holder: Holder) -> bool:
    """Returns whether the engine can take this holder's pages when others need them."""
    return isinstance(holder, QueueState) and holder.branch is not None and holder.branch.plain


class PoolState:
    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.used = 0
        self.pages: dict[int, Page] = {}  # Only pages that have ever been used are here.
        self.cached: set[int] = set()  # These pages are in the prefix cache, whether or not they are held.
        self.states: Counter[int] = Counter()  # This counts the recurrent states that end in each page.
        self.holdings = Holdings()
        self.exports: dict[tuple[ResourceKind, Name], ExportState] = {}
        self.adapters: dict[int, Counter[ActiveRun | str]] = {}
        self.edition = 0

    def page(self, number: int) -> Page:
        if number not in self.pages:
            self.pages[number] = Page(number, [None] * self.info.page_size)
        return self.pages[number]

    @property
    def spare(self) -> int:
        """The number of pages that only the prefix cache keeps. They count as free."""
        unheld = sum(not self.page(number).holders for number in self.cached)
        return min(unheld, self.info.pages - self.used)

    def note_used(self, used: int, time: float) -> None:
        self.used = used
        self.holdings.used.set(time, used)

    def keep_states(self, pages: Iterable[int]) -> None:
        self.states = Counter(pages)
        self.edition += 1

    def count(self, event: events.PagesChanged | events.ResourcesChanged | events.PassSubmitted) -> None:
        """Takes an event of a run that is kept as a summary, whose pages have no known holder or tokens."""
        if isinstance(event, events.PassSubmitted):
            self.cached.update(event.reusable)
        elif isinstance(event, events.PagesChanged) or event.kind == "pages":
            fresh = event.added if isinstance(event, events.PagesChanged) else event.numbers
            if isinstance(event, events.PagesChanged) or event.action == "allocated":
                for page in map(self.page, fresh):
                    self._clear_if_unheld(page)
            self.note_used(event.used, event.time)
        self.edition += 1

    def uncache(self, numbers: Iterable[int], time: float) -> None:
        for number in self.cached.intersection(numbers):
            self.cached.remove(number)
            self.page(number).history.append(Happening(time, "left the prefix cache", None))
        self.edition += 1

    def forget_runs(self, runs: set[ActiveRun]) -> None:
        """Drops the references to these runs, except in the slots of pages that are still held."""
        for run in runs:
            self.holdings.held.pop(run, None)
        for page in self.pages.values():
            page.history = deque((each for each in page.history if each.run not in runs), _HISTORY)
            if not page.holders and any(slot and slot[0].queue.run in runs for slot in page.slots):
                page.slots, page.filled = [None] * len(page.slots), 0
        self.edition += 1

    def set_pages(self, queue: QueueState, keep: int, added: Sequence[int], time: float) -> None:
        """Keeps a context's first `keep` pages, releases the rest, and appends `added`."""
        for number in queue.pages[keep:]:
            self._release(number, queue, time)
        for number in added:
            self._hold(number, queue, time)
        queue.pages = (*queue.pages[:keep], *added)

    def apply(self, event: events.ResourcesChanged, run: ActiveRun | None) -> None:
        kind, action, name = event.kind, event.action, event.name or ""
        key = kind, Name(name, event.space)
        if action in ("exported", "released") and (old := self.exports.pop(key, None)):
            self._change(kind, old.numbers, name, -1, event.time)
        if action == "exported":
            self.exports[key] = ExportState(event.numbers, run)
            self._change(kind, event.numbers, name, 1, event.time)
        elif action == "freed":  # No other event releases borrowed pages.
            for number in event.numbers:
                for holder in list(self.page(number).holders.elements()):
                    self._release(number, holder, event.time)
        elif run and action != "released":
            self._change(kind, event.numbers, run, -1 if action == "deallocated" else 1, event.time)
        if kind == "pages":
            self.note_used(event.used, event.time)
        self.edition += 1

    def write(self, record: PassRecord) -> None:
        if record.trace.event.aside:
            return
        (self._reuse if record.reused else self._fill)(record)
        self.cached.update(record.trace.event.reusable)
        self.edition += 1

    def drop(self, record: PassRecord, time: float) -> None:
        """Uncaches the pages that an ended run's pass has not filled, unless somebody still needs them."""
        unfilled = record.pages[(record.cached + record.done) // self.info.page_size :]
        self.uncache([number for number in unfilled if not self.page(number).holders], time)

    def _reuse(self, record: PassRecord) -> None:
        """Corrects the pages of a prefix hit. The event that handed them out did not tell it from an allocation."""
        size = self.info.page_size
        for first, number in zip(
            range(0, record.size, size), record.pages[record.cached // size :], strict=False
        ):
            page = self.page(number)
            if page.history:
                page.history[-1] = Happening(record.submitted, "reused", record.queue.run, record)
            if not page.filled:
                page.filled = min(size, record.size - first)
                page.slots[: page.filled] = [(record, first + row) for row in range(page.filled)]
            self.cached.add(number)

    def _fill(self, record: PassRecord) -> None:
        size, page = self.info.page_size, None
        end = min(record.cached + record.size, len(record.pages) * size)
        for row, slot in enumerate(range(record.cached, end)):
            if page is None or not slot % size:
                page = self.page(record.pages[slot // size])
                self.cached.discard(page.number)
                last = page.history[-1].record if page.history else None
                if not (last and last.queue is record.queue and not last.reused):
                    page.history.append(Happening(record.submitted, "written", record.queue.run, record))
            page.slots[slot % size] = record, row
            # A context writes only at its end, which a rewind may have moved back.
            page.filled = slot % size + 1 if record.queue.branch else max(page.filled, slot % size + 1)

    def copy(self, source: int, target: int, count: int, run: ActiveRun, time: float) -> None:
        (origin, low), (number, offset) = (divmod(cell, self.info.page_size) for cell in (source, target))
        page = self.page(number)
        self.cached.discard(number)
        page.slots[offset : offset + count] = self.page(origin).slots[low : low + count]
        page.filled = max(page.filled, offset + count)
        page.history.append(Happening(time, f"{count} slots copied from page {origin}", run))
        self.edition += 1

    def _change(
        self, kind: ResourceKind, numbers: list[int], holder: ActiveRun | str, step: int, time: float
    ) -> None:
        for number in numbers:
            if kind == "pages":
                (self._hold if step > 0 else self._release)(number, holder, time)
            elif kind == "adapters":
                holders = self.adapters.setdefault(number, Counter())
                holders[holder] += step
                self.adapters[number] = +holders
                if not self.adapters[number]:
                    del self.adapters[number]

    def _clear_if_unheld(self, page: Page) -> None:
        if not page.holders:
            page.slots, page.filled = [None] * len(page.slots), 0
            self.cached.discard(page.number)

    def _count_for(self, page: Page, run: ActiveRun | None, step: int, time: float) -> None:
        """Counts a page for a run, or for the exports, unless they hold it in another way too."""
        if run not in map(run_of, page.holders):
            self.holdings.add(run, time, step)
            if run:
                run.activity.pages += step
                run.activity.most_pages = max(run.activity.most_pages, run.activity.pages)

    def _hold(self, number: int, holder: Holder, time: float) -> None:
        page, run = self.page(number), run_of(holder)
        self._clear_if_unheld(page)
        self._count_for(page, run, 1, time)
        what = "shared" if page.holders else "allocated"
        what = f"exported as {holder!r}" if isinstance(holder, str) else what
        page.history.append(Happening(time, what, run))
        page.holders[holder] += 1
        self.edition += 1

    def _release(self, number: int, holder: Holder, time: float) -> None:
        page, run = self.page(number), run_of(holder)
        if holder not in page.holders:  # This happens only after a gap.
            return
        page.holders[holder] -= 1
        if not page.holders[holder]:
            del page.holders[holder]
        self._count_for(page, run, -1, time)
        what = "let go" if page.holders else "left to the prefix cache" if number in self.cached else "freed"
        page.history.append(Happening(time, what, run))
        self.edition += 1
