"""`Logits`: an expression over rows that stay in the engine, which works it out when it is asked something."""

import json
import math
from collections.abc import Coroutine, Iterable
from typing import Any

from wit_world.imports import values

from inferlet import _checks, _host, _loop, _sites
from inferlet._model import Distribution, Model
from inferlet._options import checked_sampler
from inferlet._random import Stream

_MOST_NODES = 256


class Handle:
    """On something in the engine, for as long as it is referred to."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        _host.dead_values.append(self.number)

    def __hash__(self) -> int:
        return self.number

    def __deepcopy__(self, _: object) -> "Handle":
        return self


def factor(value: Any) -> float:
    return _checks.real("a factor", value, -1e30, 1e30)


class Logits:
    """A score for every token of the vocabulary. Get one from `Context.logits` or `Vector.logits`.

    They can be added, subtracted, and multiplied by a number. A token that is banned in an operand stays so.
    """

    __module__ = "inferlet"

    model: Model
    _random: Stream
    _node: dict[str, Any]
    _operands: "tuple[Logits, ...]"
    _handle: Handle

    def __init__(self) -> None:
        raise TypeError("logits come from `await ctx.logits()`")

    def __repr__(self) -> str:
        return f"<Logits of {self.model.name}>"

    def __add__(self, other: "Logits") -> "Logits":
        return self._derive({"op": "add"}, other) if isinstance(other, Logits) else NotImplemented

    def __radd__(self, other: int) -> "Logits":
        return self if other == 0 else NotImplemented  # for `sum`

    def __sub__(self, other: "Logits") -> "Logits":
        return self._derive({"op": "sub"}, other) if isinstance(other, Logits) else NotImplemented

    def __mul__(self, number: float) -> "Logits":
        return self._derive({"op": "mul", "factor": factor(number)})

    __rmul__ = __mul__

    def __truediv__(self, number: float) -> "Logits":
        return self * (1 / factor(number))

    def __neg__(self) -> "Logits":
        return self * -1

    def log_softmax(self) -> "Logits":
        """The log-probabilities."""
        return self._derive({"op": "log_softmax"})

    def keep(self, ids: Iterable[int]) -> "Logits":
        """With all other tokens banned."""
        return self._derive({"op": "keep", "ids": self._ids(ids)})

    def ban(self, ids: Iterable[int]) -> "Logits":
        """With these tokens at minus infinity."""
        return self._derive({"op": "ban", "ids": self._ids(ids)})

    def top(self, k: int = 32) -> Coroutine[Any, Any, Distribution]:
        """The likeliest tokens of its softmax. Banned ones are not listed."""
        return self._ask(
            "top", lambda answer: Distribution(*answer), _sites.site(), count=_checks.integer("k", k, 1)
        )

    def logprob(self, ids: Iterable[int]) -> Coroutine[Any, Any, list[float]]:
        """The log-probability of each of these tokens."""
        return self._ask("logprob", _logprobs, _sites.site(), ids=self._ids(ids))

    def entropy(self) -> Coroutine[Any, Any, float]:
        """Of its softmax, in nats."""
        return self._ask("entropy", float, _sites.site())

    def above(self, share: float) -> Coroutine[Any, Any, list[int]]:
        """The ids of the tokens that have at least this share of the likeliest one's probability."""
        return self._ask("above", list, _sites.site(), number=_checks.real("share", share, 0, 1))

    def kl(self, other: "Logits") -> Coroutine[Any, Any, float]:
        """The Kullback-Leibler divergence KL(self ‖ other) of the two softmaxes, in nats."""
        return self._ask("kl", _divergence, _sites.site(), _checked(other))

    def js(self, other: "Logits") -> Coroutine[Any, Any, float]:
        """Their Jensen-Shannon divergence, in nats."""
        return self._ask("js", _divergence, _sites.site(), _checked(other))

    def sample(
        self,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        *,
        typical_p: float | None = None,
        top_n_sigma: float | None = None,
        xtc_probability: float | None = None,
        xtc_threshold: float | None = None,
    ) -> Coroutine[Any, Any, int]:
        """Draw a token, with a random number of the first operand's context. It joins no context."""
        sampler = checked_sampler(locals())
        (uniform,) = self._random.peek(1)
        self._random.consume(1)
        return self._ask("sample", int, _sites.site(), sampler=sampler, number=uniform)

    def _ids(self, ids: Iterable[int]) -> list[int]:
        return _checks.tokens("ids", ids, self.model.vocab_size)

    def _derive(self, node: dict[str, Any], *others: "Logits") -> "Logits":
        return _made(self.model, self._random, node, (self, *others))

    async def _ask(
        self, question: str, convert: Any, site: int, other: "Logits | None" = None, **details: Any
    ) -> Any:
        nodes: list[dict[str, Any]] = []
        places: dict[int, int] = {}

        def place(each: Logits, depth: int = 0) -> int:
            if id(each) not in places:
                if len(nodes) + depth >= _MOST_NODES:
                    raise ValueError(f"an expression can have {_MOST_NODES} operands and operations")
                operands = [place(operand, depth + 1) for operand in each._operands]
                places[id(each)] = len(nodes)
                nodes.append(each._node | dict(zip(("left", "right"), operands, strict=False)))
            return places[id(each)]

        roots = {"root": place(self), "other": place(other or self)}
        formula = json.dumps({"nodes": nodes, "question": question, **roots, **details})
        outcome = await _loop.result(_host.call(values.ask, formula, _sites.caller(site)))
        if isinstance(outcome, str):
            raise ValueError(outcome)
        return convert(outcome[0])


def _made(model: Model, random: Stream, node: dict[str, Any], operands: tuple[Logits, ...]) -> Logits:
    logits = object.__new__(Logits)
    logits.model, logits._random, logits._node, logits._operands = model, random, node, operands
    return logits


def leaf(handle: int, model: Model, random: Stream) -> Logits:
    logits = _made(model, random, {"op": "row", "left": handle}, ())
    logits._handle = Handle(handle)
    return logits


def _checked(other: Any) -> Logits:
    if not isinstance(other, Logits):
        raise TypeError(f"other must be Logits, not {type(other).__name__}")
    return other


def _logprobs(answer: list[float | None]) -> list[float]:
    return [-math.inf if each is None else each for each in answer]


def _divergence(answer: float | None) -> float:
    return math.inf if answer is None else answer
