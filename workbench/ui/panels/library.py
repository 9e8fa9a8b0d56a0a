"""The examples and the user's own files."""

from pathlib import Path

from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QMenu, QTreeWidget, QTreeWidgetItem

from workbench.programs import examples
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.theme import GAP, Colours
from workbench.ui.widgets import column, configure, plain_tooltip

_PATH = Qt.ItemDataRole.UserRole


class LibraryPanel(Panel):
    title = "Inferlets"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._examples = list(examples().values())
        self._shown: tuple[list[str], Colours] | None = None
        self.tree = configure(
            QTreeWidget(),
            headerHidden=True,
            indentation=2 * GAP,
            rootIsDecorated=False,
            accessibleName=self.title,
        )
        self.tree.setItemsExpandable(False)
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.tree.itemClicked.connect(self._open)
        self.tree.itemActivated.connect(self._open)
        self.tree.customContextMenuRequested.connect(self._offer_menu)
        self.set_content(column(self.tree, margin=1))
        self.show_content()

    def refresh(self) -> None:
        files, theme = self.hub.settings.files, self.hub.theme
        if self._shown == (files, theme.colours):
            return
        self._shown = files[:], theme.colours
        self.tree.clear()
        for name, paths in (("Examples", self._examples), ("My files", [Path(file) for file in files])):
            group = self._note(name)
            self.tree.addTopLevelItem(group)
            for path in paths:
                item = QTreeWidgetItem(group, [path.name])
                item.setData(0, _PATH, str(path))
                item.setIcon(0, theme.icon("file-code-outline"))
                item.setToolTip(0, plain_tooltip(str(path)) if name == "My files" else "")
            if not paths:
                group.addChild(self._note("Open or drop a .py or .wasm"))
        self.tree.expandAll()

    def _note(self, text: str) -> QTreeWidgetItem:
        item = QTreeWidgetItem([text])
        item.setFlags(Qt.ItemFlag.ItemIsEnabled)
        item.setForeground(0, QColor(self.hub.theme.colours.muted))
        return item

    def _open(self, item: QTreeWidgetItem) -> None:
        if path := item.data(0, _PATH):
            self.hub.open_requested.emit(Path(path))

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
