"""Starts runs in the sandbox and sees each to its end."""

import asyncio
import secrets
import traceback
from collections.abc import Callable, Mapping

from blake3 import blake3

from engine.journal import Journal
from engine.protocol.commands import Description, Launch
from engine.protocol.debugging import Origin
from engine.protocol.errors import EngineError
from engine.protocol.events import RunEnded, RunStarted, Status
from engine.protocol.source import decode_source
from engine.protocol.values import MAX_FILES, MAX_MESSAGE, MAX_SEED, Failure, FileInfo, Program
from engine.resources.pool import Exhausted
from engine.runtime import tape
from engine.runtime.commons import Commons
from engine.runtime.ids import Ids
from engine.runtime.model import ServedModel
from engine.runtime.programs import Programs
from engine.runtime.run import MEMORY_LIMIT, Run
from engine.sandbox.fibers import Fibers
from engine.sandbox.interface import Resource, Trap
from engine.sandbox.native.fiber import Fiber
from engine.sandbox.wasi import Exit

MAX_DESCENDANTS = 64


def failure_of(run: Run, fiber: Fiber) -> Failure | None:
    error = fiber.error
    if error is None and fiber.result is not None:
        return Failure("exception", fiber.result[:MAX_MESSAGE] or "the inferlet returned an empty error")
    if error is None or isinstance(error, Exit):
        return run.report.failure
    if isinstance(error, Trap):
        return Failure("trap", str(error))
    call = (fiber.failed_call or "a host call").rpartition("#")[2].rpartition("]")[2]
    if isinstance(error, ValueError | Exhausted):
        return Failure("trap" if isinstance(error, ValueError) else "limit", f"{call}: {error}")
    return Failure("trap", f"{call} failed: {error!r}", "".join(traceback.format_exception(error)))


