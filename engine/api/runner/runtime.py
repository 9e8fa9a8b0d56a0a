"""`workbench:runner/runtime`: a run's start, its loop and its end; other runs; plots and spans."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from engine.api.runner.contexts import RawCaller
from engine.api.runner.refusals import refusable
from engine.protocol.events import Plotted
from engine.protocol.values import MAX_VALUE, check_text
from engine.resources.pool import MAX_NAME
from engine.runtime.arrays import held
from engine.runtime.runs.run import MEMORY_LIMIT, FinalReport, Run
from engine.sandbox.interface import Interface, Later, Trap
from engine.sandbox.replay import Replay
from engine.sandbox.wasi import Exit

interface = Interface("workbench:runner/runtime")
interface.add(Replay.LOCAL, intern_site=Run.intern_site)


@interface.function(Replay.SKIP)
def get_launch(run: Run) -> tuple[Any, ...]:
    supplies = run.launcher.supplies
    run.launcher.supplies = replace(supplies, files=[])  # The tape has the files from here on.
    given = msgspec.json.encode(supplies).decode() if supplies.host or supplies.files else ""
    facts = run.name, run.program.source, run.arguments, run.seed, MEMORY_LIMIT, not run.id, run.entry
    return *facts, given


@interface.function(Replay.WAIT)
def wait(run: Run, seconds: float | None) -> Any:
    return run.tickets.wait(seconds)


@interface.function(Replay.REPEAT)
def cancel(run: Run, ticket: int) -> None:
    run.tickets.cancel(ticket)


def _ask_for_room(run: Run, answer: Callable[[str | None], None]) -> Callable[[], None]:
    if (shortfall := run.resources.shortfall) is None:
        raise Trap("the inferlet waited for a shortfall that it has not had")
    return run.manager.wait_for_room(
        run, shortfall, lambda error: answer(None if error is None else str(error))
    )


@interface.function(Replay.ROOM)
def await_room(run: Run) -> int:
    ticket = run.tickets.issue(lambda: withdraw())
    withdraw = _ask_for_room(run, lambda reason: run.tickets.resolve(ticket, reason))
    return ticket


@interface.function(Replay.SKIP)
def wait_for_room(run: Run) -> Later:
    _ask_for_room(run, run.waiter.wake)
    return run.waiter.sleep()


@interface.function(Replay.LAUNCH)
@refusable
async def start_run(run: Run, source: str | None, function: str, arguments: str, seed: int) -> int:
    """A coroutine, so that the new instance is not made on the caller's own stack."""
    check_text(arguments, "list of arguments", MAX_VALUE)
    return run.manager.launch_child(run, source, (function, arguments), seed)


@interface.function(Replay.REPEAT)
@refusable
def plot(run: Run, name: str, x: float, y: float, caller: RawCaller) -> None:
    if not math.isfinite(x) or not math.isfinite(y):
        raise ValueError("a point must be finite")
    who = run.caller(caller)
    run.events.emit(Plotted(_label(name), x, y, who.site), who)


@interface.function(Replay.REPEAT)
@refusable
def open_span(run: Run, name: str, caller: RawCaller) -> int:
    return run.events.open_span(next(run.handle_numbers), _label(name), run.caller(caller))


@interface.function(Replay.REPEAT)
def close_span(run: Run, span: int) -> None:
    run.events.close_span(span)


def _label(name: str) -> str:
    if len(name) > MAX_NAME:
        raise ValueError(f"name has {len(name):,} characters; the limit is {MAX_NAME:,}")
    return name


@interface.function(Replay.LOCAL)
def finish(run: Run, report: str) -> NoReturn:
    if len(report) > MAX_VALUE:
        raise Trap(f"the inferlet's value passes the limit of {MAX_VALUE >> 20} MiB")
    try:
        run.report = msgspec.json.decode(report, type=FinalReport)
    except msgspec.DecodeError as error:
        raise Trap(f"the inferlet's final report is malformed: {error}") from None
    try:
        run.returned_arrays = held.reported(run, run.report.arrays, "the inferlet's value") if run.id else []
    except ValueError as error:
        raise Trap(str(error)) from None
    raise Exit
