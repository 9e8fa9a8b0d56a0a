"""Reads a context's logits to give distributions, draw tokens, score tokens and verify drafts.

Each of these functions returns a ticket. `runner.wit` gives the form of the ticket's outcome.
"""

import asyncio
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import structs

from engine.backend.sampling.penalties_and_masks import Rules, Shaper
from engine.backend.sampling.settings import mass_temperature
from engine.backend.text.grammar import Impasse, Matcher, TextOrCalls
from engine.backend.text.healing import MOST_HEALED
from engine.backend.text.tokenizer import MID_TEXT
from engine.protocol import events
from engine.protocol.debugging import Candidate
from engine.protocol.values import RECORDED, Choice, Distribution, Sampler, check_text
from engine.resources.pool import Exhausted
from engine.runtime.contexts import turns
from engine.runtime.contexts.context import Context
from engine.runtime.contexts.sequence import check_length
from engine.runtime.contexts.visibility import Trial
from engine.runtime.reporting import tape
from engine.runtime.reporting.debug_hooks import PendingDraw, favouring
from engine.runtime.reporting.run_events import Caller
from engine.scheduler.work import BATCH_TOKENS, TILE, Draws, Floats, LogitRow, Readout

MAX_DRAFTS = BATCH_TOKENS - 1
_LOWEST = -sys.float_info.max  # JSON has no infinity.

_Draw = Callable[[float, Floats], Choice | str]


class _Call:
    """One request of the guest's, which may add tokens to its context."""

    def __init__(self, context: Context, caller: Caller, shaped: bool = False) -> None:
        self.chosen: list[tuple[Any, ...]] = []
        self.ticket = context.run.tickets.issue(self._cancelled)
        self._context = context
        self._caller = caller
        self._shaper = context.shaper if shaped else None
        self._draw_id = context.run.next_draw_request()

    def is_wanted(self) -> bool:
        run = self._context.run
        return self.ticket in run.tickets and self._context.id in run.resources.contexts

    def read(
        self,
        row: LogitRow,
        compute: Callable[[Floats], Any],
        accept: Callable[[Any, LogitRow], None],
        temperature: float | None = None,
        draws: Draws | None = None,
    ) -> None:
        def deliver(result: Any) -> None:
            if self.is_wanted():
                accept(result, row)

        owner = self._context.run.id
        self._context.model.submit(
            Readout(owner, row, compute, deliver, temperature, draws, len(self.chosen))
        )

    def offer(self, found: Choice | Distribution, row: LogitRow, proceed: Callable[[Any], None]) -> None:
        """Passes a draw or a distribution through the run's debugger, if it has one, and onto the tape.

        `proceed` gets the final choice. For a distribution, it gets the token that the user forced, or None.
        """
        context, task, choice = self._context, self._caller.task, found if isinstance(found, Choice) else None
        run, handle = context.run, context.handle
        if not (debugger := run.events.debugger):
            run.tape.add(tape.Pick(self._draw_id, choice.token if choice else None, task, handle))
            proceed(choice)
            return

        def release(draw: PendingDraw) -> None:
            proceed(draw.candidate.choice or draw.token)

        top = found.distribution if isinstance(found, Choice) else found
        candidate = Candidate(context.model.name, context.id, len(context.tokens), row.pass_id, top, choice)
        draw = PendingDraw(self._draw_id, task, candidate, row.values, release, self.is_wanted, handle)
        if self._shaper:
            draw.on_replace = self._shaper.consume
        debugger.offer(draw)

    def add(self, choice: Choice, row: LogitRow) -> None:
        """Adds the token to the context. Call this right after the token's entry is put on the tape."""
        context, caller = self._context, self._caller
        moment = context.run.tape.length - 1
        piece = context.model.tokenizer.pieces[choice.token]
        context.add_chosen(choice.token)
        context.run.events.spell_out(context.model, choice.ids)
        text = piece.decode(errors="backslashreplace")
        event = events.TokenChosen(context.id, text, choice, row.pass_id, caller.site, row.index, moment)
        context.emit(event, caller)
        if self._shaper and self._shaper.spaced_at == len(context.tokens) - 1:
            piece = piece.removeprefix(b" ")
        if context.relay and choice.token not in context.model.tokenizer.stop_ids:
            context.relay.send(context.tokens, piece)
        entry = choice.token, max(choice.logprob, _LOWEST), piece.decode("latin-1")
        count = context.top_logprobs
        self.chosen.append(entry if count is None else (*entry, _likeliest(choice, count)))

    def resolve(self, outcome: Any) -> None:
        self._context.run.tickets.resolve(self.ticket, outcome)

    def _cancelled(self) -> None:
        if self._context.id in self._context.run.resources.contexts:
            self._context.keep_trial(0, self._caller)


def _likeliest(choice: Choice, count: int) -> list[tuple[int, float]]:
    """Returns the likeliest tokens with their log-probabilities. The chosen one has the very value of its own."""
    top = choice.distribution
    return [
        (
            token,
            max(choice.logprob, _LOWEST) if token == choice.token else math.log(prob) if prob else _LOWEST,
        )
        for token, prob in zip(top.ids[:count], top.probs, strict=False)
    ]


