"""Defines a run: one instance of an inferlet. It is the first argument of every host function."""

import asyncio
import itertools
import os
import random
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from engine.backend.text.chat import Conversation
from engine.backend.text.edits import ChatTokens
from engine.protocol.array_files import MAX_ARRAY_FILES
from engine.protocol.arrays import ArrayData
from engine.protocol.errors import EngineError
from engine.protocol.spaces import OWNER
from engine.protocol.values import Failure, Sender, Signature, Site
from engine.resources.memory_allowance import Allowance
from engine.resources.pool import Exhausted, Shortfall
from engine.runtime.reporting.clock import Clock
from engine.runtime.reporting.run_events import Caller, RunEvents
from engine.runtime.runs.launcher_calls import LauncherCalls
from engine.runtime.runs.mail import RunMail
from engine.runtime.runs.resource_use import RunResources
from engine.runtime.runs.tickets import Tickets
from engine.runtime.serving.served_model import ServedModel
from engine.runtime.shared.array_files import ArrayFile
from engine.runtime.shared.engine_state import EngineState
from engine.runtime.shared.programs import LinkedProgram
from engine.runtime.shared.topics import Subscriber
from engine.sandbox.interface import Trap
from engine.sandbox.native.fiber import Fiber
from engine.sandbox.waiter import Waiter
from engine.sandbox.wasi import Stream

MEMORY_LIMIT = 512 << 20
_MAX_SITES, _MAX_FILE_NAME = 100_000, 1024
_T = TypeVar("_T")

RoomAnswer = Callable[[Exhausted | None], None]


class FinalReport(Struct):
    """What the Python runner says when it ends."""

    value: str | None = None
    is_text: bool = True  # Otherwise the value is JSON.
    signature: Signature | None = None
    failure: Failure | None = None
    files: list[str] = []
    arrays: str = ""  # These are the places of the value's arrays, as `held.reported` takes them.


class Answered(NamedTuple):
    """A context as it was closed, with its answer still open."""

    model: ServedModel
    chat: Conversation
    transcript: ChatTokens


class Manager(Protocol):
    """What a run needs of `RunManager`, which starts and ends all runs."""

    engine: EngineState
    live: "dict[int, Run]"

    def launch_child(self, parent: "Run", source: str | None, entry: tuple[str, str], seed: int) -> int: ...
    def wait_for_room(self, run: "Run", shortfall: Shortfall, answer: RoomAnswer) -> Callable[[], None]: ...
    def fail(self, number: int, failure: Failure) -> None: ...


