"""Starts runs in the sandbox and sees each to its end."""

import asyncio
import secrets
import traceback
from collections.abc import Awaitable, Callable, Mapping

from engine.journal import Journal
from engine.protocol.commands import Description, Launch
from engine.protocol.errors import EngineError
from engine.protocol.events import RunEnded, RunStarted, Status
from engine.protocol.source import decode_source
from engine.protocol.values import MAX_SEED, Failure, Program
from engine.runtime.ids import Ids
from engine.runtime.model import ServedModel
from engine.runtime.run import MEMORY_LIMIT, Run
from engine.sandbox.fibers import Fibers
from engine.sandbox.interface import Trap
from engine.sandbox.native.component import Component
from engine.sandbox.native.fiber import Fiber
from engine.sandbox.wasi import Exit


def _source(program: Program) -> str:
    try:
        return decode_source(program.source)[0]
    except ValueError as error:
        raise EngineError(f"Cannot read {program.name}: {error}.") from None


def _failure(run: Run, error: BaseException | None) -> Failure | None:
    if error is None or isinstance(error, Exit):
        return run.report.failure
    if isinstance(error, Trap):
        return Failure("trap", str(error))
    return Failure("trap", f"a host call failed: {error!r}", "".join(traceback.format_exception(error)))


class Runs:
    def __init__(
        self,
        runner: Callable[[], Awaitable[Component]],
        models: Mapping[str, ServedModel],
        journal: Journal,
        ids: Ids,
    ) -> None:
        self._runner = runner
        self._models = models
        self._journal = journal
        self._ids = ids
        self._fibers = Fibers(self._cores_taken)
        self._live: dict[int, tuple[Run, Fiber]] = {}

    def settle(self) -> bool:
        return self._fibers.settle()

    def get(self, number: int) -> Run:
        if number not in self._live:
            raise EngineError(f"Run {number} is not running.")
        return self._live[number][0]

    async def launch(self, command: Launch, cause: int) -> int:
        source = _source(command.program)
        seed = secrets.randbelow(10**9) if command.seed is None else command.seed
        if not 0 <= seed <= MAX_SEED:
            raise EngineError(f"The seed must be from 0 to {MAX_SEED}, not {seed}.")
        runner = await self._runner()
        run = Run(
            command.program.name, source, command.arguments, seed, self._models, self._journal, self._ids
        )
        run.cause = run.emit(RunStarted(run.program, source, command.arguments, seed), cause=cause)
        fiber = runner.start(run, MEMORY_LIMIT)
        self._live[run.id] = run, fiber
        self._fibers.start(fiber, lambda error: self._ended(run, error))
        return run.id

    async def describe(self, program: Program, arguments: list[str] | None) -> Description:
        source = _source(program)
        runner = await self._runner()
        run = Run(program.name, source, arguments, 0, {}, self._journal, self._ids, describe_only=True)
        fiber = runner.start(run, MEMORY_LIMIT)
        ended: asyncio.Queue[BaseException | None] = asyncio.Queue()
        self._fibers.start(fiber, ended.put_nowait)
        try:
            failure = _failure(run, await ended.get())
        finally:
            self._fibers.kill(fiber)
        return Description(run.report.signature, failure)

    def stop(self, number: int) -> None:
        if number in self._live:
            self._end(number, "stopped", None)

    def fail_users_of(self, model: ServedModel, message: str) -> None:
        for run, _ in list(self._live.values()):
            if model in run.used_models:
                self._end(run.id, "failed", Failure("model", message))

    def after_batch(self, owner: int, error: Exception | None) -> None:
        if owner not in self._live:
            return
        if error:
            self._end(owner, "failed", Failure("model", f"the model failed: {error}"))
        else:
            self._live[owner][0].tickets.release()

    def _cores_taken(self) -> bool:
        return any(model.busy and model.backend.takes_all_cores for model in self._models.values())

    def _ended(self, run: Run, error: BaseException | None) -> None:
        failure = _failure(run, error)
        self._end(run.id, "failed" if failure else "finished", failure)

    def _end(self, number: int, status: Status, failure: Failure | None) -> None:
        run, fiber = self._live.pop(number)
        self._fibers.kill(fiber)
        run.release()
        run.emit(RunEnded(status, run.report.value, failure))
        self._journal.flush()
