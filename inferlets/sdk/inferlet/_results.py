"""Rows of results, with the tokens that produced them, and the run's progress."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from wit_world.imports import experiments

from inferlet import _checks, _host, _loop, _sites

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


def _plain(value: Any, spans: list[tuple[int, int, int]]) -> Any:
    """As JSON can have it. It gathers where generated texts came from."""
    if isinstance(value, str) and (span := getattr(value, "_span", None)):
        spans.append(span)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # As null, it would silently drop out of a mean.
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain(each, spans) for key, each in value.items()}
    return [_plain(each, spans) for each in value] if isinstance(value, list | tuple) else value


def log(**row: Any) -> None:
    """Add a row of JSON values to the run's results.

    It is linked to the generated texts among them, or else to all that this task has generated since its last row.
    """
    if not row:
        raise TypeError("a row needs columns, as in log(answer=text)")
    spans: list[tuple[int, int, int]] = []
    try:
        text = _checks.text("the row", json.dumps(_plain(row, spans), ensure_ascii=False))
    except RecursionError:
        raise TypeError("a row must have JSON values: it holds itself, or is nested too deep") from None
    except TypeError as error:
        raise TypeError(f"a row must have JSON values: {error}") from None
    tasks = list(_lineage())
    used = dict(tasks[0].used) if tasks else {}
    spans = spans or [(context, start, _checks.U32) for context, start in used.items()]
    _host.call(experiments.log, text, spans[:_MOST_SPANS], _sites.caller())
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
