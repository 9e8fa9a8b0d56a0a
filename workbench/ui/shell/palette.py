"""The command palette, which finds any command by words of its name."""

from PySide6.QtCore import QEvent, QObject, QPoint, Qt
from PySide6.QtGui import QAction, QKeyEvent, QKeySequence
from PySide6.QtWidgets import (
    QApplication,
    QFrame,
    QHeaderView,
    QLineEdit,
    QTreeWidget,
    QTreeWidgetItem,
    QWidget,
)

from workbench.ui.widgets.basic import column, configure

_LIST_KEYS = Qt.Key.Key_Up, Qt.Key.Key_Down, Qt.Key.Key_PageUp, Qt.Key.Key_PageDown


class Palette(QFrame):
    def __init__(self, window: QWidget, commands: dict[str, QAction]) -> None:
        super().__init__(window, Qt.WindowType.Popup)
        configure(self, objectName="palette")
        self._window = window
        self._commands = self._listed = commands
        self.query = configure(QLineEdit(), accessibleName="Command")
        self.matches = configure(
            QTreeWidget(), columnCount=2, headerHidden=True, rootIsDecorated=False, accessibleName="Commands"
        )
        self.matches.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.matches.header().setStretchLastSection(False)
        self.matches.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.matches.header().setSectionResizeMode(1, QHeaderView.ResizeMode.ResizeToContents)
        self.setLayout(column(self.query, self.matches, margin=2, spacing=2))
        self.query.textChanged.connect(self._filter)
        self.query.returnPressed.connect(self._run)
        self.query.installEventFilter(self)
        self.matches.itemClicked.connect(self._run)

    def open(self, only: dict[str, QAction] | None = None, hint: str = "Type a command") -> None:
        """Lists all commands, or `only` these."""
        self._listed = only or self._commands
        self.query.setPlaceholderText(hint)
        self.query.clear()
        self._filter()
        self.resize(520, 380)
        self.move(self._window.mapToGlobal(QPoint((self._window.width() - self.width()) // 2, 64)))
        self.show()
        self.query.setFocus()

    def eventFilter(self, _: QObject, event: QEvent) -> bool:
        if isinstance(event, QKeyEvent) and event.key() in _LIST_KEYS:
            QApplication.sendEvent(self.matches, event)
            return True
        return False

    def _filter(self) -> None:
        words = self.query.text().lower().split()
        typed = " ".join(words)

        def distance(name: str) -> tuple[bool, bool]:
            """Puts the command with exactly the typed name first, and then those that begin with it."""
            own = name.lower().split(": ")[-1].rstrip("…")
            return typed not in (own, name.lower()), not own.startswith(typed)

        self.matches.clear()
        for name in sorted(self._listed, key=distance):
            action = self._listed[name]
            if action.isEnabled() and all(word in name.lower() for word in words):
                keys = action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
                item = QTreeWidgetItem([name, keys])
                item.setForeground(1, self.palette().placeholderText())
                self.matches.addTopLevelItem(item)
        self.matches.setCurrentIndex(self.matches.model().index(0, 0))

    def _run(self) -> None:
        if item := self.matches.currentItem():
            self.hide()
            self._listed[item.text(0)].trigger()
