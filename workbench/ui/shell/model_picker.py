"""The button beside Run that chooses the model."""

from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QMenu, QToolButton, QWidget

from engine.protocol.values import CONVERTED, STARTER_MODEL, StoredModel, spelled_size
from workbench.ui.hub import Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.models import STARTER_NAME, Models
from workbench.ui.widgets.basic import ask_text, configure, no_mnemonic, plain_tooltip
from workbench.ui.widgets.files import GGUF_FILES, choose_for_engine

_WIDTH, _NARROW_WIDTH = 230, 190


def _short_name(source: str) -> str:
    return Path(source).name or source


def _label(model: StoredModel) -> str:
    return f"{model.name} ({model.problem.split(':')[0] if model.problem else spelled_size(model.size)})"


class ModelPicker(QToolButton):
    def __init__(
        self, hub: Hub, link: EngineLink, models: Models, parent: QWidget, manage: Callable[[], None]
    ) -> None:
        super().__init__(parent)
        self._link = link
        configure(self, objectName="picker", accessibleName="Model")
        self._hub = hub
        self._models = models
        self._manage = manage
        self.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        self.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self.setFixedWidth(_WIDTH)  # Otherwise Run would move whenever this text changes.
        self.setMenu(QMenu(self))
        self.menu().aboutToShow.connect(self._fill_menu)
        self.menu().aboutToShow.connect(partial(self._start, self._catch_up))
        hub.changed.connect(self._refresh)
        self._refresh()

    def set_narrow(self, narrow: bool) -> None:
        self.setFixedWidth(_NARROW_WIDTH if narrow else _WIDTH)
        self._refresh()

    async def choose_file(self) -> None:
        if name := await choose_for_engine(self._hub, self, "Load a GGUF model", GGUF_FILES):
            self._models.load(name)

    async def choose_folder(self) -> None:
        if name := await choose_for_engine(self._hub, self, "Load a Hugging Face model folder"):
            self._models.load(name)

    async def choose_repository(self) -> None:
        label = "owner/repo, owner/repo:QUANT, or the URL of a repository or a file"
        if source := await ask_text(self, "Load from Hugging Face", label):
            self._models.load(source)

    def _start(self, choose: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._hub.spawn(choose())

    def _refresh(self) -> None:
        loaded = self._hub.session.models.values()
        admin = self._link.admin
        names = ", ".join(model.name for model in loaded)
        text = "Loading…" if self._models.loading else names or ("Choose a model" if admin else "No model")
        text = self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideMiddle, self.width() - 56)
        self.setText(no_mnemonic(text))
        self.setIcon(self._hub.theme.icon("cube-outline"))
        self.setToolTip(plain_tooltip("\n".join(f"{model.source}\n{model.description}" for model in loaded)))

    async def _catch_up(self) -> None:
        """Updates the open menu with the models that other tools or the command line fetched or deleted."""
        shown = self._models.stored
        await self._models.search()
        if self._models.stored != shown and self.menu().isVisible():
            self._fill_menu()

    def _add_entry(self, menu: QMenu, source: str, text: str) -> QAction:
        action = menu.addAction(no_mnemonic(text), partial(self._models.load, source))
        action.setCheckable(any(model.source == source for model in self._hub.session.models.values()))
        action.setChecked(True)
        return action

    def _fill_menu(self) -> None:
        menu, models = self.menu(), self._models
        menu.clear()
        for old in menu.findChildren(QMenu):
            old.deleteLater()
        if refusal := self._link.refusal("manage its models"):
            for loaded in self._hub.session.models.values():
                self._add_entry(menu, loaded.source, loaded.name).setEnabled(False)
            menu.addSeparator()
            menu.addAction(refusal).setEnabled(False)
            return
        entries = {STARTER_MODEL: f"{STARTER_NAME} (starter, {models.starter_size})"}
        places: dict[str, list[StoredModel]] = {}
        for model in models.stored:
            places.setdefault(model.place, []).append(model)
        for model in places.pop(CONVERTED, []):
            entries.setdefault(model.source.removesuffix(":Q8_0"), _label(model))
        served = [model.source for model in self._hub.session.models.values() if self._link.target]
        for source in (*models.recent, *served):
            entries.setdefault(source, _short_name(source))
        for source, text in entries.items():
            self._add_entry(menu, source, text)
        menu.addSeparator()
        for place, found in places.items():
            submenu = menu.addMenu(no_mnemonic(_short_name(place)))
            submenu.setToolTipsVisible(True)
            for model in found:
                action = self._add_entry(submenu, model.source, _label(model))
                action.setEnabled(not model.problem)
                action.setToolTip(plain_tooltip(f"It is {model.problem}." if model.problem else model.source))
        menu.addSeparator()
        menu.addAction("GGUF file…", partial(self._start, self.choose_file))
        menu.addAction("Model folder…", partial(self._start, self.choose_folder))
        menu.addAction("Hugging Face repository…", partial(self._start, self.choose_repository))
        menu.addSeparator()
        menu.addAction("Manage models…", self._manage)
