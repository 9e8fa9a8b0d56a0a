"""The Folders button. Its menu lists the folders that are searched for models, and adds or drops one."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QMenu, QPushButton

from engine.protocol.values import ModelFolder
from workbench.ui.widgets.basic import configure, no_mnemonic


class FoldersButton(QPushButton):
    add_requested = Signal()
    drop_requested = Signal(str)

    def __init__(self) -> None:
        super().__init__("Folders")
        configure(self, toolTip="Where models are looked for", autoDefault=False)
        self.setMenu(QMenu(self))
        self.show_folders([])

    def show_folders(self, folders: Sequence[ModelFolder]) -> None:
        menu = self.menu()
        menu.clear()
        menu.addAction("Add folder…", self.add_requested.emit)
        for folder in sorted(folders, key=lambda folder: folder.tool is not None):
            text = no_mnemonic(f"{folder.path} ({folder.problem})" if folder.problem else folder.path)
            if folder.tool:
                menu.addAction(f"{folder.tool}: {text}").setEnabled(False)
            else:
                menu.addAction(f"Stop looking in {text}", partial(self.drop_requested.emit, folder.path))
