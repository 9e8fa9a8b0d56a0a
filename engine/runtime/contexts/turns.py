"""Tells a generation where it stands in the assistant's turn, and parses the tokens that it adds.

The SDK runs the stages of a generation: healing, thinking, and the answer. It knows no family's markers, so
it asks for a `Plan` first.
"""

import asyncio
import re
from bisect import bisect_left
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from engine.backend.text.grammar import GrammarMatcher, Kind
from engine.backend.text.healing import MOST_HEALED
from engine.backend.text.tokenizer import unguarded
from engine.backend.text.turns import Part
from engine.backend.text.turns.reader import TurnReader
from engine.backend.text.turns.schemas import strict_names
from engine.backend.text.turns.watch import CallWatch
from engine.protocol.values import RECORDED, check_text
from engine.runtime.contexts.context import Context, Reading
from engine.scheduler.work import EMBEDDED

if TYPE_CHECKING:  # It imports torch, and the engine starts without that.
    from engine.backend.backend import Backend

_HEADER_TOKENS = 64  # So many tokens before an answer hold its header, and what the template opens after it.


class Wishes(Struct, frozen=True):
    """Those arguments of `generate` that need more than plain draws."""

    constraint: tuple[Kind, str] | None = None
    tool_choice: str = ""  # It is "auto", "none" or "required" if the program has named one.
    tool_names: list[str] | None = None
    one_call: bool = False
    has_budget: bool = False
    heal: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=RECORDED)] | None = None


class Thinking(Struct, frozen=True):
    """How thinking may begin and end from here on."""

    opening: str  # The model begins to think if it writes this. It is empty if the model is thinking.
    padding: str  # The template puts this after the opening.
    recent: str  # The text so far ends with this, which may be the start of `end`.
    end: str
    end_token: int | None  # If the vocabulary has a token for `end`, only that one counts.
    closing: str  # This ends the thinking by force. It contains `end`.


class Plan(Struct, omit_defaults=True):
    unfinished: str = ""  # These bytes, as Latin-1, begin a character at the context's end.
    parsed: bool = False  # The text may hold more than content.
    verbatim: bool = False  # The constrained text is all content, whatever it looks like.
    room: int = 0  # So many more tokens fit both the trained context and the pool.
    grammar: str | None = None  # It enforces the tool choice.
    calls: str | None = None  # The model may follow this grammar in place of the constraint, or of free text.
    thinking: Thinking | None = None  # It is set if the thinking needs a stage of its own.
    lead: str = ""  # If the model does not think, this must come before the constrained text.
    healed: int = 0  # So many tokens at the end are to be drawn again.
    healed_bytes: int = 0


