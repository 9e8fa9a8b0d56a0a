"""How host functions are written, whichever interface they belong to.

A host function takes the guest and the call's arguments, and returns its result; a coroutine or a `Later`
suspends the guest until it is done. WIT values are plain Python: a record is a tuple, a variant is
`(case, payload)`, `list<u8>` is bytes, a resource is the host's own object, and a `result` is its
success value, or a raised `Refusal`.
"""

import asyncio
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from engine.sandbox.replay import Replay, Trait

HostFunction = Callable[..., Any]
_F = TypeVar("_F", bound=HostFunction)


class Refusal(Exception):
    """The error case of a function that returns a WIT `result`."""

    def __init__(self, payload: Any) -> None:
        self.payload = payload


class Trap(Exception):
    """Ends the guest that made the call. The text says why."""


def _nothing() -> None:
    pass


class Later(Struct, eq=False):
    """A result that is not there yet. Unlike a future, it wakes its guest without a turn of the loop."""

    done: bool = False
    outcome: Any = None  # a value or an exception
    on_done: Callable[[], None] = _nothing
    cancel: Callable[[], Any] = _nothing

    def resolve(self, outcome: Any) -> None:
        self.done, self.outcome = True, outcome
        self.on_done()

    @classmethod
    def of(cls, coroutine: Coroutine[Any, Any, Any]) -> "Later":
        later, task = cls(), asyncio.create_task(coroutine)

        def finished(_: object) -> None:
            if not task.cancelled():
                later.resolve(task.exception() or task.result())

        later.cancel = task.cancel
        task.add_done_callback(finished)
        return later

    @staticmethod
    async def settled(outcome: Any) -> Any:
        """Returns a host function's result, whether that came as a value, a coroutine or a `Later`."""
        if type(outcome) is CoroutineType:
            return await outcome
        if type(outcome) is not Later:
            return outcome
        if not outcome.done:
            done = asyncio.Event()
            outcome.on_done = done.set
            try:
                await done.wait()
            except asyncio.CancelledError:
                outcome.cancel()
                raise
        if isinstance(outcome.outcome, BaseException):
            raise outcome.outcome
        return outcome.outcome


class Resource:
    """A host object that needs to know when its guest drops it. Any other object can be a resource too."""

    def dropped(self) -> None:
        raise NotImplementedError


class Declaration(NamedTuple):
    function: HostFunction
    replay: Replay
    traits: Trait


class Interface:
    """The functions of one WIT interface. Its name has no version, so a guest may import any version."""

    def __init__(self, name: str, *parts: "Interface") -> None:
        """The interface starts with the functions of `parts`."""
        self.name = name
        self.functions: dict[str, Declaration] = {}
        for part in parts:
            self.functions |= part.functions
        self.signatures: dict[str, str] = {}  # An import that is listed here must have this type.

    def label(self, function: str) -> str:
        """Returns the name that users see: `contexts.fork`, `forward-pass.execute` or `blob.new`."""
        kind, _, rest = function.rpartition("]")
        if not kind:
            return f"{self.name.rpartition('/')[2]}.{function}"
        return f"{rest}.new" if kind == "[constructor" else rest

    def add(self, replay: Replay, traits: Trait = Trait.NONE, /, **functions: HostFunction) -> None:
        """Every host function is declared here. An underscore in a name stands for WIT's hyphen."""
        if not isinstance(replay, Replay):
            raise TypeError(f"A host function of {self.name} must declare what replay does with it.")
        for name, function in functions.items():
            self.functions[name.replace("_", "-")] = Declaration(function, replay, traits)

    def function(self, replay: Replay, traits: Trait = Trait.NONE, *, names: str = "") -> Callable[[_F], _F]:
        """Decorates a host function. It is declared under its own name, or under each of `names`."""
        self.add(replay)  # This refuses a bare `@interface.function`.

        def declare(function: _F) -> _F:
            self.add(replay, traits, **dict.fromkeys(names.split() or [function.__name__], function))
            return function

        return declare

    def method(self, names: str, replay: Replay, traits: Trait = Trait.NONE) -> Callable[[_F], _F]:
        """Decorates a method of resources. Each of `names` looks like `blob.read`."""
        return self.function(replay, traits, names=" ".join(f"[method]{name}" for name in names.split()))

    def getters(
        self, resource: str, replay: Replay, traits: Trait = Trait.NONE, /, **getters: Callable[[Any], Any]
    ) -> None:
        """Declares methods that are functions of the resource alone."""
        for name, getter in getters.items():
            self.method(f"{resource}.{name}", replay, traits)(lambda _, target, get=getter: get(target))
