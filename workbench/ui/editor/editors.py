"""Opens, saves, closes and restores the editor's tabs."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QFileDialog, QMessageBox, QStackedWidget, QTabBar, QTabWidget, QWidget

from workbench.client.programs import examples
from workbench.state.workspace import documents
from workbench.state.workspace.documents import ChangedOnDisk, Stored
from workbench.state.workspace.launch_form import LaunchForm
from workbench.state.workspace.settings import SavedTab
from workbench.state.workspace.templates import TEMPLATES
from workbench.ui.editor.find_bar import FindBar
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Alert, Hub
from workbench.ui.widgets.basic import (
    IconButton,
    answer,
    column,
    configure,
    no_mnemonic,
    placeholder,
    plain_tooltip,
)

_Button = QMessageBox.StandardButton
_FILTER = "Inferlets (*.py *.PY);;All files (*)"
_OPEN_FILTER = "Inferlets (*.py *.PY *.wasm *.WASM);;All files (*)"
_SIMPLEST = next(iter(TEMPLATES.values()))


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)


class Editors(QWidget):
    current_changed = Signal()
    edited = Signal()
    opened = Signal()  # A file or a new tab was asked for, so the editor should be in view.
    breakpoints_changed = Signal()
    copied = Signal(Tab, Path)  # The tab had this file, and has been saved as another.
    text_superseded = Signal(str)  # The tab with this id was saved or closed, so its stored text is obsolete.

    def __init__(self, hub: Hub, keep_unsaved: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self._hub = hub
        self._keep_unsaved = keep_unsaved
        self._saving = asyncio.Lock()
        self._tabs = configure(QTabWidget(), documentMode=True, movable=True, accessibleName="Open files")
        self._tabs.tabBar().setDrawBase(False)
        self._tabs.tabBar().setAccessibleName("Tabs of the open files")
        self._pages = QStackedWidget()
        self._pages.addWidget(placeholder("Pick an example under Inferlets, or start one with File > New."))
        self._pages.addWidget(self._tabs)
        self.find_bar = FindBar(hub.theme)
        self.setLayout(column(self._pages, self.find_bar))
        self._tabs.currentChanged.connect(self._on_current_changed)
        self.edited.connect(self.find_bar.refresh)

    @property
    def current(self) -> Tab | None:
        return tab if isinstance(tab := self._tabs.currentWidget(), Tab) else None

    @property
    def tabs(self) -> list[Tab]:
        widgets = map(self._tabs.widget, range(self._tabs.count()))
        return [tab for tab in widgets if isinstance(tab, Tab)]

    @property
    def texts(self) -> dict[Path, str]:
        """The text of each open file, saved or not. If two tabs have one file, the one with edits counts."""
        tabs = sorted(self.tabs, key=lambda tab: tab.unsaved)
        return {tab.path: tab.text for tab in tabs if tab.path and not tab.is_component}

    def show_tab(self, tab: Tab) -> None:
        self._tabs.setCurrentWidget(tab)

    def new(self, text: str = _SIMPLEST) -> Tab:
        self.opened.emit()
        return self._add(None, Stored(text))

    def reopen(self, closed: Tab, text: str) -> Tab:
        tab = self._add(closed.path, closed.stored, number=closed.number)
        if text != tab.text and not tab.is_component:
            tab.replace_text(text)
        tab.spots.restore(closed.spots.listed())
        self._give_form(tab, closed.launch_form)
        return tab

    def show_copy(self, text: str, title: str) -> Tab:
        """Shows a text that a run had, in an untitled tab."""
        self.opened.emit()
        tab = self._add(None, Stored(text), show=False)
        tab.copy_of = title
        self._retitle(tab)
        self.show_tab(tab)
        return tab

    def open_behind(self, path: Path) -> Tab | None:
        """Gives a file a tab at once, and leaves the current tab and the focus. Returns None if it is unreadable."""
        try:
            path = path.resolve()
            opened = next((tab for tab in self.tabs if tab.path == path), None)
            return opened or self._add(path, documents.load(path), show=False)
        except (OSError, ValueError):
            return None

    async def open(self, path: Path) -> Tab | None:
        try:
            path = await asyncio.to_thread(path.resolve)
            stored = await asyncio.to_thread(documents.load, path)
        except (OSError, ValueError) as error:
            self._hub.complain("file", f"Cannot open {path}: {_reason(error)}.")
            return None
        self.opened.emit()
        tab = next((tab for tab in self.tabs if tab.path == path), None) or self._add(path, stored)
        self.show_tab(tab)
        self._remember(tab)
        return tab

    async def choose_and_open(self) -> None:
        dialog = QFileDialog(self, "Open an inferlet", filter=_OPEN_FILTER)
        dialog.setFileMode(QFileDialog.FileMode.ExistingFiles)
        for name in dialog.selectedFiles() if await answer(dialog) else ():
            self._hub.open_requested.emit(Path(name))

    async def save(self, tab: Tab) -> bool:
        """Examples are never overwritten: saving one makes a copy."""
        if tab.path is None or tab.example:
            return await self.save_as(tab)
        try:
            return await self._write(tab, tab.path, overwrite=False)
        except ChangedOnDisk:
            question = f"{tab.name} has changed on disk since it was opened. Save over that change?"
            choice = await self._ask(question, _Button.Save | _Button.Cancel, _Button.Cancel)
            return choice == _Button.Save and await self._write(tab, tab.path, overwrite=True)

    async def save_as(self, tab: Tab) -> bool:
        own = tab.path if tab.path and not tab.example else Path.cwd() / f"my_{tab.name}"
        dialog = QFileDialog(self, "Save the inferlet", str(own.parent), _FILTER)
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.setDefaultSuffix("py")
        dialog.selectFile(own.name)
        return bool(await answer(dialog)) and await self._write(
            tab, Path(dialog.selectedFiles()[0]).resolve(), overwrite=True
        )

    async def close_tab(self, tab: Tab) -> None:
        if tab.unsaved:
            buttons = _Button.Save | _Button.Discard | _Button.Cancel
            choice = await self._ask(f"Save the changes to {tab.name}?", buttons, _Button.Save)
            if choice != _Button.Discard and not (choice == _Button.Save and await self.save(tab)):
                return
        self._remove(tab)

    def _remove(self, tab: Tab) -> None:
        tab.highlighter.stop()
        self._tabs.removeTab(self._tabs.indexOf(tab))
        tab.deleteLater()
        self.text_superseded.emit(tab.id)
        self.breakpoints_changed.emit()
        self.edited.emit()

    async def restore(self, saved: list[SavedTab], current: int) -> None:
        """Brings the tabs back. Unsaved text never takes the place of a file that has been written since."""
        shown, overtaken = None, []
        clean = {(entry.path, entry.example) for entry in saved if entry.text is None}
        for index, entry in enumerate(saved):
            path = Path(entry.path) if entry.path else examples().get(entry.example or "")
            stored = Stored()
            try:
                if path:
                    path = await asyncio.to_thread(path.resolve)
                    stored = await asyncio.to_thread(documents.load, path)
            except (OSError, ValueError):
                pass  # the file has gone, but unsaved text must not go with it
            if entry.text is not None and not (stored.digest and entry.text == stored.text):
                path, stored = (path, stored) if stored.component_size is None else (None, Stored())
                newer = None
                if stored.digest not in ("", entry.digest) and (entry.path, entry.example) not in clean:
                    overtaken.append((newer := self._add(path, stored)).name)
                    newer.spots.restore(entry.breakpoints)
                    clean.add((entry.path, entry.example))
                tab = self._add(path, replace(stored, digest=entry.digest), number=entry.number)
                tab.replace_text(entry.text)
            elif stored.digest:
                tab = newer = self._add(path, stored)
            else:
                continue
            tab.id = entry.id
            tab.spots.restore(entry.breakpoints)
            self._give_form(tab, entry.launch_form)
            if index == current:
                shown = newer or tab
        self.breakpoints_changed.emit()
        if shown:
            self.show_tab(shown)
        if overtaken:
            text = (
                f"Changed on disk: {', '.join(overtaken)}. Your unsaved edits are in a second tab, marked ●."
            )
            self._hub.noticed.emit(Alert("restored", text))

    def _give_form(self, tab: Tab, form: LaunchForm | None) -> None:
        """An untitled tab has no path by which to find its launch form."""
        if form and not tab.path:
            tab.launch_form = form
            self.current_changed.emit()

    async def reload_changed(self) -> None:
        """Take over what other programs have written, in tabs without edits of their own."""
        for tab, path in [(tab, tab.path) for tab in self.tabs if tab.path]:
            try:
                stored = await asyncio.to_thread(documents.load, path)
            except (OSError, ValueError):
                continue
            if tab in self.tabs and tab.path == path and not tab.unsaved and stored != tab.stored:
                tab.take(stored)

    def _add(self, path: Path | None, stored: Stored, show: bool = True, number: int = 1) -> Tab:
        """An untitled tab takes the first number from `number` on that no other has."""
        tab, taken = Tab(self._hub, path, stored), {each.number for each in self.tabs if not each.path}
        if not path:
            tab.number = next(each for each in itertools.count(max(number, 1)) if each not in taken)
        index = self._tabs.addTab(tab, "")
        close = IconButton(
            self._hub.theme, "close", "Close tab", lambda: self._hub.spawn(self.close_tab(tab))
        )
        self._tabs.tabBar().setTabButton(index, QTabBar.ButtonPosition.RightSide, close)
        tab.document().contentsChange.connect(lambda *_: self._on_edit(tab))
        tab.breakpoints_changed.connect(self.breakpoints_changed)
        self._retitle(tab)
        if show:
            self.show_tab(tab)
            tab.setFocus()
        return tab

    async def _write(self, tab: Tab, path: Path, overwrite: bool) -> bool:
        text = tab.text
        try:
            async with self._saving:
                await self._keep_unsaved()  # or a crash would bring back text that is older than the file's
                expected = None if overwrite else tab.stored.digest
                tab.stored = await asyncio.to_thread(documents.save, path, text, tab.stored.form, expected)
        except (OSError, ValueError) as error:
            self._hub.complain(
                "file", f"Cannot save {path}: {_reason(error)}. Your text is still in the editor."
            )
            return False
        self.text_superseded.emit(tab.id)
        for outdated in [other for other in self.tabs if other is not tab and other.path == path]:
            if not outdated.unsaved:
                self._remove(outdated)
        former = tab.path
        tab.saved_to(path)
        if former and former != path:
            self.copied.emit(tab, former)
        self._hub.notice_ended.emit("file")
        self._remember(tab)
        if tab in self.tabs:  # it may have been closed meanwhile
            self._on_edit(tab)
        self.current_changed.emit()
        return True

    async def _ask(self, question: str, buttons: _Button, default: _Button) -> int:
        box = QMessageBox(QMessageBox.Icon.Question, "Pie Workbench", question, buttons, self)
        box.setTextFormat(Qt.TextFormat.PlainText)
        box.setDefaultButton(default)
        return await answer(box)

    def _remember(self, tab: Tab) -> None:
        files = self._hub.settings.files
        if tab.path and not tab.example and str(tab.path) not in files:
            files.append(str(tab.path))
            self._hub.touch()

    def _retitle(self, tab: Tab) -> None:
        index = self._tabs.indexOf(tab)
        self._tabs.setTabText(index, no_mnemonic(tab.title) + " ●" * tab.unsaved)
        where = "An example. Saving it makes a copy." if tab.example else str(tab.path or "Not saved yet")
        self._tabs.setTabToolTip(index, plain_tooltip(where))

    def _on_edit(self, tab: Tab) -> None:
        self._retitle(tab)
        self.edited.emit()

    def _on_current_changed(self) -> None:
        self._pages.setCurrentIndex(self.current is not None)
        self.find_bar.attach(self.current)
        self.current_changed.emit()