async def shape(context: Context, rules: Rules, healed: list[int]) -> None:
    """Sets the rules for the draws that follow. Those must first spell the `healed` tokens' text.

    Without a grammar, the rules then hold for one draw only.
    """
    backend = context.model.backend
    if len(healed) > MOST_HEALED:
        raise ValueError(f"at most {MOST_HEALED} tokens can be healed")
    for tokens in (list(rules.bias), rules.banned, rules.allowed or [], healed):
        backend.check_tokens(tokens)
    if not rules.repetition_penalty > 0:
        raise ValueError("repetition_penalty must be above 0")
    check_text(rules.grammar[1] if rules.grammar else "")
    matcher: Matcher | None = None
    if rules.grammar:
        lead = backend.tokenizer.decode(healed)
        spaced = backend.tokenizer.decode(await context.tokenize_next("a")).endswith(" a")
        matcher = await asyncio.to_thread(backend.grammars.matcher, *rules.grammar, lead, spaced)
        if rules.calls:
            check_text(rules.calls)
            calls = await asyncio.to_thread(backend.grammars.matcher, "grammar", rules.calls, lead, spaced)
            matcher = TextOrCalls(
                backend.tokenizer.encode(backend.turns.open_content, MID_TEXT), matcher, calls
            )
    elif healed:
        rules = _healing(rules, await asyncio.to_thread(backend.healer.candidates, healed))
    if rules.calls and not rules.grammar:
        matcher = await turns.watch(context, rules.calls)
    create = partial(Shaper, rules, backend.tokenizer.pieces, context.tokens[:], matcher)
    context.shaper = await asyncio.to_thread(create) if rules.dry else create()


async def is_complete(context: Context) -> bool:
    shaper, stop_ids = context.shaper, context.model.tokenizer.stop_ids
    return shaper is not None and await asyncio.to_thread(shaper.is_complete, stop_ids)


def _healing(rules: Rules, candidates: list[int]) -> Rules:
    """Allows only the candidates. The first is the prompt's own token, which no rule may bar."""
    own, *longer = candidates
    allowed = set(longer) if rules.allowed is None else set(longer).intersection(rules.allowed)
    return structs.replace(
        rules, allowed=[own, *allowed], banned=[each for each in rules.banned if each != own]
    )


def distribution(context: Context, top_k: int, caller: Caller) -> int:
    def accept(whole: Distribution, row: LogitRow) -> None:
        recorded = Distribution(whole.ids[:RECORDED], whole.probs[:RECORDED], whole.entropy, whole.log_total)

        def proceed(forced: int | None) -> None:
            context.run.events.spell_out(context.model, recorded.ids)
            event = events.DistributionRead(context.id, recorded, row.pass_id, caller.site, row=row.index)
            event.moment = context.run.tape.length - 1
            context.emit(event, caller)
            call.resolve((*favouring(forced, whole.ids[:top_k], whole.probs[:top_k]), whole.entropy))

        call.offer(recorded, row, proceed)

    row, call = context.next_logits(caller), _Call(context, caller)
    describe = partial(context.model.backend.describe, top_k=max(top_k, RECORDED))
    call.read(row, describe, accept, 0 if top_k <= RECORDED else None)
    return call.ticket


def _drawing(context: Context, sampler: Sampler, shaped: bool) -> _Draw:
    """Returns a function for the model's thread. That gives a choice, or the reason why there is none."""
    sample, shaper = context.model.backend.sample, context.shaper if shaped else None
    if shaper:
        sampler = shaper.rules.joined(sampler)

    def draw(uniform: float, logits: Floats) -> Choice | str:
        try:
            return sample(logits, sampler, uniform, shaper)
        except Impasse as error:
            return str(error)

    return draw


def sample(context: Context, sampler: Sampler, shaped: bool, uniforms: list[float], caller: Caller) -> int:
    """Draws a token for each of `uniforms`. Drawing several in one call saves the guest a turn for each."""
    draw = _drawing(context, sampler, shaped)
    temperature = None if shaped else mass_temperature(sampler)
    stop_ids = context.model.tokenizer.stop_ids
    backend = context.model.backend

    def start(uniforms: list[float], repeats: bool = True) -> int:
        def next_row(index: int) -> LogitRow:
            check_length(len(context.tokens) + 1)
            return context.next_logits(caller, lasting=not (index or repeats))

        def read(row: LogitRow) -> None:
            call.read(row, partial(draw, uniforms[len(call.chosen)]), accept, temperature, draws)

        def accept(choice: Choice | str, row: LogitRow) -> None:
            if isinstance(choice, str):
                call.resolve(call.chosen or choice)
            elif row.values is None and context.run.events.debugger:
                go_on()  # The debugger has just been attached, and needs the logits to force a token.
            else:
                call.offer(choice, row, partial(proceed, row))

        def proceed(row: LogitRow, choice: Choice) -> None:
            call.add(choice, row)
            if len(call.chosen) < len(uniforms) and choice.token not in stop_ids:
                go_on()
            else:
                call.resolve(call.chosen)

        def go_on() -> None:
            try:
                read(next_row(len(call.chosen)))
            except (ValueError, Exhausted) as error:  # The guest's next call is refused for the same reason.
                call.resolve(call.chosen or str(error))

        draws = None
        if not (shaped or context.run.events.debugger):
            draws = Draws(draw, uniforms, stop_ids, backend.max_position + 1)
        row, call = next_row(0), _Call(context, caller, shaped)
        read(row)
        return call.ticket

    context.sample_again = start
    return start(uniforms, False)


