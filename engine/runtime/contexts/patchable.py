"""Reads and patches the activations of a sequence. Both compute earlier tokens again, under their own views."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from engine.protocol import events
from engine.resources.patches import Patches
from engine.resources.pool import Shortfall
from engine.runtime.contexts.pass_builder import NO_TRIAL, conditions
from engine.runtime.contexts.sequence import Sequence
from engine.runtime.contexts.visibility import Visibility
from engine.runtime.reporting.run_events import Caller
from engine.scheduler.work import LogitRow, Read


class Attended(NamedTuple):
    row: LogitRow
    read: Read
    state: object  # The read holds while the sequence is in this state.


class PatchableSequence(Sequence):
    """Every computed token has the KV that the present patches give it."""

    _attended: Attended | None = None

    def read(self, first: int, end: int, make: Callable[[], Read], caller: Caller) -> LogitRow:
        """Runs the tokens from `first` up to `end` for a read. Returns a row that is due once the read is whole.

        It calls `make` once the pages are certain.
        """
        self.keep_trial(0, caller)
        self._follow_length(caller)
        if first < self._computed:
            start, views = self._views_from(first, min(end, self._computed))
            # A plain sequence does not wait for room for a copy. It gives up its own slots instead.
            with suppress(*[Shortfall] * self.plain), self._copy_aside() as twin:
                twin._reopen(start, views, caller)
                return twin._run_for(first, end, make, caller)
            self._evicted = max(self._evicted, self._computed)
            self._drop_slots(first, caller)
        return self._run_for(first, end, make, caller)

    def tapped(self, caller: Caller) -> LogitRow:
        """Returns the logits after the last token, with the hidden states in their `outputs`."""
        self._taps = True
        return self.logits(caller)[0]

    def attended(self, caller: Caller) -> Attended:
        """Returns the last token's attention under the current view, in all layers and heads."""
        length = self.checked_length()
        self.keep_trial(0, caller)
        self._follow_length(caller)
        if not (self._attended and self._computed == length and self._attended.state == self._state_now()):
            shapes = self.model.backend.points["pattern"]
            read = Read("pattern", sorted(shapes), [length - 1], shapes[min(shapes)], keys=length)
            (row,) = self._predict(caller, NO_TRIAL, (read,))
            self._attended = Attended(row, read, self._state_now())
        return self._attended

    def set_patches(self, patches: Patches, first: int, caller: Caller) -> None:
        """The patches must be the present ones before position `first`. The tokens from there on become pending."""
        if first < self._computed:
            self._reopen(*self._views_from(first, self._computed), caller)
        self.keep_trial(0, caller)
        self._evicted = min(self._evicted, first)
        self._tell_patches(self.patches, patches, first, caller)
        self.patches = patches

    def cut(self, length: int, caller: Caller) -> None:
        super().cut(length, caller)
        if (patches := self.patches.cut(length)) is not self.patches:
            self.set_patches(patches, length, caller)

    def _tell_patches(self, old: Patches, new: Patches, first: int, caller: Caller) -> None:
        before, after = ({each.name for each in patches} for patches in (old, new))
        if before != after:
            added = self.run.events.definitions.of_patches(each for each in new if each.name not in before)
            changed = events.PatchesChanged(
                self.id, min(first, len(self.tokens)), added, sorted(before - after)
            )
            changed.site, changed.moment = caller.site, self.run.tape.length
            self.emit(changed, caller)

    def _state_now(self) -> object:
        return len(self.tokens), self._table.last_write, conditions(self._view)

    def _views_from(self, first: int, end: int) -> tuple[int, list[tuple[int, Visibility]]]:
        """Returns where to start so as to compute these tokens again, and the views from there up to `end`.

        If one of them saw a token whose slot has been dropped since, the start is the first dropped token.
        """
        views = self._history.views(first, end)
        if self._slots_before(first) < first:
            dropped = np.setdiff1d(np.arange(first, dtype=np.int32), self._slot_indices(self._computed))
            if any(view.visible(dropped).any() for _, view in views):
                return dropped.item(0), self._history.views(dropped.item(0), end)
        return first, views

    def _reopen(self, start: int, views: list[tuple[int, Visibility]], caller: Caller) -> None:
        """Makes the tokens from `start` on pending again."""
        if not self.plain:
            self._past_views[:0] = views
        self._drop_slots(start, caller)

    def _run_for(self, first: int, end: int, make: Callable[[], Read], caller: Caller) -> LogitRow:
        # All of the passes must go through, or none.
        self.model.backend.check_position(end - 1)
        self._make_room(end, 0, first, caller)
        return self._flush(end, caller, (make(),))[0]
