"""`workbench:runner/runtime`: a run's start, its loop and its end."""

from typing import Any, NoReturn

import msgspec

from engine.runtime.run import MEMORY_LIMIT, Report, Run
from engine.sandbox.interface import Interface, Trap
from engine.sandbox.wasi import Exit

interface = Interface("workbench:runner/runtime")


@interface.function
def get_launch(run: Run) -> tuple[Any, ...]:
    return run.name, run.program.source, run.arguments, run.seed, MEMORY_LIMIT, run.describe_only


@interface.function
def intern_site(run: Run, file: str, line: int) -> int:
    return run.intern_site(file, line)


@interface.function
def wait(run: Run, seconds: float | None) -> Any:
    return run.tickets.wait(seconds)


@interface.function
def cancel(run: Run, ticket: int) -> None:
    run.tickets.cancel(ticket)


@interface.function
def finish(run: Run, report: str) -> NoReturn:
    run.charge_output(len(report))
    try:
        run.report = msgspec.json.decode(report, type=Report)
    except msgspec.DecodeError as error:
        raise Trap(f"the inferlet's final report is malformed: {error}") from None
    raise Exit
