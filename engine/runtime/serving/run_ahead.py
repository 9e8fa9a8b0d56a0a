"""Lets generations stay on the model's thread for several steps.

A decode empties the processor's caches, after which the runtime's work for a token takes several times as
long. So the model's thread guesses the next batches, and runs them at once. The runtime then catches up, and
still submits each pass as usual. If it submits just what was guessed, that batch's outcome is there already.

A wrong guess can simply be dropped. It has written only to free slots of the contexts' own last pages, and to
blank pages. Whoever gets such a page later writes to it after the guess did.

A right guess must be dropped too if work has arrived meanwhile that will write to its pages or its adapter. A page
can be free although such work waits, because a context frees its pages as soon as it is closed.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from engine.protocol.values import Choice
from engine.scheduler.work import PAGE_SIZE, Batch, Chunk, LogitRow, Pass, Readout, Work, pages_for

if TYPE_CHECKING:
    from engine.backend.backend import Outcome

# No result waits longer than this for later steps. A busy engine holds its events back for as long.
_LONGEST_SECONDS = 0.1


class Step(NamedTuple):
    batch: Batch
    outcome: "Outcome"
    ended: float  # This is the value of `perf_counter` when it had run.


def pages_ahead(batch: Batch) -> int:
    """Returns how many blank pages the batch's generations can fill with the draws that they have left."""
    return sum(pages_for(len(each.draws.uniforms) - each.index) for each in batch.readouts if each.draws)


def run_streak(
    run: Callable[[Batch], "Outcome"], batch: Batch, blank: list[int], is_quiet: Callable[[], bool]
) -> list[Step]:
    """Runs a batch, and then its guessed successors for as long as the engine `is_quiet`.

    `blank` has the pages that the pool will hand out next, last first. Only the first batch can raise.
    """
    deadline, blank = time.perf_counter() + _LONGEST_SECONDS, blank.copy()
    outcome = run(batch)
    steps = [Step(batch, outcome, now := time.perf_counter())]
    while now + outcome.seconds < deadline and is_quiet() and (guess := _guess(batch, outcome, blank)):
        for readout in batch.readouts:
            if not readout.row.lasting:
                readout.row.values = None  # The next decode overwrites them.
        try:
            outcome = run(batch := guess)
        except Exception:  # The batch will fail again when it is really due, and its runs will then be told.
            break
        steps.append(Step(batch, outcome, now := time.perf_counter()))
    return steps


def _guess(batch: Batch, outcome: "Outcome", blank: list[int]) -> Batch | None:
    """Returns the batch that should follow, if this one had only generations that all go on."""
    if batch.tasks or outcome.errors or not batch.only_draws():
        return None
    following = Batch()
    for chunk, readout, choice in zip(batch.chunks, batch.readouts, outcome.results, strict=True):
        draws, index, slot, pages = readout.draws, readout.index + 1, chunk.start + 1, chunk.pages
        assert draws
        if index == len(draws.uniforms) or type(choice) is not Choice or choice.token in draws.stop_ids:
            return None
        if not _is_step(chunk) or (position := chunk.positions.item() + 1) >= draws.position_limit:
            return None
        if not slot % PAGE_SIZE:
            if not blank:
                return None
            pages = np.append(pages, np.int32(blank.pop()))
        inputs = np.array([choice.token], np.int32), np.array([position], np.int32)
        row = LogitRow(0, lasting=False)
        following.chunks.append(Chunk(pages, slot, *inputs, None, (0,), None, chunk.adapter, chunk.hidden))
        following.rows.append([row])
        compute = partial(draws.draw, draws.uniforms[index])
        following.readouts.append(
            Readout(0, row, compute, readout.deliver, readout.temperature, draws, index)
        )
    return following


def confirmed(guess: Batch, submitted: list[Work | Readout]) -> Batch | None:
    """Returns the submitted work as a batch that has run, if it is a pass and a draw for each guessed chunk."""
    if len(submitted) != 2 * len(guess.chunks):
        return None
    batch = Batch()
    for index, (own, guessed) in enumerate(zip(guess.chunks, guess.readouts, strict=True)):
        work, readout = submitted[2 * index : 2 * index + 2]
        if type(work) is not Pass or type(readout) is not Readout or work.tiled or work.sight:
            return None
        if readout.draws is not guessed.draws or readout.index != guessed.index or readout.row.lasting:
            return None
        if not (_is_step(work.inputs) and _inputs(work.inputs) == _inputs(own)):
            return None
        batch.passes.append(work)
        batch.chunks.append(work.inputs)
        batch.rows.append(work.rows)
        batch.readouts.append(readout)
    if not batch.only_draws():
        return None
    for guessed, readout in zip(guess.readouts, batch.readouts, strict=True):
        readout.row.values, readout.row.due = guessed.row.values, True
    return batch


def _is_step(chunk: Chunk) -> bool:
    return len(chunk.tokens) == 1 and not (chunk.tiled or chunk.vectors) and chunk.mask is None


def _inputs(chunk: Chunk) -> object:
    place = chunk.pages.tobytes(), chunk.start, chunk.positions.item()
    return place, chunk.tokens.item(), chunk.adapter, chunk.hidden
