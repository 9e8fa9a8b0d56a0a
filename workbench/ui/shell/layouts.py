"""The docks, and the arrangements of them."""

import inspect
from collections.abc import Set
from functools import partial
from typing import Any, NamedTuple

from PySide6.QtCore import QByteArray, QObject, Qt, QTimer, Signal
from PySide6.QtGui import QCloseEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QDockWidget, QMainWindow, QTabWidget, QWidget

from workbench.ui.hub import Hub
from workbench.ui.panels import PANELS
from workbench.ui.panels.panel import Panel
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import IconButton, configure, plain_label, row

_Area = Qt.DockWidgetArea


class _Side(NamedTuple):
    """An edge of the window: the share of the window that it takes, and its panels with their shares of it."""

    depth: float
    panels: dict[str, float]
    tabs: tuple[str, ...] = ()  # that share the place of the last panel
    wide: bool = False  # the bottom also takes the corner on the left
    extras: tuple[str, ...] = ()  # that become its tabs when they open, as they have no room elsewhere


_INSPECTORS = ("Curves", "Branches", "Attention", "Lens", "Compare", "Playground")
_TRAFFIC = (
    "Timeline",
    "Queues",
    "Pages",
    "Shared",
    "Messages",
    "Metrics",
    "Findings",
    "Passes",
    "Recordings",
)
_DEBUG = ("Evaluate", "Breakpoints", "Host calls")

LAYOUTS = {
    "Write": {
        _Area.LeftDockWidgetArea: _Side(0.15, {"Inferlets": 0.62, "Runs": 0.38}),
        _Area.RightDockWidgetArea: _Side(0.31, {"Tokens": 0.55, "Distribution": 0.45}),
        _Area.BottomDockWidgetArea: _Side(0.29, {"Launch": 0.39, "Console": 0.61}),
    },
    "Inspect": {
        _Area.LeftDockWidgetArea: _Side(0.15, {"Runs": 1}),
        _Area.RightDockWidgetArea: _Side(0.46, {"Tokens": 0.48, "Distribution": 0.52}),
        _Area.BottomDockWidgetArea: _Side(
            0.6, {"Curves": 1}, (*_INSPECTORS[1:], "Console"), wide=True, extras=("Results",)
        ),
    },
    "Traffic": {
        _Area.LeftDockWidgetArea: _Side(0.15, {"Runs": 1}),
        _Area.RightDockWidgetArea: _Side(0.3, {"Tokens": 0.62, "Console": 0.38}),
        _Area.BottomDockWidgetArea: _Side(
            0.64, {"Timeline": 1}, _TRAFFIC[1:], wide=True, extras=("Results",)
        ),
    },
    "Debug": {
        _Area.LeftDockWidgetArea: _Side(0.25, {"Variables": 0.58, "Stack": 0.25, "Runs": 0.17}),
        _Area.RightDockWidgetArea: _Side(0.28, {"Tokens": 0.52, "Intervene": 0.48}),
        _Area.BottomDockWidgetArea: _Side(
            0.3, {"Console": 1}, (*_DEBUG, "Launch"), extras=("Plots", "Distribution", "Inferlets", "Results")
        ),
    },
}

# Panels that open by themselves, below the others on the right, and the share of the height that they take.
_VISITORS = {"Plots": 0.35}
# Those that need width open under the others at the bottom, which keep a share of their own.
_FOOTERS, _ABOVE_FOOTER = {"Results": 0.33}, 0.24


