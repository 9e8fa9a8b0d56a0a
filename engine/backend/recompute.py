"""Computes passes again in a separate pool, so that looking into the model takes no pages from runs.

Use it on the model's thread only. The pool keeps the last recipe, so the next one computes only what differs.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import numpy as np

from engine.backend.adapters.adapter import AdapterWeights, Lora
from engine.backend.recompute_plan import Plan
from engine.backend.workspace import Workspace
from engine.scheduler.work import EMBEDDED, PAGE_SIZE, Chunk, Floats, Vector, pages_for

Probe = Literal["attention", "lens"]

_FEWEST_PAGES = 32
_Adapters = Mapping[int, AdapterWeights | Lora]  # The key is an adapter's revision.
_Finding = tuple[list[int], Floats]  # This pairs some inputs' indices with values computed for them.


class Bench:
    def __init__(self, open_workspace: Callable[[int], Workspace]) -> None:
        self._open = open_workspace
        self._space: Workspace | None = None
        self._pages = 0  # The pool has one more page than this, in which `examine` runs its input.
        self._plan: Plan | None = None
        self._done = 0  # The pool holds this many of the plan's inputs.
        self._hidden: dict[int, Vector] = {}

    def close(self) -> None:
        """Frees the pool. The next computation opens a new one."""
        if self._space:
            self._space.decoder.close()
        self._space, self._pages, self._plan = None, 0, None

    def compute(self, plan: Plan, adapters: _Adapters, end: int, wanted: list[int]) -> Iterator[_Finding]:
        """Runs the inputs up to `end`. After each chunk, it yields its `wanted` inputs and their logits."""
        space, sources, rows = self._room_for(plan), set(plan.sources.values()), set(wanted)
        shared = min(plan.shared_with(self._plan), self._done) if self._plan else 0
        first = plan.cut_before(min(wanted, default=plan.count))
        low = plan.cut_before(min(shared, first, *(sources - self._hidden.keys())))
        if low >= end:
            return  # `_plan` stays, because the pool may hold more than this plan and the next may need it.
        self._plan, self._done = plan, low
        self._hidden = {index: vector for index, vector in self._hidden.items() if index < low}
        stops = [first, end]
        if rope := space.decoder.long_rope:  # The inputs before this one keep LongRoPE's short factors.
            stops.append(int((plan.positions >= rope.original).argmax()))
        while low < end:
            high = plan.chunk_end(low, min(stop for stop in stops if stop > low))
            outputs = [index for index in range(low, high) if index in rows or index in sources]
            chunk = self._chunk(plan, low, high)._replace(outputs=tuple(index - low for index in outputs))
            logits = space.decoder.forward([chunk], self._prepare(chunk, plan, adapters, low))
            for row, index in enumerate(outputs):
                if index in sources:
                    self._hidden[index] = Vector(space.decoder.hidden(row))
            self._done = low = high
            kept = [row for row, index in enumerate(outputs) if index in rows]
            yield [outputs[row] for row in kept], logits[kept]

    def examine(self, plan: Plan, adapters: _Adapters, index: int, probe: Probe | None) -> _Finding:
        """Runs a computed input again. Returns the inputs that it sees, and its logits or probed values."""
        assert self._space
        decoder, end = self._space.decoder, plan.cut_after(index)
        chunk = self._chunk(plan, index, index + 1)._replace(outputs=(0,))
        if decoder.states:  # A hybrid model's inputs see no later ones, and their states go by their slots.
            chunk = chunk._replace(again=True)
        else:  # The input runs in the spare page, and sees the keys that it wrote the first time.
            pages = np.array([*range(1, pages_for(end) + 1), self._pages + 1], np.int32)
            start = (len(pages) - 1) * PAGE_SIZE
            chunk = chunk._replace(pages=pages, start=start, mask=plan.mask(index, index + 1, start + 1))
        assert chunk.mask is not None
        seen, slots = chunk.mask[0].nonzero()[0], self._prepare(chunk, plan, adapters, index)
        if probe is None:
            return seen.tolist(), decoder.forward([chunk], slots)[0].copy()
        if probe == "lens":
            return seen.tolist(), decoder.lens(chunk, slots)
        return seen.tolist(), np.ascontiguousarray(decoder.attend(chunk, slots)[..., seen])

    def _chunk(self, plan: Plan, low: int, high: int) -> Chunk:
        pages = np.arange(1, pages_for(high) + 1, dtype=np.int32)
        vectors = None
        if plan.tokens[low] == EMBEDDED:
            vectors = [
                plan.given.get(index) or self._hidden[plan.sources[index]] for index in range(low, high)
            ]
        tokens, positions, mask = plan.tokens[low:high], plan.positions[low:high], plan.mask(low, high, high)
        edits, tiled = plan.edits(low), bool(plan.tiled[low])
        return Chunk(pages, low, tokens, positions, mask, vectors=vectors, edits=edits, tiled=tiled)

    def _prepare(self, chunk: Chunk, plan: Plan, adapters: _Adapters, index: int) -> list[int] | None:
        assert self._space
        adapter = plan.adapter(index)
        return self._space.prepare([chunk], [(adapters[adapter[0]], adapter[1]) if adapter else None])

    def _room_for(self, plan: Plan) -> Workspace:
        needed = pages_for(plan.count)
        if not self._space or needed > self._pages:
            self.close()
            pages = max(needed + needed // 4, _FEWEST_PAGES)
            self._space, self._pages = self._open(pages + 1), pages
        return self._space
