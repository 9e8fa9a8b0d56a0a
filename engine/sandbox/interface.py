"""How host functions are written, whichever interface they belong to.

A host function takes the guest and the call's arguments, and returns its result; a coroutine or a `Later`
suspends the guest until it is done. WIT values are plain Python: a record is a tuple, a variant is
`(case, payload)`, `list<u8>` is bytes, a resource is the host's own object, and a `result` is its
success value, or a raised `Refusal`.
"""

import asyncio
from collections.abc import Callable, Coroutine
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
        for part in parts:
            self.functions.update(part.functions)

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
