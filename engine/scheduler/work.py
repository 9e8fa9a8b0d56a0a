"""The units of work that the scheduler orders and a backend carries out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16
BATCH_TOKENS = 256

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


@dataclass(eq=False, slots=True)
class LogitRow:
    """The logits that follow one input. `due` turns true once a batch that fills `values` has formed."""

    pass_id: int
    due: bool = False
    values: Floats | None = None


class Chunk(NamedTuple):
    """Inputs for the model. Input `i` is stored in slot `start + i` of `pages`.

    `mask[i, j]` says whether input `i` may see slot `j`; later slots are hidden in any case.
    `outputs` lists the inputs whose logits are wanted, in rising order.
    """

    pages: Ints
    start: int
    tokens: Ints
    positions: Ints
    mask: Mask | None = None
    outputs: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Pass:
    """A forward pass. It runs as one chunk or, if it is long, as several."""

    id: int
    owner: int
    queue: int
    inputs: Chunk
    rows: list[LogitRow]  # one for each of `inputs.outputs`
    done: int = 0
    turn: int = 0  # among passes that are ready, the lowest goes first

    @property
    def remaining(self) -> int:
        return len(self.inputs.tokens) - self.done

    @property
    def reads(self) -> Ints:
        return self.inputs.pages

    @property
    def writes(self) -> Ints:
        return self.inputs.pages[self.inputs.start // PAGE_SIZE :]

    def advance(self, count: int) -> tuple[Chunk, list[LogitRow]]:
        """Cut off the next `count` inputs, with the rows that they will fill."""
        whole, low, high = self.inputs, self.done, self.done + count
        self.done = high
        if count == len(whole.tokens):
            return whole, self.rows
        wanted = [(i - low, row) for i, row in zip(whole.outputs, self.rows, strict=True) if low <= i < high]
        chunk = Chunk(
            whole.pages[: pages_for(whole.start + high)],
            whole.start + low,
            whole.tokens[low:high],
            whole.positions[low:high],
            None if whole.mask is None else whole.mask[low:high, : whole.start + high],
            tuple(index for index, _ in wanted),
        )
        return chunk, [row for _, row in wanted]


@dataclass(eq=False, slots=True)
class Copy:
    """Copy the first `count` slots of one page to another."""

    owner: int
    source: int
    target: int
    count: int

    @property
    def reads(self) -> Ints:
        return np.array([self.source], np.int32)

    @property
    def writes(self) -> Ints:
        return np.array([self.target], np.int32)


@dataclass(eq=False, slots=True)
class Readout:
    """The stage after a pass: `compute` runs on the model's thread and `deliver` gets its result."""

    owner: int
    row: LogitRow
    compute: Callable[[Floats], Any]
    deliver: Callable[[Any], None]


@dataclass(slots=True)
class Batch:
    """Carried out in this order: copies, then all chunks at once, then readouts."""

    copies: list[Copy] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # one for each pass
    rows: list[LogitRow] = field(default_factory=list)  # one for each output of each chunk
    readouts: list[Readout] = field(default_factory=list)

    @property
    def owners(self) -> set[int]:
        work: list[Copy | Pass | Readout] = [*self.copies, *self.passes, *self.readouts]
        return {item.owner for item in work}