def force(context: Context, tokens: list[int], caller: Caller) -> int:
    """Adds the given tokens, and scores them all with one pass."""
    context.model.backend.check_tokens(tokens)
    check_length(len(context.tokens) + len(tokens))
    if not tokens:
        raise ValueError("there are no tokens to score")
    ranks: list[int] = []

    def accept(choice: Choice, row: LogitRow) -> None:
        context.run.tape.add(tape.Scored(caller.task))
        call.add(choice, row)
        ranks.append(choice.rank)
        if len(call.chosen) == len(tokens):
            context.mark_tiled(len(context.tokens) - len(tokens), len(context.tokens))
            context.keep_trial(len(tokens) - 1, caller)
            call.resolve((call.chosen, ranks))

    context.run.events.spell_out(context.model, tokens)
    rows, call = context.logits(caller, Trial.chain(tokens[:-1], len(tokens) >= TILE)), _Call(context, caller)
    for row, token in zip(rows, tokens, strict=True):
        call.read(row, partial(context.model.backend.score, token=token), accept, 0)
    return call.ticket


def verify(
    context: Context, sampler: Sampler, shaped: bool, uniforms: list[float], trial: Trial, caller: Caller
) -> int:
    """Draws as `sample` does, from one pass, while each draw is among the drafts. Drafts change no draw."""
    context.model.backend.check_tokens(list(trial.tokens))
    check_length(len(context.tokens) + len(uniforms))
    if not len(trial.tokens) == len(trial.parents) <= MAX_DRAFTS:
        raise ValueError(f"the drafts have {len(trial.tokens)} tokens; the limit is {MAX_DRAFTS}")
    if not all(-1 <= parent < index for index, parent in enumerate(trial.parents)):
        raise ValueError("a draft must come after its parent")
    draw, stop_ids = _drawing(context, sampler, shaped), context.model.tokenizer.stop_ids
    children = {pair: index for index, pair in enumerate(zip(trial.parents, trial.tokens, strict=True))}

    path: list[int] = []  # These are the indices of the drafts that have been drawn.
    announced: list[int] | None = None
    predictions: list[int] = []

    def walk(_: Floats) -> tuple[list[Choice | str], list[int]]:
        """Draws along the tree of drafts. With a debugger, which may change a draw, it draws only once."""
        logits = [row.values for row in rows if row.values is not None]
        predictions[:] = predictions or [int(values.argmax()) for values in logits[1:]]
        choices: list[Choice | str] = []
        nodes = [-1, *path]
        for uniform in uniforms[len(path) :][: 1 if context.run.events.debugger else None]:
            choices.append(choice := draw(uniform, logits[nodes[-1] + 1]))
            if isinstance(choice, str) or (child := children.get((nodes[-1], choice.token))) is None:
                break
            nodes.append(child)
            if choice.token in stop_ids:
                break
        return choices, nodes[1:]

    def announce(accepted: list[int]) -> None:
        nonlocal announced
        if accepted != announced:
            announced, tree = accepted, ([*trial.tokens], [*trial.parents])
            context.emit(events.DraftsChecked(context.id, rows[-1].pass_id, *tree, accepted), caller)

    def accept(result: tuple[list[Choice | str], list[int]], _: LogitRow) -> None:
        if announced is None:
            announce(result[1])
        offer(result[0])

    def offer(choices: list[Choice | str]) -> None:
        row = rows[path[-1] + 1 if path else 0]
        if isinstance(first := choices[0], str):
            finish(first)
        else:
            call.offer(first, row, partial(proceed, row, first, choices[1:]))

    def proceed(row: LogitRow, drawn: Choice, rest: list[Choice | str], choice: Choice) -> None:
        call.add(choice, row)
        if (child := children.get((path[-1] if path else -1, choice.token))) is not None:
            path.append(child)
        if child is None or choice.token in stop_ids or len(call.chosen) == len(uniforms):
            finish(None)
        elif rest and choice is drawn:
            offer(rest)
        else:
            call.read(rows[-1], walk, accept)

    def finish(impasse: str | None) -> None:
        announce(path)
        # Only the first draft is in the right slots. Tokens of any other draft run again in the next pass.
        in_place = next((depth for depth, node in enumerate(path) if node != depth), len(path))
        context.keep_trial(min(in_place, max(len(call.chosen) - 1, 0)), caller)
        call.resolve((call.chosen, predictions) if call.chosen else impasse)

    context.run.events.spell_out(context.model, trial.tokens)
    rows, call = context.logits(caller, trial), _Call(context, caller, shaped)
    call.read(rows[-1], walk, accept)
    return call.ticket
