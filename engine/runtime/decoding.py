"""Reading a context's logits: distributions, draws, scores, and the checking of drafts.

Each function returns a ticket. `runner.wit` gives the form of its outcome.
"""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from engine.backend.grammar import Impasse
from engine.backend.shaping import Rules, Shaper
from engine.protocol import events
from engine.protocol.values import RECORDED, Choice, Distribution, Sampler
from engine.resources.pool import Exhausted
from engine.runtime.context import Context, check_text
from engine.runtime.run import Caller
from engine.runtime.sequence import check_length
from engine.runtime.views import Trial
from engine.scheduler.work import BATCH_TOKENS, Floats, LogitRow, Readout

MAX_DRAFTS = BATCH_TOKENS - 1

_Draw = Callable[[float, Floats], Choice | str]


class _Call:
    """One request of the guest's, which may add tokens to its context."""

    def __init__(self, context: Context, caller: Caller) -> None:
        self.chosen: list[tuple[int, float, str]] = []
        self.ticket = context.run.tickets.issue(self._cancelled)
        self._context = context
        self._caller = caller

    def read(
        self,
        row: LogitRow,
        compute: Callable[[Floats], Any],
        accept: Callable[[Any, LogitRow], None],
        temperature: float | None = None,
    ) -> None:
        run = self._context.run

        def deliver(result: Any) -> None:
            if self.ticket in run.tickets and self._context.id in run.contexts:
                accept(result, row)

        self._context.model.submit(Readout(run.id, row, compute, deliver, temperature))

    def add(self, choice: Choice, row: LogitRow) -> None:
        context, caller = self._context, self._caller
        piece = context.model.tokenizer.pieces[choice.token]
        context.add_chosen(choice.token)
        context.run.spell_out(context.model, choice.ids)
        text = piece.decode(errors="backslashreplace")
        context.emit(
            events.TokenChosen(context.id, text, choice, row.pass_id, caller.site, row.index), caller
        )
        logprob = max(choice.logprob, -sys.float_info.max)  # JSON has no infinity
        self.chosen.append((choice.token, logprob, piece.decode("latin-1")))

    def resolve(self, outcome: Any) -> None:
        self._context.run.tickets.resolve(self.ticket, outcome)

    def _cancelled(self) -> None:
        if self._context.id in self._context.run.contexts:
            self._context.keep_trial(0, self._caller)


async def shape(context: Context, rules: Rules) -> None:
    """Set the rules for the draws that follow."""
    backend = context.model.backend
    for tokens in (list(rules.bias), rules.banned, rules.allowed or []):
        backend.check_tokens(tokens)
    if not rules.repetition_penalty > 0:
        raise ValueError("repetition_penalty must be above 0")
    check_text(rules.grammar[1] if rules.grammar else "")
    matcher = await asyncio.to_thread(backend.grammars.matcher, *rules.grammar) if rules.grammar else None
    context.shaper = Shaper(rules, len(backend.tokenizer.pieces), context.tokens, matcher)


def distribution(context: Context, top_k: int, caller: Caller) -> int:
    def accept(whole: Distribution, row: LogitRow) -> None:
        recorded = Distribution(whole.ids[:RECORDED], whole.probs[:RECORDED], whole.entropy, whole.log_total)
        context.run.spell_out(context.model, recorded.ids)
        context.emit(
            events.DistributionRead(context.id, recorded, row.pass_id, caller.site, row=row.index), caller
        )
        call.resolve((whole.ids[:top_k], whole.probs[:top_k], whole.entropy))

    (row,), call = context.logits(caller), _Call(context, caller)
    call.read(row, partial(context.model.backend.describe, top_k=max(top_k, RECORDED)), accept)
    return call.ticket


def _drawing(context: Context, sampler: Sampler, shaped: bool) -> _Draw:
    """On the model's thread, it gives a choice, or the reason why there can be none."""
    sample, shaper = context.model.backend.sample, context.shaper if shaped else None
    if shaper:
        rules = shaper.rules
        sampler = msgspec.structs.replace(
            sampler,
            repetition_penalty=rules.repetition_penalty,
            frequency_penalty=rules.frequency_penalty,
            presence_penalty=rules.presence_penalty,
            biased=len(rules.bias),
            constraint=rules.constraint,
        )

    def draw(uniform: float, logits: Floats) -> Choice | str:
        try:
            return sample(logits, sampler, uniform, shaper)
        except Impasse as error:
            return str(error)

    return draw


