"""The decode loop behind `generate` and `stream`."""

from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal, NamedTuple, Self

from wit_world.imports import contexts

from inferlet import _checks, _host, _sites
from inferlet._random import Stream
from inferlet._sequence import Caller, Sequence
from inferlet._text import TextBuilder

FinishReason = Literal["stop", "length"]

_STRIDE = 32  # tokens a host call, where nobody needs to see them one by one


class Generation(str):
    """Generated text, with its token `ids`, the model's own `logprobs` for them, and a `finish_reason`."""

    __module__ = "inferlet"

    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason


class Options(NamedTuple):
    max_tokens: int
    sampler: tuple[float, int, float, float]
    stops: list[str]
    seed: int | None

    @classmethod
    def checked(
        cls, max_tokens: Any, temperature: Any, top_k: Any, top_p: Any, min_p: Any, stop: Any, seed: Any
    ) -> Self:
        sampler = (
            _checks.real("temperature", temperature),
            0 if top_k is None else _checks.integer("top_k", top_k),
            1.0 if top_p is None else _checks.real("top_p", top_p, 1),
            0.0 if min_p is None else _checks.real("min_p", min_p, 1),
        )
        listed = (
            ()
            if stop is None
            else stop
            if isinstance(stop, Iterable) and not isinstance(stop, str)
            else [stop]
        )
        stops = [_checks.text("stop", text) for text in listed]
        if "" in stops:
            raise ValueError("stop must not be, or hold, an empty string")
        seed = None if seed is None else _checks.integer("seed", seed, -(2**63), 2**64 - 1)
        return cls(_checks.integer("max_tokens", max_tokens), sampler, stops, seed)


class Generator:
    def __init__(self, sequence: Sequence, options: Options, site: int) -> None:
        self._sequence = sequence
        self._options = options
        self._site = site
        self._chunks: list[str] = []
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._reason: FinishReason = "length"

    async def generate(self) -> Generation:
        async for _ in self.stream(1 if self._options.stops else _STRIDE):
            pass
        result = Generation("".join(self._chunks))
        result.ids, result.logprobs, result.finish_reason = self._ids, self._logprobs, self._reason
        return result

    async def stream(self, stride: int) -> AsyncIterator[str]:
        """Asks the engine for `stride` tokens at a time."""
        sequence, options, caller = self._sequence, self._options, _sites.caller(self._site)
        claims = sequence.claim().open_turn(caller).claims
        random = sequence.random if options.seed is None else Stream("seed", options.seed)
        text = TextBuilder(options.stops, unfinished := contexts.unfinished_character(sequence.handle))
        while self._reason == "length" and (left := options.max_tokens - len(self._ids)):
            sequence.check_free()
            if sequence.claims != claims:
                raise RuntimeError(
                    "this context was used while it was streaming; use a fork() of it for that"
                )
            uniforms = random.peek(min(stride, left))
            ticket = await sequence.ticket(contexts.sample, options.sampler, uniforms, caller)
            chosen = await sequence.choices(ticket, caller, keep_unseen=stride > 1)
            random.consume(len(chosen))
            self._chunks.append(chunk := self._take(chosen, text, caller))
            if text.stop_at is not None:
                await self._remove_stop_string(text, bool(unfinished), caller)
            if chunk:
                yield chunk
        if text.stop_at is None and (chunk := text.finish()):
            self._chunks.append(chunk)
            yield chunk

    def _take(self, chosen: list[tuple[int, float, str]], text: TextBuilder, caller: Caller) -> str:
        sequence, chunk = self._sequence, ""
        for token, logprob, piece in chosen:
            if token in sequence.model._stop_ids:  # the engine draws nothing after one
                sequence.truncate(len(sequence.tokens) - 1, caller)
                self._reason = "stop"
            else:
                self._ids.append(token)
                self._logprobs.append(logprob)
                chunk += text.add(piece.encode("latin-1"))
        return chunk

    async def _remove_stop_string(self, text: TextBuilder, began_mid_character: bool, caller: Caller) -> None:
        """Rewind past it. If it began inside a token, that token's start comes back as tokens of its own."""
        sequence, self._reason = self._sequence, "stop"
        characters, tokens = text.before_stop()
        sequence.truncate(len(sequence.tokens) - len(self._ids) + tokens, caller)
        while (
            began_mid_character
            and not tokens
            and text.stop_at
            and contexts.unfinished_character(sequence.handle)
        ):
            sequence.truncate(len(sequence.tokens) - 1, caller)  # that character comes back whole
        del self._ids[tokens:], self._logprobs[tokens:]
        if rest := "".join(self._chunks)[characters:]:
            for token in _host.call(contexts.tokenize_next, sequence.handle, rest):
                ticket = await sequence.ticket(contexts.force, token, caller)
                ((_, logprob, _),) = await sequence.choices(ticket, caller, keep_unseen=False)
                self._logprobs.append(logprob)
                self._ids.append(token)
