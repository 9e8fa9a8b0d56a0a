"""Pie Workbench: the command line, the window, and `Engine` and `Recording` for scripts."""

from __future__ import annotations  # start.py imports this package on Python 3.8, to say what is missing

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workbench.scripting import Engine, EngineError, Recording, RecordingError, Run, RunFailed

__all__ = ["Engine", "EngineError", "Recording", "RecordingError", "Run", "RunFailed"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")

    from workbench import scripting

    return getattr(scripting, name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
