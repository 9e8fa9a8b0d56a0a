"""The chat contract: a request comes in, and one answer streams out. `docs/conversations.md` defines it."""

import base64
import json
import re
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from json.encoder import encode_basestring
from typing import Any, NoReturn

from wit_world.imports import contexts

from inferlet import _checks, _host, _messages, _refusals, _sites, _tools
from inferlet._chat_fields import DEFAULTS, checked_request, constraint_of
from inferlet._context import Context
from inferlet._generation import Generator, TextStream
from inferlet._model import Model
from inferlet._options import checked_options
from inferlet._sequence import Odds

_KINDS = ("reasoning", "content", "tool_call", "logprobs")
_SLICE = 63  # So few tokens take the kernel that generated them, and so their pages can be reused.
_ECHOED = 2048  # So many tokens of a prompt are scored and sent at a time.
_PAST_ANY_CONTEXT = re.compile(r"([\d,]+) tokens; the limit is")


class ChatRequest:
    """A conversation, or else a raw `prompt`, that awaits an answer. Get one from `await inferlet.chat_request()`.

    `settings` are keyword arguments for `generate` or `stream`, and `template` are those for the chat template.
    """

    __module__ = "inferlet"

    model: Model
    messages: list[dict[str, Any]]
    prompt: str | list[int] | None
    tools: list[dict[str, Any]]
    settings: dict[str, Any]
    template: dict[str, Any]

    def _take(self, fields: dict[str, Any]) -> None:
        self.model, self.messages, self.prompt = fields["model"], fields["messages"], fields["prompt"]
        self.tools, self.settings, self.template = fields["tools"], fields["settings"], fields["template"]
        self._logprobs: int | None = fields["logprobs"]
        self._echoes: bool = fields.get("echo", False)
        self._only_new: bool = fields.get("only_new", False)
        self._scored: Context | None = None  # The echo has computed this, and `context` gives it out.
        self._start: int | None = None  # This is the index of the answer's first token.
        self._prompt_tokens = 0  # They include what an open message had.
        self._sent: set[str] = set()  # These kinds of parts have been sent.
        self._odds: list[Odds] = []  # They go out with the next part.
        self._listed = 0  # The program has given the odds of so many tokens.
        self._pieces: dict[int, str] = {}
        last = self.messages[-1] if self.messages else {}
        self._has_ended = bool(
            last.get("open") and last.get("ids") and last["ids"][-1] in self.model._stop_ids
        )
        if self._has_ended:
            last["ids"], self.settings["max_tokens"] = last["ids"][:-1], 0

    def context(self) -> Context:
        """A new context that holds the prompt, or the conversation with the assistant's turn open.

        It lowers `max_tokens` in `settings` to the room that is left.
        """
        if ctx := self._scored:
            self._scored = None
            return ctx
        with _refusals.blaming("template"):
            ctx = Context(self.model, **self.template | ({"tools": self.tools} if self.tools else {}))
        with self._filling(ctx):
            if self.prompt is None:
                self._add_conversation(ctx)
            elif isinstance(self.prompt, str):
                ctx.fill(self.prompt)
            else:
                ctx.extend(_checks.tokens("prompt", self.prompt, self.model.vocab_size))
        self._accept(ctx, len(ctx._sequence.tokens))
        return ctx

    def send(self, kind: str, value: Any) -> None:
        """Send a part of the answer, as `stream(...).parts()` yields it."""
        if _checks.one_of("kind", kind, _KINDS) != "logprobs":
            self._sent.add(kind)
            if type(value) is str and not self._odds:  # `json.dumps` would show in the time for a token.
                _messages.send(f'{{"{kind}": {encode_basestring(value)}}}')
            else:
                self._send({kind: value})
        elif self._logprobs is not None:  # A program may have asked for them for its own use.
            self._odds += (odds := _checks.items("value", value))
            self._listed += len(odds)

    async def send_all(self, answer: TextStream) -> None:
        """Send each part of a stream as it comes. This is quicker than a loop that calls `send`."""
        if not isinstance(answer, TextStream):
            raise TypeError(f"answer must be what stream() returns, not {type(answer).__name__}")
        generator = answer._generator
        generator.may_relay = not generator.has_begun
        async for kind, value in answer.parts():
            self.send(kind, value)
        self._sent.update(generator.relayed)

    def refuse(self, message: str, field: str | None = None) -> NoReturn:
        """Raise a ValueError that tells the client that its request is at fault. `field` may be a setting's name."""
        raise _refusals.refusal(_checks.text("message", message), field and _checks.text("field", field))

    def finish(self, ctx: Context, finish_reason: str = "stop") -> dict[str, Any]:
        """What `main` must return for the answer in `ctx`. The reason is "stop" or "length"."""
        reason = _checks.one_of("finish_reason", finish_reason, ("stop", "length"))
        if self._start is None:
            raise RuntimeError("finish() needs the context that context() gives, or a fork of it")
        if reason == "stop" or self._has_ended:
            reason = "tool_calls" if "tool_call" in self._sent else "stop"
        sequence = ctx._sequence
        if self._logprobs is not None:
            self._odds += sequence.draws_from(self._prompt_tokens)[self._listed :]
            if self._echoes and sequence.stop_odds:  # A client that scores a prompt counts on one more entry.
                self._odds.append(sequence.stop_odds)
            if self._odds:
                self._send({})
        has_thought = "reasoning" in self._sent and not sequence.closed
        thinking_end = contexts.thinking_end(sequence.handle) if has_thought else 0
        return {
            "finish_reason": reason,
            "ids": sequence.spelled(self._start),
            "stop_string": sequence.stop_string,
            "completion_tokens": sequence.count_from(self._prompt_tokens),
            "reasoning_tokens": max(thinking_end - self._prompt_tokens, 0),
        }

    @property
    def _field(self) -> str:
        return "messages" if self.prompt is None else "prompt"

    @contextmanager
    def _filling(self, ctx: Context) -> Iterator[None]:
        """Blames the request for whatever keeps its prompt out of the context."""
        with _refusals.blaming(self._field):
            try:
                yield
            except ValueError as error:
                if not (found := _PAST_ANY_CONTEXT.search(str(error))):
                    raise
                raise _refusals.too_long(
                    self._field, int(found[1].replace(",", "")), _recap(ctx)[2]
                ) from None

    def _add_conversation(self, ctx: Context) -> None:
        last = self.messages[-1]
        closed = [
            each | {"tool_calls": _tools.checked_calls(each.get("tool_calls", ()))}
            for each in (self.messages[:-1] if last.get("open") else self.messages)
        ]
        if closed:  # One call adds them all, so the template need not render once for each.
            ctx._sequence.claim().add_messages(closed, _sites.caller())
        begun: dict[str, Any] = last if last.get("open") else {"content": ""}
        if "ids" in begun:
            ctx.assistant(open=True)
            for start in range(0, len(begun["ids"]), _SLICE):
                ctx.extend(begun["ids"][start : start + _SLICE])
        else:
            ctx.assistant(begun["content"], open=True, reasoning=begun.get("reasoning", ""))

    def _accept(self, ctx: Context, length: int) -> None:
        """Makes the last checks, for a prompt of `length` tokens. The first context then begins the answer."""
        is_first, settings = self._start is None, self.settings
        constraint, most = constraint_of(settings), settings.get("max_tokens")
        if is_first and (constraint or any(tool["function"].get("strict") for tool in self.tools)):
            self._check_constraint(ctx, constraint or "tools")
        start, parts, limit = _recap(ctx, self._only_new)
        if not length:
            raise _refusals.refusal("the prompt has no tokens", self._field)
        if (most != 0 and length >= limit) or (self._echoes and length > limit):
            raise _refusals.too_long(self._field, length, limit)
        if most:
            settings["max_tokens"] = most = min(most, limit - length)
            if constraint:
                settings["total_tokens"] = min(settings.get("total_tokens", most), most)
        self._start, self._prompt_tokens = start if self.prompt is None else length, length
        if is_first:
            self._send({"prompt_tokens": length})
            for kind, value in parts:
                self.send(kind, value)

    def _check_constraint(self, ctx: Context, constraint: str) -> None:
        """Compiles it now, so that a refusal comes before any part and any pass."""
        options = checked_options(self.model, DEFAULTS | self.settings)
        try:
            Generator(ctx._sequence, options, _sites.site()).prepare()
        except ValueError as error:
            # The engine's text begins with the setting at fault, or else with the grammar that it made for tools.
            subject = str(error).partition(" ")[0]
            if subject not in self.settings:
                subject = "tools" if str(error).startswith(("a call of", "grammar")) else constraint
            _refusals.marked(error, subject)
            raise

    async def _echo(self, site: int) -> None:
        """Sends the prompt's tokens. To score them, it computes the context that the program will ask for."""
        ctx, caller, prompt = Context(self.model), _sites.caller(site), self.prompt
        sequence = ctx._sequence
        with self._filling(ctx):
            if isinstance(prompt, str):
                tokens = _host.call(contexts.tokenize_next, sequence.handle, _checks.text("prompt", prompt))
            else:
                tokens = _checks.tokens("prompt", prompt, self.model.vocab_size)
        self._accept(ctx, len(tokens))
        given = tokens if self._logprobs is None else tokens[:1]
        sequence.append(given, caller)
        self._send({"echo": self._entries([{"id": token, "logprob": None, "top": {}} for token in given])})
        for start in range(len(given), len(tokens), _ECHOED):
            await sequence.score(tokens[start : start + _ECHOED], self._logprobs or 0, caller)
            self._send({"echo": self._entries(sequence.odds_from(start))})
            sequence.odds.clear()
        self._scored = ctx

    def _send(self, message: dict[str, Any]) -> None:
        if self._odds:
            message["logprobs"], self._odds = self._entries(self._odds), []
        _messages.send(_checks.as_json("value", message))

    def _entries(self, odds: list[Odds]) -> list[dict[str, Any]]:
        pieces = self._pieces
        if new := sorted({token for each in odds for token in (each["id"], *each["top"])} - pieces.keys()):
            pieces |= zip(
                new, (base64.b64encode(each).decode() for each in self.model.pieces(new)), strict=True
            )

        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {"id": token, "piece": pieces[token], "logprob": logprob}

        return [
            entry(each["id"], each["logprob"]) | {"top": [entry(*pair) for pair in each["top"].items()]}
            for each in odds
        ]


def _recap(ctx: Context, only_new: bool = True) -> Any:
    """Returns where the answer starts, the parts that it has already, and the most tokens that fit."""
    return json.loads(_host.call(contexts.recap_turn, ctx._sequence.handle, only_new))


def chat_request() -> Coroutine[Any, Any, ChatRequest]:
    """Wait for the request that a chat program gets as its first message."""

    async def received(site: int) -> ChatRequest:
        request = ChatRequest()
        request._take(checked_request(await _messages._receive(False, site)))
        if request._echoes:
            await request._echo(site)
        return request

    return received(_sites.site())
