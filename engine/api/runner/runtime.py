"""`workbench:runner/runtime`: a run's start, its loop and its end; other runs; plots and spans."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from engine.api.runner.contexts import RawCaller
from engine.api.runner.refusals import refusable
from engine.protocol.events import Plotted, SpanOpened
from engine.resources.pool import MAX_NAME
from engine.runtime.run import MEMORY_LIMIT, Report, Run
from engine.runtime.shortages import Request
from engine.sandbox.interface import Interface, Later, Trap
from engine.sandbox.wasi import Exit

interface = Interface("workbench:runner/runtime")


@interface.function
def get_launch(run: Run) -> tuple[Any, ...]:
    supplies, run.supplies = run.supplies, replace(run.supplies, files=[])  # the tape has them from now on
    given = msgspec.json.encode(supplies).decode() if supplies.host or supplies.files else ""
    facts = run.name, run.program.source, run.arguments, run.seed, MEMORY_LIMIT, run.describe_only, run.entry
    return *facts, given


@interface.function
def intern_site(run: Run, file: str, line: int) -> int:
    return run.intern_site(file, line)


@interface.function
def wait(run: Run, seconds: float | None) -> Any:
    return run.tickets.wait(seconds)


@interface.function
def cancel(run: Run, ticket: int) -> None:
    run.tickets.cancel(ticket)


def _request(run: Run, answer: Callable[[str | None], None]) -> Request:
    if run.shortfall is None:
        raise Trap("the inferlet waited for a shortfall that it has not had")
    return Request(run, *run.shortfall, lambda error: answer(None if error is None else str(error)))


@interface.function
def await_room(run: Run) -> int:
    request = _request(run, lambda reason: run.tickets.resolve(ticket, reason))
    ticket = run.tickets.issue(lambda: run.commons.shortages.withdraw(request))
    run.commons.shortages.wait(request)
    return ticket


@interface.function
def wait_for_room(run: Run) -> Later:
    run.commons.shortages.wait(_request(run, run.waiter.wake))
    return run.waiter.sleep()


@interface.function
@refusable
async def start_run(run: Run, source: str | None, function: str, arguments: str, seed: int) -> int:
    """A coroutine, so that the new instance is not made on the caller's own stack."""
    return run.commons.director.launch_child(run, source, (function, arguments), seed)


@interface.function
@refusable
def plot(run: Run, name: str, x: float, y: float, caller: RawCaller) -> None:
    if not math.isfinite(x) or not math.isfinite(y):
        raise ValueError("a point must be finite")
    who = run.caller(caller)
    run.emit(Plotted(_label(run, name), x, y, who.site), who)


@interface.function
@refusable
def open_span(run: Run, name: str, caller: RawCaller) -> int:
    who = run.caller(caller)
    opened = run.emit(SpanOpened(_label(run, name), who.site), who)
    run.spans[span := next(run.handle_numbers)] = name, who, opened
    return span


@interface.function
def close_span(run: Run, span: int) -> None:
    run.close_span(span)


def _label(run: Run, name: str) -> str:
    if len(name) > MAX_NAME:
        raise ValueError(f"name has {len(name):,} characters; the limit is {MAX_NAME:,}")
    run.charge_output(len(name) + 16)
    return name


@interface.function
def finish(run: Run, report: str) -> NoReturn:
    run.charge_output(len(report))
    try:
        run.report = msgspec.json.decode(report, type=Report)
    except msgspec.DecodeError as error:
        raise Trap(f"the inferlet's final report is malformed: {error}") from None
    raise Exit
