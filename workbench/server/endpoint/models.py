"""Knows which model and which program a name stands for, and waits for an engine that is coming back."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from engine.protocol import events
from engine.protocol.client import Client
from engine.protocol.commands import Command, Result
from engine.protocol.errors import EngineDied
from engine.protocol.hub_names import usual_name
from engine.protocol.values import ModelInfo, Sender
from workbench.server.endpoint.errors import ApiError
from workbench.server.gateway import Gateway

_GLANCE_SECONDS = 0.05


class Served(NamedTuple):
    name: str  # It is listed under this name.
    info: ModelInfo
    program: Path | None = None  # None means the default chat program.

    @property
    def context_length(self) -> int:
        """One page of the pool stays free, for the copy of a shared one."""
        return min(self.info.trained_context, (self.info.pages - 1) * self.info.page_size)


class Models:
    def __init__(self, gateway: Gateway, programs: Mapping[str, Path]) -> None:
        self.paused = False  # A window has paused the whole engine.
        self._gateway, self._programs = gateway, programs
        self._loaded: dict[str, ModelInfo] = {}  # The default model is first.
        self._lost: set[str] = set()  # These went with an engine, and the next one should load them again.
        self._jobs: set[int | None] = set()  # The engine is busy with these commands, which may be loads.

    def take(self, batch: list[events.Event]) -> None:
        for event in batch:
            if type(event) is events.ModelLoaded:
                name = event.model.name
                self._loaded[name] = event.model
                self._lost = self._lost - {name} if name in self._lost else set()  # The user chose another.
            elif type(event) is events.ModelUnloaded:
                self._loaded.pop(event.name, None)
            elif type(event) is events.EnginePaused:
                self.paused = event.paused
            elif type(event) is events.Progress:
                self._jobs.add(event.cause)
            elif type(event) is events.CommandReceived and event.command == "LoadModel":
                self._jobs.add(event.seq)
            elif type(event) is events.JobEnded:
                self._jobs.discard(event.cause)

    def lose_engine(self) -> None:
        self._lost.update(self._loaded)
        self._loaded, self._jobs, self.paused = {}, set(), False

    def is_loaded(self, name: str) -> bool:
        return name in self._loaded

    def trouble(self) -> str | None:
        """Says why a request would have to wait now."""
        if self._gateway.trouble or not self._gateway.client:
            return self._gateway.trouble or "The server's engine is not running."
        return "The server is loading a model." if self._lost or (self._jobs and not self._loaded) else None

    async def ready(self, dead: Client | None = None) -> None:
        """Waits, for a limited time, for the models and for an engine other than the `dead` one."""
        gateway, now = self._gateway, asyncio.get_running_loop().time
        deadline, woken = now() + gateway.limits.restart, False
        while self.trouble() or gateway.client is dead:
            if now() > deadline:
                trouble = self.trouble()
                if (
                    gateway.client and not self._jobs
                ):  # Nobody is loading them, so later requests need not wait.
                    self._lost.clear()
                raise ApiError(503, trouble or "The server's engine has ended.", code="engine_unavailable")
            woken |= gateway.client not in (None, dead)  # A model that crashes each engine gets one try.
            if not (gateway.client or woken):
                gateway.wake_engine()
            await asyncio.sleep(_GLANCE_SECONDS)

    async def ask(
        self, command: Command[Result], sender: Sender, wanted: Callable[[], bool] = lambda: True
    ) -> Result:
        """A command that has gone to an engine whose death was not yet known goes to the next, if still `wanted`."""
        client = self._gateway.client
        try:
            return await self._gateway.request(command, sender)
        except EngineDied:
            if not wanted():
                raise
            await self.ready(client)
        return await self._gateway.request(command, sender)

    def listed(self) -> dict[str, Served]:
        """A program runs on the default model. With several models, `PROGRAM@MODEL` picks another."""
        models = list(self._loaded.values())
        served = [Served(model.name, model) for model in models]
        for name, path in self._programs.items():
            served += [Served(name, model, path) for model in models[:1]]
            served += [Served(f"{name}@{model.name}", model, path) for model in models if len(models) > 1]
        return {each.name: each for each in served}

    def _spellings(self, listed: Mapping[str, Served]) -> dict[str, Served]:
        """A model also goes by the source that it was loaded from. The keys are folded to one case."""
        names = [(each.name, each) for each in listed.values()]
        for each in listed.values():
            program = f"{each.name.partition('@')[0]}@" if each.program else ""
            names.append((program + each.info.source, each))
        return {name.casefold(): each for name, each in reversed(names)}

    async def find(self, name: str) -> Served:
        await self.ready()
        if not (listed := self.listed()):
            raise ApiError(503, "The server has no model loaded.", code="no_model")
        program, _, model = name.partition("@")
        if found := listed.get(name) or self._spellings(listed).get(usual_name(name).casefold()):
            return found
        if len(self._loaded) == 1 or not name:
            own = model and (listed.get(program) or self._spellings(listed).get(program.casefold()))
            return own or next(iter(listed.values()))
        message = f"There is no model {name[:200]!r}. The models are: {', '.join(listed)}."
        raise ApiError(404, message, "model", "model_not_found")
