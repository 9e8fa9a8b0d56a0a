"""The decode loop behind `generate` and `stream`."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Literal

from wit_world.imports import contexts

from inferlet import _checks, _drafts, _host, _loop, _sites
from inferlet._options import Options
from inferlet._random import Stream
from inferlet._sequence import Caller, Sequence
from inferlet._text import TextBuilder

FinishReason = Literal["stop", "length"]
Chosen = list[tuple[int, float, str]]  # token, log-probability, its bytes as Latin-1

_STRIDE = 32  # tokens a host call, where nobody needs to see them one by one


class Generation(str):
    """Generated text, with its token `ids`, the model's own `logprobs` for them, and a `finish_reason`."""

    __module__ = "inferlet"

    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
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
        return self._generator._reason

    async def parts(self) -> AsyncIterator[tuple[str, str]]:
        async for chunk in self._chunks:
            yield "content", chunk


class Generator:
    def __init__(self, sequence: Sequence, options: Options, site: int) -> None:
        self._sequence = sequence
        self._options = options
        self._site = site
        self._claims = 0
        self._chunks: list[str] = []
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._reason: FinishReason = "length"

    async def generate(self) -> Generation:
        async for _ in self.stream(1 if self._options.stops else _STRIDE):
            pass
        result = Generation("".join(self._chunks))
        result.ids, result.logprobs, result.finish_reason = self._ids, self._logprobs, self._reason
        end = len(self._sequence.tokens)
        result._span = self._sequence.handle, max(end - len(self._ids), 0), end
        return result

    async def stream(self, stride: int) -> AsyncGenerator[str]:
        """Asks the engine for `stride` tokens at a time."""
        sequence, options, caller = self._sequence, self._options, _sites.caller(self._site)
        self._claims = sequence.claim().open_turn(caller).claims
        if options.rules:
            _host.call(contexts.shape, sequence.handle, options.rules)
        random = sequence.random if options.seed is None else Stream("seed", options.seed)
        # A grammar starts on a whole character, whatever the context ends with.
        unfinished = b"" if options.constrained else contexts.unfinished_character(sequence.handle)
        text = TextBuilder(options.stops, unfinished)
        while self._reason == "length" and (left := options.max_tokens - len(self._ids)):
            self._check_untouched()
            chosen: Chosen
            if options.drafter is not None:
                tree, chosen, predictions = await self._speculate(random, left, caller)
            else:
                uniforms, again = random.peek(min(stride, left)), None
                if stride == 1 and self._ids:
                    again = _loop.directly(contexts.sample_again, sequence.handle, uniforms[0])
                chosen = (
                    again if isinstance(again, list) else await self._sample(uniforms, stride > 1, caller)
                )
            sequence.tokens += (tokens := [token for token, _, _ in chosen])
            self._chunks.append(chunk := self._take(chosen, text, random, caller))
            if text.stop_at is not None:
                await self._remove_stop_string(text, bool(unfinished), caller)
            elif options.drafter is not None:
                await _drafts.review(options.drafter, tree, tokens, predictions)
            if chunk:
                yield chunk
        if text.stop_at is None and (chunk := text.finish()):
            self._chunks.append(chunk)
            yield chunk

    def _check_untouched(self) -> None:
        self._sequence.check_free()
        if self._sequence.claims != self._claims:
            raise RuntimeError("this context was used while it was streaming; use a fork() of it for that")

    async def _sample(self, uniforms: list[float], keep_unseen: bool, caller: Caller) -> Chosen:
        sequence, options = self._sequence, self._options
        left = min(options.max_tokens - len(self._ids), _checks.U32)
        ticket = await sequence.ticket(
            contexts.sample, options.sampler, bool(options.rules), uniforms, left, caller
        )
        chosen: Chosen = await sequence.growth(ticket, caller, keep_unseen)
        return chosen

    async def _speculate(
        self, random: Stream, left: int, caller: Caller
    ) -> tuple[_drafts.Tree, Chosen, list[int]]:
        sequence, options = self._sequence, self._options
        drafts = await _drafts.ask(options.drafter, sequence.tokens[:], sequence.model.vocab_size)
        self._check_untouched()
        tree, settings = _drafts.Tree(drafts, left - 1), (options.sampler, bool(options.rules))
        try:
            nodes = tree.tokens, tree.parents
            ticket = _host.call(
                contexts.verify, sequence.handle, *settings, random.peek(tree.depth + 1), nodes, caller
            )
        except _host.Shortfall:  # guesses are not worth waiting for
            tree = _drafts.Tree(drafts, 0)
            ticket = await sequence.ticket(contexts.verify, *settings, random.peek(1), ([], []), caller)
        chosen, predictions = await sequence.growth(ticket, caller, keep_unseen=False)
        return tree, chosen, predictions

    def _take(self, chosen: Chosen, text: TextBuilder, random: Stream, caller: Caller) -> str:
        sequence, chunk = self._sequence, ""
        for index, (token, logprob, piece) in enumerate(chosen):
            # The engine draws nothing after a stop token, but accepted drafts can run past a stop string.
            if token in sequence.model._stop_ids or text.stop_at is not None:
                sequence.truncate(len(sequence.tokens) - len(chosen) + index, caller)
                self._reason = "stop"
                random.consume(index + (text.stop_at is None))
                return chunk
            self._ids.append(token)
            self._logprobs.append(logprob)
            chunk += text.add(piece.encode("latin-1"))
        random.consume(len(chosen))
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
            start = _host.call(contexts.tokenize_next, sequence.handle, rest)
            self._logprobs += await sequence.force(start, caller)
            self._ids += start
