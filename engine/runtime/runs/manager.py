"""Starts runs in the sandbox and sees each to its end."""

import asyncio
import secrets
import time
import traceback
from collections.abc import Callable
from functools import partial

from blake3 import blake3

from engine.protocol.commands import Description, Launch
from engine.protocol.debugging import Origin
from engine.protocol.errors import EngineError
from engine.protocol.events import RunBlocked, RunEnded, RunStarted, Status
from engine.protocol.source import decode_source
from engine.protocol.values import (
    MAX_FILES,
    MAX_MESSAGE,
    MAX_SEED,
    Failure,
    FileInfo,
    HttpRequest,
    InputFile,
    Program,
)
from engine.resources.pool import Exhausted, Shortfall
from engine.runtime.reporting import tape
from engine.runtime.runs.pool_shortages import RoomRequest, Shortages
from engine.runtime.runs.run import MEMORY_LIMIT, RoomAnswer, Run
from engine.runtime.serving.engine_pause import EnginePause
from engine.runtime.serving.served_model import ServedModel
from engine.runtime.shared.engine_state import EngineState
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


def _info_of(file: InputFile) -> FileInfo:
    if file.digest:
        return FileInfo(file.argument, file.size, file.digest, uploaded=True)
    return FileInfo(file.argument, len(file.data), blake3(file.data).hexdigest())


_PATIENCE_SECONDS = 2


