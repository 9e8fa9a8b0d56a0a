"""Collects the parts of a forward pass from a guest, checks them, and submits the pass."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from engine.backend.adapters.adapter import Adapter, FileAdapter
from engine.protocol.values import Sampler, WriteId
from engine.resources import masks
from engine.resources.memory_allowance import Charge
from engine.resources.pages import Slots, packed, spans
from engine.resources.patches import Applied, Steering, Values, edits_of
from engine.runtime.queues.outputs import OutputRequest, Outputs
from engine.runtime.queues.queue import Queue
from engine.runtime.reporting.run_events import Caller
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


@dataclass(slots=True)
class _Contents:
    """The parts of a pass that `execute` consumes."""

    charge: Charge
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    embedded: dict[int, Embedding] = field(default_factory=dict)  # The key is the input's index.
    given: dict[int, Values] = field(default_factory=dict)  # These inputs are vectors of the guest's.
    pages: list[int] = field(default_factory=list)  # These are the guest's pointers.
    mask: list[list[int]] = field(default_factory=list)
    allowed: list[int] = field(default_factory=list)
    requests: list[OutputRequest] = field(default_factory=list)
    hidden: list[tuple[int, Embedding]] = field(default_factory=list)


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
        self.queue.holdings("pages").pointers.resolve(pointers)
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
        self._add_outputs(len(indices))
        self._contents.requests += [OutputRequest(index, sampler, None) for index in indices]

    def want_distributions(self, indices: list[int], temperature: float, top_k: int | None) -> None:
        sampler, count = sampler_of(temperature), DEFAULT_TOP_K if top_k is None else min(top_k, MAX_TOP_K)
        self._add_outputs(len(indices))
        self._contents.requests += [OutputRequest(index, sampler, count) for index in indices]

    def want_embeddings(self, pointers: list[int], indices: list[int]) -> None:
        if len(pointers) != len(indices):
            raise ValueError(f"there are {len(pointers)} embeddings for {len(indices)} indices")
        embeddings = self._embeddings(pointers)
        self._add_outputs(len(indices))
        self._contents.hidden += zip(indices, embeddings, strict=True)

    def execute(self, caller: Caller = Caller()) -> Outputs:  # noqa: B008
        """Submits the pass, and empties it except for its adapter, seed, edits and last page's length.

        A pass without pages borrows some, so this may raise Shortfall. Nothing has changed then.
        """
        queue, contents = self.queue, self._contents
        run, model, count = queue.run, queue.model, len(contents.tokens)
        outputs = self._check()
        if not count:
            return Outputs(queue, [], contents.charge)
        allowed = self._allowed()
        holdings, tracer = queue.holdings("pages"), run.resources.tracer(model)
        pages, start = self._cache() if contents.pages else (holdings.take(pages_for(count)), 0)
        try:
            inputs = self._inputs(pages, start, outputs)
            define = run.events.definitions
            steering, patches = (
                define.of_steering(self.steering) if self.steering else None,
                define.of_patches(self.patches),
            )
            given = [(index, define.of_values(each)) for index, each in contents.given.items()]
            model.before_bare_write(pages[start // PAGE_SIZE :])
            if after := self._step(inputs, pages):
                work = self._submit(inputs, pages, None, None)
                places, plain = tracer.follow_step(work, after, self._priority, caller), True
            else:
                slots = model.pool.slots(inputs.pages, start + count)
                slots["position"][start:], slots["visible"][start:] = inputs.positions, True
                sight, cuts = self._sight(slots, start)
                if model.backend.states:
                    self._check_continues(inputs, slots, sight)
                follows = masks.predecessors(sight, slots["position"], start) if sight else None
                work = self._submit(inputs, pages, sight, cuts)
                if not contents.pages:
                    holdings.note("allocated", pages)
                places = tracer.follow(work, slots, follows, self._priority, caller)
                plain = not (sight or spans(slots[:start]))
        finally:
            if not contents.pages:
                holdings.pool.release(pages)  # The pass has pinned them, so they are freed when it ends.
        if plain:
            model.pool.note_plain(pages, start + count)
        self._contents = _Contents(Charge(run.allowance))
        work.on_end.append(lambda: contents.charge)  # This keeps the run paying until the pass ends.
        # The event has not been sent yet, so it can still be completed.
        places.event.lane, places.event.pages = queue.id, queue.change_pages(pages)
        places.event.steering, places.event.patches, places.event.given = steering, patches, given
        result = Outputs(queue, contents.requests, contents.charge)
        result.read(dict(zip(outputs, work.rows, strict=True)), allowed, places)
        return result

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
        self.queue.model.backend.check_position(max(positions, default=0))
        self._charge(len(tokens))
        contents.tokens += tokens
        contents.positions += positions

    def _add_outputs(self, count: int) -> None:
        if (total := len(self._contents.requests) + len(self._contents.hidden) + count) > MAX_OUTPUTS:
            raise ValueError(f"the pass would have {total:,} outputs; the limit is {MAX_OUTPUTS:,}")
        self._contents.charge.add(count * _RESULT_BYTES)

    def _check(self) -> list[int]:
        """Checks the pass. Returns the indices of the inputs that have outputs."""
        contents, count = self._contents, len(self._contents.tokens)
        requested = {request.input for request in contents.requests}
        outputs = sorted(requested | {index for index, _ in contents.hidden})
        if outputs and outputs[-1] >= count:
            raise ValueError(f"output index {outputs[-1]} is past the pass's {count} inputs")
        if len(contents.mask) not in (0, count):
            raise ValueError(f"the mask has {len(contents.mask)} rows for {count} inputs")
        if blank := [index for index, embedding in contents.embedded.items() if not embedding.vector]:
            raise ValueError(f"input {blank[0]} is an embedding that no pass has written")
        if isinstance(self._adapter, Adapter) and not self._adapter.settings:
            raise ValueError("the pass's adapter has not been initialized")
        self.queue.check_room()
        return outputs

    def _allowed(self) -> Mask | None:
        if not self._contents.allowed:
            return None
        allowed = masks.expand(self._contents.allowed, len(self.queue.model.tokenizer.pieces), True)
        if not allowed.any():
            raise ValueError("the sampling mask forbids every token")
        return allowed

    def _cache(self) -> tuple[list[int], int]:
        """Returns the pass's pages, and how many slots come before its inputs."""
        pages = self.queue.holdings("pages").pointers.resolve(self._contents.pages)
        count = len(self._contents.tokens)
        if not 1 <= self._last_length <= PAGE_SIZE:
            raise ValueError(f"the last page's length must be from 1 to {PAGE_SIZE}, not {self._last_length}")
        if (length := (len(pages) - 1) * PAGE_SIZE + self._last_length) < count:
            raise ValueError(f"the pages have {length} slots in use, too few for the pass's {count} inputs")
        if len(set(pages)) < len(pages):
            raise ValueError("the pass lists one page twice")
        return pages, length - count

    def _inputs(self, pages: list[int], start: int, outputs: list[int]) -> Chunk:
        contents, vectors = self._contents, None
        if contents.embedded or contents.given:
            found = {index: embedding.vector for index, embedding in contents.embedded.items()}
            found |= {
                index: Vector(np.frombuffer(each.data, "<f4")) for index, each in contents.given.items()
            }
            vectors = list(map(found.get, range(len(contents.tokens))))
        tokens, positions = np.array(contents.tokens, np.int32), np.array(contents.positions, np.int32)
        layout = np.array(pages, np.int32), start, tokens, positions
        adapter = (self._adapter, self._seed) if self._adapter else None
        edits = self.steering.edits if self.steering else ()
        edits += edits_of(self.patches, sorted(set(contents.positions))) if self.patches else ()
        inputs = Chunk(*layout, None, tuple(outputs), vectors, adapter, edits=edits)
        self.queue.model.backend.check(inputs)
        if self.queue.model.backend.states and contents.positions != list(range(start, start + len(tokens))):
            self.queue.model.require("positions")
        return inputs

    def _step(self, inputs: Chunk, pages: list[int]) -> WriteId | None:
        """Returns the preceding write if this is a decode step: one causal input on plain pages."""
        run, model, start, mask = self.queue.run, self.queue.model, inputs.start, self._contents.mask
        if len(inputs.tokens) > 1 or self._by_position or (mask and not (mask[0] and mask[0][0] > start)):
            return None
        if not model.pool.is_plain(pages, start) or model.pool.write_at(inputs.pages, start)[0]:
            return None
        after = model.pool.write_at(inputs.pages, start - 1)
        return after if run.resources.tracer(model).knows(after) else None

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
        rows = {index: LogitRow(pass_id, index, lasting=False) for index in inputs.outputs}
        for index, embedding in contents.hidden:
            rows[index].hidden = embedding.vector = rows[index].hidden or Vector(write=(pass_id, index))
        work = Pass(
            pass_id,
            inputs,
            list(rows.values()),
            sight,
            cuts,
            ((0, len(inputs.tokens)),) * inputs.is_tiled,
            owner=queue.run.id,
            queue=queue.id,
            priority=LEVELS[self._priority],
            reads=[*contents.embedded.values(), *filter(None, [self._adapter])],
            writes=[embedding for _, embedding in contents.hidden],
        )
        queue.submit(work, pages)
        queue.model.pool.note_write(inputs.pages, inputs.start, inputs.tokens, inputs.positions, pass_id)
        queue.run.events.warn_of_length(queue.model, max(contents.positions) + 1)
        return work
