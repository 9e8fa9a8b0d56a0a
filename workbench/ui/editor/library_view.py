"""Shows a file of the SDK or the standard library, in a window where it cannot be changed or run."""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QDialog, QWidget

from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.editor.find_bar import FindBar
from workbench.ui.hub import Hub
from workbench.ui.widgets.basic import ElidedLabel, column, strip

_Flag = Qt.TextInteractionFlag


class LibraryView(QDialog):
    def __init__(self, hub: Hub, parent: QWidget, keys: dict[str, Callable[[], object]]) -> None:
        super().__init__(parent)
        self.path = Path()
        self.code = CodeEdit(hub)
        self.code.setAccessibleName("Library source, read-only")
        self.code.setReadOnly(True)
        self.code.setTextInteractionFlags(_Flag.TextSelectableByMouse | _Flag.TextSelectableByKeyboard)
        self._heading, bar = ElidedLabel("muted"), FindBar(hub.theme)
        bar.attach(self.code)
        self.setLayout(column(strip(self._heading), self.code, bar, grow=self.code))
        finding = {"Ctrl+F": bar.open, "F3": bar.step, "Shift+F3": lambda: bar.step(backward=True)}
        for key, act in (keys | finding | {"Ctrl+W": self.close}).items():
            QShortcut(QKeySequence(key), self).activated.connect(lambda act=act: act())
        self.resize(parent.window().size() * 0.8)

    def show_file(self, path: Path, text: str) -> None:
        if path != self.path:
            self.path = path
            self.code.setPlainText(text)
        self.setWindowTitle(f"{path.name} (read-only)")
        name = f"{path.parent.name}/{path.name}"
        self._heading.setText(f"{name} is read-only. Alt+Left goes back, and Esc closes this window.")
        self.show()
        self.raise_()
        self.activateWindow()
