"""Collects the parts of a forward pass from a guest, checks them, and submits the pass."""

import functools
import math
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from engine.backend.adapters.adapter import Adapter, FileAdapter
from engine.protocol.values import Sampler, WriteId
from engine.resources import masks
from engine.resources.memory_allowance import Charge
from engine.resources.pages import Slots, packed, spans
from engine.resources.patches import Applied, Steering, Values, edits_of
from engine.runtime.queues.outputs import OutputRequest, Outputs
from engine.runtime.queues.queue import Queue
from engine.runtime.reporting.run_events import Caller
from engine.runtime.reporting.tracer import Places
from engine.runtime.serving.served_model import Embedding
from engine.scheduler.work import (
    EMBEDDED,
    LEVELS,
    PAGE_SIZE,
    Chunk,
    Floats,
    LogitRow,
    Mask,
    Pass,
    Sight,
    Vector,
    pages_for,
)

MAX_INPUTS = 32_768
MAX_OUTPUTS = 32_768
MAX_TOP_K = 64
DEFAULT_TOP_K = 32
_ENTRY_BYTES = 64  # The engine needs roughly this much for each number of a pass.
_RESULT_BYTES = 4096
_INT = np.dtype(np.int32)


class _Contents(Struct):
    """The parts of a pass that `execute` consumes."""

    charge: Charge
    tokens: list[int] = []
    positions: list[int] = []
    embedded: dict[int, Embedding] = {}  # The key is the input's index.
    given: dict[int, Values] = {}  # These inputs are vectors of the guest's.
    pages: list[int] = []  # These are the guest's pointers.
    mask: list[list[int]] = []
    allowed: list[int] = []
    requests: list[OutputRequest] = []
    hidden: list[tuple[int, Embedding]] = []
    outputs: set[int] = set()  # These inputs have a request or an embedding.