class RunManager:
    def __init__(self, engine: EngineState) -> None:
        self.engine = engine
        self.live: dict[int, Run] = {}
        models = engine.models.values()
        self.pause = EnginePause(engine.journal, lambda: any(each.busy for each in models), self._apply_pause)
        self.fibers = Fibers(lambda: any(model.busy and model.backend.takes_all_cores for model in models))
        self.on_child: Callable[[Run], None] = lambda _: None  # It is called before the child starts.
        self.on_finish: Callable[[Run], None] = lambda _: None  # It is called after a run has ended well.
        self._shortages = Shortages(self.live, engine.models, self.fail)
        self._client_behind = False
        self._restless = 0  # This run does not wait for its results, so batches no longer wait for it.

    def settle(self) -> bool:
        return self.fibers.settle()

    def returning_soon(self) -> list[int]:
        return [run.id for run in self.fibers.returning_soon()]

    def has_lone_run(self) -> bool:
        return len(self.live) == 1

    def await_lone_guest(self, since: float) -> bool:
        if not self.has_lone_run():
            return False
        (run,) = self.live.values()
        if run.waiter.asleep or run.clock.stopped or run.events.debugger or run.id == self._restless:
            return False
        if time.perf_counter() > since + _PATIENCE_SECONDS:  # It may be polling for the very result.
            self._restless = run.id
        return True

    def fail_holders(self, model: ServedModel, pages: list[int], error: Exception) -> None:
        for run in list(self.live.values()):
            contexts = (each for each in run.resources.contexts.values() if each.model is model)
            if any(not set(pages).isdisjoint(each.pages.tolist()) for each in contexts):
                self.after_batch(run.id, error)

    def is_live(self, owner: int) -> bool:
        return owner in self.live

    def get(self, number: int) -> Run:
        if number not in self.live:
            raise EngineError(f"Run {number} is not running.")
        return self.live[number]

    async def prepare(self, command: Launch, cause: int) -> Run:
        seed = secrets.randbelow(10**9) if command.seed is None else command.seed
        if not 0 <= seed <= MAX_SEED:
            raise EngineError(f"The seed must be from 0 to {MAX_SEED}, not {seed}.")
        program = await self.engine.programs.prepare(command.program, cause)
        if (size := sum(len(file.data) for file in command.supplies.files)) > MAX_FILES:
            raise EngineError(f"The files have {size >> 20} MiB; the limit is {MAX_FILES >> 20}.")
        run = Run(self, command.program.name, program, command.arguments, seed)
        run.launcher.supplies, run.child_input = command.supplies, command.child_input
        return run

    def launch_child(self, parent: Run, source: str | None, entry: tuple[str, str], seed: int) -> int:
        """Returns a ticket that the parent can await for the child's end. Cancelling it stops the child."""
        if len(parent.root.family()) > MAX_DESCENDANTS:
            raise Exhausted(f"a run can have {MAX_DESCENDANTS} others running under it at once")
        program, name = parent.program, parent.name
        if source is not None:
            text = decode_source(source.encode("utf-8-sig"))[0]
            program, name = program._replace(source=text), "launched.py"
        ticket = parent.tickets.issue(lambda: asyncio.get_running_loop().call_soon(self.stop, child.id))
        child = Run(self, name, program, [], seed & MAX_SEED)
        child.adopt(parent, entry, ticket)
        self.on_child(child)
        self.start(child, parent.events.cause)
        for blobs in () if parent.root.child_input else (False, True):
            child.mail.post(blobs, None, 0)
        return ticket

    def start(
        self,
        run: Run,
        cause: int | None,
        launch: int = 0,
        origin: Origin | None = None,
        request: HttpRequest | None = None,
    ) -> None:
        program, parent = run.program, run.parent.id if run.parent else None
        entry, arguments = run.entry[0] if run.entry else "main", run.arguments or []
        run.answers_request = request is not None
        self.instantiate(run)
        started = RunStarted(run.name, program.source, arguments, run.seed, program.info, parent, entry)
        started.debugged, started.origin = run.events.debugger is not None, origin
        started.instance, started.launch, started.request = run.uuid, launch, request
        if sender := run.sender:
            started.user, started.connection, started.account = sender.user, sender.connection, sender.account
        started.files = [_info_of(file) for file in run.launcher.supplies.files]
        started.tools = [tool.name for tool in run.launcher.supplies.tools]
        run.events.cause = run.events.emit(started, cause=cause)
        run.tape.add(tape.Header(tape.VERSION, program.build))
        self.live[run.id] = run
        self.apply_pauses(run)
        if run.parent:
            run.parent.children[run] = None

    def instantiate(self, run: Run, on_end: Callable[[Fiber], None] | None = None) -> None:
        """Gives a run its guest, or replaces the guest that it has. The guest's first turn comes later."""
        if run.fiber:
            self.fibers.kill(run.fiber)
        run.fiber = fiber = run.program.component.start(run.program.entry, run, MEMORY_LIMIT)
        fiber.on_turn, fiber.on_result = run.events.note_turn, run.tape.add_call
        if run.events.debugger:
            run.events.debugger.adopt(fiber)
        self.apply_pauses(run)
        name = f"the inferlet of run {run.id}"  # A server's users all see a crash, so it names no file.
        self.fibers.start(fiber, name, lambda: on_end(fiber) if on_end else self._returned(run, fiber))

    async def describe(self, source: Program, arguments: list[str] | None, cause: int) -> Description:
        program = await self.engine.programs.prepare(source, cause)
        if program.info:
            return Description(component=program.info)
        run = Run(self, source.name, program, arguments, 0, live=False)
        fiber, ended = program.component.start(program.entry, run, MEMORY_LIMIT), asyncio.Event()
        self.fibers.start(fiber, "an inferlet to read its parameters", ended.set)
        try:
            await ended.wait()
        finally:
            self.fibers.kill(fiber)
        return Description(run.report.signature, failure_of(run, fiber), files=run.report.files)

    def stop(self, number: int, hung_up: bool = False, reason: str = "") -> None:
        if number in self.live:
            self._end(number, "stopped", None, hung_up, reason)

    def fail_users_of(self, model: ServedModel, message: str) -> None:
        for run in list(self.live.values()):
            if model in run.resources.models:
                self.fail(run.id, Failure("model", message))

    def after_batch(self, owner: int, error: Exception | None) -> None:
        """Without an error, the caller must call `settle` before it returns to the loop."""
        if error:
            self.fail(owner, Failure("model", f"the model failed: {error}"))
        elif owner in self.live:
            self.fibers.expect_settle()
            self.live[owner].waiter.notify()

    def wait_for_room(self, run: Run, shortfall: Shortfall, answer: RoomAnswer) -> Callable[[], None]:
        """Returns a function that withdraws the request."""
        self._shortages.wait(
            request := RoomRequest(run, shortfall.pool, shortfall.count, answer, shortfall.claim)
        )
        return partial(self._shortages.withdraw, request)

    def hold_all(self, held: bool) -> None:
        self._client_behind = held
        for run in self.live.values():
            self.apply_pauses(run)

    def hold(self, top: Run, held: bool) -> None:
        top.held = held
        for run in top.family():
            self.apply_pauses(run)

    def apply_pauses(self, run: Run) -> None:
        """A guest and its clock stand still while the engine is paused, or while its owner is behind."""
        debugger, paused = run.events.debugger, self.pause.holds_guests
        unread = run.id in self.live and (self._client_behind or run.root.held)
        if unread != run.events.unread:
            run.events.unread = unread
            run.events.emit(RunBlocked("reader", unread))
        run.clock.stop("engine", paused or unread)
        if run.fiber:
            run.fiber.freeze("engine", paused and not (debugger and debugger.needs_guest))
            run.fiber.freeze("reader", unread and not (debugger and debugger.stopping))

    def _apply_pause(self) -> None:
        self.hold_all(self._client_behind)
        if not self.pause.holds_batches:
            for model in self.engine.models.values():
                model.wake()

    def fail(self, number: int, failure: Failure) -> None:
        if number in self.live:
            self._end(number, "failed", failure)

    def _returned(self, run: Run, fiber: Fiber) -> None:
        if run.id not in self.live:
            return
        if unsaved := [future for future in run.unsaved if not future.done()]:
            unsaved[0].add_done_callback(lambda _: self._returned(run, fiber))
            return
        failure = failure_of(run, fiber)
        self._end(run.id, "failed" if failure else "finished", failure)
        if not failure:
            self.on_finish(run)

    def _end(
        self, number: int, status: Status, failure: Failure | None, hung_up: bool = False, reason: str = ""
    ) -> None:
        fiber = (run := self.live.pop(number)).fiber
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
        self._shortages.forget(run)
        run.close()
        # A component may set its value at any time, but the value counts only if the run finishes.
        value = run.report.value if status == "finished" else None
        is_json, arrays = value is not None and not run.report.is_text, run.returned_arrays if value else []
        run.events.emit(RunEnded(status, value, failure, is_json, hung_up, reason, arrays))
        if (parent := run.parent) and run.ticket in parent.tickets:
            why = failure.message if failure else "it was stopped" if status == "stopped" else None
            parent.tickets.resolve(run.ticket, (why, run.report.value, run.report.is_text))
            parent.waiter.notify()
        self.engine.journal.flush()
