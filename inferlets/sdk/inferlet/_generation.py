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

_STRIDE = 32  # tokens a host call, where nobody needs to see them one by one
_BUDGET = 2048  # This is the default for the thinking before a constraint.


class Generation(str):
    """Generated text, with its token `ids`, the model's own `logprobs` for them, and a `finish_reason`.

    `reasoning`, `content` and `tool_calls` are what the call has added to the assistant's turn, without markers.
    """

    __module__ = "inferlet"

    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]
    _span: tuple[int, int, int]  # its context, and its tokens there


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

    async def parts(self) -> AsyncIterator[Part]:
        """In place of the text, yields ("reasoning", str), ("content", str) and ("tool_call", dict) as they come."""
        generator = self._generator
        if generator.has_begun:
            raise RuntimeError("this stream has begun; take either its text or its parts(), and only once")
        generator.yields_thinking = True
        async for chunk in self._chunks:
            for part in generator.parts(chunk, False):
                yield part
        for part in generator.parts("", True):
            yield part


class Generator:
    def __init__(self, sequence: Sequence, options: Options, site: int) -> None:
        self.reason: FinishReason = "length"
        self.has_begun = False
        self.yields_thinking = False  # It yields even the thinking before a constraint.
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

    async def generate(self) -> Generation:
        stream = self.stream(1 if self._options.stops else _STRIDE)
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
        return result

    def parts(self, chunk: str, ends: bool) -> list[Part]:
        """Returns the parts that have become certain with the stream's latest chunk."""
        content = [("content", chunk[:])] if chunk else []
        if not self._parsed:
            return content
        if self._verbatim_from is not None:
            return self._read(self._verbatim_from, True) + content
        if not ends and self._text and self._text.may_stop:  # The last tokens may yet be taken back.
            return []
        return self._read(len(self._sequence.tokens), ends)

    def _read(self, end: int, ends: bool) -> list[Part]:
        self._drawer.check_untouched()
        self._parsed = not ends
        found = json.loads(_host.call(contexts.read_turn, self._sequence.handle, end, ends))
        return [(kind, value) for kind, value in found]

    async def stream(self, stride: int) -> AsyncGenerator[str]:
        """Asks the engine for `stride` tokens of the answer at a time."""
        self.has_begun, sequence, options = True, self._sequence, self._options
        self._drawer = drawer = Drawer(sequence, options, _sites.caller(self._site))
        plan = json.loads(_host.call(contexts.begin, sequence.handle, options.wishes))
        self._parsed, start = "parsed" in plan, len(sequence.tokens)
        rules = options.rules | ({"grammar": ("grammar", plan["grammar"])} if "grammar" in plan else {})
        drawer.shape(rules)  # A bad constraint is refused before the model has thought for long.
        if not (most := self._most_tokens(plan)):
            return
        chosen: Chosen = []
        if "thinking" in plan:
            async for chunk in self._think(plan, rules, most, chosen):
                yield chunk
        elif "lead" in plan:
            await self._open_answer(plan["lead"], rules)
        elif "healed" in plan:
            chosen = await drawer.heal(rules, plan["healed"], plan["healed_bytes"])
        answer_start = len(sequence.tokens) - len(chosen)
        if self._thinking:
            most -= len(self._thinking.ids)
        elif options.max_tokens is None:
            most -= answer_start - start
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
            if chunk:
                yield chunk
        if text.stop_at is None and (chunk := text.finish()):
            yield chunk

    def _most_tokens(self, plan: dict[str, Any]) -> int:
        if self._options.max_tokens is not None:
            return self._options.max_tokens
        room: int = plan.get("room", 0)
        if room <= 0:
            length = len(self._sequence.tokens)
            raise ValueError(
                f"this model's maximum context length is {length + room:,} tokens, by its training and "
                f"--kv-tokens, and the text already has {length:,}"
            )
        return room

    async def _think(
        self, plan: dict[str, Any], rules: dict[str, Any], most: int, chosen: Chosen
    ) -> AsyncGenerator[str]:
        """Runs the thinking. If the model does not think, this may leave the answer's first tokens in `chosen`."""
        drawer, options, constrained = self._drawer, self._options, "grammar" in rules
        if (budget := options.thinking_budget) is None:
            budget = max(plan.get("room", 0), 0) // 2
            budget = budget if options.max_tokens is None else min(budget, _BUDGET)
        if constrained and options.max_tokens is not None:
            most = _checks.U32
        thinking = Thinking(drawer, plan["thinking"], self._sequence.model._stop_ids, budget, most)
        free = {name: rule for name, rule in rules.items() if name != "grammar"}
        if constrained:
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
            await self._open_answer(plan.get("lead", ""), rules)

    async def _open_answer(self, lead: str, rules: dict[str, Any]) -> None:
        """Adds the markers that stand before constrained text."""
        await self._drawer.force(lead)
        self._drawer.shape(rules)

    def _take(self, chosen: Chosen, text: TextBuilder) -> str:
        stop_ids, chunk = self._sequence.model._stop_ids, ""
        for index, (token, logprob, piece) in enumerate(chosen):
            # The engine draws nothing after a stop token, but accepted drafts can run past a stop string.
            if token in stop_ids or text.stop_at is not None:
                count = len(chosen) - index
                self._drawer.take_back(count, count - (text.stop_at is None))
                self.reason = "stop"
                break
            self._ids.append(token)
            self._logprobs.append(logprob)
            chunk += text.add(piece.encode("latin-1"))
        return chunk

    async def _remove_stop_string(self, text: TextBuilder, began_mid_character: bool) -> None:
        """Rewind past it. If it began inside a token, that token's start comes back as tokens of its own."""
        drawer, self.reason = self._drawer, "stop"
        characters, tokens = text.before_stop()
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