async def begin(context: Context, wishes: Wishes | None) -> Plan:
    """Starts a generation. If the plan says that its text is parsed, `read` gives the parts."""
    model, start, length = context.model, _answer_start(context), len(context.tokens)
    backend, tools = model.backend, context.conversation.arguments.get("tools")
    plan = Plan(context.unfinished_character().decode("latin-1"))
    earlier, context.reading = context.reading, None
    context.top_logprobs = wishes.top_logprobs if wishes else None
    if start is not None and (tools or backend.turns.open_thinking or not backend.turns.is_plain):
        resumes = earlier is not None and earlier.awaits_generation and earlier.position == length
        reader = earlier.reader if earlier and resumes else _reader(context, start, length)
        plan.parsed, context.reading = True, Reading(reader, length)
    is_strict = start is not None and bool(strict_names(tools))
    if wishes is None and not is_strict:
        return plan
    wishes = wishes or Wishes()
    check_text(wishes.constraint[1] if wishes.constraint else "")
    if wishes.tool_choice == "required" and (start is None or not tools):
        raise ValueError("tool_choice needs a Context(tools=...) in which the assistant's turn is next")
    plan.room = model.context_length - length
    if wishes.heal:
        await _plan_healing(plan, context, context.conversation.end if start is None else start)
    needs_turn = wishes.constraint or wishes.has_budget or wishes.tool_choice in ("none", "required")
    if start is not None and plan.parsed and needs_turn:
        before = _reader(context, start, length)

        def plan_turn() -> None:
            if wishes.tool_choice == "required":
                several = not (wishes.tool_names or wishes.one_call)
                plan.grammar = backend.turns.call_grammar(tools, wishes.tool_names, several)
            elif wishes.tool_choice == "auto" and wishes.constraint and tools:
                if length == start or backend.turns.parser(before.prefix).is_first:
                    plan.calls = backend.turns.lenient_grammar(tools, not wishes.one_call)
            elif wishes.tool_choice == "none" and not wishes.constraint:
                is_first = length == start or backend.turns.parser(before.prefix).is_first
                plan.grammar = backend.turns.text_grammar(bool(tools) and is_first)
            _plan_thinking(plan, wishes, backend, before.prefix, bool(tools), has_begun=length > start)

        await asyncio.to_thread(plan_turn)
    if is_strict and not wishes.constraint and wishes.tool_choice in ("", "auto"):
        plan.calls = await asyncio.to_thread(backend.turns.strict_grammar, tools, not wishes.one_call)
    if wishes.tool_choice == "none" and context.reading:
        context.reading.reader.tools = None  # A call without a marker counts only if it names a tool.
    if wishes.tool_choice == "required" and not plan.thinking:
        # Llama's calls have no marker, and count only at a turn's start. A forced call counts after any text.
        reader = TurnReader(backend.turns, backend.tokenizer, tools, [])
        reader.repeated, context.reading = plan.healed_bytes, Reading(reader, length - plan.healed)
    return plan


async def watch(context: Context, grammar: str) -> CallWatch:
    """Returns a matcher that leaves the open answer free until it begins a call, which must fit `grammar`."""
    if (start := _answer_start(context)) is None:
        raise ValueError("no assistant's turn is open, so no call can begin")
    check_text(grammar)
    backend, reader, begun = context.model.backend, _reader(context, start, start), context.tokens[start:]

    def create() -> CallWatch:
        calls = backend.grammars.matcher("grammar", grammar)
        assert isinstance(calls, GrammarMatcher)
        spelled = [token for token in begun if token != EMBEDDED]
        return CallWatch(backend.turns, backend.tokenizer, calls, reader, spelled)

    return await asyncio.to_thread(create)


async def read(context: Context, end: int, ends: bool) -> list[Part]:
    """Returns the parts that the generation's tokens up to `end` have made certain. It `ends` with the last."""
    if not (reading := context.reading):
        raise ValueError("no generation is under way in an assistant's turn")
    tokens = context.tokens[reading.position : end]
    context.reading = None if ends else Reading(reading.reader, reading.position + len(tokens))
    if reading.reader.is_quick(len(tokens)):
        return reading.reader.read(tokens, ends)
    return await asyncio.to_thread(reading.reader.read, tokens, ends)


async def recap(context: Context, only_new: bool) -> tuple[int, list[Part]]:
    """Returns where the open answer starts, and its certain parts. The next generation reports the rest."""
    if only_new or (start := _answer_start(context)) is None:
        return len(context.tokens), []
    reader = _reader(context, start, start)
    context.reading = Reading(reader, len(context.tokens), awaits_generation=True)
    tokens = context.tokens[start:]
    return start, await asyncio.to_thread(reader.read, tokens, False) if tokens else []


async def thinking_end(context: Context) -> int:
    """Returns the index after the marker that ends the open answer's thinking, or 0 if it has no thinking."""
    backend, start = context.model.backend, _answer_start(context)
    if start is None or not (end := backend.turns.end_thinking):
        return 0
    tokens, reader = context.tokens[start:], _reader(context, start, len(context.tokens))

    def find() -> int:
        if (token := _end_token(backend)) is not None:
            count = tokens.index(token) + 1 if token in tokens else 0
        else:
            before, marker, _ = backend.tokenizer.to_bytes(tokens).partition(end.encode())
            ends = list(accumulate(len(backend.tokenizer.to_bytes([each])) for each in tokens))
            count = bisect_left(ends, len(before + marker)) + 1 if marker else 0
        if count:
            return start + count
        return start + len(tokens) if backend.turns.parser(reader.prefix).thinking else 0

    return await asyncio.to_thread(find)