def sample(context: Context, sampler: Sampler, shaped: bool, uniforms: list[float], caller: Caller) -> int:
    """Add a token for each number. Doing several here spares the guest a turn for each."""
    draw, temperature = _drawing(context, sampler, shaped), None if shaped else sampler.temperature
    context.sample_again = partial(_sample, context, draw, temperature, caller)
    return context.sample_again(uniforms)


def _sample(
    context: Context, draw: _Draw, temperature: float | None, caller: Caller, uniforms: list[float]
) -> int:
    stop_ids = context.model.tokenizer.stop_ids

    def accept(choice: Choice | str, row: LogitRow) -> None:
        if isinstance(choice, str):
            call.resolve(call.chosen or choice)
            return
        call.add(choice, row)
        if len(call.chosen) < len(uniforms) and choice.token not in stop_ids:
            with suppress(ValueError, Exhausted):  # the guest's next call is refused for the same reason
                call.read(next_row(), partial(draw, uniforms[len(call.chosen)]), accept, temperature)
                return
        call.resolve(call.chosen)

    def next_row() -> LogitRow:
        check_length(len(context.tokens) + 1)
        return context.logits(caller)[0]

    row, call = next_row(), _Call(context, caller)
    call.read(row, partial(draw, uniforms[0]), accept, temperature)
    return call.ticket


def force(context: Context, tokens: list[int], caller: Caller) -> int:
    """Add given tokens, with the model's opinion of each from one pass."""
    context.model.backend.check_tokens(tokens)
    check_length(len(context.tokens) + len(tokens))
    if not tokens:
        raise ValueError("there are no tokens to score")

    def accept(choice: Choice, row: LogitRow) -> None:
        call.add(choice, row)
        if len(call.chosen) == len(tokens):
            context.keep_trial(len(tokens) - 1, caller)
            call.resolve(call.chosen)

    context.run.spell_out(context.model, tokens)
    rows, call = context.logits(caller, Trial.chain(tokens[:-1])), _Call(context, caller)
    for row, token in zip(rows, tokens, strict=True):
        call.read(row, partial(context.model.backend.score, token=token), accept, 1)
    return call.ticket


def verify(
    context: Context, sampler: Sampler, shaped: bool, uniforms: list[float], trial: Trial, caller: Caller
) -> int:
    """Like `sample`, in one pass, for as long as each draw is among the drafts. So drafts change no draw."""
    context.model.backend.check_tokens(list(trial.tokens))
    check_length(len(context.tokens) + len(uniforms))
    if not len(trial.tokens) == len(trial.parents) <= MAX_DRAFTS:
        raise ValueError(f"the drafts have {len(trial.tokens)} tokens; the limit is {MAX_DRAFTS}")
    if not all(-1 <= parent < index for index, parent in enumerate(trial.parents)):
        raise ValueError("a draft must come after its parent")
    draw, stop_ids = _drawing(context, sampler, shaped), context.model.tokenizer.stop_ids
    children = {pair: index for index, pair in enumerate(zip(trial.parents, trial.tokens, strict=True))}

    def walk(_: Floats) -> tuple[list[Choice | str], list[int], list[int]]:
        logits = [row.values for row in rows if row.values is not None]
        choices: list[Choice | str] = []
        path = [-1]
        for uniform in uniforms:
            choices.append(choice := draw(uniform, logits[path[-1] + 1]))
            if isinstance(choice, str) or (child := children.get((path[-1], choice.token))) is None:
                break
            path.append(child)
            if choice.token in stop_ids:
                break
        return choices, path[1:], [int(values.argmax()) for values in logits[1:]]

    def accept(result: tuple[list[Choice | str], list[int], list[int]], row: LogitRow) -> None:
        choices, path, predictions = result
        context.emit(
            events.DraftsChecked(context.id, row.pass_id, [*trial.tokens], [*trial.parents], path), caller
        )
        for choice, node in zip(choices, [-1, *path], strict=False):
            if isinstance(choice, Choice):
                call.add(choice, rows[node + 1])
        # Only the first draft lies in the right slots. Tokens from any other run again with the next pass.
        in_place = next((depth for depth, node in enumerate(path) if node != depth), len(path))
        context.keep_trial(min(in_place, max(len(call.chosen) - 1, 0)), caller)
        call.resolve((call.chosen, predictions) if call.chosen else choices[0])

    context.run.spell_out(context.model, trial.tokens)
    rows, call = context.logits(caller, trial), _Call(context, caller)
    call.read(rows[-1], walk, accept)
    return call.ticket
