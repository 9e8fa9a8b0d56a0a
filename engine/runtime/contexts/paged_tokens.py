"""Keeps a context's tokens in KV pages. It reuses cached pages, and gives its own up when others need them."""

from array import array
from itertools import islice
from typing import NamedTuple

import numpy as np

from engine.protocol import events
from engine.protocol.values import Priority, WriteId
from engine.resources.page_table import PageTable
from engine.resources.pages import Spans, spans
from engine.resources.patches import NO_PATCHES, Patches, Values
from engine.resources.pool import Shortfall
from engine.resources.prefixes import ROOT
from engine.runtime.contexts.history import History
from engine.runtime.contexts.reuse import Prefix
from engine.runtime.contexts.visibility import Visibility
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run
from engine.runtime.serving.eviction import MOST_GROWTH, Claim
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import LEVELS, PAGE_SIZE, TILE, Ints, Pass, pages_for

MAX_TOKENS = 1 << 20
_ALL = MAX_TOKENS + 1
_LONG_ROOT = b"long"  # Pages with LongRoPE's long factors have keys of their own in the prefix cache.


class Computed(NamedTuple):
    """A snapshot of a sequence. It does not keep its pages allocated."""

    tokens: "array[int]"
    pages: Ints
    indices: Ints | None
    view: Visibility
    plain_end: int
    prefix: Prefix
    filled: int  # The tokens after this many are pending. Only a plain sequence has any.
    history: History
    patches: Patches
    vectors: dict[int, Values]


