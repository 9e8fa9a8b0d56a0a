"""The Inferlets panel lists the user's own files and the gallery of examples."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import QEvent, QObject, QPoint, Qt
from PySide6.QtGui import QColor, QKeyEvent
from PySide6.QtWidgets import QMenu, QTreeWidget, QTreeWidgetItem

from workbench.state.workspace.gallery import grouped_examples, obstacles, read_docstring, search
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import filter_field
from workbench.ui.panels.panel import Panel
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import column, configure, plain_tooltip

_PATH = Qt.ItemDataRole.UserRole
_MINE = "My files"


class LibraryPanel(Panel):
    title = "Inferlets"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._examples = grouped_examples()
        self._docstrings: dict[Path, str] = {}
        self._obstacles: dict[str, str] = {}
        self._shown: object = None
        self.query = filter_field("Find an inferlet", "Search inferlets")
        self.tree = configure(
            QTreeWidget(),
            headerHidden=True,
            indentation=2 * GAP,
            rootIsDecorated=False,
            expandsOnDoubleClick=False,
            accessibleName=self.title,
        )
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.tree.itemClicked.connect(self._open)
        self.tree.itemExpanded.connect(self._on_fold)
        self.tree.itemCollapsed.connect(self._on_fold)
        self.tree.customContextMenuRequested.connect(self._offer_menu)
        self.query.textChanged.connect(lambda _: self.refresh())
        for widget in (self.query, self.tree):
            widget.installEventFilter(self)
        self.set_content(column(self.query, self.tree, margin=1, spacing=1))
        self.show_content()
        hub.spawn(self._read_docstrings())

    def refresh(self) -> None:
        settings, query = self.hub.settings, self.query.text().strip()
        self._obstacles = obstacles(self.hub.session.models)
        look = settings.files[:], self.hub.theme.colours, query, len(self._docstrings), self._obstacles
        if self._shown == look:
            return
        self._shown = look
        # The user's files come first, where no number of examples pushes them out of sight.
        groups = {_MINE: [Path(file) for file in settings.files], **self._examples}
        self.tree.clear()
        for name, paths in (search(groups, self._docstrings, query) if query else groups).items():
            self._add_group(name, paths, expanded=bool(query) or name in settings.open_groups)
        if not (first := self.tree.topLevelItem(0)):
            self.tree.addTopLevelItem(self._note("Nothing matches"))
        elif query and (best := first.child(0)):
            self.tree.setCurrentItem(best)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """The search field keeps the focus while the arrows walk its matches."""
        if event.type() != QEvent.Type.KeyPress or not isinstance(event, QKeyEvent):
            return False
        key, item = event.key(), self.tree.currentItem()
        if key in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            if item and (watched is self.tree or self.query.text().strip()):
                self._open(item)
        elif key == Qt.Key.Key_Escape and self.query.text():
            self.query.clear()
        elif watched is self.query and key in (Qt.Key.Key_Up, Qt.Key.Key_Down):
            self._step(self.tree.itemAbove if key == Qt.Key.Key_Up else self.tree.itemBelow)
        else:
            return False
        return True

    def _step(self, neighbour: Callable[[QTreeWidgetItem], QTreeWidgetItem | None]) -> None:
        item = self.tree.currentItem() if self.query.text().strip() else None
        if item is None:
            self.tree.setFocus()
        while item and (item := neighbour(item)):
            if item.data(0, _PATH):
                self.tree.setCurrentItem(item)
                return

    async def _read_docstrings(self) -> None:
        paths = [path for paths in self._examples.values() for path in paths]
        self._docstrings = await asyncio.to_thread(lambda: {path: read_docstring(path) for path in paths})
        self.refresh()

    def _add_group(self, name: str, paths: list[Path], expanded: bool) -> None:
        group = self._note(name)
        self.tree.addTopLevelItem(group)
        for path in paths:
            obstacle = self._obstacles.get(path.stem) if name != _MINE else None
            group.addChild(item := self._note(path.name) if obstacle else QTreeWidgetItem([path.name]))
            item.setData(0, _PATH, str(path))
            item.setIcon(0, self.hub.theme.icon("cancel" if obstacle else "file-code-outline"))
            about = self._docstrings.get(path) or str(path)
            item.setToolTip(0, plain_tooltip(f"{obstacle}\n\n{about}" if obstacle else about))
        if not paths:
            group.addChild(self._note("Open or drop a .py or .wasm"))
        group.setExpanded(expanded)
        self._draw_arrow(group)

    def _draw_arrow(self, group: QTreeWidgetItem) -> None:
        group.setIcon(0, self.hub.theme.icon("chevron-down" if group.isExpanded() else "chevron-right"))

    def _on_fold(self, group: QTreeWidgetItem) -> None:
        self._draw_arrow(group)
        name, opened = group.text(0), self.hub.settings.open_groups
        if not self.query.text().strip() and group.isExpanded() != (name in opened):
            (opened.append if group.isExpanded() else opened.remove)(name)
            self.hub.touch()

    def _note(self, text: str) -> QTreeWidgetItem:
        item = QTreeWidgetItem([text])
        item.setForeground(0, QColor(self.hub.theme.colours.muted))
        return item

    def _open(self, item: QTreeWidgetItem) -> None:
        if path := item.data(0, _PATH):
            self.hub.open_requested.emit(Path(path))
        elif item.childCount():
            item.setExpanded(not item.isExpanded())

    def _offer_menu(self, point: QPoint) -> None:
        item = self.tree.itemAt(point)
        if item and (path := item.data(0, _PATH)) in self.hub.settings.files:
            menu = QMenu(self)
            menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            menu.addAction("Remove from this list", lambda: self._forget(path))
            menu.popup(self.tree.viewport().mapToGlobal(point))

    def _forget(self, path: str) -> None:
        self.hub.settings.files.remove(path)
        self.refresh()
