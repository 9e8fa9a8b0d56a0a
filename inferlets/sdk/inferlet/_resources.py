"""Pages and embeddings that a program manages itself, and exports by name."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Self

from wit_world.imports import queues

from inferlet import _checks, _host
from inferlet._model import Model, checked_model

Kind = Literal["pages", "embeddings", "adapters"]


def pool_of(model: Model, kind: Any) -> tuple[str, queues.Kind]:
    return model.name, queues.Kind[_checks.one_of("kind", kind, ("pages", "embeddings", "adapters")).upper()]


class Item:
    """One item of a model's pool. It goes back at `close()`, at the end of `with`, or with the last reference."""

    _kind: ClassVar[Kind]
    _pointer: int | None = None
    _number = 0
    model: Model

    def __del__(self) -> None:
        if self._pointer is not None:
            _host.dead_items.append((pool_of(self.model, self._kind), self._pointer))
            self._pointer = None

    def __hash__(self) -> int:
        return self._number  # unlike an address, it is the same in a replay

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'closed' if self._pointer is None else self._pointer} on {self.model.name}>"

    def close(self) -> None:
        """Give it back. Commands that have been submitted still have it."""
        self.__del__()
        _host.free_dead()

    @classmethod
    def _wrap(cls, model: Model, pointers: list[int]) -> list[Self]:
        items = [object.__new__(cls) for _ in pointers]
        for item, pointer in zip(items, pointers, strict=True):
            item.model, item._pointer, item._number = model, pointer, pointer
        return items

    @classmethod
    def _import(cls, name: str, model: Model | None) -> list[Self]:
        model = checked_model(model)
        return cls._wrap(
            model, _host.call(queues.from_export, pool_of(model, cls._kind), _checks.text("name", name))
        )

    @classmethod
    def _pointer_of(cls, name: str, item: Any, model: Model) -> int:
        """For an argument `name` that must be an open one of this class, on `model`."""
        if not isinstance(item, cls):
            raise TypeError(f"{name} must be of type {cls.__name__}, not {type(item).__name__}")
        if item._pointer is None:
            raise ValueError(f"{name} has been closed")
        if item.model is not model:
            raise ValueError(f"{name} belongs to {item.model.name}, not to {model.name}")
        return item._pointer


class _Plain(Item):
    def __init__(self) -> None:
        raise TypeError(f"use {type(self).__name__}.allocate(count)")

    @classmethod
    def allocate(cls, count: int, model: Model | None = None) -> list[Self]:
        """New ones, on the first model by default. It waits while other runs may still free some."""
        model, count = checked_model(model), _checks.integer("count", count)
        return cls._wrap(model, _host.patiently(queues.allocate, pool_of(model, cls._kind), count))

    @classmethod
    def from_export(cls, name: str, model: Model | None = None) -> list[Self]:
        """The very ones that were exported: what is written to them, all their holders see."""
        return cls._import(name, model)


class Page(_Plain):
    """The keys and values of `model.page_size` tokens, in every layer."""

    __module__ = "inferlet"
    _kind = "pages"


class Embedding(_Plain):
    """A hidden state, which one pass writes and later ones can take as an input."""

    __module__ = "inferlet"
    _kind = "embeddings"


def export(name: str, items: Iterable[Item]) -> None:
    """Keep pages, embeddings or adapters under a name, for other runs, until it is released or used again."""
    listed = _checks.items("items", items)
    if not listed or not isinstance(first := listed[0], Item):
        raise TypeError("items must be one or more pages, embeddings or adapters")
    pointers = [type(first)._pointer_of("an item", item, first.model) for item in listed]
    _host.call(queues.export_as, pool_of(first.model, first._kind), pointers, _checks.text("name", name))


def exports(kind: Kind = "pages", model: Model | None = None) -> dict[str, int]:
    """The names of a model's exports, with their sizes. A context's is one of pages."""
    return dict(queues.exports(pool_of(checked_model(model), kind)))


def release(name: str, kind: Kind = "pages", model: Model | None = None) -> None:
    """Withdraw an export. Those who have imported it keep what they have."""
    _host.call(queues.release, pool_of(checked_model(model), kind), _checks.text("name", name))
