"""Defines the units of work that the scheduler orders and a backend carries out."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from engine.protocol.points import Edits, Point
from engine.protocol.values import Priority, WriteId

PAGE_SIZE = 16
BATCH_TOKENS = 256  # Every device takes a batch of so many tokens. No batch has more rows of logits.
# ggml's CPU attention has two kernels, which round differently. It takes the tiled one for this many queries or
# more, and the vector one otherwise. We choose for each token instead, so that batching changes no result.
TILE = 64
EMBEDDED = -1  # In place of a token id, this says that the input is a vector.
LEVELS: dict[Priority, int] = {name: level for level, name in enumerate(get_args(Priority))}

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
Ranges = tuple[tuple[int, int], ...]  # The ranges are in order and do not overlap.
Sight = Callable[[int, int], Mask]  # It returns the mask of a pass's inputs from `low` up to `high`.
_PAGES_PER_STATE = 16
_FEWEST_STATES, _MOST_STATES = 8, 255  # llama.cpp has at most 256 rows, and one stays zero.
_STATE_BUDGET, _STATE_BUDGET_PER_PAGE = 2 << 30, 1 << 20  # The states may take the larger of these, in bytes.
_NO_PAGES = np.empty(0, np.int32)


class BatchSizes(NamedTuple):
    """Says how many tokens a device's batches have at most."""

    tokens: int
    shared: int  # Prefills get this much while decodes wait, unless they outnumber those.
    yielded: int  # Prefills of a lower priority get batches of this size between the decodes.


CPU_BATCHES = BatchSizes(BATCH_TOKENS, 64, 16)
# A GPU takes little longer for dozens of tokens than for one. The first size is llama.cpp's own default.
GPU_BATCHES = BatchSizes(512, 256, 64)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def cells_for(pages: int) -> int:
    """Returns a pool's cells, page 0 included. llama.cpp caps a batch at that number, hence the minimum."""
    return max((pages + 1) * PAGE_SIZE, BATCH_TOKENS)