class _Dock(QDockWidget):
    closing = Signal()

    def __init__(self, panel: Panel, window: QMainWindow) -> None:
        super().__init__(panel.title, window)
        configure(self, objectName=panel.title)
        hide = IconButton(panel.hub.theme, "close", f"Hide {panel.title}", self.close)
        bar = QWidget()
        self.heading = plain_label(panel.title, "heading")
        bar.setLayout(layout := row(self.heading, panel.detail, *panel.tools, hide))
        layout.setContentsMargins(2 * GAP, GAP, GAP, GAP)
        layout.setStretch(1, 1)
        self.setTitleBarWidget(bar)
        self.setWidget(panel)
        panel.flagged.connect(lambda count: self.setWindowTitle(panel.title + f" ({count})" * bool(count)))
        self.setAttribute(Qt.WidgetAttribute.WA_ShowWithoutActivating)
        self.visibilityChanged.connect(
            lambda shown: shown and QTimer.singleShot(0, self, partial(self._appear, panel))
        )
        self.topLevelChanged.connect(lambda _: QTimer.singleShot(0, self, partial(self._appear, panel)))

    def _appear(self, panel: Panel) -> None:
        window = self.parentWidget()
        tabbed = isinstance(window, QMainWindow) and any(
            each.isVisible() for each in window.tabifiedDockWidgets(self)
        )
        self.heading.setVisible(self.isFloating() or not tabbed)  # its tab names it
        panel.refresh_if_on_screen()

    def closeEvent(self, event: QCloseEvent) -> None:
        self.closing.emit()
        super().closeEvent(event)

    def paintEvent(self, _: QPaintEvent) -> None:
        if self.isFloating():  # with a title bar of our own, it has no frame
            with QPainter(self) as painter:
                painter.setPen(self.palette().placeholderText().color())
                painter.drawRect(self.rect().adjusted(0, 0, -1, -1))


