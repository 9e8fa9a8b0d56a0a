"""The program's tasks, their frames, and what each awaits."""

import asyncio
import gc
import weakref
from collections.abc import Iterator
from types import AsyncGeneratorType, FrameType
from typing import Any, NamedTuple

from inferlet import _loop, _sites
from inferlet._loop import Task

_MOST_FRAMES = 200
_AWAITED = {"Subscription.__anext__": "a broadcast", "receive_blob.<locals>.decoded": "receive_blob()"}

made_in: "weakref.WeakKeyDictionary[Task, str]" = (
    weakref.WeakKeyDictionary()
)  # A task's `line` is in this module.


class Stack(NamedTuple):
    task: Task | None
    name: str
    awaits: str
    frames: list[tuple[FrameType, int]]  # the program's own, innermost first, with their lines


def _is_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename in _sites.user_files


def module_of(frame: FrameType) -> str:
    """Returns the file of one of the user's frames, or "" if that file is the program."""
    return _sites.user_files[frame.f_code.co_filename]


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def own_frames(frame: FrameType | None) -> list[FrameType]:
    return [each for each in outward(frame) if _is_own(each)]


def _suspended(awaitable: Any) -> list[FrameType]:
    """Innermost first."""
    frames = []
    while awaitable is not None:
        if type(awaitable).__name__ in (
            "async_generator_asend",
            "anext_awaitable",
        ):  # they hide what they wrap
            awaitable = next(iter(gc.get_referents(awaitable)), None)
            continue
        prefix = (
            "ag"
            if isinstance(awaitable, AsyncGeneratorType)
            else "cr"
            if hasattr(awaitable, "cr_frame")
            else ""
        )
        if not prefix or not (frame := getattr(awaitable, f"{prefix}_frame")):
            break
        frames.append(frame)
        awaitable = getattr(awaitable, f"{prefix}_await")
    return frames[::-1]


def _function(frames: list[FrameType]) -> str:
    """The outermost of the frames that are not the program's, and lie within all that are."""
    inner = next((index for index, frame in enumerate(frames) if _is_own(frame)), len(frames))
    if not inner:
        return ""
    code = frames[inner - 1].f_code
    name = code.co_name.lstrip("_") if "/inferlet/" in code.co_filename else code.co_qualname
    return _AWAITED.get(code.co_qualname, f"{name}()")


def _awaits(task: Task, frames: list[FrameType]) -> str:
    waiter = task._fut_waiter  # type: ignore[attr-defined]
    if waiter is None or waiter.done():
        return "its turn"
    if others := [
        each.number
        for each in getattr(waiter, "_children", [waiter])
        if isinstance(each, Task) and not each.done()
    ]:
        return f"task{'s' * (len(others) > 1)} {', '.join(map(str, others[:8]))}{', …' * (len(others) > 8)}"
    return _function(frames) or ("the engine" if isinstance(waiter, _loop._Promise) else "a future")


def _stack(task: Task | None, awaits: str, frames: list[FrameType]) -> Stack:
    name = "top level"
    if task:
        name = task.get_name()
        if name.startswith("Task-"):
            name = str(getattr(task.get_coro(), "__name__", name)).lstrip("_")
    own = [(frame, frame.f_lineno or frame.f_code.co_firstlineno) for frame in frames if _is_own(frame)]
    return Stack(task, name, awaits, own[:_MOST_FRAMES])


def take(here: FrameType, waiting: bool, loop: asyncio.AbstractEventLoop | None) -> dict[int, Stack]:
    """By the tasks' numbers. `waiting` says that the running one is blocked in the engine."""
    current, live, stacks = _loop.current_task(), list(outward(here)), {}
    if current:
        root = getattr(current.get_coro(), "cr_frame", None)
        inside = live[: live.index(root) + 1] if root in live else live
        stacks[current.number] = _stack(current, _function(inside) if waiting else "", live)
    elif own_frames(here):
        stacks[0] = _stack(None, "the event loop" if waiting else "", live)
    for task in asyncio.all_tasks(loop) if loop else ():
        if isinstance(task, Task) and task is not current:
            frames = _suspended(task.get_coro())
            stacks[task.number] = _stack(task, _awaits(task, frames), frames)
    return dict(sorted(stacks.items()))


def of_failure(error: BaseException) -> Stack:
    frames: list[tuple[FrameType, int]] = []
    while True:
        entry = error.__traceback__
        while entry:
            if _is_own(entry.tb_frame) and not (frames and frames[-1][0] is entry.tb_frame):
                frames.append((entry.tb_frame, entry.tb_lineno))
            entry = entry.tb_next
        if not isinstance(error, BaseExceptionGroup):
            return Stack(None, "the exception", "", frames[::-1][:_MOST_FRAMES])
        error = error.exceptions[0]