class Run:
    def __init__(
        self,
        manager: Manager,
        name: str,
        program: LinkedProgram,
        arguments: list[str] | None,
        seed: int,
        live: bool = True,
    ) -> None:
        """A run that is not `live` has the id 0 and no effect. It reads a signature, or replays a tape."""
        self.manager, self.engine = manager, manager.engine
        self.id = next(self.engine.ids.runs) if live else 0
        self.name, self.program, self.arguments, self.seed = name, program, arguments, seed
        self._sender: Sender | None = None
        self.report = FinalReport()
        self.returned_arrays: list[ArrayData] = []

        self.root = self  # This is the top-level run, whose limits this one shares.
        self.parent: Run | None = None
        self.children: dict[Run, None] = {}  # It lists only the live ones.
        self.entry: tuple[str, str] | None = None  # A child starts with this function and JSON arguments.
        self.ticket = 0  # The parent waits for this ticket.
        self.child_input = True  # The client may send messages to the runs under this one.
        self.answers_request = False  # A server's endpoint has launched it.
        self.answered: Answered | None = None  # For such a run, this is the answer that it closed last.
        self.held = False  # A server has said that the owner is behind with this run's results.

        self.fiber: Fiber | None = None
        self.waiter = Waiter()
        self.clock = Clock(self.waiter)
        self.tickets = Tickets(self.waiter, self.clock)
        self.allowance = Allowance()
        self.array_files: dict[str, ArrayFile] = {}  # The key is a digest.
        self.file_allowance = Allowance(2 * MAX_ARRAY_FILES, "arrays that were converted from files")
        self.events = RunEvents(self.engine.journal, self.id, self.clock)
        self.tape = self.events.tape
        self.mail = RunMail(self.events, self.waiter)
        self.topics = Subscriber(self.engine.topics, self.events, self.waiter)
        self.launcher = LauncherCalls(self.events, self.tickets, self.waiter)
        # Python collects garbage at other times in a replay, so a Python guest's pointers are never reused.
        self.resources = RunResources(self.engine, self.events, reuse_pointers=program.info is not None)
        self.unsaved: set[asyncio.Future[None]] = set()  # The run does not end until these are on disk.

        # Numbers that reach the guest or its tape count within the run, so that a replay gets the same ones.
        self.handles: dict[int, object] = {}  # The guest holds these contexts, logits and arrays.
        self.handle_numbers, self.queue_numbers = itertools.count(1), itertools.count()
        self.aside_numbers = itertools.count(2**31)  # What a debugger computes takes these handles.
        self.draw_requests = 0
        self._sites: list[Site | None] = [None]

    def adopt(self, parent: "Run", entry: tuple[str, str], ticket: int) -> None:
        """Makes this run a child. Call it before the run starts."""
        self.parent, self.entry, self.ticket = parent, entry, ticket
        self.root, self.allowance, self.sender = parent.root, parent.allowance, parent.sender
        self.file_allowance = parent.file_allowance
        self.launcher.supplies = replace(parent.launcher.supplies, files=[])

    def take_array_files(self, needed: bool) -> None:
        """Keeps the array files of its supplies for as long as it runs. Its sender must have been set."""
        wanted = {file.digest: file for file in self.launcher.supplies.files if file.digest}
        found = {
            digest: file for digest in wanted if (file := self.engine.array_files.find(self.space, digest))
        }
        if needed and (missing := [file.name for digest, file in wanted.items() if digest not in found]):
            raise EngineError(f"The engine does not have {missing[0][:200]}. Launch the run again.")
        if sum(file.size for file in found.values()) > MAX_ARRAY_FILES:
            raise EngineError(f"A run's array files can have {MAX_ARRAY_FILES >> 20:,} MiB together.")
        self.array_files = found

    def lineage(self) -> list["Run"]:
        """Returns this run, then its parent, and so on."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    def family(self) -> list["Run"]:
        """Returns this run and all the live runs under it."""
        return [self, *(run for child in self.children for run in child.family())]

    @property
    def sender(self) -> Sender | None:
        """The server's client that launched this run, or a run above it. Set it before the run starts."""
        return self._sender

    @sender.setter
    def sender(self, sender: Sender | None) -> None:
        self._sender = sender
        self.resources.space = self.topics.space = self.space

    @property
    def space(self) -> str:
        return self._sender.space if self._sender else OWNER

    @property
    def account(self) -> str | None:
        return self._sender.account if self._sender else None

    @cached_property
    def uuid(self) -> str:
        return str(uuid.uuid4())

    @cached_property
    def _random(self) -> random.Random:
        return random.Random(f"guest of {self.seed}")

    def random_bytes(self, count: int) -> bytes:
        """Returns seeded bytes to a component, which cannot learn the seed otherwise. Python seeds itself."""
        return self._random.randbytes(count) if self.program.info else os.urandom(count)

    def write(self, stream: Stream, data: bytes) -> None:
        self.events.write(stream, data)

    def fail(self, reason: str) -> None:
        """Ends the run. Never call this from one of its own host calls."""
        self.manager.fail(self.id, Failure("trap", reason))

    def next_draw_request(self) -> int:
        """Numbers one request of the guest. The tape ties that request's draws to it by this number."""
        self.draw_requests += 1
        return self.draw_requests

    def keep(self, value: object) -> int:
        """Returns a new handle for the value."""
        self.handles[handle := next(self.handle_numbers)] = value
        return handle

    def lookup(self, handle: int, kind: type[_T], word: str = "value") -> _T:
        if not isinstance(value := self.handles.get(handle), kind):
            raise Trap(f"the inferlet used {word} {handle}, which it does not hold")
        return value

    def intern_site(self, file: str, line: int) -> int:
        if len(self._sites) > _MAX_SITES:
            return 0
        self._sites.append(Site(file[:_MAX_FILE_NAME], line))
        return len(self._sites) - 1

    def caller(self, raw: tuple[int, int]) -> Caller:
        site, task = raw
        return Caller(self._sites[site] if site < len(self._sites) else None, task or None)

    def close(self) -> None:
        """Gives back all that the run holds."""
        for part in (self.events, self.resources, self.topics, self.mail):
            part.close()
        self.handles.clear()
        self.engine.array_files.note_use(self.array_files.values())
        self.array_files.clear()
        self.fiber = None
        self.tape.flush()
