"""Keeps a guest's latest host calls, and formats them as text."""

import itertools
from collections import deque
from typing import Any

from engine.protocol.debugging import KEPT_CALLS, HostCall
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Refusal
from engine.sandbox.native.fiber import Import
from engine.sandbox.wasi import Exit

_CHARACTERS, _ITEMS = 200, 12
_SCALARS = {int, float, bool, type(None)}

_Raw = tuple[int, int, Import, list[Any], Any]


def _spell(value: Any, items: int = _ITEMS) -> str:
    if isinstance(value, str | bytes):
        return repr(value) if len(value) <= _CHARACTERS else f"{value[:_CHARACTERS]!r}… ({len(value):,} long)"
    if isinstance(value, list | tuple):
        parts = [_spell(each, items // 2) for each in value[:items]]
        text = ", ".join(parts if len(value) <= items else [*parts, f"… {len(value):,} in all"])
        return f"[{text}]" if isinstance(value, list) else f"({text})"
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def spell_arguments(run: Run, import_: Import, values: list[Any]) -> str:
    parts = []
    for (name, resource), value in zip(import_.parameters, values[1:], strict=True):
        if name == "caller":
            if site := run.caller(value).site:
                parts.append(f"line={site.line}")
        elif name != "self":
            parts.append(f"{name}={f'<{resource}>' if resource else _spell(value)}")
    return ", ".join(parts)


def _is_small(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _ITEMS and all(map(_is_small, value))
    return len(value) < 10 * _CHARACTERS if type(value) in (str, bytes) else type(value) in _SCALARS


def _spell_result(import_: Import, outcome: Any) -> str:
    if isinstance(outcome, BaseException):
        return _spell(outcome.payload) if isinstance(outcome, Refusal) else str(outcome)[: 2 * _CHARACTERS]
    if import_.writer is None:
        return ""
    if import_.interruptible:  # Such a call's result is JSON already.
        return str(outcome[: 2 * _CHARACTERS]) + "…" * (len(outcome) > 2 * _CHARACTERS)
    return f"<{import_.makes}>" if import_.makes and outcome is not None else _spell(outcome)


class CallLog:
    """Most calls are never looked at, so small ones are formatted only on demand."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._calls: deque[tuple[int, HostCall | _Raw]] = deque(maxlen=KEPT_CALLS)

    def add(self, entry: int, import_: Import, values: list[Any], outcome: Any) -> None:
        raw = entry, self._run.clock(), import_, values, outcome
        is_small = _is_small(values[1:]) and _is_small(outcome)
        self._calls.append((entry, raw if is_small else self._spelled(raw)))

    def since(self, first: int) -> list[HostCall]:
        wanted = list(itertools.takewhile(lambda pair: pair[0] >= first, reversed(self._calls)))
        return [call if isinstance(call, HostCall) else self._spelled(call) for _, call in reversed(wanted)]

    def clear(self) -> None:
        self._calls.clear()

    def _spelled(self, raw: _Raw) -> HostCall:
        entry, clock, import_, values, outcome = raw
        refused = isinstance(outcome, BaseException) and not isinstance(outcome, Exit)
        texts = spell_arguments(self._run, import_, values), _spell_result(import_, outcome)
        return HostCall(entry, clock / 1e9, import_.label, *texts, refused)
