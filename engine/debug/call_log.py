"""A guest's latest host calls, as text."""

import itertools
from collections import deque
from typing import Any

from engine.debug.calls import INTERRUPTIBLE
from engine.protocol.debugging import KEPT_CALLS, HostCall
from engine.runtime.run import Run
from engine.sandbox.interface import Refusal
from engine.sandbox.native.fiber import Import
from engine.sandbox.wasi import Exit

_CHARACTERS, _ITEMS = 200, 12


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
            text = (
                _spell(value)
                if not resource
                else f"<{len(value)} × {resource}>"
                if type(value) is list
                else f"<{resource}>"
            )
            parts.append(f"{name}={text}")
    return ", ".join(parts)


def _spell_result(import_: Import, outcome: Any) -> str:
    if isinstance(outcome, BaseException):
        return _spell(outcome.payload) if isinstance(outcome, Refusal) else str(outcome)[: 2 * _CHARACTERS]
    if import_.writer is None:
        return ""
    if import_.label in INTERRUPTIBLE:  # it is JSON already
        return str(outcome[: 2 * _CHARACTERS]) + "…" * (len(outcome) > 2 * _CHARACTERS)
    return f"<{import_.makes}>" if import_.makes and outcome is not None else _spell(outcome)


class CallLog:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._calls: deque[HostCall] = deque(maxlen=KEPT_CALLS)

    def add(self, entry: int, import_: Import, values: list[Any], outcome: Any) -> None:
        run, refused = self._run, isinstance(outcome, BaseException) and not isinstance(outcome, Exit)
        arguments, result = spell_arguments(run, import_, values), _spell_result(import_, outcome)
        self._calls.append(HostCall(entry, run.clock() / 1e9, import_.label, arguments, result, refused))

    def since(self, first: int) -> list[HostCall]:
        return list(itertools.takewhile(lambda call: call.entry >= first, reversed(self._calls)))[::-1]

    def clear(self) -> None:
        self._calls.clear()
