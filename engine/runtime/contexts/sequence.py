"""Gives the logits of a sequence of tokens. Tokens are computed only when logits or a fork need them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Self

import numpy as np

from engine.backend.adapters.adapter import Adapter
from engine.protocol import events
from engine.resources.page_table import PageTable
from engine.resources.patches import Steering
from engine.resources.pool import Exhausted, Pool, Shortfall
from engine.runtime.contexts.history import History
from engine.runtime.contexts.paged_tokens import MAX_TOKENS, Computed
from engine.runtime.contexts.pass_builder import NO_TRIAL, PassBuilder, conditions
from engine.runtime.contexts.visibility import Trial, Visibility
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run
from engine.runtime.serving.eviction import Claim
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import PAGE_SIZE, LogitRow, Mask, Read

MAX_RANGES = 4096


def check_length(length: int) -> None:
    if length > MAX_TOKENS:
        raise ValueError(f"the context would have {length:,} tokens; the limit is {MAX_TOKENS:,}")


class Sequence(PassBuilder):
    """A sequence is also a queue, so its passes take effect in order.

    A token is computed under the view that held when it was added, and it keeps that KV. A prediction is made
    under the current view. If that is another one, the last token runs again *aside*, in a slot that is then
    thrown away. So no read changes a later result.

    A method that needs pages may raise Shortfall, and can then be called again.
    """

    def __init__(self, run: Run, model: ServedModel, source: Computed | None = None) -> None:
        super().__init__(run, model, source)
        self._ahead: deque[tuple[int, LogitRow]] | None = None  # These are foreseen tokens and their logits.
        self._adapter_number: list[int] = []  # It holds at most one item of the adapter pool.

    @property
    def pinned_end(self) -> int:
        """The tokens before this must stay as they are. The last of them is hidden, patched or a vector."""
        hidden = self._view.hidden[-1][1] if self._view.hidden else 0
        return max(hidden, self.patches.end, next(reversed(self._vectors), -1) + 1)

    @property
    def steering(self) -> Steering | None:
        return self._view.steering

    def checked_length(self) -> int:
        if not self.tokens:
            raise ValueError("the context is empty; add a message or fill in some text first")
        return len(self.tokens)

    def held_in(self, pool: Pool) -> list[int]:
        """Returns the items that the engine cannot take back."""
        if pool is self.model.pool:
            return [] if self.plain else list(self._table.pages.tolist())
        return self._adapter_number if pool is self.model.pools["adapters"] else []

    def computed(self, caller: Caller, if_room: bool = False) -> Computed:
        """Returns a snapshot. Pending tokens are submitted first, so they run once for all who share it.

        With `if_room`, a plain sequence does not wait for pages. The prefix cache then does the sharing.
        """
        with suppress(*[Shortfall] * (if_room and self.plain)):
            self._flush(len(self.tokens), caller)
        indices = None if self._indices is None else self._slot_indices(self._computed)
        facts = self._view, self._plain_end, self._prefix.copy(), self._computed
        inputs = self._history.copy(), self.patches, dict(self._vectors)
        return Computed(self.tokens[:], self._table.pages, indices, *facts, *inputs)

    def inherit(self, parent: "Sequence") -> None:
        self.priority, self.last_event, self._taps = parent.priority, parent.last_event, parent._taps
        self._hold_adapter(parent._adapter_number)

    def cut(self, length: int, caller: Caller) -> None:
        self._drop_slots(length, caller)
        del self.tokens[length:]
        while self._vectors and next(reversed(self._vectors)) >= length:
            self._vectors.popitem()
        self._prefix.cut_tokens(length)
        self._evicted = min(self._evicted, length)
        if not self.plain:
            self._plain_end = min(self._plain_end, length)
        self._view = self._view.clipped(length)
        self._limit_past_views(length)

    def release(self) -> None:
        self._drop_slots(0, Caller())
        self._hold_adapter([])
        del self.tokens[:]  # A request for room may still ask what it needs.

    def set_hidden(self, start: int, end: int, hidden: bool, caller: Caller) -> None:
        if not start <= end <= len(self.tokens):
            raise ValueError(f"tokens {start} to {end} are not a range of the context's {len(self.tokens)}")
        if hidden and start < end:
            self.model.require("masks")
        stop = max(min(end, self._computed), start)
        if not hidden and self._slots_before(stop) - self._slots_before(start) < stop - start:
            raise ValueError(f"some of tokens {start} to {end} have been dropped")
        view = self._view.with_range(start, end, hidden)
        if len(view.hidden) > MAX_RANGES:
            raise ValueError(f"a context can have {MAX_RANGES:,} separate hidden ranges")
        changes = self._view.changes_to(view)
        self._change_view(view, caller)
        for low, high in changes:
            self.emit(events.VisibilityChanged(self.id, low, high, hidden), caller)

    def set_adapter(self, number: int | None, seed: int, caller: Caller) -> None:
        adapter = None if number is None else self.model.pools["adapters"].items[number]
        if adapter and not adapter.settings:
            raise ValueError("the adapter has not been initialized")
        self._change_view(self._view._replace(adapter=adapter and (adapter, seed)), caller)
        self._hold_adapter([] if number is None else [number])

    def set_lora(self, name: str, caller: Caller) -> None:
        self._change_view(self._view._replace(adapter=(self.run.resources.lora(self.model, name), 0)), caller)
        self._hold_adapter([])

    def set_steering(self, steering: Steering | None, caller: Caller) -> None:
        self._change_view(self._view._replace(steering=steering), caller)

    def settle(self, adapter: Adapter, caller: Caller) -> None:
        """Submits the pending tokens that use an adapter. Call this before the adapter changes."""
        views = [*self._past_views, (len(self.tokens), self._view)]
        ends = [end for end, view in views if view.adapter and view.adapter[0] is adapter]
        if ends and self._computed < ends[-1]:
            self._flush(ends[-1], caller)

    def compact(self, caller: Caller) -> int:
        """Frees the slots of all hidden tokens. Returns how many fewer pages the sequence holds."""
        self._flush(len(self.tokens), caller)
        kept, before = self._slots_seen(), len(self._table.pages)
        if not kept.all():
            indices = self._slot_indices(self._computed)
            keep, moves = self._table.compact(kept)
            self._reindex(indices[kept])
            if keep < before:
                self.note_pages(keep, caller)
            if moves:
                self.model.submit(self.model.moving(moves, self.run.id, self.id, self.priority))
        return before - len(self._table.pages)

    def drop_hidden(self, caller: Caller) -> int:
        """Frees the full pages whose tokens are all hidden. Returns how many there were."""
        self._flush(len(self.tokens), caller)
        full, kept = self._table.length // PAGE_SIZE, np.ones(len(self._table.pages), bool)
        kept[:full] = self._slots_seen()[: full * PAGE_SIZE].reshape(-1, PAGE_SIZE).any(1)
        indices = self._slot_indices(self._computed)
        if not kept.all():
            self._table.keep(kept)
            self._reindex(indices[kept.repeat(PAGE_SIZE)[: len(indices)]])
            self.note_pages(int(kept.argmin()), caller)
        return len(kept) - len(self._table.pages)

    def logits(self, caller: Caller, trial: Trial = NO_TRIAL) -> list[LogitRow]:
        """Returns the logits after the last token and after each trial token. `keep_trial` ends a trial."""
        length = self.checked_length()
        if trial.tokens and not trial.is_chain:
            self.model.require("masks")
        if self._trial:
            self.keep_trial(0, caller)
        self._follow_length(caller)
        row = self._cached_row() if self._computed == length else None
        return self._with_trial(row, trial, caller) if row else self._predict(caller, trial)

    def step(self, caller: Caller, lasting: bool) -> LogitRow:
        """Returns the logits after the last token. Unless they are `lasting`, they are neither copied nor cached."""
        end = len(self.tokens)
        if self._computed != end - 1 or self._trial or self._past_views or self.model.backend.original_length:
            return self.logits(caller)[0]
        return self._submit_last(caller, lasting)

    def logits_ahead(self, caller: Caller, foresee: Callable[[], list[int]]) -> LogitRow:
        """Returns the logits after the last token. One pass serves while the tokens come as foreseen."""
        ahead = self._ahead
        if ahead and self._computed == len(self.tokens) - 1 and ahead[0][0] == self.tokens[-1]:
            self._trial -= 1
            self._note_computed(len(self.tokens))
            return ahead.popleft()[1]
        if coming := foresee():
            with suppress(Exhausted, ValueError):
                row, *later = self.logits(caller, Trial.chain(coming))
                self._ahead = deque(zip(coming, later, strict=True))
                return row
        return self.logits(caller)[0]

    def keep_trial(self, count: int, caller: Caller) -> None:
        """Keeps the slots of the first `count` trial tokens, which joined the context. Frees the rest."""
        count = min(count, self._trial, len(self.tokens) - self._computed)
        self._trial = 0
        self._note_computed(self._computed + count)
        self._drop_slots(self._computed, caller)

    def _with_trial(self, row: LogitRow, trial: Trial, caller: Caller) -> list[LogitRow]:
        """Returns the last token's `row`, and then the rows of the trial's tokens."""
        return [row, *self._submit(len(self.tokens), caller, trial)] if trial.tokens else [row]

    def _predict(self, caller: Caller, trial: Trial, reads: tuple[Read, ...] = ()) -> list[LogitRow]:
        """Runs the last token under the current view, again if necessary, and then the trial."""
        length = len(self.tokens)
        if not self._reopen_last(caller):
            return self._with_trial(self._run_aside(caller, reads), trial, caller)
        if others := [end for end, view in self._past_views if view.wiring != self._view.wiring]:
            self._flush(others[-1], caller)
        return self._submit(length, caller, trial, reads)

    def _slots_seen(self) -> Mask:
        return self._view.visible(self._slot_indices(self._computed))

    def _reopen_last(self, caller: Caller) -> bool:
        """Makes the last token pending under the current view, unless that would change its KV."""
        length = len(self.tokens)
        if self._computed == length:
            if self.plain:
                self._drop_slots(length - 1, caller)
            return self.plain
        if self._past_views:
            if self._past_views[-1][0] == length and self._past_views[-1][1] != self._view:
                return False
            self._limit_past_views(length - 1)
        return True

    @contextmanager
    def _copy_aside(self) -> Iterator[Self]:
        """Gives a copy whose passes leave this sequence as it is. The copy's pages are given back at once."""
        twin = copy(self)
        twin._aside, twin._table = True, PageTable(self.model.pool)
        twin._prefix, twin._past_views = self._prefix.copy(), self._past_views[:]
        twin._history = History()  # Nobody asks for it.
        twin._table.share(self._table.pages, self._table.length)
        try:
            yield twin
        finally:
            last = twin.pages[-1:].tolist()
            twin._table.truncate(0)
            self.model.pool.postpone(last)
        self.last_event = twin.last_event

    def _run_aside(self, caller: Caller, reads: tuple[Read, ...]) -> LogitRow:
        """Runs the last token under the current view, on a copy of its page."""
        self._flush(length := len(self.tokens), caller)
        try:
            with self._copy_aside() as twin:
                twin._drop_slots(length - 1, caller)
                (row,) = twin._submit(length, caller, NO_TRIAL, reads)
        except Shortfall as error:
            error.claim = self._needs_aside if self.plain else None  # Or the wait would evict this context.
            raise
        if self._slots_before(length - 1) < self._table.length and (write := self._last_write):
            self.model.logits.put(write, row)
        return row

    def _needs_aside(self) -> Claim:
        if self._computed == len(self.tokens):
            return self.standing()._replace(pages=1, keeps=self.pages.tolist())
        claim, _ = self._needs(len(self.tokens), 0, len(self.tokens) - 1)
        return claim._replace(pages=claim.pages + 1)

    def _cached_row(self) -> LogitRow | None:
        if self._slots_before(self._computed - 1) == self._slots_before(self._computed):
            return None  # The last token's slot has been dropped.
        write = self._last_write
        row = self.model.logits.get(write) if write else None
        usable = row and row.conditions == conditions(self._view) and (row.outputs or not self._taps)
        return row if usable else None

    def _change_view(self, view: Visibility, caller: Caller) -> None:
        if len(self._past_views) >= MAX_RANGES // 16:  # Without a limit, they could fill the engine's memory.
            self._flush(len(self.tokens) - 1, caller)
        covered = self._past_views[-1][0] if self._past_views else self._computed
        if view != self._view and len(self.tokens) > covered:
            self._past_views.append((len(self.tokens), self._view))
        if view != self._view and self.plain:
            self._plain_end = len(self.tokens)
            self.model.evictor.contexts.pop(self.id, None)
        self._view, self._ahead = view, None

    def _limit_past_views(self, length: int) -> None:
        starts = [self._computed, *(end for end, _ in self._past_views)]
        pairs = zip(starts, self._past_views, strict=False)
        self._past_views = [(min(end, length), view) for start, (end, view) in pairs if start < length]

    def _hold_adapter(self, numbers: list[int]) -> None:
        pool = self.model.pools["adapters"]
        pool.retain(numbers)
        pool.release(self._adapter_number)
        self._adapter_number = numbers

    def _drop_slots(self, length: int, caller: Caller) -> None:
        self._ahead = None
        super()._drop_slots(length, caller)
        self._history.cut(self._computed)

    def _flush(self, end: int, caller: Caller, reads: tuple[Read, ...] = ()) -> list[LogitRow]:
        """Submits the pending tokens up to `end`, with a new pass wherever adapter or steering changes.

        Returns the rows of the last pass. With `reads`, no token comes from the prefix cache.
        """
        self.keep_trial(0, caller)
        self._follow_length(caller)
        rows = []
        while self._computed < end:
            views, stop = [*self._past_views, (end, self._view)], 0
            for stop_of_view, view in views:
                if view.wiring != views[0][1].wiring:
                    break
                stop = stop_of_view
            rows = self._submit(min(stop, end), caller, NO_TRIAL, reads, reuses=not reads)
        return rows
