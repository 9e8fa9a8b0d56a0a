"""Keeps a server's engine running with its models, through aborts and lost workers."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from engine.protocol import commands
from engine.protocol.client import EngineClient
from engine.protocol.errors import EngineDied, EngineError, with_advice
from engine.protocol.events import Event
from engine.protocol.values import Sender
from workbench.client.threads import Handoff
from workbench.server import log
from workbench.server.gateway import Gateway
from workbench.server.worker_relay import Relay, probe

_RETRY_SECONDS, _TOUCH_SECONDS = 2, 5
_CONFIRM_SECONDS = 30  # An engine that takes longer to confirm a loss is stuck, and is started again.


class Supervisor:
    def __init__(
        self,
        gateway: Gateway,
        loads: Sequence[commands.LoadModel],
        workers: Sequence[str],
        patience: float,
        on_events: Callable[[list[Event]], None],
    ) -> None:
        """The workers are for the first model. `patience` is how many seconds one may be silent."""
        self._gateway = gateway
        self._loads = loads
        self._relay = Relay(workers, patience, self._lose_worker)
        self._patience = patience
        self._interval = min(patience / 4, _TOUCH_SECONDS)
        self._on_events = on_events
        self._loop = asyncio.get_running_loop()
        self._wanted: dict[str, commands.LoadModel] = {}  # The keys are names. The default model is first.
        self._missing: list[str] = []
        self._restarted = False  # The models went with an engine, and not with a worker.
        self._alarm = asyncio.Event()  # The engine has died, or a model is missing.
        self._client: EngineClient | None = None
        self._death: asyncio.Future[str] = self._loop.create_future()
        self._loss: str | None = None
        self._watcher: asyncio.Task[None] | None = None
        gateway.manage_models = self._manage

    async def start(self) -> None:
        """Starts the engine, without its models."""
        await self._relay.open()
        self._watcher = asyncio.create_task(self._watch_workers())
        self._start_engine()

    async def load_models(self) -> None:
        for load in self._loads:
            await self._manage(load, None)

    async def keep_running(self) -> None:
        while True:
            await self._alarm.wait()
            self._alarm.clear()
            if self._death.done():
                await self._restart(self._death.result())
            await self._restore()

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._client:
            self._handoff.close()
            self._client.close()

    async def _restart(self, report: str) -> None:
        log.error("%s", report)
        self._gateway.lose_engine(report)
        self._gateway.trouble = f"The server is starting its engine again. {report.splitlines()[0]}"
        self._missing, self._restarted = list(self._wanted), True
        self._start_engine()
        await asyncio.sleep(_RETRY_SECONDS / 4)

    async def _restore(self) -> None:
        logged = None
        while self._missing and not self._death.done():
            name = self._missing[0]
            try:
                await self._manage(self._wanted[name], None)
                if not (self._restarted or name in self._missing):
                    log.info("The workers are back, with %s.", name)
            except EngineError as error:
                trouble = f"The server is waiting for a model. {with_advice(error)}"
                if trouble != logged:
                    log.warning("%s", logged := trouble)
                self._note_trouble(trouble)
                await asyncio.sleep(_RETRY_SECONDS)
        if not self._missing:
            if self._restarted:
                log.info("The engine is back, with its models.")
            self._gateway.trouble, self._restarted = None, False

    def _note_trouble(self, trouble: str) -> None:
        """Refuses all launches, unless the engine has another model that works."""
        is_stuck = self._restarted or len(self._missing) == len(self._wanted)
        self._gateway.trouble = trouble if is_stuck else None

    def _start_engine(self) -> None:
        death = self._death = self._loop.create_future()
        self._loss, self._handoff = None, Handoff(self._loop)

        def mourn(report: str) -> None:
            if not death.done():
                death.set_result(self._loss or report)
                self._alarm.set()

        self._gateway.client = self._client = EngineClient(
            partial(self._handoff.post, self._feed), partial(self._handoff.post, mourn)
        )

    def _feed(self, batch: list[Event]) -> None:
        self._gateway.feed(batch)
        self._on_events(batch)

    async def _manage(self, command: commands.Command[Any], sender: Sender | None) -> Any:
        """Loads or unloads a model, and remembers that for the next engine."""
        if not isinstance(command, commands.LoadModel):
            await self._gateway.send(command, sender)
            self._wanted.pop(getattr(command, "model", ""), None)
            self._missing = [name for name in self._missing if name in self._wanted]
            return None
        spread = bool(self._relay.workers) and command.source == self._loads[0].source
        relay = await self._working_relay() if spread else None
        workers, relays = (relay.workers, relay.addresses) if relay else ((), ())
        load = replace(command, options=replace(command.options, workers=workers, relays=relays))
        try:
            model = await self._gateway.send(load, sender)
        except EngineError as error:
            raise EngineError(relay.loss) if relay and relay.loss else error from None
        if load.replace:
            self._wanted.clear()
        self._wanted[model.name] = replace(load, alias=model.name, replace=False, again=False)
        self._missing = [name for name in self._missing if name in self._wanted and name != model.name]
        if relay and relay.loss:  # The loss came just as the load ended.
            self._miss_model_of(relay)
        return model

    async def _working_relay(self) -> Relay:
        loaded = (each for name, each in self._wanted.items() if name not in self._missing)
        if not any(each.options.workers for each in loaded):  # A worker answers one connection at a time.
            for worker in self._relay.workers:
                await probe(worker)
        if self._relay.loss:
            self._relay = Relay(self._relay.workers, self._patience, self._lose_worker)
            await self._relay.open()
        return self._relay

    def _lose_worker(self, relay: Relay) -> None:
        log.error("%s", relay.loss)
        self._miss_model_of(relay)
        self._gateway.spawn(self._give_up(relay))

    def _miss_model_of(self, relay: Relay) -> None:
        for name, load in self._wanted.items():
            if load.options.relays == relay.addresses and name not in self._missing:
                self._missing.append(name)
                self._note_trouble(f"The server is waiting for a model. {relay.loss}")
                self._alarm.set()

    async def _give_up(self, relay: Relay) -> None:
        """The relay's zeros must not reach a run, so they flow only once the engine has confirmed the loss."""
        assert relay.loss
        client, command = self._client, commands.GiveUpWorkers(relay.addresses, relay.loss)
        try:
            await asyncio.wait_for(self._gateway.send(command), _CONFIRM_SECONDS)
        except (TimeoutError, EngineError) as error:
            if client and not isinstance(error, EngineDied):
                self._loss = relay.loss
                client.kill()
        relay.stand_in()

    async def _watch_workers(self) -> None:
        touch = None
        while self._relay.workers:
            await asyncio.sleep(self._interval)
            self._relay.check()
            if self._client and (touch is None or touch.done()):
                touch = self._client.request(commands.TouchWorkers())