class Layouts(QObject):
    """Each layout remembers how the user has rearranged it."""

    changed = Signal()

    def __init__(self, hub: Hub, window: QMainWindow, **services: Any) -> None:
        """A panel gets those of the `services` that its constructor has a parameter for."""
        super().__init__(window)
        self._settings = hub.settings
        self._window = window
        needs = {kind: services.keys() & inspect.signature(kind.__init__).parameters for kind in PANELS}
        self.panels = {kind: kind(hub, **{name: services[name] for name in needs[kind]}) for kind in PANELS}
        self.docks = {panel.title: _Dock(panel, window) for panel in self.panels.values()}
        for panel in self.panels.values():
            panel.wanted.connect(partial(self.reveal, panel.title))
        for title, dock in self.docks.items():
            dock.toggleViewAction().triggered.connect(lambda _, title=title: self._make_room(title))
        for title in _FOOTERS:
            self.docks[title].closing.connect(partial(self._give_room_back, self.docks[title]))
        hub.panel_requested.connect(self.reveal)
        window.setDockNestingEnabled(True)
        window.setTabPosition(_Area.AllDockWidgetAreas, QTabWidget.TabPosition.North)
        window.setCorner(Qt.Corner.BottomRightCorner, _Area.RightDockWidgetArea)
        if self._settings.layout not in LAYOUTS:
            self._settings.layout = next(iter(LAYOUTS))
        self.reset()

    def switch(self, name: str) -> None:
        self.remember()
        self._settings.layout = name
        self.arrange()
        self.changed.emit()

    def reveal(self, title: str) -> None:
        """Open a panel where the user last had it, and leave the focus alone."""
        dock = self.docks[title]
        if dock.isHidden():
            dock.show()
            self._make_room(title)
            self.changed.emit()
        dock.raise_()

    def _make_room(self, title: str) -> None:
        """Qt gives a dock that has never been shown as little as it can."""
        window, dock = self._window, self.docks[title]
        dock.raise_()  # it may be a tab behind another
        if dock.isHidden() or dock.isFloating():
            return
        if title in _FOOTERS:
            self._make_room_below(dock, int(_FOOTERS[title] * window.height()))
        if title not in _VISITORS:
            return
        others = [
            other
            for other in self.docks.values()
            if other is not dock
            and other.isVisible()
            and not other.isFloating()
            and window.dockWidgetArea(other) == _Area.RightDockWidgetArea
        ]
        heights = [other.height() for other in others]
        if layout := window.layout():
            layout.activate()
        height = int(_VISITORS[title] * window.height())
        if window.dockWidgetArea(dock) == _Area.RightDockWidgetArea and dock.height() < height:
            whole = max(sum(heights), 1)
            shrunk = [each * max(whole - height, 1) // whole + 1 for each in heights]
            window.resizeDocks([*others, dock], [*shrunk, height], Qt.Orientation.Vertical)
        if not others and dock.width() < (width := window.width() // 4):
            window.resizeDocks([dock], [width], Qt.Orientation.Horizontal)

    def _above(self, dock: _Dock) -> list[_Dock]:
        """Those over it at the bottom of the window."""
        return [
            each
            for each in self.docks.values()
            if each.isVisible()
            and not (each.isFloating() or dock.isFloating())
            and {*map(self._window.dockWidgetArea, (each, dock))} == {_Area.BottomDockWidgetArea}
            and each.x() >= 0
            and each.geometry().bottom() < dock.y()
        ]

    def _make_room_below(self, dock: _Dock, height: int) -> None:
        window = self._window
        if layout := window.layout():
            layout.activate()
        if (above := self._above(dock)) and dock.height() < height:
            heights = [int(_ABOVE_FOOTER * window.height())] * len(above)
            window.resizeDocks([*above, dock], [*heights, height], Qt.Orientation.Vertical)

    def _give_room_back(self, dock: _Dock) -> None:
        """To the editor. Qt would share it among the dock's neighbours."""
        if above := self._above(dock):
            heights = [each.height() for each in above]
            QTimer.singleShot(
                0, self, partial(self._window.resizeDocks, above, heights, Qt.Orientation.Vertical)
            )

    def remember(self) -> None:
        self._settings.docks[self._settings.layout] = bytes(self._window.saveState().data())

    def reset(self) -> None:
        window, sides = self._window, LAYOUTS[self._settings.layout]
        for dock in self.docks.values():
            dock.setFloating(False)
            window.removeDockWidget(dock)
        wide = any(side.wide for side in sides.values())
        window.setCorner(
            Qt.Corner.BottomLeftCorner, _Area.BottomDockWidgetArea if wide else _Area.LeftDockWidgetArea
        )
        for area, side in sides.items():
            for title in side.panels:
                window.addDockWidget(area, self.docks[title])
                self.docks[title].show()
        self._place_rest(self.docks.keys() - {title for side in sides.values() for title in side.panels})
        if layout := window.layout():
            layout.activate()  # sizes given before the docks have a place are ignored
        for area, (depth, panels, *_) in sides.items():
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
        # restoreState leaves old separators' grips on top of the panels. Qt shows again those that it uses.
        for grip in self._window.findChildren(QWidget, "qt_qmainwindow_extended_splitter"):
            grip.hide()
        state = self._settings.docks.get(self._settings.layout)
        # A state leaves the panels that did not exist when it was saved as they are.
        newer = {title for title in self.docks if title.encode("utf-16-be") not in (state or b"")}
        for title in newer:
            self.docks[title].setFloating(False)
            self._window.removeDockWidget(self.docks[title])
        if state and self._window.restoreState(QByteArray(state)):
            self._place_rest(newer)
        else:
            self.reset()

    def _place_rest(self, titles: Set[str]) -> None:
        """Tabs of this layout show. Other panels are hidden, but have a place to go."""
        window, bottom = self._window, LAYOUTS[self._settings.layout][_Area.BottomDockWidgetArea]
        shown = [*bottom.panels, *bottom.tabs]
        host = next((self.docks[title] for title in reversed(shown) if title not in titles), None)
        for title in dict.fromkeys(title for title in (*shown, *self.docks) if title in titles):
            dock = self.docks[title]
            if (
                host
                and not host.isFloating()
                and title in (*shown, *bottom.extras, *_INSPECTORS, *_TRAFFIC, *_DEBUG)
            ):
                window.tabifyDockWidget(host, dock)
            elif title in _FOOTERS:
                window.addDockWidget(_Area.BottomDockWidgetArea, dock, Qt.Orientation.Vertical)
            else:
                window.addDockWidget(
                    _Area.RightDockWidgetArea if title in _VISITORS else _Area.LeftDockWidgetArea, dock
                )
            dock.setVisible(title in shown)
        if host and titles:
            host.raise_()
