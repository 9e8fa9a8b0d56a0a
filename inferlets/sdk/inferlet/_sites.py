"""Which line of the user's program or modules is calling.

Async SDK methods are plain functions that note their site and then return a coroutine, because the task
that `gather` makes for it has no user frame to look at later.
"""

import sys
from types import FrameType

from wit_world.imports import runtime

from inferlet._loop import task_number

# These are the program and the modules that it has imported from beside it. The debugger calls a file by
# the value, which is the file's own name, or "" for the program.
user_files: dict[str, str] = {}
_interned: dict[tuple[str, int], int] = {}


def site() -> int:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename not in user_files:
        frame = frame.f_back
    if frame is None:
        return 0
    place = frame.f_code.co_filename, frame.f_lineno or 0
    if place not in _interned:
        _interned[place] = runtime.intern_site(*place)
    return _interned[place]


def caller(noted_site: int | None = None) -> tuple[int, int]:
    return site() if noted_site is None else noted_site, task_number()
