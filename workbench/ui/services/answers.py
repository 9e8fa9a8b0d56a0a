"""Has a chat's program write its answers, and carries out the tool calls between them."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace
from PySide6.QtCore import QObject, QTimer, Signal

from engine.protocol import events
from engine.protocol.commands import Launch
from engine.protocol.debugging import Breakpoints
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import ModelInfo
from workbench.client.chat import Message, Request, ToolCall, call_tool, definitions
from workbench.client.environment import RunEnvironment
from workbench.client.planning import PlannedRun
from workbench.client.run_handle import RunHandle
from workbench.client.settings import Setting
from workbench.client.sweep import Watch
from workbench.state.chat.picks import Candidate, Pick, unpack
from workbench.state.chat.reply import Reply, spelled_rival, successor, with_rival
from workbench.state.chat.setup import Responder
from workbench.state.chat.tree import ROOT, Chat, Origin, Turn
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub
from workbench.ui.services.chat_programs import ChatPrograms, Kit
from workbench.ui.services.chats import Chats
from workbench.ui.services.launches import Launches, Order
from workbench.ui.services.source_links import Sources

MOST_ROUNDS = 10  # After so many answers in a row that call tools, the user has to ask for more.
KEPT_RUNS = 20  # Each run holds its whole prompt, so a long chat would otherwise fill the memory.
_RANDOM_SEEDS = 10**9
_FRAME_MS, _CPU_SHARE = 70, 0.1
_NO_RESULT = "Error: the user stopped the call."


@dataclass(eq=False)
class _Job:
    """The writing of one answer, with all the calls and further answers that it leads to."""

    chat: Chat
    side: int
    debug: bool
    turn: Turn  # It is being written.
    spelled: Turn | None = None  # If the turn begins with a picked rival, this has that beginning as text.
    reply: Reply | None = None
    handle: RunHandle | None = None
    task: asyncio.Task[None] | None = None
    launching: bool = False  # A cancelled launch would leave its run behind.
    over: bool = False


class Answers(QObject):
    debugging = Signal()  # A run is about to start under the debugger.

    def __init__(
        self,
        hub: Hub,
        chats: Chats,
        programs: ChatPrograms,
        launches: Launches,
        breakpoints: Callable[[Tab, str, RunEnvironment], Breakpoints],
        sources: Sources,
    ) -> None:
        super().__init__(hub)
        self.programs = programs
        self.replies: dict[
            str, Reply
        ] = {}  # These are the latest ones that had a run. The key is a turn's id.
        self._hub, self._chats, self._launches = hub, chats, launches
        self._breakpoints, self._sources = breakpoints, sources
        self._jobs: list[_Job] = []
        self._statuses: list[str] = []
        self._frame = QTimer(self, interval=_FRAME_MS)  # The hub's frames can be too rare for text to flow.
        self._frame.timeout.connect(self._follow)
        chats.saving.connect(self._keep_tokens)

    def busy(self, chat: Chat) -> bool:
        return any(job.chat is chat for job in self._jobs)

    def status(self, turn: Turn) -> str:
        """Says what is going on with a turn that is being written, or returns ""."""
        if not (job := self._job_of(turn)):
            return ""
        if not (run := job.reply and job.reply.run):
            return "Loading the model…" if self.programs.models.loading else "Starting…"
        if run.status == "paused":
            return "Paused in the debugger"
        if run.tree.generated or not run.tree.branches:
            return "Writing…" if run.tree.generated or job.turn.content else "Starting…"
        prompt = run.tree.branches[0]
        return f"Reading {counted(max(prompt.length - prompt.reused, 0), 'token')}…"

    def picks(self, turn: Turn) -> list[Pick]:
        return job.reply.picks() if (job := self._job_of(turn)) and job.reply else unpack(turn.picks)

    def run_of(self, turn: Turn) -> RunState | None:
        run = reply.run if (reply := self.replies.get(turn.id)) else None
        return run if run in self._hub.session.runs else None

    def send(self, chat: Chat, text: str, debug: bool = False) -> None:
        path = chat.path()
        self.answer(
            chat, chat.add(Turn(parent=path[-1].id if path else ROOT, role="user", content=text)), debug
        )

    def answer(self, chat: Chat, last: Turn, debug: bool = False) -> None:
        """Goes on after a turn: with its calls that lack a result, or with an answer from each responder."""
        if last.role == "tool" or last.tool_calls:
            asker = next((each for each in reversed(chat.lineage(last.id)) if each.origin), last)
            self._start(_Job(chat, _side(asker), debug, chat.add(_next_turn(chat, last))))
            return
        for side in range(len(chat.head.setup.responders)):
            turn = chat.add(_next_turn(chat, last), beside=bool(side))
            if not side:
                chat.put_first(turn)
            self._start(_Job(chat, side, debug and not side, turn))

    def regenerate(self, chat: Chat, turn: Turn, debug: bool = False) -> None:
        self._write_instead(chat, turn, Turn(parent=turn.parent, role="assistant"), debug)

    def resume(self, chat: Chat, turn: Turn) -> None:
        """Goes on with an answer that is not whole. If other turns follow it, it stays as an alternative."""
        self.stop(chat, turn)
        old = chat.turns[turn.id]
        self._write_instead(chat, old, successor(old), replaces=not chat.children(old.id))

    def go_on_from(self, chat: Chat, turn: Turn, index: int, rival: Candidate) -> None:
        """Writes an alternative, which has `rival` in the place of one of the turn's tokens."""
        self.stop(chat, turn)
        old = chat.turns[turn.id]
        if index < len(unpack(old.picks)):
            self._write_instead(
                chat, old, with_rival(old, index, rival), spelled=spelled_rival(old, index, rival)
            )

    def stop(self, chat: Chat | None = None, under: Turn | None = None) -> None:
        """Stops the writing in all chats, in one, or of one turn and those that follow it."""
        for job in self._jobs[:]:
            above = (each.id for each in job.chat.lineage(job.turn.id))
            if chat in (None, job.chat) and (not under or under.id in above):
                self._end(job)
                if job.handle:
                    job.handle.stop()
                if job.task and not job.launching:
                    job.task.cancel()

    def _write_instead(
        self,
        chat: Chat,
        old: Turn,
        new: Turn,
        debug: bool = False,
        spelled: Turn | None = None,
        replaces: bool = False,
    ) -> None:
        side = next((job.side for job in self._jobs if job.turn.id == old.id), _side(old))
        self.stop(chat, old)
        old = chat.turns[old.id]
        turn = chat.show_instead(old, replace(new, ending="unfinished"))
        if replaces or (old.empty and not chat.children(old.id)):
            chat.remove(old)
        self._start(_Job(chat, side, debug, turn, spelled))

    def _start(self, job: _Job) -> None:
        self._jobs.append(job)
        self._frame.start()
        self._take_up(job, job.turn)
        job.task = self._hub.spawn(self._work(job))
        self._hub.touch()

    def _job_of(self, turn: Turn) -> _Job | None:
        return next((job for job in self._jobs if job.turn.id == turn.id), None)

    def _take_up(self, job: _Job, turn: Turn) -> None:
        job.turn, job.handle, job.reply = turn, None, Reply(turn) if turn.role == "assistant" else None
        self._chats.busy.add(turn.id)
        self._chats.note()

    def _put_down(self, job: _Job, turn: Turn) -> None:
        job.turn = turn
        job.chat.update(turn)
        self._chats.busy.discard(turn.id)

    def _end(self, job: _Job, problem: str = "") -> None:
        if job.over:
            return
        job.over = True
        self._jobs.remove(job)
        if job.turn.ending == "unfinished":
            unanswered = replace(
                job.turn, content=f"Error: {problem}" if problem else _NO_RESULT, ending="failed"
            )
            self._put_down(job, job.reply.finished(problem) if job.reply else unanswered)
        self._chats.note()
        self._hub.touch()

    async def _work(self, job: _Job) -> None:
        chat, rounds, problem = job.chat, 0, ""
        try:
            kit = await self.programs.kit(chat.head.setup, job.debug)
            while True:
                if job.reply:
                    turn, rounds = await self._write(job, job.reply, kit), rounds + 1
                else:
                    turn = await _call(job.turn, chat.pending_calls(job.turn.parent)[0], kit)
                if job.over:
                    return
                self._put_down(job, turn)
                calling = turn.tool_calls and turn.ending in ("stop", "tool_calls")
                calling = calling and not chat.head.setup.imported_tools  # Nothing here can carry those out.
                if turn.role == "assistant" and not (calling and rounds < MOST_ROUNDS):
                    return
                self._take_up(job, chat.add(_next_turn(chat, turn)))
        except EngineError as error:
            problem = str(error).partition("\n")[0] if isinstance(error, EngineDied) else str(error)
        finally:
            self._end(job, problem)

    async def _write(self, job: _Job, reply: Reply, kit: Kit) -> Turn:
        responders = job.chat.head.setup.responders
        responder = responders[job.side % len(responders)]
        model = await self._model(job, responder)
        messages = job.chat.messages(job.turn.parent, model.digest)
        reply.begin(origin := _origin(job, responder, model, kit, messages), job.spelled)
        job.turn = reply.beginning
        job.chat.update(job.turn)
        messages += [] if job.turn.empty else [replace(job.turn.message(model.digest), open=True)]
        tools = job.chat.head.setup.imported_tools or definitions(kit.environment.tools.definitions)
        request = Request(messages, tools, origin.settings, origin.template, model.name)
        order = Order(
            kit.provenance, kit.environment, partial(self._adopt, job, reply, kit), input=request.input()
        )
        if job.debug and kit.tab:
            points = self._breakpoints(kit.tab, kit.tab.text, kit.environment)
            order.breakpoints = lambda: points
            order.first_step = "continue" if points.lines or points.model else "into"
            self.debugging.emit()
        launch = Launch(
            kit.program, [], origin.seed, supplies=await asyncio.to_thread(kit.environment.supplies)
        )
        job.launching = True
        (handle,) = await self._launches.start(
            order, PlannedRun(Setting({}, []), launch), [_on_this_thread(reply.answer.take)]
        )
        job.launching, job.spelled, job.handle = False, None, handle
        if job.over:
            handle.stop()
        await handle.wait()
        return reply.finished()

    async def _model(self, job: _Job, responder: Responder) -> ModelInfo:
        model = await self.programs.model(responder)
        if not (job.spelled and (origin := job.turn.origin) and origin.digest != model.digest):
            return model
        for model in self._hub.session.models.values():
            if model.digest == origin.digest:
                return model
        raise EngineError(f"Only {origin.model} can go on from its own tokens, and it is not loaded.")

    def _adopt(self, job: _Job, reply: Reply, kit: Kit, run: RunState) -> None:
        reply.run, run.built_in, self.replies[reply.beginning.id] = run, not job.debug, reply
        if kit.tab:
            self._sources.note(run, kit.tab)
        for turn in list(self.replies)[:-KEPT_RUNS]:
            old = self.replies.pop(turn).run
            if old and old in self._hub.session.runs and not (old.live or old.name or old.pinned):
                self._hub.session.forget(old)

    def _keep_tokens(self) -> None:
        """Packs the tokens of the answers that are about to be saved. That costs too much for every frame."""
        for job in self._jobs:
            turn = job.turn
            if job.reply and turn.ending == "unfinished" and turn.id in job.chat.written and not turn.ids:
                job.chat.update(job.reply.with_tokens(turn))

    def _follow(self) -> None:
        statuses = [self.status(job.turn) for job in self._jobs]
        changed, self._statuses = statuses != self._statuses, statuses
        for job in self._jobs:
            if job.reply and job.turn.ending == "unfinished" and (turn := job.reply.progress()):
                job.turn, changed = turn, True
                job.chat.update(turn)
        if changed:  # A long list or code block is laid out again whenever it grows, so it gets fewer frames.
            started = time.thread_time()
            self._chats.note()
            self._frame.setInterval(max(_FRAME_MS, int(1e3 * (time.thread_time() - started) / _CPU_SHARE)))
        if not self._jobs:
            self._frame.stop()


