"""An agent that forks, calls tools and drops old results, as an inferlet and as a client of llama-server.

At each step, the agent tries several actions. Each fork writes a call, reads the tool's result, and writes a
note. One fork goes on, and keeps only its latest results.

Neither side computes the tokens after a dropped result again, so both keep KV that has seen that result. Our tokens
keep their positions, and the server moves its tokens down to close the gap.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.peers.server import Server
from benchmarks.racing import Lap, Standing, Target
from benchmarks.table.field import DRAW, SERVER_TOP_P, Field, timed
from engine.protocol import events
from engine.protocol.commands import AnswerTool, ForgetPrefixes
from engine.protocol.values import Program, Supplies, Tool

_TASK, _STEPS, _FORKS, _WRITTEN, _RESULT, _KEPT = 64, 5, 3, 4, 16, 2
# This is `--cache-reuse`. The server moves the KV after a dropped result, if at least so many tokens match.
_LEAST_SHIFTED = 16
_TOOL = Tool("search", "Looks something up.", {"type": "object"})
_AGENT = (
    DRAW
    + b"""
async def main(prompt: list[int], steps: int, forks: int, written: int, kept: int):
    async def attempt(ctx):
        await draw(ctx, written)
        start = len(ctx.tokens)
        ctx.extend(await inferlet.call("search", query=ctx.tokens[-written:]))
        end = len(ctx.tokens)
        await draw(ctx, written)
        return ctx, (start, end)

    ctx, results = inferlet.Context(), []
    ctx.extend(prompt)
    for _ in range(steps):
        tried = await asyncio.gather(*(attempt(ctx.fork()) for _ in range(forks)))
        ctx.close()
        ctx, result = max(tried, key=lambda each: each[0].tokens[-written:])
        for other, _ in tried:
            if other is not ctx:
                other.close()
        results.append(result)
        if len(results) > kept:
            ctx.hide(*results.pop(0))
            ctx.drop_hidden()
"""
)


class _Work(NamedTuple):
    calls: int
    drawn: int
    visible: int  # The agent ends with so many tokens in view.


class _Search:
    """The tool answers at once, with a text that no cache knows."""

    def __init__(self, field: Field, number: int) -> None:
        self._text, self.calls = field.prompt(_TASK + _STEPS * _FORKS * _RESULT, number)[_TASK:], 0

    def __call__(self) -> list[int]:
        self.calls += 1
        return self._text[(self.calls - 1) * _RESULT : self.calls * _RESULT]


def agent(field: Field) -> Iterator[Standing]:
    """Both sides pick a fork by its note's ids. That stands for a judgement, and costs neither side anything."""

    def ours(number: int) -> Lap:
        field.product.ask(ForgetPrefixes())
        return timed(partial(_inferlet, field, number))

    def server(copies: bool, server: Server, number: int) -> Lap:
        return timed(partial(_client, field, server, number, copies))

    rivals = [field.forking_server(server, Target(2, True), _FORKS, 256)]
    yield from field.race(
        f"An agent, {_STEPS} steps of {_FORKS} forks that each call a tool", ours, rivals, 5
    )


def _inferlet(field: Field, number: int) -> _Work:
    search, product = _Search(field, number), field.product
    arguments = [f"--prompt={','.join(map(str, field.prompt(_TASK, number)))}", f"--steps={_STEPS}"]
    arguments += [f"--forks={_FORKS}", f"--written={_WRITTEN}", f"--kept={_KEPT}"]
    run = product.launch(Program("benchmark.py", _AGENT), arguments, number, Supplies(tools=[_TOOL]))
    drawn, hidden, length = 0, 0, 0
    for event in product.follow(run):
        match event:
            case events.ToolCalled():
                product.tell(AnswerTool(run, event.call, json.dumps(search())))
            case events.TokenChosen():
                drawn += 1
            case events.VisibilityChanged():
                hidden += event.end - event.start
            case events.PassSubmitted():
                length = max(length, event.position + len(event.tokens))
    return _Work(search.calls, drawn, length - hidden)


def _client(field: Field, server: Server, number: int, copies: bool) -> _Work:
    """The fork that goes on stays in its slot. Each later prompt finds the slot that is most like it."""
    search, parts, results = _Search(field, number), [field.prompt(_TASK, number)], list[int]()
    options: dict[str, Any] = {"response_fields": ["tokens", "id_slot"], **SERVER_TOP_P}
    ask: Callable[..., list[dict[str, Any]]] = partial(server.complete, tokens=_WRITTEN, **options)
    drawn, slot = 0, 0
    if copies:
        ask(parts, tokens=0, id_slot=slot)
    for _ in range(_STEPS):
        prompt = [token for part in parts for token in part]
        if copies:
            server.fork([slot] * _FORKS)
            calls = ask([prompt] * _FORKS, n_cache_reuse=_LEAST_SHIFTED)
        else:
            calls = ask([prompt], n_cmpl=_FORKS, id_slot=slot, n_cache_reuse=_LEAST_SHIFTED)
        tried = [(call["tokens"], search()) for call in calls]
        notes = ask([prompt + call + result for call, result in tried])
        drawn += sum(len(each["tokens"]) for each in (*calls, *notes))
        note, (call, result) = max(zip(notes, tried, strict=True), key=lambda each: each[0]["tokens"])
        results.append(len(parts) + 1)
        parts, slot = [*parts, call, result, note["tokens"]], note["id_slot"]
        if len(results) > _KEPT:
            parts[results.pop(0)] = []
    return _Work(search.calls, drawn, sum(map(len, parts)))
