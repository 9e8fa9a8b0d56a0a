"""The model manager, which lists, fetches, deletes, loads and unloads the models on the engine's machine."""

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QComboBox, QDialog, QLineEdit, QProgressBar, QPushButton, QWidget

from engine.protocol.commands import ListFolders, RemoveModel, SetFolder
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelInfo, StoredModel, spelled_size
from workbench.state.workspace.model_options import model_key
from workbench.ui.hub import Action, Alert, Hub
from workbench.ui.model_manager.details import Details
from workbench.ui.model_manager.folders import FoldersButton
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.models import Models
from workbench.ui.widgets.basic import ButtonRow, column, configure, confirm, placeholder, plain_label, row
from workbench.ui.widgets.files import choose_for_engine, dragged_paths
from workbench.ui.widgets.table import Column, Table

_AUTOMATIC = "default"
_ELSEWHERE = "Elsewhere"
_QUANTIZATIONS = (_AUTOMATIC, "Q8_0", "F16", "F32", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")


def _push(text: str, tip: str, action: Callable[[], object]) -> QPushButton:
    made = configure(QPushButton(text), toolTip=tip, autoDefault=False)
    made.clicked.connect(lambda: action())
    return made


def _entry_for(path: Path) -> StoredModel:
    """Returns the row for a dropped path. Whether it is a model is found out when its header is read."""
    if path.is_dir():
        return StoredModel(str(path), 0, path.name, _ELSEWHERE, unconverted=(path / "config.json").exists())
    return StoredModel(str(path), 0, path.stem, _ELSEWHERE)


class ModelManager(QDialog):
    def __init__(self, hub: Hub, link: EngineLink, models: Models, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Models on the server" if link.target else "Models")
        self.resize(1240, 660)
        self.setAcceptDrops(not link.target)
        self._hub, self._link, self._models = hub, link, models
        self._wanted: str | None = None  # This is the `model_key` of the chosen model.
        self._chosen: StoredModel | None = None
        self._dropped: dict[str, StoredModel] = {}  # The key is the source.
        self._steady = True  # It is False while the rows are being replaced.
        self.table = self._make_table()
        self.empty = placeholder(
            f"No models were found. Pull one below, {'' if link.target else 'drop a file here, '}"
            "or add a folder that holds some."
        )
        self.details = Details(hub, link, models)
        self.repository = QLineEdit(placeholderText="owner/repo on Hugging Face")
        configure(self.repository, accessibleName="Repository", acceptDrops=False)
        self.repository.returnPressed.connect(self._pull_named)
        self.quantization = configure(QComboBox(), editable=True, accessibleName="Quantization")
        self.quantization.setToolTip(
            "Safetensors convert to Q8_0, F16 or F32. For GGUF files, type any that the repository has."
        )
        self.quantization.addItems(_QUANTIZATIONS)
        self.pull = _push("Pull", "Download and convert it, without loading it", self._pull_named)
        self.folders = FoldersButton()
        self.folders.add_requested.connect(lambda: self._do(self._add_folder()))
        self.folders.drop_requested.connect(lambda path: self._do(self._set_folder(path, False)))
        self.load = _push("Load", "In place of the loaded models, whose runs end", self._load)
        self.load.setObjectName("primary")
        self.beside = _push("Load beside", "Keep the loaded models too", self._load_beside)
        self.reload = _push(
            "Reload", "Apply the changed settings. Its runs end", lambda: self._do(self._reload())
        )
        self.unload = _push("Unload", "Give its memory back. Its runs end", lambda: self._do(self._unload()))
        self.convert = _push("Convert", "Make its GGUF file, without loading it", self._convert)
        self.remove = _push(
            "Remove…", "Delete what Pie Workbench stored for it", lambda: self._do(self._remove())
        )
        self.state = plain_label(wrap=True)
        self.message, self.offers = plain_label(wrap=True), ButtonRow(leading=True)
        self.job, self.progress = plain_label(), QProgressBar(textVisible=False)
        self.cancel = _push("Cancel", "Stop the download or the load", models.cancel_jobs)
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

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(dragged_paths(event)))

    def dropEvent(self, event: QDropEvent) -> None:
        self._do(self._take(dragged_paths(event)))
        event.accept()

    async def _take(self, paths: list[Path]) -> None:
        """Lists and selects dropped paths, so that the user can inspect and set them up before loading."""
        for path in paths:
            self._dropped[str(path)] = await asyncio.to_thread(_entry_for, path)
            self._wanted = model_key(str(path))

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
        table.selectionModel().currentRowChanged.connect(self._follow_cursor)
        return table

    def _arrange(self) -> None:
        label = plain_label("Quantization", "muted")
        pulling = row(self.repository, label, self.quantization, self.pull, self.folders)
        left = column(self.table, self.empty, pulling, spacing=2, grow=self.empty)
        actions = row(self.load, self.beside, self.reload, self.unload, self.convert)
        actions.addStretch()
        actions.addWidget(self.remove)
        self._right = QWidget()
        self._right.setLayout(column(self.details, self.state, actions, spacing=2, grow=self.details))
        halves = row(left, self._right, spacing=4)
        halves.setStretch(0, 1)
        halves.setStretch(1, 1)
        job = row(self.job, self.progress, self.cancel)
        self.setLayout(column(halves, self.message, self.offers, job, margin=3, spacing=2, grow=halves))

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
        listed = {model_key(model.source) for model in self._models.stored}
        served = self._hub.session.models.values()
        loaded = [StoredModel(each.source, 0, each.name, _ELSEWHERE) for each in served]
        others = {model_key(model.source): model for model in (*self._dropped.values(), *loaded)}
        return self._models.stored + [model for key, model in others.items() if key not in listed]

    def _follow_cursor(self) -> None:
        """Follows only the arrow keys. Qt also moves the cursor on focus, or when a row is removed."""
        if self.table.hasFocus() and (index := self.table.currentIndex()).isValid() and self._steady:
            self._choose(self.table.rows[index.row()])

    def _choose(self, model: StoredModel) -> None:
        self._wanted = model_key(model.source)
        self._refresh()

    def _refresh(self) -> None:
        if not self.isVisible():
            return
        models, session, table = self._models, self._hub.session, self.table
        self._steady = False
        table.show_rows(self._rows())
        rows = table.rows
        wanted = [model for model in rows if model_key(model.source) == self._wanted]
        self._chosen = chosen = next(iter([*wanted, *filter(self._loaded_as, rows), *rows]), None)
        if chosen:
            self._wanted = self._wanted or model_key(chosen.source)
            if table.currentIndex().row() != rows.index(chosen):
                table.setCurrentIndex(table.model().index(rows.index(chosen), 0))
        self._steady = True
        table.setVisible(bool(rows))
        self.empty.setVisible(not rows)
        self._right.setVisible(bool(rows))
        busy = models.loading or models.pulling
        self.pull.setEnabled(not busy)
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
        self.job.setText(job.label if job else "Starting")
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

    def _pull_named(self) -> None:
        name, kind = self.repository.text().strip(), self.quantization.currentText().strip()
        if not name:
            self._say("Type a repository's name first, as owner/repo.", error=True)
        elif self.pull.isEnabled():
            source = name if kind in ("", _AUTOMATIC) or ":" in name else f"{name}:{kind.upper()}"
            self._do(self._pull(source))

    async def _pull(self, source: str) -> str:
        before = self._models.stored
        await self._models.pull(source)
        await self._search()
        new = next((model.source for model in self._models.stored if model not in before), source)
        if dropped := self._dropped.get(source):
            self._dropped[source], new = replace(dropped, unconverted=False), source
        self._wanted = model_key(new)
        return f"{source} is ready to load."

    async def _remove(self) -> str:
        if not (model := self._chosen):
            return ""
        text = f"Delete what Pie Workbench downloaded and converted for {model.name}? Other files stay."
        if not await confirm(self, "Remove", text, "Remove"):
            return ""
        removal = await self._link.request(RemoveModel(model.source))
        recent = self._models.recent  # If the model stayed in this list, the next start would fetch it again.
        recent[:] = [source for source in recent if model_key(source) != model_key(model.source)]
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
