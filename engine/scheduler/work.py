"""The units of work that the scheduler orders and a backend carries out."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from engine.protocol.values import Priority, WriteId

PAGE_SIZE = 16
BATCH_TOKENS = 256
EMBEDDED = -1  # in place of a token id: this input is a vector
LEVELS: dict[Priority, int] = {name: level for level, name in enumerate(get_args(Priority))}

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
Ranges = tuple[tuple[int, int], ...]  # in order and apart
Sight = Callable[[int, int], Mask]  # the mask of a pass's inputs from `low` up to `high`
_NO_PAGES = np.empty(0, np.int32)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def cells_for(pages: int) -> int:
    """Of a pool, with page 0. llama.cpp cuts its batch down to the context's size, hence the lower bound."""
    return max((pages + 1) * PAGE_SIZE, BATCH_TOKENS)


@dataclass(eq=False, slots=True)
class Vector:
    """A hidden state. It is written once, by the pass that it is an output of."""

    values: Floats | None = None
    write: WriteId = (0, 0)  # the input that it follows
    name: int = field(default_factory=lambda: random.getrandbits(64))  # unlike `write`, no other engine's


@dataclass(frozen=True)
class Steering:
    """What is added to the outputs of some layers. Its name is a hash of that."""

    name: int
    layers: dict[int, Floats] = field(compare=False)

    @classmethod
    def of(cls, layers: dict[int, Floats]) -> "Steering":
        layers = dict(sorted(layers.items()))
        content = b"".join(layer.to_bytes(4) + values.tobytes() for layer, values in layers.items())
        return cls(int.from_bytes(blake3(content).digest(6)), layers)


@dataclass(eq=False, slots=True)
class LogitRow:
    """What follows one input. `due` turns true once a batch that fills `values` has formed."""

    pass_id: int
    index: int = 0  # of that input
    due: bool = False
    values: Floats | None = None
    hidden: Vector | None = None  # set if the hidden state is wanted too
    lasting: bool = True  # or else only the readouts of its own batch need it
    conditions: object = None  # in a cache: what else it depends on, besides its slot
    layers: Vector | None = None  # set if every layer's output is wanted too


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
    vectors: Sequence[Vector | None] | None = None  # one for each input; set where the token is EMBEDDED
    adapter: tuple[Any, int] | None = None  # with the seed of its perturbation
    steering: Steering | None = None
    taps: bool = False  # its outputs' rows want their `layers`
    attention: Vector | None = None  # for a single input: gets its weights, by layer, head and slot
    hidden: Ranges = ()  # for a single input, in place of a mask: the earlier slots that it does not see


@dataclass(eq=False, slots=True, kw_only=True)
class Work:
    """`reads` and `writes` name pages by number, and anything else by its object."""

    owner: int
    queue: int
    priority: int = LEVELS["normal"]
    reads: Sequence[Hashable] = ()
    writes: Sequence[Hashable] = ()
    on_end: list[Callable[[], object]] = field(default_factory=list)  # called once it has run or been dropped
    sent: bool = False  # the last of it is in a batch

    def touches(self) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
        """All that it reads but its `history`, and all that it writes."""
        return self.reads, self.writes

    @property
    def history(self) -> Ints:
        """The pages before those that it writes, which are as many as its context is long."""
        return _NO_PAGES


@dataclass(eq=False, slots=True)
class Pass(Work):
    """A forward pass. It runs as one chunk or, if it is long, as several."""

    id: int
    inputs: Chunk
    rows: list[LogitRow]  # one for each of `inputs.outputs` that has yet to run
    sight: Sight | None = None  # in place of `inputs.mask`, which could be huge
    cuts: list[int] | None = None  # where a chunk may end, if inputs see later ones
    done: int = 0
    turn: int = 0  # among ready passes of one priority, the lowest goes first

    @property
    def remaining(self) -> int:
        return len(self.inputs.tokens) - self.done

    def touches(self) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
        return self.reads, [*self.inputs.pages[self.inputs.start // PAGE_SIZE :].tolist(), *self.writes]

    @property
    def history(self) -> Ints:
        return self.inputs.pages[: self.inputs.start // PAGE_SIZE]

    def fit(self, room: int) -> int:
        """How many inputs, at most `room`, can run as the next chunk. A chunk is all tokens or all vectors."""
        end = self.done + min(self.remaining, room)
        if self.inputs.vectors:
            embedded = self.inputs.tokens[self.done : end] == EMBEDDED
            end = self.done + (int((embedded != embedded[0]).argmax()) or len(embedded))
        if self.cuts:
            end = self.cuts[bisect_right(self.cuts, end) - 1]
        return end - self.done

    def advance(self, count: int) -> tuple[Chunk, list[LogitRow]]:
        """Cut off the next `count` inputs, with the rows that they will fill."""
        whole, low, high = self.inputs, self.done, self.done + count
        self.done, self.sent = high, high == len(whole.tokens)
        if count == len(whole.tokens) and not self.sight:
            return whole, self.rows
        wanted = whole.outputs[bisect_left(whole.outputs, low) : bisect_left(whole.outputs, high)]
        rows, self.rows = self.rows[: len(wanted)], self.rows[len(wanted) :]  # or their logits would pile up
        chunk = Chunk(
            whole.pages[: pages_for(whole.start + high)],
            whole.start + low,
            whole.tokens[low:high],
            whole.positions[low:high],
            self.sight(low, high) if self.sight else None,
            tuple(index - low for index in wanted),
            whole.vectors and whole.vectors[low:high],
            whole.adapter,
            whole.steering,
            whole.taps,
            whole.attention,
        )
        return chunk, rows


@dataclass(eq=False, slots=True)
class Task(Work):
    """Any other command. `compute` runs on the model's thread, and `deliver` gets its result."""

    compute: Callable[[], Any]
    deliver: Callable[[Any], None] = lambda _: None
    name: str = ""
    copy: tuple[int, int, int] | None = None  # source cell, target cell, slots
    moves: list[tuple[int, int, int]] = field(default_factory=list)  # several of those
    event: int = 0  # that told viewers of it
    quick: bool = False  # what depends on it may join its batch
    lasting: bool = False  # its effect is outside the engine, so it runs even if nobody is left to see it


@dataclass(eq=False, slots=True)
class Readout:
    """The stage after a pass: `compute` runs on the model's thread and `deliver` gets its result."""

    owner: int
    row: LogitRow
    compute: Callable[[Any], Any]
    deliver: Callable[[Any], None]
    temperature: float | None = None  # if set, `compute` may get the row's softmax, ready for that one


@dataclass(slots=True)
class Batch:
    """Carried out in this order: tasks, then all chunks at once, then readouts."""

    tasks: list[Task] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # one for each pass
    rows: list[list[LogitRow]] = field(default_factory=list)  # for each chunk, one for each output
    readouts: list[Readout] = field(default_factory=list)

    @property
    def owners(self) -> set[int]:
        work: list[Work | Readout] = [*self.tasks, *self.passes, *self.readouts]
        return {item.owner for item in work}
