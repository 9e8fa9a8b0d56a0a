"""Answers the engine's questions while the program stands still. Each public method is one."""

import asyncio
import sys
from functools import cached_property
from types import FrameType
from typing import Any

from inferlet import _loop
from inferlet._debugger import evaluation, guard, stacks, ticks
from inferlet._debugger.stops import Step, Stops
from inferlet._debugger.values import DEFINITIONS, Values

_MOST_TASKS = _MOST_NAMES = 1000
_MOST_SEARCHED = 100  # So many frames are searched for the contexts and distributions that hold token ids.
_MOST_OUTPUT = 100_000
_ATTACHED = 1 << 40  # the tick at which a debugger joins a run that has begun

FrameId = list[int] | None


class Halt:
    def __init__(
        self,
        stops: Stops,
        here: FrameType,
        place: str,
        failure: BaseException | None,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._stops, self._here, self._place, self._failure = stops, here, place, failure
        self._loop = loop or asyncio._get_running_loop()
        self._task = 0 if failure else _loop.task_number()

    @cached_property
    def _stacks(self) -> dict[int, stacks.Stack]:
        found = stacks.take(self._here, self._place == "wait", self._loop)
        return {0: stacks.of_failure(self._failure)} | found if self._failure else found

    @cached_property
    def _values(self) -> Values:
        numbers = sorted(self._stacks, key=lambda number: number != self._task)
        frames = [frame for number in numbers for frame, _ in self._stacks[number].frames][:_MOST_SEARCHED]
        return Values([each for frame in frames for each in list(frame.f_locals.values())])

    def _frame(self, frame: FrameId) -> FrameType | None:
        try:
            return self._stacks[frame[0]].frames[frame[1]][0] if frame else None
        except LookupError:
            raise guard.Failed("That frame is no longer there.") from None

    def locate(self, task: int | None) -> tuple[int, str, int | None]:
        """Returns `task`, or else the nearest task that has a frame of the user's, with its module and line."""
        number = task if task in self._stacks and self._place == "wait" else self._task
        while (
            (stack := self._stacks.get(number or 0)) and not stack.frames and stack.task and stack.task.parent
        ):
            number = parent.number if (parent := stack.task.parent()) else -1
        if not (stack and stack.frames):
            number, stack = next((pair for pair in self._stacks.items() if pair[1].frames), (0, None))
        self._task = number or 0
        if not stack:
            return self._task, "", None
        frame, line = stack.frames[0]
        return self._task, stacks.module_of(frame), line

    def tasks(self) -> list[dict[str, Any]]:
        shown = sorted(self._stacks, key=lambda number: number != self._task)[:_MOST_TASKS]
        return [
            {
                "task": number,
                "name": stack.name[:200],
                "awaits": stack.awaits,
                "frames": [
                    {"function": frame.f_code.co_name, "line": line, "module": stacks.module_of(frame)}
                    for frame, line in stack.frames
                ],
                "line": stack.task and stack.task.line,
                "module": stacks.made_in.get(stack.task, "") if stack.task else "",
            }
            for number, stack in self._stacks.items()
            if number in shown
        ]

    def scopes(self, frame: FrameId) -> dict[str, Any]:
        def listed(names: list[tuple[str, Any]]) -> list[dict[str, Any]]:
            plain = [
                (name, value)
                for name, value in names
                if isinstance(name, str) and not name.startswith(("__", "."))
            ]
            return [self._values.describe(name, value, name) for name, value in plain[:_MOST_NAMES]]

        found = self._frame(frame)
        assert found
        own = {} if found.f_locals is found.f_globals else dict(found.f_locals)
        outer = [
            pair
            for pair in found.f_globals.items()
            if not issubclass(type(pair[1]), DEFINITIONS) and pair[0] not in own
        ]
        with guard.working():
            return {"locals": listed(list(own.items())), "globals": listed(outer)}

    def children(self, reference: int, start: int, count: int) -> list[dict[str, Any]]:
        with guard.working():
            return self._values.children(reference, start, count)

    def evaluate(self, frame: FrameId, source: str) -> dict[str, Any]:
        found = self._frame(frame)
        with guard.working():
            try:
                return self._described(source, evaluation.evaluate(found, source))
            except guard.Failed as failure:
                return _failed(source, failure)

    def classify(self, source: str) -> str:
        return evaluation.classify(source)

    def execute(self, frame: FrameId, source: str, changing: bool) -> dict[str, Any]:
        found, value = self._frame(frame), None
        with guard.working(changing) as printed:
            try:
                results = evaluation.execute(found, source)
            except guard.Failed as failure:
                results, value = [], _failed(source, failure)
        if results and results[0] is not None:
            with guard.working():
                value = self._described(source, results[0])
        return {"output": printed.getvalue()[-_MOST_OUTPUT:], "value": value}

    def rebase(self) -> int:
        ticks.count = _ATTACHED
        return ticks.count

    def previous(self) -> int:
        """The tick of the line before, in this call or in one that led to it; 0 if none has been noted."""
        stack, end = self._stacks.get(self._task), ticks.count - (self._place == "line")
        if self._failure and stack and stack.frames:
            frame, line = stack.frames[0]
            return self._stops.last_runs.get((stacks.module_of(frame), line), 0)
        earlier = {
            key: max(tick for tick in (0, *pair) if tick <= end)
            for key, pair in self._stops.last_lines.items()
        }
        depth = len(stack.frames) if stack else -1
        own = max(
            (tick for (task, level), tick in earlier.items() if task == self._task and level <= depth),
            default=0,
        )
        return own or (0 if self._stops.scout and depth >= 0 else max(earlier.values(), default=0))

    def go(self, move: list[Any] | None, shunned: list[str], **orders: Any) -> None:
        guard.shunned = set(shunned)
        if move:
            mode, frame, module, line = move
            number, level = frame or (self._task, 0)
            stack = self._stacks.get(number)
            depth = len(stack.frames) - level if stack and stack.frames else sys.maxsize
            step = Step(mode, stack and stack.task, depth, max(self._stacks, default=0))
            self._stops.step = step if mode in ("into", "over", "out") else None
            self._stops.run_to(module, line)
        self._stops.obey(orders)

    def _described(self, source: str, value: Any) -> dict[str, Any]:
        return self._values.describe(source, value, source.strip() if evaluation.is_target(source) else "")


def _failed(source: str, failure: guard.Failed) -> dict[str, Any]:
    return {"name": source, "type": "", "text": str(failure), "error": True}
