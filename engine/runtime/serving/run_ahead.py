"""Lets generations stay on the model's thread for several steps.

A decode empties the processor's caches, after which the runtime's work for a token takes several times as
long. So the model's thread guesses the next batches, and runs them at once. The runtime then catches up, and
still submits each pass as usual. If the scheduler forms the batch that was guessed, its outcome is there already.

A wrong guess has written only to free slots of the contexts' own last pages, so it can simply be dropped.
"""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from engine.protocol.values import Choice
from engine.scheduler.work import PAGE_SIZE, Batch, Chunk, LogitRow, Readout

if TYPE_CHECKING:
    from engine.backend.backend import Outcome

# No result waits longer than this for later steps. A busy engine holds its events back for as long.
LONGEST_SECONDS = 0.1


class Step(NamedTuple):
    batch: Batch
    outcome: "Outcome"
    ended: float  # This is the value of `perf_counter` when it had run.


def next_batch(batch: Batch, outcome: "Outcome") -> Batch | None:
    """Returns the batch that should follow, if this one had only generations that all go on in their pages."""
    if batch.tasks or outcome.errors or not 0 < len(batch.chunks) == len(batch.readouts):
        return None
    following = Batch()
    for chunk, rows, readout, choice in zip(
        batch.chunks, batch.rows, batch.readouts, outcome.results, strict=True
    ):
        draws, index, slot = readout.draws, readout.index + 1, chunk.start + 1
        if not (draws and index < len(draws.uniforms) and slot % PAGE_SIZE and rows == [readout.row]):
            return None
        if type(choice) is not Choice or choice.token in draws.stop_ids or not _is_plain_step(chunk):
            return None
        if (position := chunk.positions.item() + 1) >= draws.position_limit:
            return None
        inputs = np.array([choice.token], np.int32), np.array([position], np.int32)
        row = LogitRow(0, lasting=draws.caches)
        following.chunks.append(
            Chunk(chunk.pages, slot, *inputs, None, (0,), None, chunk.adapter, chunk.hidden)
        )
        following.rows.append([row])
        compute = partial(draws.draw, draws.uniforms[index])
        following.readouts.append(
            Readout(0, row, compute, readout.deliver, readout.temperature, draws, index)
        )
    return following


def is_same(guess: Batch, batch: Batch) -> bool:
    if batch.tasks or not len(guess.chunks) == len(batch.chunks) == len(batch.readouts):
        return False
    pairs = zip(guess.chunks, batch.chunks, guess.readouts, batch.readouts, batch.rows, strict=True)
    return all(
        (guessed.draws, guessed.index, [readout.row]) == (readout.draws, readout.index, rows)
        and guessed.row.lasting == readout.row.lasting
        and _is_plain_step(chunk)
        and own.pages is chunk.pages
        and _inputs(own) == _inputs(chunk)
        for own, chunk, guessed, readout, rows in pairs
    )


def hand_over(guess: Batch, batch: Batch) -> None:
    """Gives the batch's rows the logits that were kept for them."""
    for guessed, readout in zip(guess.readouts, batch.readouts, strict=True):
        readout.row.values = guessed.row.values


def _is_plain_step(chunk: Chunk) -> bool:
    is_special = chunk.tiled or chunk.vectors or chunk.edits or chunk.reads or chunk.mask is not None
    return len(chunk.tokens) == 1 and not is_special


def _inputs(chunk: Chunk) -> object:
    return chunk.start, chunk.tokens.item(), chunk.positions.item(), chunk.adapter, chunk.hidden
