"""Keeps the rows of logits that a guest holds, and answers its queries about expressions over them."""

import itertools
import string
import sys
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.backend.sampling.formulas import Formula
from engine.protocol import events
from engine.protocol.arrays import spelled_shape
from engine.protocol.debugging import Candidate
from engine.protocol.values import Choice, Operand
from engine.resources.memory_allowance import Charge
from engine.runtime.arrays import held
from engine.runtime.contexts.context import Context
from engine.runtime.reporting import tape
from engine.runtime.reporting.debug_hooks import PendingDraw, favouring, favouring_logprobs
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import PAGE_SIZE, Floats, LogitRow, Readout

if TYPE_CHECKING:
    from engine.backend.sampling.arithmetic import Evaluated

# A readout of this row is due at once, and so never shares a batch with passes.
_AT_ONCE = LogitRow(0, due=True, values=np.zeros(0, np.float32))


@dataclass(eq=False, slots=True)
class HeldLogits:
    model: ServedModel
    row: LogitRow
    charge: Charge
    context: int | None = None
    length: int = 0
    layer: int | None = None
    last_token: int | None = None  # It is None if the row comes from an array.
    state: Floats | None = None  # This is that vector, until it has been sent to the model.


def _charge(run: Run, model: ServedModel) -> Charge:
    return Charge(run.allowance, 4 * len(model.tokenizer.pieces))


def of_context(context: Context, caller: Caller) -> int:
    """Returns a handle without waiting for the pass, so that several contexts' passes can share a batch."""
    charge, row = _charge(context.run, context.model), context.next_logits(caller)
    return context.run.keep(
        HeldLogits(context.model, row, charge, context.id, len(context.tokens), None, context.tokens[-1])
    )


def of_vector(run: Run, model: ServedModel, handle: int) -> int:
    values, origin = held.model_vector(run, model, (handle, 1)), held.lookup(run, handle).origin
    model.require("layers")
    row = HeldLogits(model, LogitRow(0), _charge(run, model), state=values.copy())
    if origin:
        row.context, row.length, row.layer = origin
    return run.keep(row)


def of_array(run: Run, model: ServedModel, handle: int) -> int:
    _check_size(model, array := held.lookup(run, handle))
    if not np.isfinite(array.values.max()):
        raise ValueError("logits must be finite, or minus infinity for a banned token, and not all banned")
    charge = _charge(run, model)
    return run.keep(HeldLogits(model, LogitRow(0, values=array.values.astype(np.float32)), charge))


def _check_size(model: ServedModel, array: held.HeldArray) -> None:
    if array.values.shape != (size := len(model.tokenizer.pieces),):
        shape = spelled_shape(array.values.shape)
        raise ValueError(f"logits of {model.name} have the shape [{size}], and the array has {shape}")


