"""`Context`: a sequence of tokens that the model can continue."""

import math
import re
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, Literal, Self

from wit_world.imports import contexts, values

from inferlet import _arrays, _checks, _host, _loop, _random, _sites, _tools
from inferlet._adapter import Adapter, checked_lora, checked_seed
from inferlet._arrays import Array
from inferlet._drafts import Drafter, DraftFunction
from inferlet._generation import Generation, Generator, Scores, TextStream
from inferlet._logits import Logits, leaf
from inferlet._model import Distribution, Model, checked_model
from inferlet._options import checked_options, checked_top
from inferlet._points import Address, Index
from inferlet._queue import Priority, checked_priority
from inferlet._sequence import Sequence
from inferlet._vectors import Vector, checked_layer, floats, held, operand


class Context:
    """Tokens and their KV pages. Keyword arguments, such as `tools`, go to the chat template.

    Pages go back at `close()`, at the end of a `with` block, or with the last reference.
    """

    __module__ = "inferlet"
    _priority: Priority = "normal"

    def __init__(self, model: Model | None = None, **template_args: Any) -> None:
        if template_args.get("tools") is not None:
            _tools.checked_tools(template_args["tools"])
        model, arguments = checked_model(model), _checks.as_json("template arguments", template_args)
        handle = _host.call(contexts.open, model.name, arguments, _sites.caller())
        self._sequence = Sequence(handle, model, _random.run_stream.branch(_loop.next_name()))

    @classmethod
    def from_export(cls, name: str, model: Model | None = None) -> Self:
        """A fork of the context that some run exported under this name. Nothing is computed again."""
        model, context = checked_model(model), object.__new__(cls)
        handle, due = _host.call(
            contexts.from_export, model.name, _checks.text("name", name), _sites.caller()
        )
        context._sequence = sequence = Sequence(handle, model, _random.run_stream.branch(_loop.next_name()))
        sequence.tokens, sequence.turn_may_be_due = contexts.tail(handle, 0), due
        return context

    def __repr__(self) -> str:
        return f"<Context of {len(self._sequence.tokens)} tokens on {self.model.name}>"

    def __hash__(self) -> int:
        return (
            self._sequence.handle if hasattr(self, "_sequence") else 0
        )  # unlike an address, it is the same in a replay

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, _: object) -> Self:
        return self.fork()

    @property
    def model(self) -> Model:
        return self._sequence.model

    @property
    def tokens(self) -> list[int]:
        """A copy of every token so far, hidden and dropped ones included. An appended vector is -1."""
        return self._sequence.tokens[:]

    @property
    def priority(self) -> Priority:
        """Of its passes from now on, and its later forks'. A lower one gives way to higher ones."""
        return self._priority

    @priority.setter
    def priority(self, priority: Priority) -> None:
        self._sequence.check_open()
        contexts.set_priority(self._sequence.handle, checked_priority(priority))
        self._priority = priority

    def system(self, text: str) -> None:
        """Add a system message."""
        self._message("system", text)

    def user(self, text: str) -> None:
        """Add a user's message. Whatever comes next, other than a message, opens the assistant's turn."""
        self._message("user", text)

    def tool(self, text: Any) -> None:
        """Add a tool's result. A str stays as it is, and any other JSON value is written as JSON."""
        self._message("tool", text if isinstance(text, str) else _checks.as_json("tool results", text))

    def assistant(
        self,
        text: str = "",
        open: bool = False,
        *,
        reasoning: str = "",
        tool_calls: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        """Add an answer. With `open`, it is only the start of one, for the model to go on with.

        `reasoning` is the thinking before it. An open answer with reasoning and no text goes on thinking.
        Each of `tool_calls` has a `name` and `arguments`. The `tool` messages that follow answer them in order.
        """
        calls, reasoning = _tools.checked_calls(tool_calls), _checks.text("reasoning", reasoning)
        if open and calls:
            raise ValueError("an open answer cannot have tool_calls")
        if open:
            text = _checks.text("text", text)
            self._sequence.claim().edit(contexts.open_answer, text, reasoning, _sites.caller())
        else:
            self._message("assistant", text, reasoning=reasoning, tool_calls=calls)

    def fill(self, text: str) -> None:
        """Add raw text. Unlike in a message, the spelling of a special token becomes that token."""
        text, caller = _checks.text("text", text), _sites.caller()
        self._sequence.claim().open_turn(caller).edit(contexts.fill, text, caller)

    def append(self, token_id: int | Array) -> None:
        """Add one token, or a vector in place of a token's embedding."""
        if isinstance(token_id, Array) and token_id.ndim:
            vector, caller = operand("a vector", token_id), _sites.caller()
            self._sequence.claim().open_turn(caller).append_vector(vector, caller)
            return
        token, caller = _checks.integer("token_id", token_id, 0, self.model.vocab_size - 1), _sites.caller()
        self._sequence.claim().open_turn(caller).append([token], caller)

    def extend(self, token_ids: Iterable[int]) -> None:
        """Add several tokens."""
        tokens, caller = _checks.tokens("token_ids", token_ids, self.model.vocab_size), _sites.caller()
        self._sequence.claim().open_turn(caller).append(tokens, caller)

    def rewind(self, n: int) -> None:
        """Remove the last `n` tokens."""
        sequence = self._sequence.claim()
        length = len(sequence.tokens)
        sequence.truncate(length - _checks.integer("n", n, 0, length), _sites.caller())
        sequence.claim()  # the next row's tokens begin here

    def fork(self) -> Self:
        """An independent copy. What the two have in common is computed once, and its pages are shared."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._sequence = self._sequence.fork(_sites.caller())
        return twin

    def hide(self, start: int, end: int | None = None) -> None:
        """Hide `tokens[start:end]` from the tokens added from now on, and from the next prediction."""
        self._set_hidden(start, end, True)

    def reveal(self, start: int = 0, end: int | None = None) -> None:
        """Undo `hide` for `tokens[start:end]`, unless they have been dropped."""
        self._set_hidden(start, end, False)

    def drop_hidden(self) -> int:
        """Give back the pages whose tokens are all hidden, and say how many those were."""
        return _host.patiently(contexts.drop_hidden, self._sequence.claim().handle, _sites.caller())

    def compact(self) -> int:
        """Move the visible tokens' slots together, give back the rest, and say by how many pages it has shrunk."""
        return _host.patiently(contexts.compact, self._sequence.claim().handle, _sites.caller())

    def steer(self, layer: int, vector: Array | None, scale: float = 1.0) -> None:
        """Add `scale * vector` to that layer's output, for the tokens added from now on and the next prediction.

        It replaces the layer's earlier vector, and None takes that off.
        """
        added = None if vector is None else operand("vector", vector, _checks.real("scale", scale, -math.inf))
        _host.patiently(
            contexts.steer, self._sequence.claim().handle, checked_layer(layer), added, _sites.caller()
        )

    def patch(
        self,
        point: str,
        layer: Index,
        value: Array | float | None,
        positions: Index = None,
        head: Index = None,
    ) -> None:
        """Replace activations with `value`, in this context and its later forks. None takes patches off.

        `value` broadcasts to the shape that `read` gives. With `positions=None`, a value without a position axis
        also holds for later tokens. The tokens from the first patched one on are computed again.
        """
        address, caller = Address(point, layer, positions, head), _sites.caller()
        given = None if value is None else _arrays.operand("value", value)
        sequence = self._sequence.claim()
        if address.counts_positions(value):
            sequence.open_turn(caller)
        _host.call(contexts.patch, sequence.handle, address.text, given, caller)

    def use_adapter(self, adapter: Adapter | str | None, seed: int = 0) -> None:
        """Apply an adapter to the tokens added from now on, and to the next prediction.

        It is an `Adapter`, of which any `seed` but 0 picks one perturbation, or a name in `model.adapters`.
        """
        if isinstance(adapter, str):
            name = checked_lora(adapter, seed)
            _host.patiently(contexts.set_lora, self._sequence.claim().handle, name, _sites.caller())
            return
        pointer = None if adapter is None else Adapter._pointer_of("adapter", adapter, self.model)
        _host.patiently(
            contexts.set_adapter, self._sequence.claim().handle, pointer, checked_seed(seed), _sites.caller()
        )

    def export(self, name: str) -> None:
        """Keep it as it is now for `from_export`, until the name is released or used again."""
        self._sequence.check_free()
        _host.patiently(
            contexts.export_as, self._sequence.handle, _checks.text("name", name), _sites.caller()
        )

    def close(self) -> None:
        """Give the pages back. `tokens` stays readable."""
        self._sequence.close()

    def distribution(self, top_k: int = 32) -> Coroutine[Any, Any, Distribution]:
        """The model's distribution over the next token."""
        return self._distribution(_checks.integer("top_k", top_k, 1), _sites.site())

    def logits(self) -> Coroutine[Any, Any, Logits]:
        """A handle on the logits of the next token."""
        return self._logits(_sites.site())

    def read(
        self, point: str, layer: Index = None, positions: Index = None, head: Index = None
    ) -> Coroutine[Any, Any, Array]:
        """The activations at one of `model.points`, as the tokens were computed.

        The axes are layer, position and width. For `z` they are layer, position, head and head size, and for
        `pattern` layer, head, position and key. An int drops its axis, a list or slice keeps it, and None is all.
        """
        return self._read(Address(point, layer, positions, head), _sites.site())

    def hidden(self, layer: int = -1) -> Coroutine[Any, Any, Vector]:
        """That layer's output for the last token, before any final norm."""
        return self._hidden(checked_layer(layer), _sites.site())

    def attention(
        self, layer: int | None = None, head: int | None = None
    ) -> Coroutine[Any, Any, list[float]]:
        """The weight that the last token gives each of `tokens`: in that layer and head, or else their mean."""
        head = None if head is None else _checks.integer("head", head)
        return self._attention(None if layer is None else checked_layer(layer), head, _sites.site())

    def score(
        self, text: str | Iterable[int], *, top_logprobs: int | None = None
    ) -> Coroutine[Any, Any, Scores]:
        """The log-probability of each token of `text`, or of each id, as a continuation, in one pass.

        The context stays as it was, so several calls can run at once. `top_logprobs` is as in `generate`.
        """
        given = (
            _checks.text("text", text)
            if isinstance(text, str)
            else _checks.tokens("text", text, self.model.vocab_size)
        )
        top = None if top_logprobs is None else checked_top("top_logprobs", top_logprobs)
        return self._score(given, top, _sites.site())

    def generate(
        self,
        max_tokens: int | None = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop: str | Iterable[str] | None = None,
        seed: int | None = None,
        *,
        typical_p: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        repetition_penalty: float | None = None,
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        dry_multiplier: float | None = None,
        dry_base: float | None = None,
        dry_allowed_length: int | None = None,
        dry_breakers: Iterable[str] | None = None,
        top_n_sigma: float | None = None,
        xtc_probability: float | None = None,
        xtc_threshold: float | None = None,
        allowed: Iterable[int] | None = None,
        regex: str | re.Pattern[str] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        grammar: str | None = None,
        choices: Iterable[str] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        thinking_budget: int | None = None,
        total_tokens: int | None = None,
        top_logprobs: int | None = None,
        heal: bool = False,
        drafter: Drafter | DraftFunction | None = None,
    ) -> Coroutine[Any, Any, Generation]:
        """Continue the context until a stop token, a `stop` string or `max_tokens` (None: the context's end).

        In order, the sampler applies `logit_bias`, the penalties and DRY; `allowed` and one of `regex`,
        `json_schema`, `grammar` (Lark or GBNF) and `choices`; `temperature` (0 is greedy); `top_n_sigma`,
        `top_k`, `top_p`, `min_p`, `typical_p` and XTC.
        A constraint, or a `tool_choice` ("none", "required" or a tool's name), begins after the model's thinking,
        which `thinking_budget` limits. `total_tokens` limits that thinking and the text together.
        `top_logprobs` lists so many of the likeliest tokens at each step.
        `heal` draws the prompt's last token again, in case it ends inside a word.
        A `drafter` saves passes. Neither the text nor the context keeps the stop token or string.
        """
        return Generator(self._sequence, checked_options(self.model, locals()), _sites.site()).generate()

    def stream(
        self,
        max_tokens: int | None = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop: str | Iterable[str] | None = None,
        seed: int | None = None,
        *,
        typical_p: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        repetition_penalty: float | None = None,
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        dry_multiplier: float | None = None,
        dry_base: float | None = None,
        dry_allowed_length: int | None = None,
        dry_breakers: Iterable[str] | None = None,
        top_n_sigma: float | None = None,
        xtc_probability: float | None = None,
        xtc_threshold: float | None = None,
        allowed: Iterable[int] | None = None,
        regex: str | re.Pattern[str] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        grammar: str | None = None,
        choices: Iterable[str] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        thinking_budget: int | None = None,
        total_tokens: int | None = None,
        top_logprobs: int | None = None,
        heal: bool = False,
        drafter: Drafter | DraftFunction | None = None,
    ) -> TextStream:
        """Like `generate`, but yields the text as it comes, in whole characters."""
        return TextStream(Generator(self._sequence, checked_options(self.model, locals()), _sites.site()))

    def _set_hidden(self, start: int, end: int | None, hidden: bool) -> None:
        sequence = self._sequence.claim()
        start = _checks.integer("start", start, -(2**63), 2**63)
        end = None if end is None else _checks.integer("end", end, -(2**63), 2**63)
        if tokens := range(len(sequence.tokens))[start:end]:
            _host.patiently(
                contexts.set_hidden, sequence.handle, tokens.start, tokens.stop, hidden, _sites.caller()
            )

    async def _score(self, text: str | list[int], top: int | None, site: int) -> Scores:
        caller = _sites.caller(site)
        twin = await self._sequence.scratch(caller)
        try:
            twin.claim().open_turn(caller)
            if not twin.tokens:
                twin.edit(contexts.fill, "", caller)  # BOS, if the model has one
            tokens = _host.call(contexts.tokenize_next, twin.handle, text) if isinstance(text, str) else text
            scores = Scores()
            chosen, scores.ranks = await twin.score(tokens, top, caller) if tokens else ([], [])
            scores += [logprob for _, logprob, _ in chosen]
            odds = [] if top is None else twin.odds_from(len(twin.tokens) - len(tokens))
            scores.ids, scores.top_logprobs = tokens, [each["top"] for each in odds]
            scores.greedy = [rank == 1 for rank in scores.ranks]
            return scores
        finally:
            twin.close()

    def _message(self, role: Literal["system", "user", "assistant", "tool"], text: str, **more: Any) -> None:
        message = {"role": role, "content": _checks.text("text", text), **more}
        self._sequence.claim().add_messages([message], _sites.caller())

    async def _distribution(self, top_k: int, site: int) -> Distribution:
        caller = _sites.caller(site)
        sequence = self._sequence.claim().open_turn(caller)
        ticket = await sequence.ticket(contexts.distribution, top_k, caller)
        return Distribution(*await sequence.result(ticket))

    async def _logits(self, site: int) -> Logits:
        caller = _sites.caller(site)
        sequence = self._sequence.claim().open_turn(caller)
        return leaf(await sequence.ticket(values.logits, caller), sequence.model, sequence.random)

    async def _read(self, address: Address, site: int) -> Array:
        caller = _sites.caller(site)
        sequence = self._sequence.claim().open_turn(caller)
        described, ticket = await sequence.ticket(contexts.read_point, address.text, caller)
        array = _arrays.held(described, sequence.model, sequence.random)
        await sequence.result(ticket)
        return array

    async def _hidden(self, layer: int, site: int) -> Vector:
        caller = _sites.caller(site)
        sequence = self._sequence.claim().open_turn(caller)
        described, ticket = await sequence.ticket(contexts.hidden, layer, caller)
        vector = held(described, sequence.model, sequence.random)
        await sequence.result(ticket)
        return vector

    async def _attention(self, layer: int | None, head: int | None, site: int) -> list[float]:
        caller = _sites.caller(site)
        sequence = self._sequence.claim().open_turn(caller)
        return floats(await sequence.result(await sequence.ticket(contexts.attention, layer, head, caller)))