def states_for(pages: int, state_bytes: int) -> int:
    """Returns how many recurrent states a hybrid model keeps beside a pool of pages."""
    affordable = max(_STATE_BUDGET, pages * _STATE_BUDGET_PER_PAGE) // max(state_bytes, 1)
    return min(max(min(pages // _PAGES_PER_STATE, affordable), _FEWEST_STATES), _MOST_STATES)


def seats_for(states: int) -> int:
    """Returns how many passes of a hybrid model can share a batch. Each reads one state and writes another."""
    return states // 2


@dataclass(eq=False, slots=True)
class Vector:
    """A hidden state. It is written once, by the pass that it is an output of."""

    values: Floats | None = None
    write: WriteId = (0, 0)  # The vector is the output of this input.
    name: int = field(default_factory=lambda: random.getrandbits(64))  # Unlike `write`, no engine shares it.


class Read:
    """Receives the activations at a point, for the inputs at `positions`. They show the effect of all edits.

    Each chunk that carries the read fills in the positions that it has. Layers, positions and heads can come
    in any order, and more than once. `shape` is the point's, which must be the same in all the `layers`.
    `values` has the axes layer, position and width. For `z` they are layer, position, head and head size.
    For `pattern` they are layer, head, position and key. There are `keys` columns, and slot `i` goes to
    `columns[i]`, or else to column `i`. A key that a position does not see has the weight 0.
    """

    def __init__(
        self,
        point: Point,
        layers: Sequence[int],
        positions: Sequence[int] | Ints,
        shape: tuple[int, ...],
        heads: Sequence[int] | None = None,
        keys: int = 0,
        columns: Ints | None = None,
    ) -> None:
        self.point, self.layers, self.positions = point, tuple(layers), np.array(positions, np.int32)
        self.heads, self.columns = None if heads is None else list(heads), columns
        first, count = shape[0] if heads is None else len(heads), len(self.positions)
        axes = (first, count, keys) if point == "pattern" else (count, first, *shape[1:])
        self.values: Floats = np.zeros((len(self.layers), *axes), np.float32)
        self.filled = np.zeros(count, bool)  # This says which of the positions have their values.


@dataclass(eq=False, slots=True)
class LogitRow:
    """The logits that follow one input. `due` turns true once the batch that fills `values` has formed."""

    pass_id: int
    index: int = 0  # This is the input's index in its pass.
    due: bool = False
    values: Floats | None = None
    hidden: Vector | None = None  # This is set if the hidden state is wanted too.
    lasting: bool = True  # If this is false, only the readouts of its own batch need the values.
    conditions: object = None  # A cached row notes here what it depends on, besides its slot.
    outputs: Read | None = None  # A cached row may keep the read of its input's layer outputs here.


class Chunk(NamedTuple):
    """Inputs for the model. Input `i` is stored in slot `start + i` of `pages`.

    `mask[i, j]` says whether input `i` sees slot `j`; without one, it sees its own and all before.
    `outputs` lists the inputs whose logits are wanted, in rising order.
    """

    pages: Ints
    start: int
    tokens: Ints
    positions: Ints
    mask: Mask | None = None
    outputs: tuple[int, ...] = ()
    vectors: Sequence[Vector | None] | None = None  # Each EMBEDDED input has its vector here, by index.
    adapter: tuple[Any, int] | None = None  # This is an adapter and the seed of its perturbation.
    hidden: Ranges = ()  # A single input needs no mask: these are the earlier slots that it does not see.
    tiled: bool | None = None  # This says which kernel it takes. None leaves that to its length.
    again: bool = False  # If this is true, its slots hold their keys and values already, and keep them.
    long: bool | None = None  # Whether it takes LongRoPE's long factors. None leaves that to its positions.
    edits: Edits = ()  # Each applies to the inputs at its positions.
    reads: tuple[Read, ...] = ()

    @property
    def is_tiled(self) -> bool:
        return len(self.tokens) >= TILE if self.tiled is None else self.tiled

    @property
    def most_rows(self) -> int:
        """Returns how many rows of logits it may take. A token that is read in the last layer takes one too."""
        return len(self.tokens) if self.reads else len(self.outputs) or 1


@dataclass(eq=False, slots=True, kw_only=True)
class Work:
    """A command in a queue. `reads` and `writes` name pages by number, and anything else by its object."""

    owner: int
    queue: int
    priority: int = LEVELS["normal"]
    reads: Sequence[Hashable] = ()
    writes: Sequence[Hashable] = ()
    on_end: list[Callable[[], object]] = field(default_factory=list)  # They run when it ends or is dropped.
    sent: bool = False  # This turns true once its last part is in a batch.

    def end(self) -> None:
        for callback in self.on_end:
            callback()
        self.on_end.clear()

    def touches(self) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
        """Returns all that it reads, except for its `history`, and all that it writes."""
        return self.reads, self.writes

    @property
    def history(self) -> Ints:
        """Returns the pages before those that it writes. Their number grows with the context's length."""
        return _NO_PAGES


@dataclass(eq=False, slots=True)
class Pass(Work):
    """A forward pass. It runs as one chunk or, if it is long, as several."""

    id: int
    inputs: Chunk
    rows: list[LogitRow]  # Each of `inputs.outputs` that has yet to run has a row here.
    sight: Sight | None = None  # This replaces `inputs.mask`, which could be huge.
    cuts: list[int] | None = None  # If inputs see later ones, a chunk may end only at these indices.
    tiled: Ranges = ()  # These inputs take the tiled kernel.
    checkpoint: int = 0  # A chunk must end after so many inputs, to leave a recurrent state there.
    long_from: int | None = None  # The inputs from this one on take LongRoPE's long factors.
    done: int = 0
    turn: int = 0  # Among ready passes of one priority, the lowest turn goes first.

    @property
    def remaining(self) -> int:
        return len(self.inputs.tokens) - self.done

    def touches(self) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
        return self.reads, [*self.inputs.pages[self.inputs.start // PAGE_SIZE :].tolist(), *self.writes]

    @property
    def history(self) -> Ints:
        return self.inputs.pages[: self.inputs.start // PAGE_SIZE]

    def choose_factors(self, original: int) -> None:
        """Under LongRoPE, an output within the `original` length is that of a short text.

        If the pass goes past that length, the inputs after its last such output take the long factors at once.
        """
        if (far := self.inputs.positions >= original).any():
            short = bisect_left(self.inputs.outputs, int(far.argmax()))
            self.long_from = self.inputs.outputs[short - 1] + 1 if short and not self.cuts else 0

    def fit(self, room: int, rows: int = BATCH_TOKENS) -> int:
        """Returns the next chunk's size, at most `room`. A chunk has one kernel, and is all tokens or all vectors.

        The chunk takes at most so many `rows` of logits.
        """
        end = self.done + min(self.remaining, rows if self.inputs.reads and rows < room else room)
        outputs = self.inputs.outputs
        if rows < room and (excess := bisect_left(outputs, self.done) + rows) < len(outputs):
            end = min(end, outputs[excess])
        if self.done < self.checkpoint:
            end = min(end, self.checkpoint)
        if self.long_from and self.done < self.long_from:
            end = min(end, self.long_from)
        if self.tiled:
            end = min([end, *(edge for each in self.tiled for edge in each if edge > self.done)])
        if self.inputs.vectors:
            embedded = self.inputs.tokens[self.done : end] == EMBEDDED
            end = self.done + (int((embedded != embedded[0]).argmax()) or len(embedded))
        if self.cuts:
            end = self.cuts[bisect_right(self.cuts, end) - 1]
        return end - self.done

    def advance(self, count: int) -> tuple[Chunk, list[LogitRow]]:
        """Cuts off the next `count` inputs. Returns their chunk, and the rows that they will fill."""
        whole, low, high = self.inputs, self.done, self.done + count
        self.done, self.sent = high, high == len(whole.tokens)
        tiled = any(start <= low < end for start, end in self.tiled) if self.tiled else False
        if count == len(whole.tokens) and not self.sight:
            return whole if whole.is_tiled == tiled else whole._replace(tiled=tiled), self.rows
        wanted = whole.outputs[bisect_left(whole.outputs, low) : bisect_left(whole.outputs, high)]
        # The pass lets go of the rows that have run, or their logits would pile up.
        rows, self.rows = self.rows[: len(wanted)], self.rows[len(wanted) :]
        chunk = Chunk(
            whole.pages[: pages_for(whole.start + high)],
            whole.start + low,
            whole.tokens[low:high],
            whole.positions[low:high],
            self.sight(low, high) if self.sight else None,
            tuple(index - low for index in wanted),
            whole.vectors and whole.vectors[low:high],
            whole.adapter,
            tiled=tiled,
            long=None if self.long_from is None else low >= self.long_from,
            edits=whole.edits,
            reads=whole.reads,
        )
        return chunk, rows


@dataclass(eq=False, slots=True)
class Task(Work):
    """A command other than a pass. `compute` runs on the model's thread, and `deliver` gets its result."""

    compute: Callable[[], Any]
    deliver: Callable[[Any], None] = lambda _: None
    name: str = ""
    copy: tuple[int, int, int] | None = None  # source cell, target cell, slots
    moves: list[tuple[int, int, int]] = field(default_factory=list)  # Each move has the form of `copy`.
    event: int = 0  # This is the `seq` of its `CommandQueued` event.
    quick: bool = False  # If this is true, work that depends on it may join its batch.
    lasting: bool = False  # Its effect is outside the engine, so it runs even if its owner has gone.


@dataclass(eq=False, slots=True)
class Draws:
    """The draws that a context has asked for in one call. Each token that is no stop token leads to the next draw."""

    draw: Callable[[float, Any], Any]  # It takes a uniform number and the logits, and has no other effect.
    uniforms: list[float]
    stop_ids: Container[int]
    position_limit: int


@dataclass(eq=False, slots=True)
class Readout:
    """Work on a row of logits. `compute` runs on the model's thread, and `deliver` gets its result."""

    owner: int
    row: LogitRow
    compute: Callable[[Any], Any]
    deliver: Callable[[Any], None]
    temperature: float | None = None  # If set, `compute` may get a softmax ready for this temperature.
    draws: Draws | None = None  # If this is set, the readout is the draw of that `index` among them.
    index: int = 0


@dataclass(slots=True)
class Batch:
    """One step of the model. Its tasks run first, then all its chunks at once, and then its readouts."""

    tasks: list[Task] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # one for each pass
    rows: list[list[LogitRow]] = field(default_factory=list)  # for each chunk, one for each output
    readouts: list[Readout] = field(default_factory=list)

    @property
    def owners(self) -> set[int]:
        work: list[Work | Readout] = [*self.tasks, *self.passes, *self.readouts]
        return {item.owner for item in work}

    def only_draws(self) -> bool:
        """Returns whether each chunk serves just one draw of an unconstrained generation, and has no edits."""
        if not 0 < len(self.chunks) == len(self.readouts):
            return False
        for chunk, rows, readout in zip(self.chunks, self.rows, self.readouts, strict=True):
            if not readout.draws or rows != [readout.row] or readout.row.hidden or chunk.edits or chunk.reads:
                return False
        return True