def _on_this_thread(watch: Watch) -> Watch:
    """The answer's text then arrives after its tokens, so that a stop finds the tokens of all the text."""
    loop = asyncio.get_running_loop()

    def post(event: events.Event) -> None:
        if isinstance(event, events.RunStarted | events.MessageSent | events.Notice | events.RunEnded):
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(watch, event)

    return post


def _origin(job: _Job, responder: Responder, model: ModelInfo, kit: Kit, messages: list[Message]) -> Origin:
    """An answer that has begun keeps its template arguments, since they say whether it began as thinking."""
    setup, turn, given = job.chat.head.setup, job.turn, model.options.chat_template
    own = bool(setup.program.strip())
    # A forced call would begin anew after the content or the rival, which may be part of a call.
    choice = {} if turn.content or job.spelled else setup.tool_choice(messages)
    return Origin(
        model.name,
        model.digest,
        setup.settings(responder, model.recommended) | choice,
        turn.origin.template if turn.origin and not turn.empty else setup.template(responder),
        secrets.randbelow(_RANDOM_SEEDS),
        job.side,
        kit.program.name * own,
        str(kit.path) * own,
        hashlib.sha256(given.encode()).hexdigest()[:16] if given else "",
    )


def _side(turn: Turn) -> int:
    return turn.origin.side if turn.origin else 0


def _next_turn(chat: Chat, last: Turn) -> Turn:
    if calls := chat.pending_calls(last.id):
        return Turn(parent=last.id, role="tool", tool=calls[0].name, ending="unfinished")
    return Turn(parent=last.id, role="assistant", ending="unfinished")


async def _call(turn: Turn, call: ToolCall, kit: Kit) -> Turn:
    result = await call_tool(kit.environment, call)
    return replace(turn, content=result.text, ending="failed" if result.failed else "stop")