class LogitQuery:
    def __init__(self, run: Run, formula: Formula, caller: Caller) -> None:
        self._rows = {
            node.left: run.lookup(node.left, HeldLogits) for node in formula.nodes if node.op == "row"
        }
        self._first = first = next(iter(self._rows.values()))
        for other in {each.model for each in self._rows.values()}:
            if other.backend.vocabulary_digest != first.model.backend.vocabulary_digest:
                raise ValueError(f"{first.model.name} and {other.name} have different vocabularies")
        for ids in (formula.ids, *(node.ids for node in formula.nodes)):
            first.model.backend.check_tokens(ids)
        size = len(first.model.tokenizer.pieces)
        self._arrays = {
            node.left: held.lookup(run, node.left) for node in formula.nodes if node.op == "array"
        }
        for array in self._arrays.values():
            if array.values.ndim:
                _check_size(first.model, array)
        self.result = held.reserve(run, [size]) if formula.question == "array" else None
        self._run, self._formula, self._caller = run, formula, caller
        self._answered = threading.Lock()  # Two models' threads may try to answer. The first takes this.
        self._draw_id = run.next_draw_request()
        self.ticket = run.tickets.issue()
        waiting = [each for each in self._rows.values() if each.row.values is None] or [first]
        for model in {each.model for each in waiting if each.last_token is None}:
            self._send_vectors(model)
        for each in waiting:
            row = _AT_ONCE if each.last_token is None else each.row
            each.model.submit(Readout(run.id, row, self._attempt, self._accept))

    def _send_vectors(self, model: ServedModel) -> None:
        """Turns vectors into logits. The run's other vectors come along, since more rows cost little."""
        own = [each for each in self._rows.values() if each.model is model and each.state is not None]
        kept = (each for each in reversed(self._run.handles.values()) if isinstance(each, HeldLogits))
        unsent = (each for each in kept if each.model is model and each.state is not None)
        if not own:
            return
        rows = list(dict.fromkeys([*own, *itertools.islice(unsent, PAGE_SIZE)]))
        states = np.array([each.state for each in rows])
        for each in rows:
            each.state = None

        def compute(_: Floats) -> None:
            for each, logits in zip(rows, model.backend.head(states), strict=True):
                each.row.values = logits

        model.submit(Readout(self._run.id, _AT_ONCE, compute, lambda _: None))

    def _attempt(self, _: Floats) -> "Evaluated | str | None":
        """Evaluates the formula on a model's thread. Only the first call that finds all rows does so."""
        rows = {handle: each.row.values for handle, each in self._rows.items() if each.row.values is not None}
        if len(rows) < len(self._rows) or not self._answered.acquire(blocking=False):
            return None
        arrays = {handle: each.values for handle, each in self._arrays.items()}
        return self._first.model.backend.combine(self._formula, rows, arrays)

    def _is_wanted(self) -> bool:
        return self.ticket in self._run.tickets

    def _accept(self, answer: "Evaluated | str | None") -> None:
        run, task = self._run, self._caller.task
        if answer is None or not self._is_wanted():
            return
        if self.result and not isinstance(answer, str):
            self.result.values = answer.logits
        if isinstance(answer, str) or not answer.distribution:
            run.tickets.resolve(self.ticket, answer if isinstance(answer, str) else [answer.value])
        elif not run.events.debugger:
            run.tape.add(tape.Pick(self._draw_id, answer.choice.token if answer.choice else None, task))
            self._proceed(answer, answer.choice, None)
        else:
            at = next((each for each in self._rows.values() if each.last_token is not None), self._first)
            place = at.model.name, at.context or 0, at.length, at.row.pass_id
            candidate = Candidate(*place, answer.distribution, answer.choice, *self._explained(answer))

            def proceed(draw: PendingDraw) -> None:
                self._proceed(answer, draw.candidate.choice, draw.token)

            draw = PendingDraw(self._draw_id, task, candidate, answer.logits, proceed, self._is_wanted)
            run.events.debugger.offer(draw)

    def _proceed(self, answer: "Evaluated", choice: Choice | None, forced: int | None) -> None:
        """Resolves the ticket. Call this right after the draw's entry is put on the tape."""
        self._tell(answer, choice)
        if choice:
            value: Any = choice.token
        elif self._formula.question == "top":
            value = *favouring(forced, answer.value.ids, answer.value.probs), answer.value.entropy
        else:
            logprobs = favouring_logprobs(forced, self._formula.ids, answer.value)
            value = [
                each if each >= -sys.float_info.max else None for each in logprobs
            ]  # JSON has no infinity.
        self._run.tickets.resolve(self.ticket, [value])

    def _explained(self, answer: "Evaluated") -> tuple[str, list[Operand]]:
        assert answer.distribution
        names, operands = {handle: _name(index) for index, handle in enumerate(self._rows)}, []
        for handle, each in self._rows.items():
            own, probs = answer.operands[handle]
            self._run.events.spell_out(each.model, [*own.ids, *answer.distribution.ids])
            place = each.model.name, each.context, each.length, each.layer
            operands.append(Operand(names[handle], *place, own, probs))
        return self._formula.spelled(names), operands

    def _tell(self, answer: "Evaluated", choice: Choice | None) -> None:
        assert answer.distribution
        run, caller, moment = self._run, self._caller, self._run.tape.length - 1
        formula, operands = self._explained(answer)
        for each, operand in zip(self._rows.values(), operands, strict=True):
            run.events.spell_out(each.model, choice.ids if choice else ())
            context, end = run.resources.contexts.get(each.context or 0), each.length
            if isinstance(context, Context) and context.tokens[end - 1 : end].tolist() == [each.last_token]:
                top, row = operand.distribution, each.row
                read = events.DistributionRead(context.id, top, row.pass_id, caller.site, end)
                read.row, read.moment = row.index, moment
                context.emit(read, caller)
        if choice or len(self._formula.nodes) > 1 or self._first.last_token is None:
            event = events.LogitsCombined(formula, answer.distribution, operands, choice, caller.site, moment)
            run.events.emit(event, caller)


def _name(index: int) -> str:
    return string.ascii_lowercase[index % 26] + str(index // 26 or "")
