"""Runs the jobs of one request, a few at a time, and queues their news for the response."""

import asyncio
from collections import deque
from functools import partial

from blake3 import blake3
from msgspec.structs import replace

from engine.protocol.commands import Launch
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import MAX_SEED, HttpRequest
from workbench.client.chat import Part, Request
from workbench.client.router import Router
from workbench.server import log
from workbench.server.endpoint.call import Call
from workbench.server.endpoint.errors import ApiError, engine_lost, too_long
from workbench.server.endpoint.exchange import Exchange, Job
from workbench.server.endpoint.job_run import JobRun
from workbench.server.endpoint.models import Served
from workbench.server.endpoint.programs import Launchable
from workbench.server.gateway import Crowded, Gateway
from workbench.server.limits import Budget, Refused

AT_ONCE = 16


class Jobs:
    """Call `start`, and in the end always `close`."""

    def __init__(
        self,
        gateway: Gateway,
        call: Call,
        exchange: Exchange,
        served: Served,
        program: Launchable,
        kept: Budget,
    ) -> None:
        self.news: list[tuple[int, Part | None]] = []  # Each has a job's index. None marks that job's end.
        self.changed = asyncio.Event()
        self.error: ApiError | None = None
        self.unfinished = len(exchange.jobs)
        self.waiting = 0  # The client has yet to read so many bytes. The gateway holds the runs by this.
        self.paused: set[int | None] = set()
        self.call, self.exchange = call, exchange
        self.program_name = served.name if served.program else program.program.name.removesuffix(".py")
        self._gateway, self._served, self._program = gateway, served, program
        self._kept, self._size = kept, 0
        self._runs = [
            JobRun(gateway, self, _for(job.request, served), program.environment, partial(self._note, index))
            for index, job in enumerate(exchange.jobs)
        ]
        self.answers = [run.answer for run in self._runs]
        self._unlaunched = deque(range(len(self._runs)))
        self._workers = 0
        self._over = False

    def start(self, router: Router) -> None:
        """The workers outlive a cancelled handler, since a launch that nobody awaits would leave its run."""
        self._workers = min(AT_ONCE, len(self._runs))
        for _ in range(self._workers):
            self._gateway.spawn(self._work(router))

    def close(self) -> None:
        self._stop(hung_up=True)
        self._kept.give(self.call.identity.name, self._size)
        self._size = self.waiting = 0
        self.error = None
        self.answers.clear()  # These refer back to this object, and would keep its body until a full collection.
        self._runs.clear()

    def count(self, size: int) -> None:
        """An answer stays in memory until its response is complete."""
        if self._over:
            return
        try:
            self._kept.take(self.call.identity.name, size)
        except Refused as refusal:
            self.fail(ApiError(503, str(refusal), code="overloaded"))
        else:
            self._size += size
            self.waiting += size * self.exchange.stream

    def fail(self, error: ApiError) -> None:
        if not self._over:
            self.error = error
            self._stop(hung_up=False)
            self.changed.set()

    def api_name(self, field: str | None) -> str | None:
        return field and self.exchange.fields.get(field, field)

    def has_model(self) -> bool:
        return self.call.models.is_loaded(self._served.info.name)

    def _stop(self, hung_up: bool) -> None:
        if not self._over:
            self._over = True
            self._unlaunched.clear()
            for run in self._runs:
                run.stop(hung_up, self.error.message if self.error else "")

    def _note(self, index: int, part: Part | None) -> None:
        if self.exchange.stream and not self._over:
            self.news.append((index, part))
            self.changed.set()

    async def _work(self, router: Router) -> None:
        try:
            while self._unlaunched:
                index = self._unlaunched.popleft()
                await self._launch(index, run := self._runs[index], router)
                await run.ended.wait()
                self.unfinished -= 1
                self._note(index, None)
                self.changed.set()
        except Crowded as error:
            if self._workers > 1 and not self._over:  # Another worker takes the job once its own has ended.
                self._unlaunched.appendleft(index)
            else:
                self.fail(ApiError(429 if error.own else 503, str(error), code="overloaded"))
        except ApiError as error:
            self.fail(error)
        except EngineError as error:
            lost = isinstance(error, EngineDied) or self.call.models.trouble()
            self.fail(engine_lost(str(error)) if lost else ApiError(500, str(error), code="program_failed"))
        except Exception:  # The client would otherwise wait for ever.
            log.exception("Request %d has failed.", self.call.connection)
            self.fail(ApiError(500, "The server has failed. Its log has the details."))
        finally:
            self._workers -= 1

    async def _launch(self, index: int, run: JobRun, router: Router) -> None:
        call, (program, supplies, _) = self.call, self._program
        try:
            (run.input,) = run.request.input().texts
        except EngineError:
            field = self.api_name("messages" if run.request.prompt is None else "prompt")
            raise too_long(self._served.context_length, 0, field) from None
        body = "" if index else call.body.decode()
        launch = Launch(
            program,
            seed=_seed(self.exchange.jobs[index]),
            debug=self._gateway.onlookers.breakpoints_for(call.identity, program),
            supplies=supplies,
            id=run.launch_id,
            child_input=False,
            request=HttpRequest(self.exchange.id, call.route, call.client, body, index, len(self._runs)),
        )
        with router.expecting(run):
            await call.models.ask(launch, call.sender, lambda: not self._over)


def _for(request: Request, served: Served) -> Request:
    """A chat begins from the samplers that the model's makers recommend. A bare prompt gets the plain model."""
    defaults = served.info.recommended if request.prompt is None else {}
    return replace(request, model=served.info.name, settings={**defaults, **request.settings})


def _seed(job: Job) -> int | None:
    """llama-server's clients send -1 for no seed. Adding the choice would make neighbouring seeds share answers."""
    if job.seed is None or job.seed == -1:
        return None
    seed = job.seed & MAX_SEED
    return int.from_bytes(blake3(b"%d %d" % (seed, job.choice)).digest(4)) if job.choice else seed