class Runs:
    def __init__(
        self, programs: Programs, models: Mapping[str, ServedModel], journal: Journal, ids: Ids
    ) -> None:
        self.commons = Commons(journal, ids, models, programs, self)
        self._live = self.commons.runs
        self.brake = self.commons.brake
        self.fibers = Fibers(self._cores_taken)
        self.on_child: Callable[[Run], None] = lambda _: None  # before it starts

    def settle(self) -> bool:
        return self.fibers.settle()

    def is_live(self, owner: int) -> bool:
        return owner in self._live

    def get(self, number: int) -> Run:
        if number not in self._live:
            raise EngineError(f"Run {number} is not running.")
        return self._live[number]

    async def prepare(self, command: Launch, cause: int) -> Run:
        seed = secrets.randbelow(10**9) if command.seed is None else command.seed
        if not 0 <= seed <= MAX_SEED:
            raise EngineError(f"The seed must be from 0 to {MAX_SEED}, not {seed}.")
        program = await self.commons.programs.prepare(command.program, cause)
        if (size := sum(len(file.data) for file in command.supplies.files)) > MAX_FILES:
            raise EngineError(f"The files have {size >> 20} MiB; the limit is {MAX_FILES >> 20}.")
        run = Run(self.commons, command.program.name, program, command.arguments, seed)
        run.supplies = command.supplies
        return run

    def launch_child(self, parent: Run, source: str | None, entry: tuple[str, str], seed: int) -> int:
        if parent.root.descendants >= MAX_DESCENDANTS:
            raise Exhausted(f"a run can have {MAX_DESCENDANTS} others running under it at once")
        program, name = parent.program, parent.name
        if source is not None:
            program, name = (
                program._replace(source=decode_source(source.encode("utf-8-sig"))[0]),
                "launched.py",
            )
        parent.charge_output(len(program.source) + len(entry[1]))  # its RunStarted carries them
        ticket = parent.tickets.issue(lambda: asyncio.get_running_loop().call_soon(self.stop, child.id))
        child = Run(self.commons, name, program, [], seed & MAX_SEED)
        child.adopt(parent, entry, ticket)
        self.on_child(child)
        self.start(child, parent.cause)
        return ticket

    def start(self, run: Run, cause: int | None, origin: Origin | None = None) -> None:
        program, parent = run.program, run.parent.id if run.parent else None
        entry = run.entry[0] if run.entry else "main"
        self.instantiate(run)
        started = RunStarted(
            run.name, program.source, run.arguments or [], run.seed, program.info, parent, entry
        )
        started.debugged, started.origin = run.watcher is not None, origin
        started.instance, started.user = run.uuid, run.user
        started.connection = run.sender.connection if run.sender else None
        started.files = [
            FileInfo(each.argument, len(each.data), blake3(each.data).hexdigest())
            for each in run.supplies.files
        ]
        started.tools = [tool.name for tool in run.supplies.tools]
        run.cause = run.emit(started, cause=cause)
        run.tape.add(tape.Header(tape.VERSION, program.build))
        run.fail = lambda reason: self._fail(run.id, Failure("trap", reason))
        self._live[run.id] = run
        if run.parent:
            run.parent.children[run] = None

    def instantiate(self, run: Run, on_end: Callable[[Fiber], None] | None = None) -> None:
        """Give a run its guest, or a new one. Its first turn comes later."""
        if run.fiber:
            self.fibers.kill(run.fiber)
        run.fiber = fiber = run.program.component.start(run.program.entry, run, MEMORY_LIMIT)
        fiber.on_turn, fiber.on_result = run.note_turn, run.tape.add_call
        if run.watcher:
            run.watcher.adopt(fiber)
        self.brake.apply(run)
        name = f"the guest of run {run.id}"  # not the file's name, since every user of a server sees a crash
        self.fibers.start(fiber, name, lambda: on_end(fiber) if on_end else self._returned(run, fiber))

    async def describe(self, source: Program, arguments: list[str] | None, cause: int) -> Description:
        program = await self.commons.programs.prepare(source, cause)
        if program.info:
            return Description(component=program.info)
        run = Run(self.commons, source.name, program, arguments, 0, describe_only=True)
        fiber, ended = program.component.start(program.entry, run, MEMORY_LIMIT), asyncio.Event()
        self.fibers.start(fiber, "a guest to read its parameters", ended.set)
        try:
            await ended.wait()
        finally:
            self.fibers.kill(fiber)
        return Description(run.report.signature, failure_of(run, fiber), files=run.report.files)

    def stop(self, number: int) -> None:
        if number in self._live:
            self._end(number, "stopped", None)

    def fail_users_of(self, model: ServedModel, message: str) -> None:
        for run in list(self._live.values()):
            if model in run.used_models:
                self._fail(run.id, Failure("model", message))

    def after_batch(self, owner: int, error: Exception | None) -> None:
        if error:
            self._fail(owner, Failure("model", f"the model failed: {error}"))
        elif owner in self._live:
            self._live[owner].waiter.notify()

    def _cores_taken(self) -> bool:
        return any(model.busy and model.backend.takes_all_cores for model in self.commons.models.values())

    def evict(self, number: int, reason: str) -> None:
        self._fail(number, Failure("limit", reason))

    def _fail(self, number: int, failure: Failure) -> None:
        if number in self._live:
            self._end(number, "failed", failure)

    def _returned(self, run: Run, fiber: Fiber) -> None:
        if run.id not in self._live:
            return
        if unsaved := [future for future in run.unsaved if not future.done()]:
            unsaved[0].add_done_callback(lambda _: self._returned(run, fiber))
            return
        failure = failure_of(run, fiber)
        self._end(run.id, "failed" if failure else "finished", failure)

    def _end(self, number: int, status: Status, failure: Failure | None) -> None:
        fiber = (run := self._live.pop(number)).fiber
        assert fiber
        self.fibers.kill(fiber)
        for child in list(run.children):
            self.stop(child.id)
        if run.parent:
            run.parent.children.pop(run, None)
        for handle in fiber.handles.objects.values():
            if isinstance(handle, Resource):
                handle.dropped()
        fiber.handles.objects.clear()
        run.report.failure = failure
        run.release()
        # A component sets its value along the way, and it counts only if all goes well.
        value = run.report.value if status == "finished" else None
        run.emit(RunEnded(status, value, failure, value is not None and not run.report.is_text))
        if (parent := run.parent) and run.ticket in parent.tickets:
            reason = failure.message if failure else "it was stopped" if status == "stopped" else None
            parent.tickets.resolve(run.ticket, (reason, run.report.value, run.report.is_text))
            parent.waiter.notify()
        self.commons.journal.flush()
