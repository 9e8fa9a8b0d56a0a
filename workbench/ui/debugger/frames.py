"""Reads the tasks of a halted run, and the variables and watches of the chosen frame."""

import asyncio
import weakref
from collections.abc import Coroutine, Hashable
from typing import Any

from engine.protocol import commands
from engine.protocol.debugging import Executed, Frame, FrameId, Halt, TaskStack, Variable
from engine.protocol.errors import EngineError
from workbench.state.analysis.variables import GLOBALS, LOCALS, WATCHES, Memory, Path, VariableNode
from workbench.state.session.run_state import HaltedRun, RunState
from workbench.ui.debugger.token_texts import TokenTexts
from workbench.ui.hub import Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.inspector import Inspector


class Frames:
    """The tasks and variables belong to `halted`, and are dropped as soon as that changes."""

    def __init__(self, hub: Hub, link: EngineLink, inspector: Inspector) -> None:
        self._link = link
        self.tokens = TokenTexts(hub, inspector, self._publish)
        self.halted: HaltedRun | None = None
        self.tasks: list[TaskStack] = []
        self.chosen: FrameId | None = None
        self.sections: list[VariableNode] = []
        self.opened: dict[Path, int] = {(WATCHES,): 0, (LOCALS,): 0}  # Values count the children read.
        self.problem = ""
        self.edition = 0
        self._hub = hub
        self._own: FrameId | None = None  # This is the frame that halted.
        self._memories: weakref.WeakKeyDictionary[RunState, Memory] = weakref.WeakKeyDictionary()
        self._work: set[asyncio.Task[None]] = set()
        self._reading: set[VariableNode] = set()

    @property
    def frame(self) -> Frame | None:
        return self.stack[self.chosen[1]] if self.chosen else None

    @property
    def stack(self) -> list[Frame]:
        """The stack of the task that the chosen frame belongs to."""
        return next((each.frames for each in self.tasks if self.chosen and each.task == self.chosen[0]), [])

    @property
    def reading(self) -> bool:
        return bool(self._work)

    @property
    def elsewhere(self) -> bool:
        """Whether the user has chosen a frame other than the one that halted."""
        return self.chosen != self._own

    @property
    def line(self) -> int | None:
        return self._place.line if self._place else None

    @property
    def module(self) -> str:
        """The module that `line` is in, or "" for the program."""
        return self._place.module if self._place else ""

    @property
    def _place(self) -> Halt | Frame | None:
        own = self.halted.halt if self.halted and not self.elsewhere else None
        return own if own and own.line else self.frame

    def follow(self, halted: HaltedRun | None) -> None:
        if halted is not self.halted:
            self.halted, self.tasks, self.chosen, self._own, self.sections = halted, [], None, None, []
            self._restart()
            if halted and halted.halt.inspectable:
                self._memories.setdefault(halted.run, Memory()).advance()
                self._start(self._read_tasks(halted))

    def choose(self, frame: FrameId) -> None:
        if frame != self.chosen:
            self.chosen, self.sections = frame, []
            self.reload()
            self._hub.changed.emit()

    def reload(self) -> None:
        if self.halted and self.halted.halt.inspectable:
            self._restart()
            self._start(self._read_variables(self.halted) if self.tasks else self._read_tasks(self.halted))

    def open(self, node: VariableNode, more: bool = False) -> None:
        self.opened.setdefault(node.path, 0)
        if self.halted and node.unread and (more or not node.children) and node not in self._reading:
            self._reading.add(node)
            self._start(self._read_more(self.halted, node))
        elif self.halted and any(each.path in self.opened and not each.children for each in node.children):
            self._start(self._reopen(self.halted, node.children))

    def close(self, node: VariableNode) -> None:
        self.opened.pop(node.path, None)

    async def execute(self, source: str) -> Executed:
        """Executes `source` in the chosen frame. Raises EngineError."""
        if not (halted := self.halted):
            raise EngineError("The run has moved on.")
        try:
            return await self._link.request(commands.Execute(halted.number, self.chosen, source))
        finally:
            if halted is self.halted:
                self.reload()

    async def ready(self) -> None:
        while self._work:
            await asyncio.wait(self._work)

    def _restart(self) -> None:
        for task in self._work:
            task.cancel()
        self._reading.clear()
        self.problem = ""
        self.edition += 1

    def _start(self, reading: Coroutine[Any, Any, None]) -> None:
        async def read() -> None:
            try:
                await reading
            except EngineError as error:
                self.problem, self.sections = str(error), []
            self._publish()

        def done(task: asyncio.Task[None]) -> None:
            reading.close()  # The task may have been cancelled before the coroutine began.
            self._work.discard(task)
            self._hub.touch()

        self._work.add(task := self._hub.spawn(read()))
        task.add_done_callback(done)

    def _publish(self) -> None:
        self.edition += 1
        self._hub.changed.emit()

    async def _read_tasks(self, halted: HaltedRun) -> None:
        self.tasks = await self._link.request(commands.ReadTasks(halted.number))
        # A task that only awaits the SDK, as one of `gather` does, has no frame of the program's.
        framed = [each for each in self.tasks if each.frames]
        framed.sort(key=lambda each: each.task != halted.halt.task)
        self.chosen = self._own = (framed[0].task, 0) if framed else None
        await self._read_variables(halted)

    async def _read_variables(self, halted: HaltedRun) -> None:
        request, expressions = self._link.request, self._hub.settings.watches[:]
        watches = self._section(WATCHES, [])
        watches.children = [VariableNode((WATCHES, each), Variable(each, "", "…")) for each in expressions]
        sections = [watches] * bool(expressions)
        if self.chosen:
            scopes = await request(commands.ReadScopes(halted.number, self.chosen))
            sections += [self._section(LOCALS, scopes.locals), self._section(GLOBALS, scopes.globals)]
        await self._reopen(halted, sections)
        self.sections = sections
        slow = asyncio.get_running_loop().call_later(0.2, self._publish)  # A watch can be slow.
        try:
            for index, expression in enumerate(expressions):
                value = await request(commands.Evaluate(halted.number, self.chosen, expression))
                watches.children[index] = node = self._node((WATCHES, expression), value)
                await self._reopen(halted, [node])
        finally:
            slow.cancel()

    async def _reopen(self, halted: HaltedRun, nodes: list[VariableNode]) -> None:
        """Reads the children of the nodes that were open under the same paths before."""
        for node in nodes:
            if node.path in self.opened:
                while node.unread and len(node.children) < max(self.opened.get(node.path, 0), 1):
                    if not await self._read_page(halted, node):
                        break
                await self._reopen(halted, node.children)

    async def _read_more(self, halted: HaltedRun, node: VariableNode) -> None:
        known = len(node.children)
        await self._read_page(halted, node)
        self._reading.discard(node)
        if node.path in self.opened:
            self.opened[node.path] = len(node.children)
        await self._reopen(halted, node.children[known:])

    async def _read_page(self, halted: HaltedRun, node: VariableNode) -> bool:
        command = commands.ReadChildren(halted.number, node.variable.reference, len(node.children))
        page = await self._link.request(command)
        if len(node.children) == command.start:  # Otherwise another task has added this page meanwhile.
            node.children += [self._node((*node.path, each.name), each) for each in page]
        return bool(page)

    def _section(self, name: str, variables: list[Variable]) -> VariableNode:
        children = [self._node((name, each.name), each) for each in variables]
        return VariableNode((name,), Variable(name, "", ""), children=children)

    def _node(self, path: Path, variable: Variable) -> VariableNode:
        assert self.halted
        frame: Hashable = self.module  # Each module has globals of its own.
        if self.chosen and self.frame and path[0] != GLOBALS:
            frame = self.chosen[0], len(self.stack) - self.chosen[1], self.module, self.frame.function
        return self._memories.setdefault(self.halted.run, Memory()).node(frame, path, variable)
