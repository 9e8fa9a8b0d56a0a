"""`workbench:runner/contexts`: token sequences on paged KV."""

import json
from typing import Any

import msgspec

from engine.api.runner.refusals import refusable
from engine.backend.sampling.penalties_and_masks import Rules
from engine.backend.sampling.settings import RawSampler, checked_sampler
from engine.backend.text.chat import Conversation
from engine.backend.text.dialect import Message
from engine.protocol.values import MAX_VALUE, Priority, check_text
from engine.resources.pool import Exhausted
from engine.runtime.arrays import held
from engine.runtime.contexts import activations, decoding, turns
from engine.runtime.contexts.context import Context
from engine.runtime.contexts.relay import Relay
from engine.runtime.contexts.selection import Address
from engine.runtime.contexts.visibility import Trial
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay

interface = Interface("workbench:runner/contexts")

RawEdit = tuple[int, list[int]]  # how many tokens stay, and those that follow
RawCaller = tuple[int, int]


_context = Context.of_handle
_address = msgspec.json.Decoder(Address).decode


@interface.function(Replay.REPEAT)
@refusable
def open(run: Run, model: str, template_arguments: str, caller: RawCaller) -> int:
    conversation = Conversation(dict(json.loads(template_arguments)))
    return Context.open(run, run.resources.model(model), conversation, run.caller(caller)).handle


@interface.function(Replay.REPEAT)
@refusable
def fork(run: Run, context: int, caller: RawCaller) -> int:
    return _context(run, context).fork(run.caller(caller)).handle


@interface.function(Replay.FREE)
def close(run: Run, contexts: list[int]) -> None:
    for context in contexts:
        if isinstance(target := run.handles.get(context), Context):
            target.close()


@interface.function(Replay.EXPORT)
@refusable
def export_as(run: Run, context: int, name: str, caller: RawCaller) -> None:
    _context(run, context).export(name, run.caller(caller))


@interface.function(Replay.IMPORT)
@refusable
def from_export(run: Run, model: str, name: str, caller: RawCaller) -> tuple[int, bool]:
    context = Context.from_export(run, run.resources.model(model), name, run.caller(caller))
    return context.handle, context.awaits_answer


@interface.function(Replay.REPEAT)
@refusable
async def add_messages(run: Run, context: int, messages: str, caller: RawCaller) -> RawEdit:
    check_text(messages, "JSON of the messages", MAX_VALUE)
    parsed = msgspec.json.decode(messages, type=list[Message])
    return (await _context(run, context).add_messages(parsed, run.caller(caller)))[:2]


@interface.function(Replay.REPEAT)
@refusable
async def open_answer(
    run: Run, context: int, prefix: str | None, reasoning: str, caller: RawCaller
) -> RawEdit:
    return (await _context(run, context).open_answer(prefix, run.caller(caller), reasoning))[:2]


@interface.function(Replay.REPEAT)
@refusable
async def fill(run: Run, context: int, text: str, caller: RawCaller) -> RawEdit:
    return (await _context(run, context).fill(text, run.caller(caller)))[:2]


