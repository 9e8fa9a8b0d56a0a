"""`Logits`: an expression over rows that stay in the engine, which works it out when it is asked something."""

import json
import math
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from wit_world.imports import values as host_values

from inferlet import _arrays, _checks, _host, _loop, _sites
from inferlet._arrays import Array, Handle
from inferlet._model import Distribution, Model, checked_model
from inferlet._options import checked_sampler
from inferlet._random import Stream

_MOST_NODES = 256

_Result = TypeVar("_Result")


def factor(value: Any) -> float:
    return _checks.real("a factor", value, -1e30, 1e30)


class Logits:
    """A score for every token of the vocabulary. Get one from `Context.logits` or `Vector.logits`, or from an array.

    They can be added to and subtracted from logits, arrays, numbers and dicts of biases by token id. They can be
    multiplied and divided by numbers and arrays. A token that is banned in an operand stays so.
    """

    __module__ = "inferlet"
    __iter__ = None  # Indexing does not make it a sequence.

    model: Model
    _random: Stream
    _node: dict[str, Any]
    _operands: "tuple[Logits, ...]"
    _kept: object  # A leaf keeps its row or its array alive.

    def __init__(self, values: Array | Iterable[float], model: Model | None = None) -> None:
        array = Array(values)
        model = checked_model(model or array._model)
        handle = _host.call(host_values.as_logits, model.name, array._handle.number)
        vars(self).update(vars(leaf(handle, model, _arrays.stream_of(array))))

    def __repr__(self) -> str:
        return f"<Logits of {self.model.name}>"

    def __add__(self, other: "Addend") -> "Logits":
        return self._combine("add", other)

    def __radd__(self, other: "Addend") -> "Logits":
        return self if type(other) is int and other == 0 else self._combine("add", other, swapped=True)

    def __sub__(self, other: "Addend") -> "Logits":
        return self._combine("sub", other)

    def __rsub__(self, other: "Addend") -> "Logits":
        return self._combine("sub", other, swapped=True)

    def __mul__(self, other: float | Array) -> "Logits":
        if isinstance(other, Array):
            return self._combine("mul", other)
        return self._derive({"op": "scale", "factor": factor(other)})

    __rmul__ = __mul__

    def __truediv__(self, other: float | Array) -> "Logits":
        return self._combine("div", other) if isinstance(other, Array) else self * (1 / factor(other))

    def __neg__(self) -> "Logits":
        return self * -1

    def __getitem__(self, index: Any) -> Coroutine[Any, Any, Array]:
        """Indexes its `array()`."""
        return self._read(lambda array: array[index], _sites.site())

    def array(self) -> Coroutine[Any, Any, Array]:
        """Returns its values. A banned token has minus infinity."""
        return self._read(lambda array: array, _sites.site())

    def mean(self) -> Coroutine[Any, Any, float]:
        """Returns the mean of the tokens that are not banned."""
        return self._read(lambda array: float(_unbanned(array).mean()), _sites.site())

    def std(self) -> Coroutine[Any, Any, float]:
        """Returns the standard deviation of the tokens that are not banned."""
        return self._read(lambda array: float(_unbanned(array).std()), _sites.site())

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

    def _combine(self, op: str, other: Any, swapped: bool = False) -> "Logits":
        if not isinstance(other, Logits):
            if not (node := self._leaf_node(other)):
                return NotImplemented  # type: ignore[no-any-return]
            kept, other = other, _made(self.model, self._random, node, ())
            other._kept = kept
        return _made(self.model, self._random, {"op": op}, (other, self) if swapped else (self, other))

    def _leaf_node(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, Array):
            if value.shape not in ((size := self.model.vocab_size,), ()):
                raise ValueError(f"logits have the shape [{size}], and the array has {list(value.shape)}")
            return {"op": "array", "left": value._handle.number}
        if isinstance(value, Mapping):
            biases = [
                None if each == -math.inf else _checks.real("a bias", each, -1e30, 1e30)
                for each in value.values()
            ]
            return {"op": "biases", "ids": self._ids(value), "biases": biases}
        if isinstance(value, int | float):
            return {"op": "number", "factor": _checks.real("a bias", value, -1e30, 1e30)}
        return None

    async def _read(self, convert: Callable[[Array], _Result], site: int) -> _Result:
        described, ticket = _host.call(host_values.evaluate, self._formula("array"), _sites.caller(site))
        array = _arrays.held(described, self.model, self._random)
        await _answer(ticket)
        return convert(array)

    async def _ask(
        self, question: str, convert: Any, site: int, other: "Logits | None" = None, **details: Any
    ) -> Any:
        formula = self._formula(question, other, **details)
        return convert(await _answer(_host.call(host_values.ask, formula, _sites.caller(site))))

    def _formula(self, question: str, other: "Logits | None" = None, **details: Any) -> str:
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
        return json.dumps({"nodes": nodes, "question": question, **roots, **details})


Addend = Logits | Array | Mapping[int, float] | float


async def _answer(ticket: int) -> Any:
    if isinstance(outcome := await _loop.result(ticket), str):
        raise ValueError(outcome)
    return outcome[0]


def _unbanned(array: Array) -> Array:
    if not (left := array[array != -math.inf]).size:
        raise ValueError("no token is left to choose from")
    return left


def _made(model: Model, random: Stream, node: dict[str, Any], operands: tuple[Logits, ...]) -> Logits:
    logits = object.__new__(Logits)
    logits.model, logits._random, logits._node, logits._operands = model, random, node, operands
    return logits


def leaf(handle: int, model: Model, random: Stream) -> Logits:
    logits = _made(model, random, {"op": "row", "left": handle}, ())
    logits._kept = Handle(handle)
    return logits


def _checked(other: Any) -> Logits:
    if not isinstance(other, Logits):
        raise TypeError(f"other must be Logits, not {type(other).__name__}")
    return other


def _logprobs(answer: list[float | None]) -> list[float]:
    return [-math.inf if each is None else each for each in answer]


def _divergence(answer: float | None) -> float:
    return math.inf if answer is None else answer
