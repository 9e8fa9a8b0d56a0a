"""The result of a command, which may not be ready yet."""

import itertools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class Result(Generic[_T]):
    """Whoever resolves a result must also notify the guest's waiter."""

    hopeless: str | None = None

    def __init__(self, value: _T | None = None) -> None:
        self.ready = value is not None
        self.value = value
        self._on_ready: list[Callable[[], None]] = []

    @staticmethod
    def of_all(parts: "list[Result[Any]]") -> "Result[list[Any]]":
        whole: Result[list[Any]] = Result(None if parts else [])
        arrivals = itertools.count(1)

        def arrived() -> None:
            if next(arrivals) == len(parts):
                whole.resolve([part.value for part in parts])

        for part in parts:
            part.then(arrived)
        return whole

    def resolve(self, value: _T) -> None:
        self.ready, self.value = True, value
        callbacks, self._on_ready = self._on_ready, []
        for callback in callbacks:
            callback()

    def then(self, callback: Callable[[], None]) -> None:
        if self.ready:
            callback()
        else:
            self._on_ready.append(callback)

    def get(self) -> _T | None:
        return self.value

    def take(self) -> _T | None:
        value, self.value = self.get(), None
        return value
