"""Asks the client that launched a run for the results of tools, and for the modules beside its program."""

import asyncio
import itertools
from collections.abc import Callable

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_MESSAGE, Supplies
from engine.resources.pool import MAX_NAME, Exhausted
from engine.runtime.reporting.run_events import Caller, RunEvents
from engine.runtime.runs.tickets import Tickets
from engine.sandbox.waiter import Waiter

MAX_CALLS = 256  # So many tool calls can be under way at once.


class LauncherCalls:
    def __init__(self, run: RunEvents, tickets: Tickets, waiter: Waiter) -> None:
        self.supplies = Supplies()
        self._events, self._tickets, self._waiter = run, tickets, waiter
        self._numbers = itertools.count(1)
        self._calls: dict[int, tuple[int, int, Caller]] = {}  # Each has its ticket and the event that asked.
        self._import: tuple[int, Callable[[commands.AnswerModule], None]] | None = None

    @property
    def awaited(self) -> bool:
        return bool(self._calls or self._import)

    def call_tool(self, name: str, arguments: str, caller: Caller, ticket: int | None = None) -> int:
        names = [tool.name for tool in self.supplies.tools]
        if name not in names:
            known = f"there are {', '.join(names)}" if names else "this run was given none; see --tools"
            raise ValueError(f"there is no tool {name[:80]!r}: {known}")
        if (size := len(arguments)) > MAX_MESSAGE:
            raise ValueError(f"the arguments have {size:,} characters; the limit is {MAX_MESSAGE:,}")
        if len(self._calls) >= MAX_CALLS:
            raise Exhausted(f"a run can have {MAX_CALLS} tool calls under way")
        call, ticket = next(self._numbers), ticket or self._tickets.issue()
        called = events.ToolCalled(call, self.supplies.host, name, arguments, caller.site)
        self._calls[call] = ticket, self._events.emit(called, caller), caller
        # The guest may have nothing else to do until the answer comes. The calls of one turn are sent together.
        asyncio.get_running_loop().call_soon(self._events.flush)
        return ticket

    def answer_tool(self, answer: commands.AnswerTool) -> None:
        if answer.call not in self._calls:
            raise EngineError("The run is not waiting for that call.")
        ticket, asked, caller = self._calls.pop(answer.call)
        value, error = answer.value, answer.error and answer.error[:MAX_MESSAGE]
        if len(value) > MAX_MESSAGE:
            value, error = "null", f"its result has {len(value):,} characters; the limit is {MAX_MESSAGE:,}"
        self._events.emit(events.ToolReturned(answer.call, value, error), caller, asked)
        if ticket in self._tickets:  # Otherwise the guest has given up.
            self._tickets.resolve(ticket, (value, error))
            self._waiter.notify()

    async def import_module(self, name: str) -> tuple[str, str] | None:
        """Returns the module's file name and source. The whole guest waits for the answer."""
        if len(name) > MAX_NAME or name.partition(".")[0] not in self.supplies.modules:
            return None
        future: asyncio.Future[commands.AnswerModule] = asyncio.get_running_loop().create_future()
        self._import = (call := next(self._numbers)), future.set_result
        asked = self._events.emit(events.ModuleWanted(call, self.supplies.host, name))
        self._events.flush()
        try:
            answer = await future
        finally:
            self._import = None
        if answer.error:
            raise ValueError(answer.error)
        if answer.file is None:
            return None
        self._events.emit(events.ModuleRead(name, answer.file, answer.source), cause=asked)
        return answer.file, answer.source

    def answer_module(self, answer: commands.AnswerModule) -> None:
        if not self._import or self._import[0] != answer.call:
            raise EngineError("The run is not waiting for that module.")
        (_, resolve), self._import = self._import, None
        resolve(answer)
