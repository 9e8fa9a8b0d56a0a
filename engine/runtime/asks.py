"""What a run asks of whoever launched it: the results of tools, and the modules beside its program."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_MESSAGE
from engine.resources.pool import MAX_NAME, Exhausted
from engine.sandbox.interface import Trap

if TYPE_CHECKING:
    from engine.runtime.run import Caller, Run

MAX_CALLS = 256  # under way at once


class Asks:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._numbers = itertools.count(1)
        self._calls: dict[int, tuple[int, int, Caller]] = {}  # a ticket, and the event that asked
        self._import: tuple[int, Callable[[commands.AnswerModule], None]] | None = None

    @property
    def awaited(self) -> bool:
        return bool(self._calls or self._import)

    def call_tool(self, name: str, arguments: str, caller: "Caller", ticket: int | None = None) -> int:
        run, names = self._run, [tool.name for tool in self._run.supplies.tools]
        if name not in names:
            known = f"there are {', '.join(names)}" if names else "this run was given none; see --tools"
            raise ValueError(f"there is no tool {name[:80]!r}: {known}")
        if len(arguments) > MAX_MESSAGE:
            raise ValueError(
                f"the arguments have {len(arguments):,} characters; the limit is {MAX_MESSAGE:,}"
            )
        if len(self._calls) >= MAX_CALLS:
            raise Exhausted(f"a run can have {MAX_CALLS} tool calls under way")
        run.charge_output(len(arguments) + len(name))
        call, ticket = next(self._numbers), ticket or run.tickets.issue()
        asked = run.emit(events.ToolCalled(call, run.supplies.host, name, arguments, caller.site), caller)
        self._calls[call] = ticket, asked, caller
        return ticket

    def answer_tool(self, answer: commands.AnswerTool) -> None:
        if answer.call not in self._calls:
            raise EngineError("The run is not waiting for that call.")
        (ticket, asked, caller), run = self._calls.pop(answer.call), self._run
        value, error = answer.value, answer.error and answer.error[:MAX_MESSAGE]
        if len(value) > MAX_MESSAGE:
            value, error = "null", f"its result has {len(value):,} characters; the limit is {MAX_MESSAGE:,}"
        run.emit(events.ToolReturned(answer.call, value, error), caller, asked)
        if ticket in run.tickets:  # or else the guest has given up
            run.tickets.resolve(ticket, (value, error))
            run.waiter.notify()

    async def import_module(self, name: str) -> tuple[str, str] | None:
        """Its file and source. All of the guest waits."""
        run = self._run
        if len(name) > MAX_NAME or name.partition(".")[0] not in run.supplies.modules:
            return None
        future: asyncio.Future[commands.AnswerModule] = asyncio.get_running_loop().create_future()
        self._import = (call := next(self._numbers)), future.set_result
        run.charge_output(len(name))
        asked = run.emit(events.ModuleWanted(call, run.supplies.host, name))
        run.commons.journal.flush()
        try:
            answer = await future
        finally:
            self._import = None
        if answer.error:
            raise ValueError(answer.error)
        if answer.file is None:
            return None
        try:
            run.charge_output(len(answer.source))
        except Trap as error:
            raise ValueError(str(error)) from None
        run.emit(events.ModuleRead(name, answer.file, answer.source), cause=asked)
        return answer.file, answer.source

    def answer_module(self, answer: commands.AnswerModule) -> None:
        if not self._import or self._import[0] != answer.call:
            raise EngineError("The run is not waiting for that module.")
        (_, resolve), self._import = self._import, None
        resolve(answer)
