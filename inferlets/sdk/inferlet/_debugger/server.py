"""Brings the program to the engine's debugger. Until that wants it, nothing here costs anything."""

import asyncio
import json
import sys
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

from wit_world.imports import debugger

from inferlet import _loop, _sites
from inferlet._debugger import guard, stacks, ticks
from inferlet._debugger.halt import Halt
from inferlet._debugger.stops import Stops

_state = SimpleNamespace(files=[], stops=None, failed=False)


def begin(code: CodeType) -> None:
    _state.files.append((code, ""))
    if debugger.poll(True):
        _after_call()


def note_module(code: CodeType, source: str) -> None:
    """Call this before a module's code runs. The code is kept, because a debugger may attach later."""
    if _state.stops:
        _state.stops.watch(code, source)
    else:
        _state.files.append((code, source))


def note_failure(error: Exception, loop: asyncio.AbstractEventLoop | None = None) -> None:
    """For one that the program has not caught."""
    if _state.stops and not _state.failed and not isinstance(error, MemoryError):
        _state.failed = True
        debugger.set_aside(True)
        first: BaseException = error
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        with guard.working():
            text = guard.summary(first)
        _serve(sys._getframe(), "exception", "exception", text, error, loop)


def note_end() -> None:
    if _state.stops and _state.stops.scout is not None:
        _serve(sys._getframe(), "call", "end", "The run ends here.")


def _after_call() -> None:
    _serve(sys._getframe(), "call")


def _at_line(frame: FrameType, reason: str | None, text: str) -> None:
    _serve(frame, "line", reason, text)


def _note_task(task: _loop.Task) -> None:
    if frames := stacks.own_frames(sys._getframe()):
        task.line, stacks.made_in[task] = frames[0].f_lineno, stacks.module_of(frames[0])


def _exchange(message: dict[str, Any]) -> dict[str, Any]:
    return dict(
        json.loads(
            debugger.exchange(json.dumps(message, ensure_ascii=False).encode(errors="replace").decode())
        )
    )


def _serve(
    here: FrameType,
    place: str,
    reason: str | None = None,
    text: str = "",
    failure: Exception | None = None,
    loop: asyncio.AbstractEventLoop | None = None,
) -> None:
    if not _state.stops:
        _state.stops = Stops(_at_line)
        for code, source in _state.files:
            _state.stops.watch(code, source)
        _loop.hooks.on_task = _note_task
        guard.install(_after_call)
    halt = Halt(_state.stops, here, place, failure, loop)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 200)  # the program may stand just under it
    where = {"line": here.f_lineno or 0, "module": _sites.user_files.get(here.f_code.co_filename, "")}
    request = _exchange({"place": place, "tick": ticks.count, "reason": reason, "text": text, **where})
    while (op := request.pop("op")) != "go":
        try:
            answer = {"value": getattr(halt, op)(**request)}
        except guard.Failed as problem:
            answer = {"error": str(problem)}
        except Exception as error:
            answer = {"error": f"That cannot be shown: {guard.summary(error)}"}
        request = _exchange(answer)
    halt.go(**request)
    sys.setrecursionlimit(limit)


_loop.hooks.attend = lambda: _serve(sys._getframe(), "wait")
