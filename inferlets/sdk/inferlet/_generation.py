"""The stages behind `generate` and `stream`: healing, thinking, and the answer."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Any, Literal

from wit_world.imports import contexts

from inferlet import _checks, _host, _sites
from inferlet._drawing import Drawer
from inferlet._options import Options
from inferlet._sequence import Chosen, Sequence
from inferlet._text import TextBuilder
from inferlet._thinking import Thinking

FinishReason = Literal["stop", "length"]
Part = tuple[str, Any]

_STRIDE = 64  # One host call draws so many tokens, unless the guest must see them one by one.
_BUDGET = 2048  # This is the default for the thinking before a constraint.


class Generation(str):
    """Generated text, with its token `ids`, the model's own `logprobs` for them, and a `finish_reason`.

    `reasoning`, `content` and `tool_calls` are what the call has added to the assistant's turn, without markers.
    `stop_string` is the one that ended it. `top_logprobs`, if asked for, has the likeliest ids at each token.
    """

    __module__ = "inferlet"

    ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: FinishReason
    stop_string: str | None
    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]
    _span: tuple[int, int, int]  # its context, and its tokens there


class Scores(list[float]):
    """A log-probability for each of `ids`. `top_logprobs`, if asked for, has the likeliest ids at each.

    `ranks` has each token's place among all tokens, where 1 is the likeliest. `greedy` says whether that is 1.
    """

    __module__ = "inferlet"

    ids: list[int]
    ranks: list[int]
    greedy: list[bool]
    top_logprobs: list[dict[int, float]]


class TextStream:
    """An async iterator of generated text, in whole characters."""

    __module__ = "inferlet"

    def __init__(self, generator: "Generator") -> None:
        self._generator, self._chunks = generator, generator.stream(1)

    def __aiter__(self) -> AsyncIterator[str]:
        return self._chunks

    def __anext__(self) -> Awaitable[str]:
        return anext(self._chunks)

    def aclose(self) -> Awaitable[None]:
        return self._chunks.aclose()

    @property
    def finish_reason(self) -> FinishReason:
        """Why the text ended. Read it after the loop."""
        return self._generator.reason

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one did. Read it after the loop."""
        return self._generator.stop_string

    async def parts(self) -> AsyncIterator[Part]:
        """In place of the text, yields ("reasoning", str), ("content", str) and ("tool_call", dict) as they come.

        With `top_logprobs`, ("logprobs", list) comes before the text of its tokens. Each has `id`, `logprob` and `top`.
        """
        generator = self._generator
        if generator.has_begun:
            raise RuntimeError("this stream has begun; take either its text or its parts(), and only once")
        generator.yields_thinking = True
        async for chunk in self._chunks:
            for part in generator.new_odds(False) + generator.parts(chunk, False):
                yield part
        for part in generator.new_odds(True) + generator.parts("", True):
            yield part


