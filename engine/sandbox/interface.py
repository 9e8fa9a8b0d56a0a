"""How host functions are written, whichever interface they belong to.

A host function takes the guest and the call's arguments, and returns its result; a coroutine or a `Later`
suspends the guest until it is done. WIT values are plain Python: a record is a tuple, a variant is
`(case, payload)`, `list<u8>` is bytes, a resource is the host's own object, and a `result` is its
success value, or a raised `Refusal`.
"""

import asyncio
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any, TypeVar

HostFunction = Callable[..., Any]
_F = TypeVar("_F", bound=HostFunction)


class Refusal(Exception):
    """The error case of a function that returns a WIT `result`."""

    def __init__(self, payload: Any) -> None:
        self.payload = payload


class Trap(Exception):
    """Ends the guest that made the call. The text says why."""


class Later:
    """A result that is not there yet. Unlike a future, it wakes its guest without a turn of the loop."""

    def __init__(self) -> None:
        self.done = False
        self.outcome: Any = None  # a value or an exception
        self.on_done: Callable[[], None] = lambda: None
        self.cancel: Callable[[], Any] = lambda: None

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
        """The result of a host function, whichever way it gives it."""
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


class Interface:
    """The functions of one WIT interface. Its name has no version: any version that a guest imports links."""

    def __init__(self, name: str, *parts: "Interface") -> None:
        """It starts with the functions of `parts`."""
        self.name = name
        self.functions: dict[str, HostFunction] = {}
        self.signatures: dict[str, str] = {}  # where given, an import must have this type
        self.untaped: set[str] = set()  # functions that tell a guest nothing, and so stay off its tape
        for part in parts:
            self.functions.update(part.functions)

    def label(self, function: str) -> str:
        """How users see a function of it: `contexts.fork`, `forward-pass.execute` or `blob.new`."""
        kind, _, rest = function.rpartition("]")
        if not kind:
            return f"{self.name.rpartition('/')[2]}.{function}"
        return f"{rest}.new" if kind == "[constructor" else rest

    def function(self, function: _F) -> _F:
        self.functions[function.__name__.replace("_", "-")] = function
        return function

    def method(self, resource: str, *names: str) -> Callable[[_F], _F]:
        def register(function: _F) -> _F:
            self.functions.update({f"[method]{resource}.{name}": function for name in names})
            return function

        return register

    def getters(self, resource: str, **getters: Callable[[Any], Any]) -> None:
        """Methods that are functions of the resource alone."""
        for name, getter in getters.items():
            self.method(resource, name.replace("_", "-"))(lambda _, target, getter=getter: getter(target))