class PagedTokens:
    """The tokens are *plain* while none has been hidden, steered or adapted. Their pages can then be evicted at any time.

    That makes all tokens pending. The KV of plain tokens before the first patch or vector follows from their ids,
    so those pages can come from the prefix cache.
    """

    def __init__(self, run: Run, model: ServedModel, source: Computed | None) -> None:
        self.id = next(run.engine.ids.contexts)
        self.run = run
        self.model = model
        self.tokens = source.tokens[:] if source else array("i")
        self.priority: Priority = "normal"
        self.last_event: int | None = None
        self.goal = 0  # A generation that is under way may make it this long.
        self.patches = source.patches if source else NO_PATCHES
        # The EMBEDDED tokens have their vectors here, by rising index.
        self._vectors: dict[int, Values] = dict(source.vectors) if source else {}
        self._table = PageTable(model.pool)
        self._prefix = source.prefix.copy() if source else Prefix()
        self._plain_end = source.plain_end if source else _ALL  # The tokens were plain up to this length.
        self._computed = source.filled if source else 0  # The tokens after this many are pending.
        self._evicted = 0  # It had computed so many tokens when it lost its pages.
        self._trial = 0  # So many slots at the table's end hold trial tokens.
        self._aside = False  # It is set on the short-lived copy that `Sequence._copy_aside` makes.
        # Once slots have been dropped, `_indices` gives the token index in each slot, for the tokens before
        # `_indexed`. Every later token has a slot.
        self._indices, self._indexed = source.indices if source else None, self._computed
        self._spans: tuple[WriteId, Spans] | None = None  # This cache holds while that write is the last.
        if source:
            self._table.share(source.pages, self._slots_before(self._computed))
            run.resources.note_holding(model.pool)
            self._note_use()

    @property
    def plain(self) -> bool:
        return self._plain_end == _ALL

    @property
    def _cacheable_end(self) -> int:
        return min(self._plain_end, self.patches.start, next(iter(self._vectors), _ALL))

    @property
    def _is_answering(self) -> bool:
        """A chat's prompts differ only in their last few tokens, so even parts of pages are worth reusing."""
        return False

    @property
    def pages(self) -> Ints:
        return self._table.pages

    def emit(self, event: events.Event, caller: Caller) -> None:
        """Emits an event whose cause is the context's previous event."""
        self.last_event = self.run.events.emit(event, caller, self.last_event)

    def note_pages(self, keep: int, caller: Caller, reusable: int | None = None) -> None:
        if self._aside:
            return
        model, added = self.model, self._table.pages[keep:].tolist()
        event = events.PagesChanged(model.name, self.id, keep, added, model.pool.used, self.run.tape.length)
        event.reusable = reusable
        self.emit(event, caller)

    def mark_tiled(self, start: int, end: int) -> None:
        """Call this for tokens that have just been added together. A long stretch takes the tiled kernel."""
        if end - start >= TILE and self.model.backend.picks_kernel:
            self._prefix.mark_tiled(start, end)

    def standing(self) -> Claim:
        growth = min(max(pages_for(self.goal) - pages_for(len(self.tokens)), 0), MOST_GROWTH)
        return Claim(self.run.id, LEVELS[self.priority], self.id, 0, growth=growth)

    def evict(self) -> None:
        self._evicted = max(self._evicted, self._computed)
        self.emit(events.ContextEvicted(self.id, self._computed, len(self.pages)), Caller())
        self._drop_slots(0, Caller())

    def _offer_end(self) -> None:
        """Offers the last page to the prefix cache although it is not full. Call this only before closing."""
        end, cache = self._computed, self.model.pool.prefixes
        if self.plain and self._is_answering and PAGE_SIZE < end <= self._cacheable_end and end % PAGE_SIZE:
            page = self.pages.item(end // PAGE_SIZE)
            if self._prefix.offer_part(self.tokens, cache, self.run.space, page, end):
                self.note_pages(len(self.pages), Caller(), page)

    def _follow_length(self, caller: Caller) -> None:
        """Starts on other pages when the text's length calls for LongRoPE's other factors.

        The backend would compute the pages again in place, and then back again for each shorter text that shares them.
        """
        root = _LONG_ROOT if 0 < self.model.backend.original_length < len(self.tokens) else ROOT
        if root != self._prefix.root and self.plain:
            self._evicted = max(self._evicted, self._computed)
            self._drop_slots(0, caller)
            self._prefix.root, self._prefix.keys = root, []

    @property
    def _last_write(self) -> WriteId | None:
        """The write in the last slot, as events know it."""
        if self._prefix.reused and (slots := self._table.length):
            last = slots - 1 if self._indices is None else self._slot_indices(self._computed).item(slots - 1)
            return self._prefix.write_of(last) or self._table.last_write
        return self._table.last_write

    def _slots_before(self, index: int) -> int:
        if self._indices is None:
            return index
        if index >= self._indexed:
            return len(self._indices) + index - self._indexed
        return int(self._indices.searchsorted(index))

    def _reindex(self, indices: Ints) -> None:
        self._indices, self._indexed, self._spans = indices, self._computed, None

    def _spans_before(self, work: Pass, after: WriteId | None) -> Spans:
        """Returns the spans of the slots before a pass. Its event needs them once slots were dropped."""
        inputs = work.inputs
        if self._spans and self._spans[0] == after:
            found = self._spans[1]
        else:
            slots = self.model.pool.slots(inputs.pages, inputs.start)
            found = spans(self._prefix.rename(slots, self._slot_indices(self._computed)))
        last = work.id, len(inputs.tokens) - 1
        self._spans = last, found and [*found[:-1], (*last, found[-1][2] + len(inputs.tokens))]
        return found

    def _slot_indices(self, end: int) -> Ints:
        """Returns the token index in each slot, as it will be once the tokens up to `end` are computed."""
        if self._indices is None:
            return np.arange(end, dtype=np.int32)
        return np.concatenate([self._indices, np.arange(self._indexed, end, dtype=np.int32)])

    def _drop_slots(self, length: int, caller: Caller) -> None:
        self._computed, self._trial = min(self._computed, length), 0
        slots = self._slots_before(self._computed)
        if self._indices is not None and self._computed < self._indexed:
            self._reindex(self._indices[:slots])
        self._prefix.cut_slots(self._computed)
        if self._table.truncate(slots):
            self.note_pages(len(self._table.pages), caller)
            if not (slots or self._aside):
                self.model.evictor.contexts.pop(self.id, None)

    def _announce(self, event: events.PassSubmitted, caller: Caller) -> None:
        """Also offers the pages that the pass has filled to the prefix cache."""
        if not self._aside:
            self._note_use()
            if self._evicted > event.position:
                event.again = max(min(self._evicted, self._computed) - event.position, 0)
            if self._computed // PAGE_SIZE > self._prefix.offered and self._indices is None:
                self._offer_pages(event)
        event.moment = self.run.events.note_pass(caller)
        self.run.events.is_awaited |= len(event.tokens) - event.trial > 1
        self.emit(event, caller)

    def _offer_pages(self, event: events.PassSubmitted) -> None:
        if (whole := min(self._computed, self._cacheable_end) // PAGE_SIZE) > self._prefix.offered:
            cache, space = self.model.pool.prefixes, self.run.space
            event.reusable = self._prefix.offer(self.tokens, cache, space, self.pages[:whole])

    def _note_use(self) -> None:
        if self.plain and self._table.length:
            self.model.evictor.contexts[self.id] = self
            self.model.evictor.contexts.move_to_end(self.id)

    def _reusable(self, end: int, must_run: int) -> range:
        """Returns the indices of the pages that the cache may serve."""
        if end - self._computed <= PAGE_SIZE or self._indices is not None or self._aside:
            return range(0)
        return range(
            self._computed // PAGE_SIZE, min(must_run, self._cacheable_end, len(self.tokens)) // PAGE_SIZE
        )

    def _needs(self, end: int, extra: int, must_run: int) -> tuple[Claim, list[int]]:
        """Returns what computing up to `end`, and `extra` trial tokens, would take. It also gives the cache's hits."""
        pool, wanted = self.model.pool, self._reusable(end, must_run)
        hits = self._prefix.find(self.tokens, pool.prefixes, self.run.space, wanted)
        held = [page for page in hits if page not in pool.prefixes.unheld]
        copies = 0 if hits else self._table.shared_end
        if hits:
            count, own = pages_for(end + extra) - wanted.start - len(held), self.pages[: wanted.start]
        else:
            count, own = self._table.lacks(end - self._computed + extra), self.pages[: -1 if copies else None]
        # A generation asks at each new page, so a long context's pages are not made into a list.
        keeps = np.concatenate([own, np.array(held, np.int32)]).data if self.plain else held
        return self.standing()._replace(pages=count, keeps=keeps, copies=copies), hits

    def _make_room(self, end: int, extra: int, must_run: int, caller: Caller) -> None:
        """Takes what it can from the prefix cache, and frees the pages for the rest. It may raise Shortfall.

        The tokens from `must_run` on never come from the cache, since their logits or activations are wanted.
        """
        if not (self._table.lacks(end - self._computed + extra) or self._reusable(end, must_run)):
            return
        while True:  # If a victim held some of the hits, those count as free pages once it is evicted.
            claim, hits = self._needs(end, extra, must_run)
            fits = claim.pages <= self.model.pool.free
            if claim.pages and not self.model.evictor.secure(claim):
                is_evictable = self.plain and not self._aside
                again = (lambda: self._needs(end, extra, must_run)[0]) if is_evictable else None
                raise Shortfall(self.model.pool, claim.pages, again)
            if fits:
                break
        wanted, prefix = self._reusable(end, must_run), self._prefix
        index = wanted.start + len(hits)
        if hits:  # While a part is copied, its source takes one more page.
            takes_part = self._is_answering and claim.pages < self.model.pool.free
            self._reuse(
                wanted.start, hits, *(self._find_part(index, must_run) if takes_part else (0, 0)), caller
            )
        if index < wanted.stop:
            parent, content = prefix.key(self.tokens, index - 1), prefix.content(self.tokens, index)
            offset, reason = self.model.pool.prefixes.explain(self.run.space, parent, content)
            if (position := index * PAGE_SIZE + offset) >= self._computed and (
                hits or not index or reason != "new"
            ):
                self.emit(events.PrefixMissed(self.id, position, reason), caller)

    def _find_part(self, index: int, must_run: int) -> tuple[int, int]:
        """Returns how many tokens a cached page shares with the page of that index, and the cached page."""
        count, prefix = min(min(must_run, self._cacheable_end) - index * PAGE_SIZE, PAGE_SIZE), self._prefix
        parent, content = prefix.key(self.tokens, index - 1), prefix.content(self.tokens, index, count)
        return self.model.pool.prefixes.find_part(self.run.space, parent, content)

    def _reuse(self, keep: int, pages: list[int], count: int, part: int, caller: Caller) -> None:
        """Continues the first `keep` pages with cached ones, and then with a copy of `count` slots of `part`.

        Events show that as a pass of this context.
        """
        start, pass_id = keep * PAGE_SIZE, next(self.run.engine.ids.passes)
        end = start + len(pages) * PAGE_SIZE + count
        self._drop_slots(start, caller)
        tokens, after = self.tokens[start:end].tolist(), self._last_write
        self._table.reuse([*pages, part] if count else pages, end)
        self.run.resources.note_holding(self.model.pool)
        self.note_pages(keep, caller)
        self._prefix.reused.append((start, end, pass_id))
        self._note_computed(end)
        facts = tokens, start, after, caller.site, start, self.priority
        event = events.PassSubmitted(pass_id, self.model.name, self.id, *facts, reused=True)
        event.tiled = list(self._prefix.tiled_within(start, end))
        self._announce(event, caller)
        if count:
            self._grow(0, caller, borrowed=True)

    def _grow(self, count: int, caller: Caller, borrowed: bool = False) -> None:
        unheld = self.model.pool.prefixes.unheld
        oldest = set(islice(unheld, self._table.lacks(count))) if self._aside else None
        if growth := self._table.grow(count, borrowed):
            if oldest and (taken := oldest.intersection(self.pages[growth.keep :].tolist())):
                self.model.forget(sorted(taken))  # No other event names the pages of an aside.
            self.run.resources.note_holding(self.model.pool)
            self.note_pages(growth.keep, caller)
            if growth.copy:
                self.model.submit(self.model.copying(growth.copy, self.run.id, self.id, self.priority))

    def _note_computed(self, end: int) -> None:
        self._computed = end