def _end_token(backend: "Backend") -> int | None:
    match backend.tokenizer.split_added(backend.turns.end_thinking or ""):
        case [int(token)]:
            return token
    return None


def _answer_start(context: Context) -> int | None:
    """Returns the index of the first token after the generation prompt. It is None if no answer is open."""
    conversation, tokenizer, tokens = context.conversation, context.model.tokenizer, context.tokens
    if conversation.answer is None:
        return None
    start = conversation.end
    left = len(unguarded(conversation.answer).encode()) - len(tokenizer.to_bytes(conversation.missing))
    while left > 0 and start > 1:
        start -= 1
        left -= len(tokenizer.covered(tokens[start], tokens[start - 1]))
    return start


def _reader(context: Context, start: int, end: int) -> TurnReader:
    """Returns a reader for the tokens from `end` on, in the answer that begins at `start`."""
    backend, tools = context.model.backend, context.conversation.arguments.get("tools")
    before = context.tokens[max(start - _HEADER_TOKENS, 0) : end]
    return TurnReader(backend.turns, backend.tokenizer, tools, before)


async def _plan_healing(plan: Plan, context: Context, start: int) -> None:
    """The template's own tokens, which end at `start`, stay. So do hidden and patched ones, and the very first."""
    backend, length = context.model.backend, len(context.tokens)
    tail = context.tokens[max(start, context.pinned_end, 1, length - MOST_HEALED) :]
    plan.healed = await asyncio.to_thread(backend.healer.count, tail)
    plan.healed_bytes = len(backend.tokenizer.to_bytes(tail[len(tail) - plan.healed :]))
    if context.reading:
        context.reading.reader.repeated = plan.healed_bytes
        context.reading = Reading(context.reading.reader, length - plan.healed)


def _plan_thinking(
    plan: Plan, wishes: Wishes, backend: "Backend", prefix: str, has_tools: bool, has_begun: bool
) -> None:
    turns, (kind, source) = backend.turns, wishes.constraint or (None, "")
    constrained = bool(kind or plan.grammar)
    # Where calls and content open differently, a model that is free to choose writes that opening itself.
    is_content = constrained and wishes.tool_choice != "required" and not plan.calls
    closing = turns.close_thinking if is_content or not has_tools else turns.close_thinking_for_calls
    end, end_token = turns.end_thinking or "", _end_token(backend)
    ids = set(map(int, re.findall(r"<\[(\d{1,9})\]>", source)))
    if end and kind != "json_schema" and (end in source.replace("\\", "") or end_token in ids):
        if wishes.has_budget:
            raise ValueError(
                f"thinking_budget cannot apply, because this constraint names {end} and so governs the thinking "
                "too; bound the thinking in the constraint, or leave that marker out"
            )
        return  # The constraint names the end of the thinking, so it governs the thinking too.
    plan.verbatim = kind in ("regex", "json_schema", "choices") and not plan.calls
    if not (turns.open_thinking and closing):
        return
    if turns.may_think(prefix):
        opening = turns.open_thinking.rstrip()
        rest = "" if turns.parser(prefix).thinking else _rest_of(opening, prefix)
        padding = turns.open_thinking[len(opening) :] if rest or prefix.endswith(opening) else ""
        plan.thinking = Thinking(rest, padding, unguarded(prefix)[1 - len(end) :], end, end_token, closing)
        plan.lead = _rest_of(turns.open_content, prefix) if is_content else ""
    elif constrained and has_begun and end in prefix:
        gap, after = closing.partition(end)[2], prefix.rpartition(end)[2]
        plan.lead = gap[len(after) :] if gap.startswith(after) else ""


def _rest_of(text: str, prefix: str) -> str:
    """Returns `text` without its longest start that `prefix` ends with."""
    return next(text[size:] for size in range(len(text), -1, -1) if prefix.endswith(text[:size]))
