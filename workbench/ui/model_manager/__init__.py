"""The model manager, which finds, fetches, deletes, loads and unloads the models on the engine's machine."""

import asyncio
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QHideEvent
from PySide6.QtWidgets import QDialog, QProgressBar, QTabWidget, QWidget

from engine.protocol.commands import ListFolders, RemoveModel, SetFolder
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelInfo, StoredModel, spelled_size
from workbench.state.workspace.model_options import is_named, model_key
from workbench.ui.hub import Action, Alert, Hub
from workbench.ui.model_manager.details import Details
from workbench.ui.model_manager.folders import FoldersButton
from workbench.ui.model_manager.search_page import SearchPage
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.models import Models, spelled_job
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import (
    ButtonRow,
    column,
    confirm,
    fit_screen,
    placeholder,
    plain_label,
    push,
    row,
)
from workbench.ui.widgets.files import choose_for_engine, dragged_paths
from workbench.ui.widgets.table import Column, Table

_ELSEWHERE = "Elsewhere"


def _entry_for(path: Path) -> StoredModel:
    """Returns the row for a dropped path. Whether it is a model is found out when its header is read."""
    if path.is_dir():
        return StoredModel(str(path), 0, path.name, _ELSEWHERE, unconverted=(path / "config.json").exists())
    return StoredModel(str(path), 0, path.stem, _ELSEWHERE)


def _as_loaded(model: StoredModel, loaded: list[StoredModel]) -> StoredModel:
    """Settings are kept by source. So a model that was loaded by an alias has that source until it is unloaded."""
    source = next((each.source for each in loaded if is_named(model, each.source)), model.source)
    if model_key(source) == model_key(model.source):
        return model
    return replace(model, source=source, aliases=(model.source, *model.aliases))


