"""Counts the program's lines as they run. A count names a moment, since a replay runs the same lines.

This is the hot path of a debugged run, so its state is plain globals.
"""

import sys
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any

_TOOL, _EVENTS = sys.monitoring.DEBUGGER_ID, sys.monitoring.events

count = 0
alarm = 0  # `on_alarm` is called from this count on, and for each of `lines`
lines: Container[int] = ()
on_alarm: Callable[[FrameType, int], None]  # line 0 is another round of a loop within a line

_tight: set[tuple[int, int]] = set()
_watched: list[CodeType] = []  # keeps the ids in `_tight` valid


class TooLong(BaseException):
    """Not an Exception, which the code at fault could catch."""


def watch(code: CodeType) -> set[int]:
    """Count in it, and in all that it defines. Returns their lines."""
    if not _watched:
        sys.monitoring.use_tool_id(_TOOL, "Pie Workbench")
        sys.monitoring.register_callback(_TOOL, _EVENTS.LINE, _on_line)
        sys.monitoring.register_callback(_TOOL, _EVENTS.JUMP, _on_jump)
    _watched.append(code)
    sys.monitoring.set_local_events(_TOOL, code, _EVENTS.LINE | _EVENTS.JUMP)
    own = {line for _, _, line in code.co_lines() if line}
    return own.union(*(watch(each) for each in code.co_consts if isinstance(each, CodeType)))


def limited(budget: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it outside the count. A budget of lines, unlike a time, runs out at the same place in a replay."""
    global count, alarm, lines, on_alarm
    saved = count, alarm, lines, on_alarm
    alarm, lines, on_alarm = count + budget, (), _give_up
    try:
        return sys.call_tracing(function, arguments)
    finally:
        count, alarm, lines, on_alarm = saved


def _give_up(*_: object) -> None:
    raise TooLong


def _on_line(_: CodeType, line: int) -> None:
    global count
    count += 1
    if count >= alarm or line in lines:
        on_alarm(sys._getframe(1), line)


def _on_jump(code: CodeType, source: int, target: int) -> object:
    """`while True: pass` never starts a new line."""
    global count
    if (id(code), source) not in _tight:
        ends = {line for low, high, line in code.co_lines() if low <= source < high or low <= target < high}
        if target > source or len(ends) > 1:
            return sys.monitoring.DISABLE
        _tight.add((id(code), source))
    count += 1
    if count >= alarm:
        on_alarm(sys._getframe(1), 0)
    return None