class Generator:
    def __init__(self, sequence: Sequence, options: Options, site: int) -> None:
        self.reason: FinishReason = "length"
        self.has_begun = False
        self.yields_thinking = False  # It yields even the thinking before a constraint.
        self.may_relay = False  # The engine may send parts to the client, which then are not yielded.
        self.relayed: list[str] = []  # It has sent parts of these kinds.
        self._sequence = sequence
        self._options = options
        self._site = site
        self._thinking: Thinking | None = None  # It is set if the string begins with the thinking.
        self._chunks: list[str] = []  # These three hold the text after the thinking.
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._text: TextBuilder | None = None
        self._parsed = False  # The engine has a parser that awaits more tokens.
        self._verbatim_from: int | None = None  # From this token on, all text is content.
        self._early: list[Part] = []  # These were read to see whether the model has called a tool.
        self._has_called = False  # The model has made the one call that it may.
        self._listed = 0  # The odds of the tokens before this index have been given out.

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string if self._text else None

    async def generate(self) -> Generation:
        stream = self.stream(1 if self._options.stops or self._options.one_call else _STRIDE)
        result = Generation("".join([chunk async for chunk in stream]))
        result.ids, result.logprobs, result.finish_reason = self._ids, self._logprobs, self.reason
        if thinking := self._thinking:
            result.ids, result.logprobs = thinking.ids + self._ids, thinking.logprobs + self._logprobs
        parts = self.parts(result, True)
        result.reasoning = "".join([value for kind, value in parts if kind == "reasoning"])
        result.content = "".join([value for kind, value in parts if kind == "content"])
        result.tool_calls = [value for kind, value in parts if kind == "tool_call"]
        end = len(self._sequence.tokens)
        result._span = self._sequence.handle, max(end - len(result.ids), 0), end
        odds = self._sequence.odds_from(result._span[1]) if self._options.lists_odds else []
        result.top_logprobs, result.stop_string = [each["top"] for each in odds], self.stop_string
        return result

    def new_odds(self, ends: bool) -> list[Part]:
        """Returns the odds of the further tokens that no stop string can take back."""
        if not self._options.lists_odds or (not ends and self._text and self._text.may_stop):
            return []
        odds, self._listed = self._sequence.draws_from(self._listed), len(self._sequence.tokens)
        return [("logprobs", odds)] if odds else []

    def parts(self, chunk: str, ends: bool) -> list[Part]:
        """Returns the parts that have become certain with the stream's latest chunk."""
        content = [("content", chunk[:])] if chunk else []
        if not self._parsed:
            return content
        if self._verbatim_from is not None:
            return self._read(self._verbatim_from, True) + content
        if not ends and self._text and self._text.may_stop:  # The last tokens may yet be taken back.
            return []
        early, self._early = self._early, []
        return early + self._read(len(self._sequence.tokens), ends)

    def _read(self, end: int, ends: bool) -> list[Part]:
        self._drawer.check_untouched()
        self._parsed = not ends
        found = json.loads(_host.call(contexts.read_turn, self._sequence.handle, end, ends))
        if not self._options.one_call:
            return [(kind, value) for kind, value in found]
        parts = []
        for kind, value in found:
            if not self._has_called:
                parts.append((kind, value))
                self._has_called = kind == "tool_call"
        return parts

    def prepare(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the engine's plan, and the rules for the text. It raises for a bad constraint, and runs no pass."""
        self._drawer = Drawer(self._sequence, self._options, _sites.caller(self._site))
        plan = json.loads(_host.call(contexts.begin, self._sequence.handle, self._options.wishes))
        rules = self._options.rules | ({"grammar": ("grammar", plan["grammar"])} if "grammar" in plan else {})
        if "calls" in plan:
            rules["calls"] = plan["calls"]
        self._drawer.shape(rules)
        return plan, rules

    async def stream(self, stride: int) -> AsyncGenerator[str]:
        """Asks the engine for `stride` tokens of the answer at a time."""
        self.has_begun, sequence, options = True, self._sequence, self._options
        plan, rules = self.prepare()
        drawer, self._parsed = self._drawer, "parsed" in plan
        self._listed = start = len(sequence.tokens)
        total = self._total_tokens(plan)
        if not (most := min(each for each in (options.max_tokens, total) if each is not None)):
            return
        chosen: Chosen = []
        if "thinking" in plan:
            async for chunk in self._think(plan, rules, most, total, chosen):
                yield chunk
        elif "lead" in plan:
            await self._open_answer(plan["lead"], rules, total)
        elif "healed" in plan:
            chosen = await drawer.heal(rules, plan["healed"], plan["healed_bytes"])
        answer_start = len(sequence.tokens) - len(chosen)
        if self._thinking:
            most -= len(self._thinking.ids)
        elif total is not None:
            most = min(most, total - (answer_start - start))
        self._verbatim_from = answer_start if "verbatim" in plan else None
        # A grammar starts on a whole character, whatever the context ends with.
        unfinished = "" if "grammar" in rules or self._thinking else plan.get("unfinished", "")
        self._text = text = TextBuilder(options.stops, unfinished.encode("latin-1"))
        while self.reason == "length" and (left := most - len(self._ids)) > 0:
            self._chunks.append(chunk := self._take(chosen or await drawer.draw(stride, left), text))
            chosen = []
            if text.stop_at is not None:
                await self._remove_stop_string(text, bool(unfinished))
            elif options.drafter is not None:
                await drawer.review()
            if options.one_call and self._parsed and self._verbatim_from is None and not text.may_stop:
                self._early += self._read(len(sequence.tokens), False)
                self.reason = "stop" if self._has_called else self.reason
            if chunk:
                yield chunk
                if self.may_relay and self.reason == "length" and not text.is_mid_character:
                    await self._relay(most, text)
        if self.reason == "length" and self._ids and ("grammar" in rules or "calls" in rules):
            drawer.check_untouched()
            self.reason = "stop" if contexts.is_complete(sequence.handle) else "length"
        if text.stop_at is None and (chunk := text.finish()):
            yield chunk

    async def _relay(self, most: int, text: TextBuilder) -> None:
        """Draws the rest of the text while the engine sends it, unless each token needs a look from here."""
        sequence, options = self._sequence, self._options
        if options.stops or options.one_call or options.lists_odds or options.drafter is not None:
            return
        self._drawer.check_untouched()
        contexts.begin_relay(sequence.handle, _sites.caller(self._site))
        try:
            while self.reason == "length" and (left := most - len(self._ids)) > 0:
                self._take(await self._drawer.draw(_STRIDE, left), text)
        finally:
            if not sequence.closed:
                self.relayed = contexts.end_relay(sequence.handle)

    def _total_tokens(self, plan: dict[str, Any]) -> int | None:
        """Returns the limit on all that this call adds, with the thinking before a constraint."""
        total = self._options.total_tokens
        if self._options.max_tokens is not None:
            return total
        room: int = plan.get("room", 0)
        if room <= 0:
            length = len(self._sequence.tokens)
            raise ValueError(
                f"this model's maximum context length is {length + room:,} tokens, by its training and "
                f"--kv-tokens, and the text already has {length:,}"
            )
        return room if total is None else min(room, total)

    async def _think(
        self, plan: dict[str, Any], rules: dict[str, Any], most: int, total: int | None, chosen: Chosen
    ) -> AsyncGenerator[str]:
        """Runs the thinking. If the model does not think, this may leave the answer's first tokens in `chosen`."""
        drawer, options, constrained = self._drawer, self._options, "grammar" in rules
        if (budget := options.thinking_budget) is None:
            budget = min(max(plan.get("room", 0), 0) // 2, _BUDGET if total is None else total // 2)
        if constrained:
            most = _checks.U32 if total is None else total
        thinking = Thinking(drawer, plan["thinking"], self._sequence.model._stop_ids, budget, most)
        free = rules
        if constrained:
            free = {name: rule for name, rule in rules.items() if name not in ("grammar", "calls")}
            drawer.shape(free)
        if "healed" in plan:
            chosen += await drawer.heal(free, plan["healed"], plan["healed_bytes"])
        if await thinking.begins(chosen):
            text = TextBuilder((), plan.get("unfinished", "").encode("latin-1"))
            first, chosen[:] = chosen[:], []
            async for chunk in thinking.stream(first, text, constrained):
                if self.yields_thinking or not constrained:
                    yield chunk
            self._thinking = None if constrained else thinking
            self.reason = "stop" if thinking.stopped else "length"
            drawer.shape(rules)
        elif constrained:
            drawer.take_back(len(chosen))
            chosen.clear()
            await self._open_answer(plan.get("lead", ""), rules, total)

    async def _open_answer(self, lead: str, rules: dict[str, Any], total: int | None) -> None:
        """Adds the markers that stand before constrained text."""
        await self._drawer.force(lead, total or _checks.U32)
        self._drawer.shape(rules)

    def _take(self, chosen: Chosen, text: TextBuilder) -> str:
        stop_ids, chunk = self._sequence.model._stop_ids, ""
        for index, (token, logprob, piece) in enumerate(chosen):
            # The engine draws nothing after a stop token, but accepted drafts can run past a stop string.
            if token in stop_ids or text.stop_at is not None:
                count, sequence = len(chosen) - index, self._sequence
                if text.stop_at is None:
                    sequence.stop_odds = sequence.odds.get(len(sequence.tokens) - count)
                self._drawer.take_back(count, count - (text.stop_at is None))
                self.reason = "stop"
                break
            self._ids.append(token)
            self._logprobs.append(logprob)
            chunk += text.add(piece.encode("latin-1"))
        return chunk

    async def _remove_stop_string(self, text: TextBuilder, began_mid_character: bool) -> None:
        """Rewind past it. If it began inside a token, that token's start comes back as tokens of its own."""
        drawer, self.reason, self._sequence.stop_string = self._drawer, "stop", text.stop_string
        characters, tokens = text.before_stop()
        sequence = self._sequence
        first = len(sequence.tokens) - len(self._ids)
        cut = [
            sequence.odds.get(first + at) or {"id": self._ids[at], "logprob": self._logprobs[at], "top": {}}
            for at in range(tokens, text.tokens_before_stop())
        ]
        drawer.take_back(len(self._ids) - tokens)
        while (
            began_mid_character
            and not tokens
            and text.stop_at
            and contexts.unfinished_character(self._sequence.handle)
        ):
            drawer.take_back(1)  # that character comes back whole
        del self._ids[tokens:], self._logprobs[tokens:]
        for token, logprob, _ in await drawer.force("".join(self._chunks)[characters:]):
            self._ids.append(token)
            self._logprobs.append(logprob)
        for index in range(len(sequence.tokens) - len(self._ids) + tokens, len(sequence.tokens)):
            sequence.stands_for[index], cut = cut, []
