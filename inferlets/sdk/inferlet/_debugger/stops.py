"""Decides at which lines the program stops: for breakpoints, for steps, and for the engine."""

import hashlib
import math
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from wit_world.imports import debugger

from inferlet import _loop, _sites
from inferlet._debugger import evaluation, guard, stacks, statements, ticks
from inferlet._loop import Task

_POLL_TICKS = 64
_LOG_CHARACTERS = 4000

Line = tuple[str, int]  # This is a module, or "" for the program, and the number of a line in it.
Report = Callable[[FrameType, str | None, str], None]  # where, the reason, and its text


@dataclass
class Step:
    """It follows one task. When that ends, it follows the one that made it."""

    mode: str
    task: Task | None
    depth: float
    newest: int  # the tasks after this one were made during the step

    def ends_at(self, frame: FrameType) -> bool:
        current = _loop.current_task()
        while self.task and self.task.done():
            self.task, self.depth = self.task.parent() if self.task.parent else None, math.inf
        if current is self.task:
            return self.mode == "into" or len(stacks.own_frames(frame)) <= self.depth - (self.mode == "out")
        if not (self.task and current):
            return True
        made_by_it = current.path[: len(self.task.path)] == self.task.path
        return self.mode == "into" and made_by_it and current.number > self.newest


class Stops:
    def __init__(self, report: Report) -> None:
        self.step: Step | None = None
        self.last_lines: dict[tuple[int, int], tuple[int, int]] = {}  # by task and depth: its last two ticks
        self.last_runs: dict[Line, int] = {}  # by line: its last tick
        self.scout: int | None = None
        self._code_lines: dict[str, list[int]] = {}  # Each module that has been imported has its lines here.
        self._modules: dict[str, str] = {}  # The key is the digest of the module's source.
        self._report = report
        self._wanted: list[dict[str, Any]] = []  # These breakpoints may be in modules that are yet to come.
        self._wanted_cursor: Line | None = None
        self._breakpoints: dict[Line, dict[str, Any]] = {}
        self._hits: Counter[Line] = Counter()
        self._cursor: Line | None = None
        self._appointments: list[int] = []
        self._quiet = False
        self._next_poll = 0
        ticks.on_alarm = self._consider

    def watch(self, code: CodeType, source: str) -> None:
        """Counts the lines of the program or of a module from now on, and places its breakpoints."""
        module = _sites.user_files[code.co_filename]
        self._code_lines[module] = sorted(ticks.watch(code))
        self._modules[hashlib.sha256(source.encode(errors="surrogatepass")).hexdigest()] = module
        if guard.mode() == "running":  # After an import in the console, `obey` places them.
            self._place()

    def run_to(self, module: str, line: int | None) -> None:
        self._wanted_cursor = (module, line) if line else None

    def obey(self, orders: dict[str, Any]) -> None:
        self._wanted = orders["lines"]
        self._quiet, self._appointments, self.scout = orders["quiet"], orders["ticks"], orders.get("scout")
        self._next_poll = ticks.count + _POLL_TICKS
        self._place()
        self._set_alarm()

    def _place(self) -> None:
        placed = ((self._with_code(each["module"], each["line"]), each) for each in self._wanted)
        self._breakpoints = {line: each for line, each in placed if line}
        self._cursor = self._with_code(*self._wanted_cursor) if self._wanted_cursor else None
        # The hot path compares only the number. `_consider` then looks at the file.
        ticks.lines = {line[1] for line in (*self._breakpoints, self._cursor) if line}

    def _with_code(self, module: str, line: int) -> Line | None:
        module = self._modules.get(module, module)
        lines = self._code_lines.get(module, [])
        index = bisect_left(lines, line)
        return (module, lines[index]) if index < len(lines) else None

    def _set_alarm(self) -> None:
        later = [tick for tick in self._appointments if tick > ticks.count]
        ticks.alarm = (
            0
            if self.step
            else min([self._next_poll, *later, sys.maxsize if self.scout is None else self.scout])
        )

    def _consider(self, frame: FrameType, line: int) -> None:
        reason, text, now = None, "", ticks.count
        if line and frame.f_code.co_filename in _sites.user_files:
            here = stacks.module_of(frame), line
            if self.scout is not None and now >= self.scout:
                key = _loop.task_number(), len(stacks.own_frames(frame))
                self.last_lines[key] = self.last_lines.get(key, (0, 0))[1], now
                self.last_runs[here] = now
            if here in self._breakpoints and not statements.is_return_visit(frame, line):
                reason, text = self._hit(frame, here)
            if self._quiet:
                reason = None
            if reason == "log":
                self._report(frame, reason, text)
                reason = None
            if not reason and (here == self._cursor or (self.step and self.step.ends_at(frame))):
                reason, text = "step", "Stepped."
        wanted = now in self._appointments
        if now >= self._next_poll:
            self._next_poll, wanted = now + _POLL_TICKS, wanted or debugger.poll(False)
        if reason or wanted:
            self._report(frame, reason, text)
        self._set_alarm()

    def _hit(self, frame: FrameType, line: Line) -> tuple[str | None, str]:
        where = f"line {line[1]}" + f" of {line[0]}" * bool(line[0])
        point, what = self._breakpoints[line], "condition"
        try:
            if point["condition"].strip() and not _aside(frame, point["condition"], bool):
                return None, ""
            self._hits[line] += 1
            if self._hits[line] < point["hits"]:
                return None, ""
            if point["log"]:
                what = "message"
                return "log", _aside(frame, f'rf"""{point["log"]} """', str)[:-1][:_LOG_CHARACTERS]
        except guard.Failed as failure:
            return "problem", f"The {what} of the breakpoint at {where} failed. {failure}"
        return "breakpoint", f"Breakpoint at {where}" + (
            f", hit {self._hits[line]:,}." if self._hits[line] > 1 else "."
        )


def _aside(frame: FrameType, source: str, convert: Callable[[Any], Any]) -> Any:
    debugger.set_aside(True)
    try:
        with guard.working():
            return guard.attempt(source, evaluation.BUDGET, convert, evaluation.evaluate(frame, source))
    finally:
        debugger.set_aside(False)
