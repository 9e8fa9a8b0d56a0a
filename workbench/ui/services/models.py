"""Loads, unloads and downloads the models that the user asks for."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

from msgspec.structs import replace
from PySide6.QtCore import QObject
from PySide6.QtWidgets import QWidget

from engine.protocol.commands import ListHostCalls, ListModels, LoadModel, PullModel, UnloadModel
from engine.protocol.errors import DoesNotFit, EngineDied, EngineError
from engine.protocol.events import Progress
from engine.protocol.hub_names import usual_name
from engine.protocol.values import STARTER_DOWNLOAD_MB, STARTER_MODEL, ModelInfo, ModelOptions, StoredModel
from workbench.log_file import log
from workbench.state.spelling import counted
from workbench.state.workspace.model_options import OptionsByModel, free_name, is_named
from workbench.state.workspace.settings import Settings
from workbench.ui.hub import Alert, Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.widgets.basic import confirm

_RECENT = 8
STARTER_NAME = STARTER_MODEL.split("/")[1]


def spelled_job(job: Progress) -> str:
    if job.in_bytes and job.total:
        return f"{job.label}: {job.done / 1e6:,.0f} of {job.total / 1e6:,.0f} MB"
    return job.label


class Models(QObject):
    """Keeps the wanted models loaded, across restarts of the built-in engine. A server keeps its own."""

    def __init__(self, hub: Hub, link: EngineLink, loads: list[LoadModel], options: OptionsByModel) -> None:
        super().__init__(hub)
        self.stored: list[StoredModel] = []
        self._hub = hub
        self._link = link
        self.options = self._local_options = options
        for load in loads:
            options.give_loras(load.source, load.options.loras)
        self.in_use: dict[str, ModelOptions] = {}  # These are the options of each loaded model, by name.
        self._known: dict[str, ModelInfo] = {}
        self._pulling: asyncio.Task[str] | None = None
        self._wanted = loads or [LoadModel(source) for source in hub.settings.models[:1]]
        self._loading: asyncio.Task[None] | None = None
        self._shown_jobs: set[str] = set()
        link.started.connect(self._on_engine_started)
        link.switched.connect(self._on_switch)
        hub.changed.connect(self._show_progress)
        hub.changed.connect(self._note_found)
        self._on_switch()

    @property
    def recent(self) -> list[str]:
        return [] if self._link.target else self._hub.settings.models

    @property
    def loading(self) -> bool:
        return bool(self._loading and not self._loading.done())

    @property
    def pulling(self) -> bool:
        return bool(self._pulling and not self._pulling.done())

    @property
    def starter_size(self) -> str:
        stored = any(model.source.removesuffix(":Q8_0") == STARTER_MODEL for model in self.stored)
        return "downloaded" if stored else f"{STARTER_DOWNLOAD_MB} MB download"

    def stored_as(self, source: str) -> StoredModel | None:
        """Returns the stored model that a name stands for."""
        return next((model for model in self.stored if is_named(model, source)), None)

    def load(self, source: str) -> None:
        """Loads a model in place of the loaded ones. They stay if the load fails."""
        self._link.start()
        source = usual_name(source)
        loaded = [(model.source, self.in_use.get(name)) for name, model in self._hub.session.models.items()]
        if not self.loading and loaded == [(source, self.options.of(source))]:
            return  # Loading it again would only end its runs.
        self._begin([LoadModel(source, replace=True)])

    def load_beside(self, source: str, name: str) -> None:
        """Loads a model in addition to the loaded ones. It gets another name if its own is taken."""
        self._link.start()
        self._begin([LoadModel(source, alias=free_name(name, self._hub.session.models))], beside=True)

    def reload(self, name: str) -> None:
        """Loads a model again with its current settings. The model stays as it is if that fails."""
        self._begin([LoadModel(self._hub.session.models[name].source, alias=name, again=True)], beside=True)

    async def unload(self, name: str) -> None:
        await self._link.request(UnloadModel(name))
        self._hub.notice_ended.emit(f"model {name}")
        if self._link.target:
            return
        self._wanted = [load for load in self._wanted if load.alias != name]
        if self._wanted:
            await self._remember()

    async def pull(self, source: str) -> None:
        self._link.start()
        self._pulling = asyncio.ensure_future(self._link.request(PullModel(source)))
        self._hub.touch()
        try:
            await self._pulling
        finally:
            self._hub.touch()

    def cancel_jobs(self) -> None:
        self.cancel()
        if self._pulling:
            self._pulling.cancel()

    def cancel(self) -> None:
        if self._loading:
            self._loading.cancel()

    async def ensure(self) -> bool:
        """Waits for a model and returns whether there is one. Fetches the starter if none was chosen."""
        self._link.start()
        if not self.loading and not self._hub.session.models:
            if self._link.target:
                return await self._server_has_one()
            self._begin(self._wanted or [LoadModel([*self.recent, STARTER_MODEL][0])])
        await self.settled()
        return bool(self._hub.session.models)

    async def settled(self) -> None:
        while self._loading and self.loading:
            await asyncio.wait([self._loading])

    async def _server_has_one(self) -> bool:
        try:
            await self._link.request(ListHostCalls(False))  # The models' events come before any reply.
        except EngineError:
            return False
        if not self._hub.session.models:
            remedy = self._link.refusal("load one") or "Choose one beside Run."
            self._hub.complain("run", f"The server has no model loaded. {remedy}")
        return bool(self._hub.session.models)

    def _on_switch(self) -> None:
        """Forgets the last engine's models. A server's models do not use this machine's settings."""
        self.cancel_jobs()
        for topic in ("model", *(f"model {name}" for name in self.in_use)):
            self._hub.notice_ended.emit(topic)
        self.stored, self.in_use, self._known, self._loading = [], {}, {}, None
        remote = self._link.target
        self.options = OptionsByModel(Settings(), ModelOptions(), ()) if remote else self._local_options

    def _note_found(self) -> None:
        """Notes a server's new models. Their settings start as the options that they were loaded with."""
        for name, model in self._hub.session.models.items() if self._link.target and not self.loading else ():
            if self._known.get(name) != model:
                self._known[name] = model
                self.in_use[name] = model.options
                self.options.keep(model.source, self.in_use[name])

    def _on_engine_started(self) -> None:
        if self._link.target:
            self._hub.spawn(self.search())
            return
        if self._wanted:
            self._begin(self._wanted)
        elif not self._hub.settings.models:
            self._offer_starter()
        self._hub.spawn(self._list())

    def _begin(self, loads: list[LoadModel], beside: bool = False) -> None:
        self.cancel()
        self._hub.notice_ended.emit("model")
        self._loading = self._hub.spawn(self._load(loads, beside))
        self._loading.add_done_callback(lambda _: self._hub.touch())
        self._hub.touch()

    async def _load(self, loads: list[LoadModel], beside: bool) -> None:
        named: list[LoadModel] = []
        if loads[0].replace and not await self.may_end_runs(cast(QWidget, self._hub.parent()), "Load"):
            return
        try:
            for load in loads:
                options = self.options.of(load.source)
                model = await self._link.request(replace(load, options=options))
                self.in_use[model.name], self._known[model.name] = options, model
                named.append(LoadModel(load.source, alias=model.name))
                log.info("Loaded %s: %s, on %s", model.source, model.description, model.device)
                for name in self.in_use if load.replace else [model.name]:
                    self._hub.notice_ended.emit(f"model {name}")
                if model.warning:
                    self._hub.noticed.emit(Alert(f"model {model.name}", f"{model.name}: {model.warning}"))
        except EngineDied:
            return
        except EngineError as error:
            rest = loads[len(named) :]
            if named and not self._link.target:
                self._wanted = [*named, *rest]
            self._report(error, partial(self._load_offered, rest, beside or bool(named), options))
            return
        if self._link.target:
            self._hub.spawn(self.search())
            return
        others = [load for load in self._wanted if load.alias in self._hub.session.models] if beside else []
        self._wanted = [*(load for load in others if load.alias != named[0].alias), *named]
        await self._remember()
        self._hub.spawn(self._list())

    async def may_end_runs(self, parent: QWidget, verb: str) -> bool:
        """Returns whether to go ahead. It asks the user first if other users have live runs."""
        others = sum(not run.own for run in self._hub.session.live.values())
        text = f"This changes the models for everybody, and can end {counted(others, 'run')} of other users."
        return not others or await confirm(parent, f"{verb} a model", text, verb)

    def _report(self, error: EngineError, load_with: Callable[[ModelOptions], None]) -> None:
        offers = tuple(
            (f"Load with {offer.label}", partial(load_with, offer.options))
            for offer in (error.offers if isinstance(error, DoesNotFit) else ())
        )
        bare = not (offers or self._hub.session.models or self._link.target)
        starter = (f"Use {STARTER_NAME}", self._load_starter) if bare else None
        self._hub.noticed.emit(Alert("model", str(error), True, starter, offers=offers))

    def _load_offered(
        self, loads: list[LoadModel], beside: bool, refused: ModelOptions, offered: ModelOptions
    ) -> None:
        self.options.accept(loads[0].source, refused, offered)
        self._link.start()
        self._begin(loads, beside)

    async def _remember(self) -> None:
        """Stores the default model in the settings, for the next start."""
        source = self._wanted[0].source
        source = str(Path(source).absolute()) if await asyncio.to_thread(Path(source).exists) else source
        recent = self._hub.settings.models
        recent[:] = list(dict.fromkeys([source, *recent]))[:_RECENT]

    async def search(self) -> bool:
        """Lists the stored models again. Returns False if the engine could not."""
        try:
            self.stored = await self._link.request(ListModels())
        except EngineError:
            return False
        return True

    async def _list(self) -> None:
        if await self.search() and not self._wanted and not self._loading:
            self._offer_starter()

    def _load_starter(self) -> None:
        self.load(STARTER_MODEL)

    def _offer_starter(self) -> None:
        text = f"No model is loaded yet. Run fetches the starter, {STARTER_NAME} ({self.starter_size})."
        chat = "Chat with it", self._chat_with_starter
        self._hub.noticed.emit(
            Alert("model", text, action=("Load it now", self._load_starter), offers=(chat,))
        )

    def _chat_with_starter(self) -> None:
        self._load_starter()
        self._hub.layout_requested.emit("Chat")

    def _show_progress(self) -> None:
        jobs = {f"job {cause}": job for cause, job in self._hub.session.jobs.items()}
        for topic in self._shown_jobs - jobs.keys():
            self._hub.notice_ended.emit(topic)
        self._shown_jobs = set(jobs)
        for topic, job in jobs.items():
            cancel = ("Cancel", self.cancel_jobs) if job.cancellable else None
            self._hub.noticed.emit(
                Alert(topic, spelled_job(job), False, cancel, (job.done, job.total), False)
            )
