"""`Context`: a sequence of tokens that the model can continue."""

import json
from collections.abc import AsyncIterator, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from wit_world.imports import contexts

from inferlet import _checks, _host, _loop, _random, _sites
from inferlet._generation import Generation, Generator, Options
from inferlet._model import Model
from inferlet._model import model as find_model
from inferlet._sequence import Sequence


@dataclass(frozen=True)
class Distribution:
    """The likeliest next tokens, likeliest first.

    `probs` come from the softmax over the whole vocabulary at temperature 1 and are not renormalised.
    `entropy` is that of the whole softmax, in nats.
    """

    ids: list[int]
    probs: list[float]
    entropy: float


class Context:
    """Tokens and their KV pages. Keyword arguments, such as `tools`, go to the chat template.

    Pages go back at `close()`, at the end of a `with` block, or with the last reference.
    """

    __module__ = "inferlet"

    def __init__(self, model: Model | None = None, **template_args: Any) -> None:
        if model is not None and not isinstance(model, Model):
            raise TypeError(f"model must come from inferlet.model(name), not be a {type(model).__name__}")
        model = model or find_model()
        try:
            arguments = json.dumps(template_args, ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise TypeError(f"template arguments must be JSON values: {error}") from None
        arguments = _checks.text("a template argument", arguments)
        handle = _host.call(contexts.open, model.name, arguments, _sites.caller())
        self._sequence = Sequence(handle, model, _random.run_stream.branch(_loop.next_name()))

    def __repr__(self) -> str:
        return f"<Context of {len(self._sequence.tokens)} tokens on {self.model.name}>"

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
        """A copy of every token so far."""
        return self._sequence.tokens[:]

    def system(self, text: str) -> None:
        """Add a system message."""
        self._message("system", text)

    def user(self, text: str) -> None:
        """Add a user's message. Whatever comes next, other than a message, opens the assistant's turn."""
        self._message("user", text)

    def tool(self, text: str) -> None:
        """Add a tool's result."""
        self._message("tool", text)

    def assistant(self, text: str, open: bool = False) -> None:
        """Add an answer. With `open`, it is only the start of one, for the model to go on with."""
        if open:
            self._sequence.claim().edit(contexts.open_answer, _checks.text("text", text), _sites.caller())
        else:
            self._message("assistant", text)

    def fill(self, text: str) -> None:
        """Add raw text. Unlike in a message, the spelling of a special token becomes that token."""
        text, caller = _checks.text("text", text), _sites.caller()
        self._sequence.claim().open_turn(caller).edit(contexts.fill, text, caller)

    def append(self, token_id: int) -> None:
        """Add one token."""
        token, caller = _checks.integer("token_id", token_id, 0, self.model.vocab_size - 1), _sites.caller()
        self._sequence.claim().open_turn(caller).append(token, caller)

    def rewind(self, n: int) -> None:
        """Remove the last `n` tokens."""
        sequence = self._sequence.claim()
        length = len(sequence.tokens)
        sequence.truncate(length - _checks.integer("n", n, 0, length), _sites.caller())

    def fork(self) -> Self:
        """An independent copy. What the two have in common is computed once, and its pages are shared."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._sequence = self._sequence.fork(_sites.caller())
        return twin

    def close(self) -> None:
        """Give the pages back. `tokens` stays readable."""
        self._sequence.close()

    def distribution(self, top_k: int = 32) -> Coroutine[Any, Any, Distribution]:
        """The model's distribution over the next token."""
        return self._distribution(_checks.integer("top_k", top_k, 1), _sites.site())

    def generate(
        self,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop: str | Iterable[str] | None = None,
        seed: int | None = None,
    ) -> Coroutine[Any, Any, Generation]:
        """Continue the context until a stop token, a `stop` string or `max_tokens`.

        The sampler applies `temperature` (0 is greedy), then `top_k`, `top_p` and `min_p`.
        Neither the text nor the context keeps the stop token or string.
        """
        options = Options.checked(max_tokens, temperature, top_k, top_p, min_p, stop, seed)
        return Generator(self._sequence, options, _sites.site()).generate()

    def stream(
        self,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop: str | Iterable[str] | None = None,
        seed: int | None = None,
    ) -> AsyncIterator[str]:
        """Like `generate`, but yields the text as it comes, in whole characters."""
        options = Options.checked(max_tokens, temperature, top_k, top_p, min_p, stop, seed)
        return Generator(self._sequence, options, _sites.site()).stream(1)

    def _message(self, role: Literal["system", "user", "assistant", "tool"], text: str) -> None:
        self._sequence.claim().message(role, _checks.text("text", text), _sites.caller())

    async def _distribution(self, top_k: int, site: int) -> Distribution:
        caller = _sites.caller(site)
        sequence = self._sequence.claim().open_turn(caller)
        ticket = await sequence.ticket(contexts.distribution, top_k, caller)
        return Distribution(*await sequence.result(ticket))
