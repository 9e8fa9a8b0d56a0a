"""Follows the run of one job: it hands over the request, answers for modules, and judges the end."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from engine.protocol import events
from engine.protocol.commands import CloseInput, SendMessage
from workbench.client.chat import Answer, Part, Request
from workbench.client.environment import RunEnvironment
from workbench.client.router import Follower
from workbench.server.backlog import ServedRun
from workbench.server.endpoint.bodies import wrong
from workbench.server.endpoint.errors import ApiError, engine_lost, model_gone, program_failed, too_long
from workbench.server.gateway import Gateway

_PART_BYTES = 200  # A part costs this much besides its text.
_FOR_PROGRAMS = "use fill() for raw text"
_FOR_CLIENTS = "send a `prompt` to /v1/completions, or start the server with --chat-template"


class Owner(Protocol):
    """The request that a job belongs to."""

    program_name: str
    waiting: int
    paused: set[int | None]

    def count(self, size: int) -> None: ...
    def fail(self, error: ApiError) -> None: ...
    def api_name(self, field: str | None) -> str | None: ...
    def has_model(self) -> bool: ...


class JobRun(Follower):
    def __init__(
        self,
        gateway: Gateway,
        owner: Owner,
        request: Request,
        environment: RunEnvironment | None,
        on_part: Callable[[Part], None],
    ) -> None:
        super().__init__()
        self.request = request
        self.answer = Answer(on_part, request)
        self.ended = asyncio.Event()
        self.input = ""  # The launcher sets this.
        self._gateway, self._owner, self._environment = gateway, owner, environment
        self._stopping: tuple[bool, str] | None = None  # It is None until the run is to be stopped.
        self._served: ServedRun | None = None

    def stop(self, hung_up: bool, reason: str) -> None:
        """A run whose launch is under way is stopped as it starts."""
        self._stopping = hung_up, reason
        if self.run and not self.ended.is_set():
            self._gateway.stop(self.run, hung_up, reason)

    def take(self, event: events.Event) -> None:
        self.answer.take(event)
        if type(event) is events.MessageSent:
            self._owner.count(len(event.text) + _PART_BYTES)
            if self.answer.problem:
                self._owner.fail(program_failed(self._owner.program_name, self.answer.problem))
        elif type(event) is events.RunStarted and event.run == self.run:
            self._begin()
        elif type(event) is events.RunPaused:
            self._owner.paused.add(event.run)
        elif type(event) is events.RunResumed:
            self._owner.paused.discard(event.run)
        elif type(event) is events.ModuleWanted:
            self._import(event)
        elif type(event) is events.RunEnded:
            self._owner.paused.discard(event.run)
            if event.run == self.run:
                self._end(None if self.answer.finish_reason else self._error(event))

    def fail(self, error: Exception) -> None:
        self._end(engine_lost(str(error)))

    def _begin(self) -> None:
        text, self.input = self.input, ""
        if self._stopping:
            self.stop(*self._stopping)
            return
        if served := self._gateway.backlog.live.get(self.run):
            self._served, served.reader = served, self._owner
        for command in (SendMessage(self.run, text), CloseInput(self.run), CloseInput(self.run, blobs=True)):
            self._gateway.post(command)

    def _import(self, event: events.ModuleWanted) -> None:
        client = self._gateway.client
        if client and self._environment and (answer := self._environment.answer(event)):
            answer.add_done_callback(lambda done: client.request(done.result()))

    def _end(self, error: ApiError | None) -> None:
        self.ended.set()
        if self._served:  # The backlog remembers ended runs, and must not keep their prompts by this.
            self._served.reader = None
        if error:
            self._owner.fail(error)

    def _error(self, end: events.RunEnded) -> ApiError:
        problem, failure = self.answer.problem, end.failure
        if refusal := self.answer.refusal:
            if refusal.field == "model" and not self._owner.has_model():
                return model_gone(self.request.model or "")
            field = self._owner.api_name(refusal.field)
            if refusal.too_long:
                return too_long(refusal.context_length, refusal.prompt_tokens, field)
            if not field:
                return ApiError(400, refusal.message)
            reason = refusal.message.removesuffix(".").replace(_FOR_PROGRAMS, _FOR_CLIENTS)
            subject, _, rest = reason.partition(" ")
            return wrong(field, rest if subject == refusal.field else f"is refused: {reason}")
        if failure and failure.kind == "limit" and "pages" in problem:
            return ApiError(
                503, f"The server has no room for this request now. {problem}", code="out_of_pages"
            )
        if failure and failure.kind == "model":
            return ApiError(503, f"The request has ended because {problem}", code="engine_unavailable")
        if failure and failure.kind == "arguments":
            problem = "its `main` needs an argument, and a chat program gets none. Give it a default."
        if problem:
            site = failure.module_site or failure.site if failure else None
            return program_failed(self._owner.program_name, problem, site)
        return ApiError(500, "The request's run was stopped in the workbench.", code="run_stopped")
