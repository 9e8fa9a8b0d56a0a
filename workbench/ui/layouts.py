"""The docks, and the three arrangements of them."""

from typing import NamedTuple

from PySide6.QtCore import QByteArray, QObject, Qt, Signal
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QDockWidget, QMainWindow, QWidget

from workbench.ui.hub import Hub
from workbench.ui.panels import PANELS
from workbench.ui.panels.panel import Panel
from workbench.ui.theme import GAP
from workbench.ui.widgets import IconButton, configure, plain_label, row

_Area = Qt.DockWidgetArea


class _Side(NamedTuple):
    """An edge of the window: the share of the window that it takes, and its panels with their shares of it."""

    depth: float
    panels: dict[str, float]


LAYOUTS = {
    "Write": {
        _Area.LeftDockWidgetArea: _Side(0.15, {"Inferlets": 0.45, "Runs": 0.55}),
        _Area.RightDockWidgetArea: _Side(0.31, {"Tokens": 0.55, "Distribution": 0.45}),
        _Area.BottomDockWidgetArea: _Side(0.29, {"Launch": 0.39, "Console": 0.61}),
    },
    "Inspect": {
        _Area.LeftDockWidgetArea: _Side(0.15, {"Runs": 1}),
        _Area.RightDockWidgetArea: _Side(0.48, {"Tokens": 0.52, "Distribution": 0.48}),
        _Area.BottomDockWidgetArea: _Side(0.25, {"Console": 1}),
    },
    "Traffic": {
        _Area.LeftDockWidgetArea: _Side(0.15, {"Runs": 1}),
        _Area.RightDockWidgetArea: _Side(0.28, {"Tokens": 0.65, "Console": 0.35}),
        _Area.BottomDockWidgetArea: _Side(0.5, {"Passes": 1}),
    },
}


class _Dock(QDockWidget):
    def __init__(self, panel: Panel, window: QMainWindow) -> None:
        super().__init__(panel.title, window)
        configure(self, objectName=panel.title)
        hide = IconButton(panel.hub.theme, "close", f"Hide {panel.title}", self.close)
        bar = QWidget()
        bar.setLayout(layout := row(plain_label(panel.title, "heading"), panel.detail, hide))
        layout.setContentsMargins(2 * GAP, GAP, GAP, GAP)
        layout.setStretch(1, 1)
        self.setTitleBarWidget(bar)
        self.setWidget(panel)

    def paintEvent(self, _: QPaintEvent) -> None:
        if self.isFloating():  # with a title bar of our own, it has no frame
            with QPainter(self) as painter:
                painter.setPen(self.palette().placeholderText().color())
                painter.drawRect(self.rect().adjusted(0, 0, -1, -1))


class Layouts(QObject):
    """Each layout remembers how the user has rearranged it."""

    changed = Signal()

    def __init__(self, hub: Hub, window: QMainWindow) -> None:
        super().__init__(window)
        self._settings = hub.settings
        self._window = window
        self.panels = {panel: panel(hub) for panel in PANELS}
        self.docks = {panel.title: _Dock(panel, window) for panel in self.panels.values()}
        window.setDockNestingEnabled(True)
        window.setCorner(Qt.Corner.BottomLeftCorner, _Area.LeftDockWidgetArea)
        window.setCorner(Qt.Corner.BottomRightCorner, _Area.RightDockWidgetArea)
        if self._settings.layout not in LAYOUTS:
            self._settings.layout = next(iter(LAYOUTS))
        self.reset()

    def switch(self, name: str) -> None:
        self.remember()
        self._settings.layout = name
        self.arrange()
        self.changed.emit()

    def remember(self) -> None:
        self._settings.docks[self._settings.layout] = bytes(self._window.saveState().data())

    def reset(self) -> None:
        window, sides = self._window, LAYOUTS[self._settings.layout]
        for dock in self.docks.values():
            dock.setFloating(False)
            window.removeDockWidget(dock)
        for title in self.docks.keys() - {title for side in sides.values() for title in side.panels}:
            window.addDockWidget(
                _Area.LeftDockWidgetArea, self.docks[title]
            )  # hidden, but with a place to go
            self.docks[title].hide()
        for area, side in sides.items():
            for title in side.panels:
                window.addDockWidget(area, self.docks[title])
                self.docks[title].show()
        if layout := window.layout():
            layout.activate()  # sizes given before the docks have a place are ignored
        for area, (depth, panels) in sides.items():
            docks = [self.docks[title] for title in panels]
            extents = [
                (Qt.Orientation.Horizontal, window.width()),
                (Qt.Orientation.Vertical, window.height()),
            ]
            (across, whole), (along, length) = (
                extents[::-1] if area == _Area.BottomDockWidgetArea else extents
            )
            window.resizeDocks(docks, [int(share * length) for share in panels.values()], along)
            window.resizeDocks(docks, [int(depth * whole)] * len(docks), across)

    def arrange(self) -> None:
        """Only for a window that is showing.

        Before that, Qt leaves floating docks behind the window, and keeps pointers into the restored state
        that the next change frees.
        """
        state = self._settings.docks.get(self._settings.layout)
        if not (state and self._window.restoreState(QByteArray(state))):
            self.reset()
