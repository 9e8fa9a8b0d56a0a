"""Rows of results, with the tokens that produced them, and the run's progress."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CoroutineType, SimpleNamespace
from typing import Any

from wit_world.imports import experiments

from inferlet import _checks, _host, _loop, _sites
from inferlet._arrays import Array, description

_MOST_SPANS = 256

_progress = SimpleNamespace(taken=False, by_hand=False)


def _lineage() -> Iterator[_loop.Task]:
    task = _loop.current_task()
    while task:
        yield task
        task = task.parent() if task.parent else None


def note_use(context: int, length: int) -> None:
    if (own := _loop.current_task()) and length < own.used.get(context, math.inf):
        for task in _lineage():
            task.used[context] = min(length, task.used.get(context, length))
            if len(task.used) > _MOST_SPANS:
                del task.used[next(iter(task.used))]


Places = list[tuple[list[str | int], Array]]  # Each array has the keys and indices that lead to it.


def _key(key: Any) -> str:
    """Returns the key as JSON spells it."""
    return key if isinstance(key, str) else str(next(iter(json.loads(json.dumps({key: 0})))))


def _walk(value: Any, visit: Callable[[Any, tuple[Any, ...]], Any], path: tuple[Any, ...] = ()) -> Any:
    """Copies nested values as JSON can have them. `visit` gives what takes the place of each leaf."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = getattr(value, "__dict__", None) or [field.name for field in dataclasses.fields(value)]
        value = {name: getattr(value, name) for name in names}
    if isinstance(value, Mapping):
        return {key: _walk(each, visit, (*path, (key,))) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_walk(each, visit, (*path, index)) for index, each in enumerate(value)]
    return visit(value, path)


def _set_aside(value: Any, path: tuple[Any, ...], places: Places) -> Any:
    """An array leaves its description, or its number if it has no axes."""
    if not isinstance(value, Array):
        return value
    if not value.shape:
        return value.item()
    places.append(([_key(*step) if isinstance(step, tuple) else step for step in path], value))
    return description(value)


def without_arrays(value: Any, places: Places) -> Any:
    """Returns a copy of a run's value for JSON, and adds its arrays to `places`."""
    return _walk(value, lambda leaf, path: _set_aside(leaf, path, places))


def spelled(places: Places) -> str:
    """Returns the places as a host call takes them."""
    return json.dumps([(path, array._handle.number) for path, array in places]) if places else ""


def log(**row: Any) -> None:
    """Add a row of JSON values and arrays to the run's results.

    It is linked to the generated texts among them, or else to all that this task has generated since its last row.
    """
    if not row:
        raise TypeError("a row needs columns, as in log(answer=text)")
    spans: list[tuple[int, int, int]] = []
    places: Places = []

    def plain(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, CoroutineType):
            raise TypeError(f"it holds {_checks.kind(value)}")
        if isinstance(value := _set_aside(value, path, places), str) and (
            span := getattr(value, "_span", None)
        ):
            spans.append(span)
        # As null, an infinity would silently drop out of a mean.
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    try:
        text = _checks.text("the row", json.dumps(_walk(row, plain), ensure_ascii=False))
    except RecursionError:
        raise TypeError("a row must have JSON values: it holds itself, or is nested too deep") from None
    except TypeError as error:
        raise TypeError(f"a row must have JSON values: {error}") from None
    tasks = list(_lineage())
    used = dict(tasks[0].used) if tasks else {}
    spans = spans or [(context, start, _checks.U32) for context, start in used.items()]
    _host.call(experiments.log, text, spelled(places), spans[:_MOST_SPANS], _sites.caller())
    for task, context in itertools.product(tasks, used):
        task.used.pop(context, None)


def progress(done: int, total: int | None = None) -> None:
    """Say how far the run has come. From then on, `map` no longer does."""
    total = None if total is None else _checks.integer("total", total, 0, 2**63 - 1)
    experiments.progress(_checks.integer("done", done, 0, 2**63 - 1), total)
    _progress.by_hand = True


@contextmanager
def counting(total: int | None) -> Iterator[Callable[[], None]]:
    """Gives what to call for each finished item. Only one at a time reports."""
    if _progress.taken:
        yield lambda: None
        return
    done = itertools.count()

    def report() -> None:
        if not _progress.by_hand:
            experiments.progress(next(done), total)

    _progress.taken = True
    try:
        report()
        yield report
    finally:
        _progress.taken = False
