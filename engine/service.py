"""Carries out commands."""

import asyncio
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from typing import Any

from engine.api import FOR_COMPONENTS, FOR_RUNNER
from engine.backend import lost_workers
from engine.debug.commands import DebugCommands
from engine.diagnosis import diagnose, write_miniature
from engine.jobs import Report
from engine.journal import Journal
from engine.memory import give_back
from engine.models import manager
from engine.pipes import Pipes
from engine.protocol import commands, events, wire
from engine.protocol.errors import DoesNotFit, EngineError
from engine.protocol.examination import Recipe
from engine.protocol.spaces import OWNER
from engine.protocol.values import ModelInfo, Sender, Status
from engine.runtime import tokenizing
from engine.runtime.contexts.read_ahead import ReadAhead
from engine.runtime.runs.client_actions import ClientActions
from engine.runtime.runs.manager import RunManager
from engine.runtime.serving.loading import load_backend
from engine.runtime.serving.reclaimer import reclaim
from engine.runtime.serving.served_model import ServedModel
from engine.runtime.shared.engine_state import EngineState
from engine.runtime.shared.programs import Programs

_COLLECT_SECONDS = 0.5


def _loss_of(model: ServedModel) -> str | None:
    """Says which of its workers the model has lost, if any."""
    return next(filter(None, map(lost_workers.reasons.get, model.backend.options.relays)), None)


