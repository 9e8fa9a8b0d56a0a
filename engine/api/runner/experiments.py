"""`workbench:runner/experiments`: rows of results, progress, tools and sibling modules."""

from typing import Any

import msgspec

from engine.api.runner.contexts import RawCaller
from engine.api.runner.refusals import refusable
from engine.protocol.events import Logged, RunProgress
from engine.protocol.values import check_text
from engine.runtime.arrays import held
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay

interface = Interface("workbench:runner/experiments")

_DEEPEST, _MOST_SPANS = 32, 256


def _check(value: Any, depth: int = 0) -> None:
    """It must fit an event."""
    if depth > _DEEPEST:
        raise ValueError(f"a row can be nested {_DEEPEST} deep")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError("a whole number in a row must fit 64 bits")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check(inner, depth + 1)


@interface.function(Replay.REPEAT)
@refusable
def log(run: Run, text: str, arrays: str, spans: list[tuple[int, int, int]], caller: RawCaller) -> None:
    check_text(text, "row")
    try:
        _check(row := msgspec.json.decode(text, type=dict[str, Any]))
    except RecursionError:
        raise ValueError(f"a row can be nested {_DEEPEST} deep") from None
    who = run.caller(caller)
    run.events.emit(Logged(row, spans[:_MOST_SPANS], who.site, held.reported(run, arrays, "a row")), who)


@interface.function(Replay.REPEAT)
def progress(run: Run, done: int, total: int | None) -> None:
    run.events.emit(RunProgress(done, total))


@interface.function(Replay.TOOL)
@refusable
def call_tool(run: Run, name: str, arguments: str, caller: RawCaller) -> int:
    return run.launcher.call_tool(name, arguments, run.caller(caller))


@interface.function(Replay.SKIP)
@refusable
async def import_module(run: Run, name: str) -> tuple[str, str] | None:
    return await run.launcher.import_module(name)