@interface.function(Replay.REPEAT)
@refusable
def append(run: Run, context: int, tokens: list[int], caller: RawCaller) -> None:
    _context(run, context).append(tokens, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def append_vector(run: Run, context: int, vector: held.Operand, caller: RawCaller) -> None:
    target = _context(run, context)
    target.model.require("embeddings")
    values = run.events.definitions.hold(held.model_vector(run, target.model, vector), run.allowance)
    target.append_vector(values, run.caller(caller))


@interface.function(Replay.REPEAT)
def unfinished_character(run: Run, context: int) -> bytes:
    return _context(run, context).unfinished_character()


@interface.function(Replay.REPEAT)
def tail(run: Run, context: int, start: int) -> list[int]:
    return _context(run, context).tokens[start:].tolist()


@interface.function(Replay.REPEAT)
def truncate(run: Run, context: int, length: int, caller: RawCaller) -> bool:
    target = _context(run, context)
    target.truncate(length, run.caller(caller))
    return target.awaits_answer


@interface.function(Replay.REPEAT)
@refusable
async def tokenize_next(run: Run, context: int, text: str) -> list[int]:
    return await _context(run, context).tokenize_next(text)


@interface.function(Replay.REPEAT)
@refusable
def set_hidden(run: Run, context: int, start: int, end: int, hidden: bool, caller: RawCaller) -> None:
    _context(run, context).set_hidden(start, end, hidden, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def drop_hidden(run: Run, context: int, caller: RawCaller) -> int:
    return _context(run, context).drop_hidden(run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def compact(run: Run, context: int, caller: RawCaller) -> int:
    return _context(run, context).compact(run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def set_adapter(run: Run, context: int, pointer: int | None, seed: int, caller: RawCaller) -> None:
    target = _context(run, context)
    number = None
    if pointer is not None:
        (number,) = run.resources.holdings(target.model, "adapters").pointers.resolve([pointer])
    target.set_adapter(number, seed, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def set_lora(run: Run, context: int, name: str, caller: RawCaller) -> None:
    _context(run, context).set_lora(name, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def steer(run: Run, context: int, layer: int, vector: held.Operand | None, caller: RawCaller) -> None:
    target = _context(run, context)
    steering = activations.steering(run, target.model, target.steering, layer, vector)
    target.set_steering(steering, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def patch(run: Run, context: int, address: str, value: held.Operand | None, caller: RawCaller) -> None:
    activations.patch(_context(run, context), _address(address), value, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def read_point(run: Run, context: int, address: str, caller: RawCaller) -> activations.Awaited:
    return activations.read(_context(run, context), _address(address), run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def hidden(run: Run, context: int, layer: int, caller: RawCaller) -> activations.Awaited:
    return activations.hidden(_context(run, context), layer, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def attention(run: Run, context: int, layer: int | None, head: int | None, caller: RawCaller) -> int:
    return activations.attention(_context(run, context), layer, head, run.caller(caller))


@interface.function(Replay.REPEAT)
def set_priority(run: Run, context: int, priority: Priority) -> None:
    _context(run, context).priority = priority


@interface.function(Replay.INEXACT)  # The room in a plan follows from the pool's size.
@refusable
async def begin(run: Run, context: int, wishes: str) -> str:
    parsed = msgspec.json.decode(wishes, type=turns.Wishes) if wishes else None
    return msgspec.json.encode(await turns.begin(_context(run, context), parsed)).decode()


@interface.function(Replay.REPEAT)
@refusable
async def read_turn(run: Run, context: int, end: int, ends: bool) -> str:
    return json.dumps(await turns.read(_context(run, context), end, ends))


@interface.function(Replay.REPEAT)
def begin_relay(run: Run, context: int, caller: RawCaller) -> None:
    target = _context(run, context)
    reader, position = target.reading[:2] if target.reading else (None, 0)
    target.relay = Relay(run, run.caller(caller), reader, position)


@interface.function(Replay.REPEAT)
def end_relay(run: Run, context: int) -> list[str]:
    target = _context(run, context)
    relay, target.relay = target.relay, None
    if relay and target.reading:
        target.reading = target.reading._replace(position=relay.position)
    return list(relay.kinds) if relay else []


@interface.function(Replay.INEXACT)  # The most tokens follow from the pool's size.
@refusable
async def recap_turn(run: Run, context: int, only_new: bool) -> str:
    target = _context(run, context)
    return json.dumps([*await turns.recap(target, only_new), target.model.context_length])


@interface.function(Replay.REPEAT)
async def thinking_end(run: Run, context: int) -> int:
    return await turns.thinking_end(_context(run, context))


@interface.function(Replay.REPEAT)
@refusable
async def shape(run: Run, context: int, rules: str, healed: list[int]) -> None:
    await decoding.shape(_context(run, context), msgspec.json.decode(rules, type=Rules), healed)


@interface.function(Replay.REPEAT)
async def is_complete(run: Run, context: int) -> bool:
    return await decoding.is_complete(_context(run, context))


def _checked(uniforms: list[float]) -> list[float]:
    if not uniforms or not all(0 <= uniform < 1 for uniform in uniforms):
        raise ValueError("uniforms must be one or more numbers in [0, 1)")
    return uniforms


@interface.function(Replay.REPEAT)
@refusable
def sample(
    run: Run,
    context: int,
    settings: RawSampler,
    shaped: bool,
    uniforms: list[float],
    expected: int,
    caller: RawCaller,
) -> int:
    target, sampler = _context(run, context), checked_sampler(settings)
    target.goal = len(target.tokens) + expected
    return decoding.sample(target, sampler, shaped, _checked(uniforms), run.caller(caller))


@interface.function(Replay.DRAW)
def sample_again(run: Run, context: int, uniform: float) -> Any:
    again = _context(run, context).sample_again
    try:
        return run.tickets.wait_for(again([uniform])) if again and 0 <= uniform < 1 else "null"
    except (ValueError, Exhausted):
        return "null"


@interface.function(Replay.REPEAT)
@refusable
def verify(
    run: Run,
    context: int,
    settings: RawSampler,
    shaped: bool,
    uniforms: list[float],
    drafts: tuple[list[int], list[int]],
    caller: RawCaller,
) -> int:
    target, sampler = _context(run, context), checked_sampler(settings)
    return decoding.verify(target, sampler, shaped, _checked(uniforms), Trial(*drafts), run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def force(run: Run, context: int, tokens: list[int], caller: RawCaller) -> int:
    return decoding.force(_context(run, context), tokens, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def distribution(run: Run, context: int, top_k: int, caller: RawCaller) -> int:
    return decoding.distribution(_context(run, context), top_k, run.caller(caller))