class ModelManager(QDialog):
    def __init__(self, hub: Hub, link: EngineLink, models: Models, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Models on the server" if link.target else "Models")
        fit_screen(self, 1240, 680)
        self.setAcceptDrops(not link.target)
        self._hub, self._link, self._models = hub, link, models
        self._wanted: str | None = None  # This is a source of the chosen model.
        self._chosen: StoredModel | None = None
        self._dropped: dict[str, StoredModel] = {}  # The key is the source.
        self.table = self._make_table()
        self.empty = placeholder(
            f"No models were found. Find one on the Hugging Face tab, {'' if link.target else 'drop a file here, '}"
            "or add a folder that holds some."
        )
        self.details = Details(hub, link, models)
        self.search = SearchPage(hub, link, models)
        self.search.download_requested.connect(lambda source: self._do(self._pull(source)))
        self.search.load_requested.connect(lambda source: self._do(self._pull_and_load(source)))
        self.tabs = QTabWidget()
        self.folders = FoldersButton()
        self.folders.add_requested.connect(lambda: self._do(self._add_folder()))
        self.folders.drop_requested.connect(lambda path: self._do(self._set_folder(path, False)))
        self.load = push("Load", "In place of the loaded models, whose runs end", self._load)
        self.load.setObjectName("primary")
        self.beside = push("Load beside", "Keep the loaded models too", self._load_beside)
        self.reload = push(
            "Reload", "Apply the changed settings. Its runs end", lambda: self._do(self._reload())
        )
        self.unload = push("Unload", "Give its memory back. Its runs end", lambda: self._do(self._unload()))
        self.convert = push("Convert", "Make its GGUF file, without loading it", self._convert)
        self.remove = push(
            "Remove…", "Delete what Pie Workbench stored for it", lambda: self._do(self._remove())
        )
        self.state = plain_label(wrap=True)
        self.message, self.offers = plain_label(wrap=True), ButtonRow(leading=True)
        self.job, self.progress = plain_label(), QProgressBar(textVisible=False)
        self.cancel = push("Cancel", "Stop the download or the load", models.cancel_jobs)
        self._arrange()
        hub.changed.connect(self._refresh)
        hub.noticed.connect(self._echo)
        hub.notice_ended.connect(self._end_echo)

    def bring_up(self) -> None:
        self.show()
        self.raise_()
        self.activateWindow()
        self._refresh()
        self._do(self._survey())

    def hideEvent(self, event: QHideEvent) -> None:
        if not event.spontaneous():
            self.search.cancel()
        super().hideEvent(event)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(dragged_paths(event)))

    def dropEvent(self, event: QDropEvent) -> None:
        self._do(self._take(dragged_paths(event)))
        event.accept()

    async def _take(self, paths: list[Path]) -> None:
        """Lists and selects dropped paths, so that the user can inspect and set them up before loading."""
        for path in paths:
            self._dropped[str(path)] = await asyncio.to_thread(_entry_for, path)
            self._wanted = str(path)
        self.tabs.setCurrentIndex(0)

    def _make_table(self) -> Table[StoredModel]:
        def size(model: StoredModel) -> str:
            return spelled_size(model.size) if model.size else ""

        def place(model: StoredModel) -> str:
            return Path(model.place).name or model.place

        state_help = "Runs use the default model unless they name another"
        columns: list[Column[StoredModel]] = [
            Column("Model", "Its name", lambda model: model.name, 24, grows=True, words=True, ends=True),
            Column("Size", "On disk", size, 7, lambda model: model.size),
            Column("Place", "Where it was found", place, 17, words=True, spare=1),
            Column("State", state_help, self._state_of, 11, words=True),
        ]
        table = Table(self._hub.theme, "Models", columns)
        table.is_marked = lambda model: model == self._chosen
        table.is_faint = lambda model: bool(model.problem)
        table.describe = lambda model: model.source
        table.picked_row.connect(self._choose)
        table.moved_to_row.connect(self._choose)
        return table

    def _arrange(self) -> None:
        folders = row(self.folders)
        folders.addStretch()
        left = column(self.table, self.empty, folders, spacing=2, grow=self.empty)
        actions = row(self.load, self.beside, self.reload, self.unload, self.convert)
        actions.addStretch()
        actions.addWidget(self.remove)
        self._right = QWidget()
        self._right.setLayout(column(self.details, self.state, actions, spacing=2, grow=self.details))
        halves = row(left, self._right, spacing=4)
        halves.setStretch(0, 1)
        halves.setStretch(1, 1)
        job = row(self.job, self.progress, self.cancel)
        stored = QWidget()
        stored.setLayout(halves)
        here = "On the server" if self._link.target else "On this machine"
        for title, page in ((here, stored), ("Hugging Face", self.search)):
            page.setContentsMargins(0, 2 * GAP, 0, 0)
            self.tabs.addTab(page, title)
        self.tabs.currentChanged.connect(lambda index: index and self.search.setFocus())
        self.setLayout(column(self.tabs, self.message, self.offers, job, margin=3, spacing=2, grow=self.tabs))

    def _loaded_as(self, model: StoredModel | None) -> ModelInfo | None:
        key = model and model_key(model.source)
        loaded = self._hub.session.models.values()
        return next((each for each in loaded if model_key(each.source) == key), None)

    def _state_of(self, model: StoredModel) -> str:
        if loaded := self._loaded_as(model):
            names = list(self._hub.session.models)
            return "default" if len(names) > 1 and names[0] == loaded.name else "loaded"
        return "unusable" if model.problem else "unconverted" if model.unconverted else ""

    def _rows(self) -> list[StoredModel]:
        """Returns the stored models, and then those that were dropped here or loaded from elsewhere."""
        served = self._hub.session.models.values()
        loaded = [StoredModel(each.source, 0, each.name, _ELSEWHERE) for each in served]
        others = {model_key(model.source): model for model in (*self._dropped.values(), *loaded)}
        rows = [_as_loaded(model, loaded) for model in self._models.stored]
        return rows + [model for model in others.values() if not self._models.stored_as(model.source)]

    def _choose(self, model: StoredModel) -> None:
        self._wanted = model.source
        self._refresh()

    def _refresh(self) -> None:
        if not self.isVisible():
            return
        models, session, table = self._models, self._hub.session, self.table
        table.show_rows(self._rows())
        rows = table.rows
        wanted = [model for model in rows if self._wanted and is_named(model, self._wanted)]
        self._chosen = chosen = next(iter([*wanted, *filter(self._loaded_as, rows), *rows]), None)
        if chosen:
            self._wanted = self._wanted or chosen.source
            table.put_cursor(chosen)
        table.setVisible(bool(rows))
        self.empty.setVisible(not rows)
        self._right.setVisible(bool(rows))
        busy = models.loading or models.pulling
        self.search.refresh()
        self._show_job(busy)
        if not chosen:
            return
        loaded = self._loaded_as(chosen)
        self.details.show_model(chosen, loaded)
        stale = loaded is not None and models.in_use.get(loaded.name) != models.options.of(chosen.source)
        for control, shown, usable in (
            (self.load, not loaded, not chosen.problem),
            (self.beside, not loaded and bool(session.models), not chosen.problem),
            (self.reload, bool(loaded), stale),
            (self.unload, bool(loaded), True),
            (self.convert, chosen.unconverted, True),
            (self.remove, True, not loaded),
        ):
            control.setVisible(shown)
            control.setEnabled(usable and not busy)
        notes = [f"Loaded as {loaded.name}, on {loaded.device}.", loaded.warning] if loaded else []
        notes += ["Reload it to apply the changed settings."] * (stale and not busy)
        self.state.setText(" ".join(filter(None, notes)))
        self.state.setVisible(bool(notes))

    def _show_job(self, busy: bool) -> None:
        job = next((job for job in self._hub.session.jobs.values() if job.cancellable), None)
        for widget in (self.job, self.progress, self.cancel):
            widget.setVisible(busy)
        self.job.setText(spelled_job(job) if job else "Starting")
        self.progress.setMaximum(1000 if job and job.total else 0)
        self.progress.setValue(1000 * job.done // job.total if job and job.total else 0)

    def _say(self, text: str, error: bool = False, offers: tuple[Action, ...] = ()) -> None:
        self.offers.show_actions(offers)
        self.message.setText(text)
        self.message.setVisible(bool(text))
        self.message.setObjectName("error" if error else "")
        self.message.style().unpolish(self.message)
        self.message.style().polish(self.message)

    def _echo(self, notice: Alert) -> None:
        """Repeats a model or engine error in this dialog, which may be covering the window's banner."""
        if notice.error and notice.topic in ("model", "engine"):
            self._say(notice.text, True, notice.offers)

    def _end_echo(self, topic: str) -> None:
        if topic == "model":
            self._say("")

    def _do(self, work: Coroutine[Any, Any, str | None]) -> None:
        """Runs `work` in the background, and shows the text that it returns or the error that it raises."""

        async def report() -> None:
            try:
                if text := await work:
                    self._say(text)
            except EngineError as error:
                self._say(str(error), error=True)
            self._hub.touch()

        self._say("")
        self._hub.spawn(report())

    async def _search(self) -> None:
        if not await self._models.search():
            remedy = "reconnect from the Server menu" if self._link.target else "restart it from the Run menu"
            raise EngineError(f"The engine could not list the models. If it has stopped, {remedy}.")

    async def _survey(self) -> None:
        await self._search()
        self.folders.show_folders(await self._link.request(ListFolders()))

    def _load(self) -> None:
        if self._chosen:
            self._models.load(self._chosen.source)

    def _load_beside(self) -> None:
        if self._chosen:
            facts = self.details.facts
            self._models.load_beside(self._chosen.source, facts.name if facts else self._chosen.name)

    async def _reload(self) -> None:
        if (loaded := self._loaded_as(self._chosen)) and await self._models.may_end_runs(self, "Reload"):
            self._models.reload(loaded.name)

    async def _unload(self) -> None:
        if (loaded := self._loaded_as(self._chosen)) and await self._models.may_end_runs(self, "Unload"):
            await self._models.unload(loaded.name)

    def _convert(self) -> None:
        if self._chosen:
            self._do(self._pull(self._chosen.source))

    async def _pull(self, source: str) -> str:
        await self._models.pull(source)
        await self._search()
        if dropped := self._dropped.get(source):
            self._dropped[source] = replace(dropped, unconverted=False)
        stored = self._models.stored_as(source)
        self._wanted = stored.source if stored else source
        return f"{self._wanted} is ready to load."

    async def _pull_and_load(self, source: str) -> None:
        await self._pull(source)
        self.tabs.setCurrentIndex(0)
        self._models.load(self._wanted or source)

    async def _remove(self) -> str:
        if not (model := self._chosen):
            return ""
        text = f"Delete what Pie Workbench downloaded and converted for {model.name}? Other files stay."
        if not await confirm(self, "Remove", text, "Remove"):
            return ""
        removal = await self._link.request(RemoveModel(model.source))
        recent = self._models.recent  # If the model stayed in this list, the next start would fetch it again.
        recent[:] = [source for source in recent if not is_named(model, source)]
        await self._search()
        left = f" What Pie Workbench did not store remains in {removal.left}." if removal.left else ""
        return f"Removed {spelled_size(removal.freed or 0)} for {model.name}.{left}"

    async def _add_folder(self) -> str:
        path = await choose_for_engine(self._hub, self, "Look for models in a folder")
        return await self._set_folder(path, True) if path else ""

    async def _set_folder(self, path: str, searched: bool) -> str:
        path = await self._link.request(SetFolder(path, searched))
        await self._survey()
        if searched:
            return f"Models are now looked for in {path} too."
        return f"Models are no longer looked for in {path}. Its files stay."