class Service:
    def __init__(self, connection: Pipes) -> None:
        self._journal = journal = Journal(connection.send)
        self._connection = connection
        self._engine = EngineState(journal, Programs(FOR_RUNNER, FOR_COMPONENTS, self._job))
        self._models = self._engine.models
        self._runs = RunManager(self._engine)
        self._runs.on_finish = ReadAhead().follow
        self._interventions = ClientActions(self._engine)
        self._debug = DebugCommands(self._runs, FOR_RUNNER, FOR_COMPONENTS)
        connection.on_behind = self._runs.hold_all
        self._requests: dict[int, asyncio.Task[Any]] = {}
        self._spaces: set[str] = set()
        self._reclaiming = asyncio.create_task(reclaim(journal, self._models))
        self._started = journal.emit(
            events.EngineStarted(events.FORMAT_VERSION, metadata.version("pie-workbench"))
        )

    def handle(self, request: wire.Request) -> None:
        """Commands start in the order they came, and each gets exactly one reply."""
        task = self._requests[request.id] = asyncio.create_task(
            self._execute(wire.decode_command(request.command), request.sender)
        )
        task.add_done_callback(lambda _: self._reply(request.id))

    async def close(self) -> None:
        """End the jobs' processes."""
        tasks = [*self._requests.values(), *self._engine.programs.tasks, self._reclaiming]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _reply(self, number: int) -> None:
        self._journal.flush()  # A reply comes after the events of its command.
        self._connection.send(wire.reply_of(number, self._requests.pop(number)))

    async def _execute(self, command: commands.Command[Any], sender: Sender | None) -> Any:
        cause = self._journal.emit(
            events.CommandReceived(type(command).__name__, sender.connection if sender else None)
        )
        self._spaces.add(own := sender.space if sender else OWNER)
        space: str = own if (named := getattr(command, "space", None)) is None else named
        match command:
            case commands.Cancel(request):
                if task := self._requests.get(request):
                    task.cancel()
            case _ if isinstance(command, manager.Housekeeping):
                return await manager.execute(command)
            case commands.PullModel(source):
                with self._job(cause, cancellable=True) as report:
                    return str(await manager.pull(source, report))
            case commands.Diagnose():
                return await diagnose()
            case commands.WriteMiniature():
                return await asyncio.to_thread(write_miniature)
            case commands.ReadStatus():
                pools = {
                    name: {kind: (pool.used, pool.capacity) for kind, pool in model.pools.items()}
                    for name, model in self._models.items()
                }
                return Status(list(self._runs.live), self._spaces - {OWNER}, pools)
            case commands.TouchWorkers():
                await asyncio.gather(*(model.touch_workers() for model in self._models.values()))
            case commands.GiveUpWorkers(relays, reason):
                self._give_up_workers(relays, reason, cause)
            case commands.LoadModel():
                return await self._load(command, cause)
            case commands.UnloadModel(model):
                self._unload(self._model(model), cause)
            case commands.InspectModel(source, options):
                first = "engine.backend.backend" not in sys.modules
                return await asyncio.to_thread(manager.inspect, source, options, first)
            case commands.Describe(program, arguments):
                return await self._runs.describe(program, arguments, cause)
            case commands.UploadFile():
                return self._engine.array_files.upload(own, command)
            case commands.Launch():
                return await self._debug.launch(command, cause, sender)
            case commands.Revisit():
                return await self._debug.revisit(command, cause, sender)
            case commands.StartWhatIf():
                return await self._debug.start_what_if(command, cause, sender)
            case commands.Stop(run, hung_up, reason):
                self._debug.stop(run, hung_up, reason[:500])
            case commands.ReportRefusal(route, client, status, message):
                who = (sender.user, sender.account) if sender else (None, None)
                self._journal.emit(events.RequestRefused(route, client, status, message, *who))
            case commands.HoldRun(run, held):
                self._runs.hold(self._runs.get(run), held)
            case commands.SendMessage(run, content) | commands.SendBlob(run, content):
                await self._runs.get(run).mail.post_in_turn(isinstance(content, bytes), content, cause)
            case commands.CloseInput(run, blobs):
                await self._runs.get(run).mail.post_in_turn(blobs, None, cause)
            case commands.AnswerTool(run):
                self._runs.get(run).launcher.answer_tool(command)
            case commands.AnswerModule(run):
                self._runs.get(run).launcher.answer_module(command)
            case commands.SetPriority(run, queue, priority):
                self._interventions.set_priority(self._runs.get(run), queue, priority, cause)
            case commands.ClearSpace():
                for number in [run.id for run in self._runs.live.values() if run.space == space]:
                    self._runs.stop(number)
                self._interventions.clear(space, cause)
                self._spaces.discard(space)
            case commands.ForgetPrefixes():
                self._interventions.forget_prefixes(space, cause)
            case commands.Publish(topic, text):
                self._interventions.publish(space, topic, text, cause)
            case commands.ReleaseExport(model, kind, name):
                self._interventions.release(space, self._model(model), kind, name, cause)
            case commands.ReadStore(key):
                return self._engine.store.get(space, key)
            case commands.WriteStore(key, value):
                self._interventions.write_store(space, key, value, cause)
            case _:
                if sender and not sender.admin:
                    self._check_adapters(command, own)
                recipe = getattr(command, "recipe", None)
                asked = self._models.get(recipe.model) if isinstance(recipe, Recipe) else None
                answer = await self._examine(command, cause)
                if asked and (loss := _loss_of(asked)):  # The answer may have been read after the loss.
                    raise EngineError(loss)
                return answer
        return None

    def _check_adapters(self, command: commands.Command[Any], space: str) -> None:
        """Refuses to read or compute with an adapter that no run of the space has held."""
        if isinstance(command, commands.ReadAdapter):
            self._model(command.model).revisions.check_reader(command.revision, space)
        elif isinstance(recipe := getattr(command, "recipe", None), Recipe):
            for revision in {adapter[0] for _, adapter in recipe.adapters if adapter}:
                self._model(recipe.model).revisions.check_reader(revision, space)

    async def _examine(self, command: commands.Command[Any], cause: int) -> Any:
        match command:
            case commands.ReadVocabulary(model):
                return self._model(model).recomputer.vocabulary()
            case commands.RenderChat(model, turns, template):
                return await asyncio.to_thread(self._model(model).backend.render_chat, turns, template)
            case _ if isinstance(command, tokenizing.Question):
                return await asyncio.to_thread(tokenizing.answer, self._model(command.model).backend, command)
            case commands.ReadAdapter(model, revision):
                return await self._model(model).recomputer.adapter(revision)
            case commands.ReadLogits(recipe, index):
                return await self._model(recipe.model).recomputer.logits(recipe, index)
            case commands.ReadAttention(recipe, index):
                return await self._model(recipe.model).recomputer.attention(recipe, index)
            case commands.ReadLens(recipe, index, token):
                return await self._model(recipe.model).recomputer.lens(recipe, index, token)
            case commands.Score(recipe, targets):
                return await self._model(recipe.model).recomputer.score(recipe, targets)
            case commands.Contrast(recipe, targets, source):
                with self._job(cause, cancellable=False) as report:
                    return await self._model(recipe.model).recomputer.contrast(
                        recipe, targets, source, report
                    )
            case _:
                return await self._debug.execute(command, cause)

    def _model(self, model: str) -> ServedModel:
        if model not in self._models:
            raise EngineError(f"{model} is not loaded.")
        return self._models[model]

    @contextmanager
    def _job(self, cause: int | None, cancellable: bool) -> Iterator[Report]:
        cause = cause or self._started

        def report(label: str, done: int = 0, total: int | None = None, in_bytes: bool = False) -> None:
            self._journal.emit(events.Progress(label, done, total, in_bytes, cancellable, cause=cause))

        try:
            yield report
        finally:
            self._journal.emit(events.JobEnded(cause=cause))

    async def _load(self, command: commands.LoadModel, cause: int) -> ModelInfo:
        with self._job(cause, cancellable=True) as report:
            load = partial(load_backend, command.source, command.options, report)
            try:
                loaded = await load(whole=bool(self._in_the_way(command)))
            except DoesNotFit:
                if not await self._make_room(command, cause):
                    raise
                loaded = await load()
        name = command.alias or loaded.name
        if command.replace:
            for model in list(self._models.values()):
                self._unload(model, cause)
        if name in self._models and _loss_of(self._models[name]):
            self._close(self._models[name], "was loaded again")  # The new one takes its place in the order.
        elif command.again and name in self._models:
            self._unload(self._models[name], cause)
        elif name in self._models:
            loaded.close()
            raise EngineError(
                f"Two models are called {name}. Give one an alias: --model ALIAS={command.source}"
            )
        model = self._models[name] = ServedModel(
            name, command.source, command.options, loaded, self._journal, self._engine.ids, self._runs
        )
        self._journal.emit(events.ModelLoaded(model.info, cause=cause))
        return model.info

    def _in_the_way(self, command: commands.LoadModel) -> list[ServedModel]:
        """The models on a device that it is to replace."""
        return [
            model
            for name, model in self._models.items()
            if model.info.device != "CPU"
            and not _loss_of(model)
            and (command.replace or (command.again and name == command.alias))
        ]

    async def _make_room(self, command: commands.LoadModel, cause: int) -> bool:
        if not (models := self._in_the_way(command)):
            return False
        for model in models:
            self._unload(model, cause)
        await asyncio.gather(*(model.wait_closed() for model in models))
        del model, models
        gc.collect()
        return True

    def _give_up_workers(self, relays: tuple[str, ...], reason: str, cause: int) -> None:
        lost_workers.reasons.update(dict.fromkeys(relays, reason))
        for model in self._models.values():
            if model.backend.options.relays == relays:
                self._runs.fail_users_of(model, f"the model failed: {reason}")
                model.forget([*model.pool.prefixes.entries], cause)

    def _unload(self, model: ServedModel, cause: int) -> None:
        self._close(model, "was unloaded")
        del self._models[model.name]
        self._journal.emit(events.ModelUnloaded(model.name, cause=cause))

    def _close(self, model: ServedModel, fate: str) -> None:
        self._runs.fail_users_of(model, f"its model, {model.name}, {fate}")
        model.close()
        # The weights go with their last reference, and ended runs hold theirs in cycles.
        asyncio.get_running_loop().call_later(_COLLECT_SECONDS, give_back)