@functools.lru_cache(256)
def sampler_of(temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Sampler:
    """Returns a sampler. A value outside its range is clamped."""
    for name, value in (("temperature", temperature), ("top-p", top_p), ("min-p", min_p)):
        if not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, not {value}")
    # Guests send single precision. Seven digits give back the 0.95 that they wrote.
    temperature, top_p, min_p = (float(f"{max(value, 0):.7g}") for value in (temperature, top_p, min_p))
    return Sampler(temperature, top_k, min(top_p, 1), min(min_p, 1))


class ForwardPass:
    """Each method raises ValueError for the mistakes that it can detect. `execute` checks the rest."""

    def __init__(self, queue: Queue, by_position: bool = False) -> None:
        self.queue = queue
        self._priority = queue.priority
        self._by_position = by_position
        self._last_length = 0
        self._adapter: Adapter | FileAdapter | None = None
        self._seed = 0
        self.steering: Steering | None = None
        self.patches: list[Applied] = []
        self._contents = _Contents(Charge(queue.run.allowance))

    def add_tokens(self, tokens: list[int], positions: list[int]) -> None:
        self.queue.model.backend.check_tokens(tokens)
        self._add_inputs(tokens, positions)

    def add_embeddings(self, pointers: list[int], positions: list[int]) -> None:
        embeddings, first = self._embeddings(pointers), len(self._contents.tokens)
        self._add_inputs([EMBEDDED] * len(pointers), positions)
        self._contents.embedded.update(enumerate(embeddings, first))

    def add_vectors(self, vectors: Iterable[Floats], positions: list[int]) -> None:
        self.queue.model.require("embeddings")
        run, first = self.queue.run, len(self._contents.tokens)
        given = [run.events.definitions.hold(each, run.allowance) for each in vectors]
        self._add_inputs([EMBEDDED] * len(given), positions)
        self._contents.given.update(enumerate(given, first))

    def set_pages(self, pointers: list[int], last_length: int) -> None:
        self.queue.pages.pointers.resolve(pointers)
        self._charge(len(pointers))
        self._contents.pages, self._last_length = pointers, last_length

    def set_mask(self, rows: list[list[int]]) -> None:
        self._charge(len(rows) + sum(map(len, rows)))
        self._contents.mask = rows

    def set_allowed(self, runs: list[int]) -> None:
        self._charge(len(runs))
        self._contents.allowed = runs

    def set_adapter(self, pointer: int) -> None:
        (self._adapter,) = self.queue.holdings("adapters").items([pointer])

    def set_lora(self, name: str) -> None:
        self._adapter, self._seed = self.queue.run.resources.lora(self.queue.model, name), 0

    def set_seed(self, seed: int) -> None:
        if self._adapter is None:
            raise ValueError("the pass has no adapter yet; set one before its seed")
        self._seed = seed

    def want_tokens(self, indices: list[int], sampler: Sampler) -> None:
        self._request(indices, sampler, None)

    def want_distributions(self, indices: list[int], temperature: float, top_k: int | None) -> None:
        count = DEFAULT_TOP_K if top_k is None else min(top_k, MAX_TOP_K)
        self._request(indices, sampler_of(temperature), count)

    def want_embeddings(self, pointers: list[int], indices: list[int]) -> None:
        if len(pointers) != len(indices):
            raise ValueError(f"there are {len(pointers)} embeddings for {len(indices)} indices")
        embeddings = self._embeddings(pointers)
        self._add_outputs(indices)
        self._contents.hidden += zip(indices, embeddings, strict=True)

    def execute(self, caller: Caller = Caller()) -> Outputs:  # noqa: B008
        """Submits the pass, and empties it except for its adapter, seed, edits and last page's length.

        A pass without pages borrows some, so this may raise Shortfall. Nothing has changed then.
        """
        queue, contents = self.queue, self._contents
        outputs = self._check()
        if not (count := len(contents.tokens)):
            return Outputs(queue, [], contents.charge)
        allowed = self._allowed() if contents.allowed else None
        pages, start = self._cache() if contents.pages else (queue.pages.take(pages_for(count)), 0)
        try:
            inputs = self._inputs(pages, start, outputs)
            names = self._define() if self.steering or self.patches or contents.given else None
            queue.model.before_bare_write(pages[start // PAGE_SIZE :])
            if after := self._step(inputs, pages):
                work = self._submit(inputs, pages, None, None)
                places, plain = queue.tracer.follow_step(work, after, self._priority, caller), True
            else:
                work, places, plain = self._submit_any(inputs, pages, caller)
        finally:
            if not contents.pages:
                queue.model.pool.release(pages)  # The pass has pinned them, so they are freed when it ends.
        if plain:
            queue.model.pool.note_plain(pages, start + count)
        self._contents = _Contents(Charge(queue.run.allowance))
        work.on_end.append(lambda: contents.charge)  # This keeps the run paying until the pass ends.
        event = places.event  # It has not been sent yet, so it can still be completed.
        event.lane, event.pages = queue.id, queue.change_pages(pages)
        if names:
            event.steering, event.patches, event.given = names
        result = Outputs(queue, contents.requests, contents.charge)
        result.read(work.rows, allowed, places)
        return result

    def _define(self) -> tuple[int | None, list[int], list[tuple[int, int]]]:
        """Returns the names of the steering, the patches and the given vectors, which clients then know."""
        define = self.queue.run.events.definitions
        steering = define.of_steering(self.steering) if self.steering else None
        patches = define.of_patches(self.patches)
        return steering, patches, [(at, define.of_values(each)) for at, each in self._contents.given.items()]

    def _submit_any(self, inputs: Chunk, pages: list[int], caller: Caller) -> tuple[Pass, Places, bool]:
        """Submits a pass that is no decode step. The last result says whether it leaves its pages plain."""
        queue, start = self.queue, inputs.start
        slots = queue.model.pool.slots(inputs.pages, start + len(inputs.tokens))
        slots["position"][start:], slots["visible"][start:] = inputs.positions, True
        sight, cuts = self._sight(slots, start)
        if queue.model.backend.states:
            self._check_continues(inputs, slots, sight)
        follows = masks.predecessors(sight, slots["position"], start) if sight else None
        work = self._submit(inputs, pages, sight, cuts)
        if not self._contents.pages:
            queue.pages.note("allocated", pages)
        places = queue.tracer.follow(work, slots, follows, self._priority, caller)
        return work, places, not (sight or spans(slots[:start]))

    def _charge(self, entries: int) -> None:
        self._contents.charge.add(entries * _ENTRY_BYTES)

    def _embeddings(self, pointers: list[int]) -> list[Embedding]:
        self.queue.model.require("embeddings")
        return self.queue.holdings("embeddings").items(pointers)

    def _add_inputs(self, tokens: list[int], positions: list[int]) -> None:
        contents = self._contents
        if len(tokens) != len(positions):
            raise ValueError(f"there are {len(positions)} positions for {len(tokens)} inputs")
        if (total := len(contents.tokens) + len(tokens)) > MAX_INPUTS:
            raise ValueError(f"the pass would have {total:,} inputs; the limit is {MAX_INPUTS:,}")
        self.queue.model.backend.check_position(max(positions) if positions else 0)
        self._charge(len(tokens))
        contents.tokens += tokens
        contents.positions += positions

    def _add_outputs(self, indices: list[int]) -> None:
        contents = self._contents
        if (total := len(contents.requests) + len(contents.hidden) + len(indices)) > MAX_OUTPUTS:
            raise ValueError(f"the pass would have {total:,} outputs; the limit is {MAX_OUTPUTS:,}")
        contents.charge.add(len(indices) * _RESULT_BYTES)
        contents.outputs.update(indices)

    def _request(self, indices: list[int], sampler: Sampler, top_k: int | None) -> None:
        self._add_outputs(indices)
        for index in indices:
            self._contents.requests.append((index, sampler, top_k))

    def _check(self) -> tuple[int, ...]:
        """Checks the pass. Returns the indices of the inputs that have outputs."""
        contents, count = self._contents, len(self._contents.tokens)
        outputs = tuple(sorted(contents.outputs))
        if outputs and outputs[-1] >= count:
            raise ValueError(f"output index {outputs[-1]} is past the pass's {count} inputs")
        if len(contents.mask) not in (0, count):
            raise ValueError(f"the mask has {len(contents.mask)} rows for {count} inputs")
        for index, embedding in contents.embedded.items():
            if not embedding.vector:
                raise ValueError(f"input {index} is an embedding that no pass has written")
        if isinstance(self._adapter, Adapter) and not self._adapter.settings:
            raise ValueError("the pass's adapter has not been initialized")
        self.queue.check_room()
        return outputs

    def _allowed(self) -> Mask:
        allowed = masks.expand(self._contents.allowed, len(self.queue.model.tokenizer.pieces), True)
        if not allowed.any():
            raise ValueError("the sampling mask forbids every token")
        return allowed

    def _cache(self) -> tuple[list[int], int]:
        """Returns the pass's pages, and how many slots come before its inputs."""
        pages = self.queue.pages.pointers.resolve(self._contents.pages)
        count = len(self._contents.tokens)
        if not 1 <= self._last_length <= PAGE_SIZE:
            raise ValueError(f"the last page's length must be from 1 to {PAGE_SIZE}, not {self._last_length}")
        if (length := (len(pages) - 1) * PAGE_SIZE + self._last_length) < count:
            raise ValueError(f"the pages have {length} slots in use, too few for the pass's {count} inputs")
        if len(set(pages)) < len(pages):
            raise ValueError("the pass lists one page twice")
        return pages, length - count

    def _inputs(self, pages: list[int], start: int, outputs: tuple[int, ...]) -> Chunk:
        contents, model = self._contents, self.queue.model
        tokens, positions = np.array(contents.tokens, _INT), np.array(contents.positions, _INT)
        vectors = self._vectors() if contents.embedded or contents.given else None
        adapter = (self._adapter, self._seed) if self._adapter else None
        inputs = Chunk(np.array(pages, _INT), start, tokens, positions, None, outputs, vectors, adapter)
        if self.steering or self.patches:
            patches = edits_of(self.patches, sorted(set(contents.positions))) if self.patches else ()
            inputs = inputs._replace(edits=(self.steering.edits if self.steering else ()) + patches)
        model.backend.check(inputs)
        if model.backend.states and contents.positions != list(range(start, start + len(tokens))):
            model.require("positions")
        return inputs

    def _vectors(self) -> list[Vector | None]:
        contents = self._contents
        found = {index: embedding.vector for index, embedding in contents.embedded.items()}
        found |= {index: Vector(np.frombuffer(each.data, "<f4")) for index, each in contents.given.items()}
        return list(map(found.get, range(len(contents.tokens))))

    def _step(self, inputs: Chunk, pages: list[int]) -> WriteId | None:
        """Returns the preceding write if this is a decode step: one causal input on plain pages."""
        pool, start, mask = self.queue.model.pool, inputs.start, self._contents.mask
        if len(inputs.tokens) > 1 or self._by_position or (mask and not (mask[0] and mask[0][0] > start)):
            return None
        if not pool.is_plain(pages, start) or pool.write_at(inputs.pages, start)[0]:
            return None
        after = pool.write_at(inputs.pages, start - 1)
        return after if self.queue.tracer.knows(after) else None

    def _check_continues(self, inputs: Chunk, slots: Slots, sight: Sight | None) -> None:
        """Refuses a pass that does not simply go on from its pages, as recurrent layers need."""
        model, before = self.queue.model, slots[: inputs.start]
        # A context may have joined equal pages from the prefix cache, which its export then holds.
        joined = np.isin(inputs.pages, list(model.pool.of_exported_contexts)).repeat(PAGE_SIZE)[
            1 : inputs.start
        ]
        linked = joined | (before["before"][1:] == packed(before[:-1]))
        if not (
            linked.all() and before["pass_id"].all() and (before["position"] == range(len(before))).all()
        ):
            model.require("splicing")
        if sight:
            model.require("masks")

    def _sight(self, slots: Slots, start: int) -> tuple[Sight | None, list[int] | None]:
        written = slots["pass_id"] > 0  # Any other slot may hold what the page's last owner left.
        written[start:] = True
        if self._by_position:
            return masks.by_position(slots["position"], start, written & slots["visible"])
        return masks.by_runs(self._contents.mask, start, written), None

    def _submit(self, inputs: Chunk, pages: list[int], sight: Sight | None, cuts: list[int] | None) -> Pass:
        queue, contents = self.queue, self._contents
        pass_id = next(queue.run.engine.ids.passes)
        rows = [LogitRow(pass_id, index, lasting=False) for index in inputs.outputs]
        tiled = ((0, len(inputs.tokens)),) if inputs.is_tiled else ()
        level = LEVELS[self._priority]
        work = Pass(
            pass_id, inputs, rows, sight, cuts, tiled, owner=queue.run.id, queue=queue.id, priority=level
        )
        if contents.embedded or self._adapter:
            work.reads = [*contents.embedded.values(), *filter(None, [self._adapter])]
        if contents.hidden:
            work.writes = [embedding for _, embedding in contents.hidden]
            row_of = dict(zip(inputs.outputs, rows, strict=True))
            for index, embedding in contents.hidden:
                row = row_of[index]
                row.hidden = embedding.vector = row.hidden or Vector(write=(pass_id, index))
        queue.submit(work, pages)
        queue.model.pool.note_write(inputs.pages, inputs.start, inputs.tokens, inputs.positions, pass_id)
        queue.run.events.warn_of_length(queue.model, max(contents.positions) + 1)
        return work
