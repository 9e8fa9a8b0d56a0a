"""Keeps a server's engine running with its models, through aborts and lost workers."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from engine.protocol import commands
from engine.protocol.client import EngineClient
from engine.protocol.errors import EngineError, with_advice
from engine.protocol.events import Event
from engine.protocol.values import Sender
from workbench.client.threads import Handoff
from workbench.server import log
from workbench.server.gateway import Gateway
from workbench.server.worker_relay import Relay

_RETRY_SECONDS, _TOUCH_SECONDS = 2, 5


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
        self._interval = min(patience / 4, _TOUCH_SECONDS)
        self._on_events = on_events
        self._loop = asyncio.get_running_loop()
        self._wanted: dict[str, commands.LoadModel] = {}  # The keys are names. The default model is first.
        self._missing: list[str] = []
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
            report = await self._death
            log.error("%s", report)
            self._gateway.lose_engine(report)
            self._gateway.trouble = f"The server is starting its engine again. {report.splitlines()[0]}"
            self._missing = list(self._wanted)
            self._start_engine()
            await asyncio.sleep(_RETRY_SECONDS / 4)
            await self._restore()

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._client:
            self._handoff.close()
            self._client.close()

    async def _restore(self) -> None:
        while self._missing and not self._death.done():
            try:
                await self._manage(self._wanted[self._missing[0]], None)
            except EngineError as error:
                trouble = f"The server is waiting for a model. {with_advice(error)}"
                if trouble != self._gateway.trouble:
                    log.warning("%s", trouble)
                self._gateway.trouble = trouble
                await asyncio.sleep(_RETRY_SECONDS)
        if not self._missing:
            self._gateway.trouble = None
            log.info("The engine is back, with its models.")

    def _start_engine(self) -> None:
        death = self._death = self._loop.create_future()
        self._loss, self._handoff = None, Handoff(self._loop)

        def mourn(report: str) -> None:
            if not death.done():
                death.set_result(self._loss or report)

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
            return None
        relay = self._relay
        spread = bool(relay.workers) and command.source == self._loads[0].source
        workers, relays = (relay.workers, relay.addresses) if spread else ((), ())
        load = replace(command, options=replace(command.options, workers=workers, relays=relays))
        loaded = (each for name, each in self._wanted.items() if name not in self._missing)
        if spread and not any(each.options.workers for each in loaded):
            await relay.probe()
        try:
            model = await self._gateway.send(load, sender)
        except EngineError as error:
            raise EngineError(self._loss) if self._loss else error from None
        if load.replace:
            self._wanted.clear()
        self._wanted[model.name] = replace(load, alias=model.name, replace=False, again=False)
        self._missing = [name for name in self._missing if name in self._wanted and name != model.name]
        return model

    def _lose_worker(self, reason: str) -> None:
        if self._client and not self._loss:
            self._loss = reason
            self._client.kill()

    async def _watch_workers(self) -> None:
        touch = None
        while self._relay.workers:
            await asyncio.sleep(self._interval)
            self._relay.check()
            if self._client and (touch is None or touch.done()):
                touch = self._client.request(commands.TouchWorkers())
