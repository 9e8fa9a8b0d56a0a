"""Puts each panel in a dock, and arranges the docks in named layouts."""

import inspect
from collections.abc import Iterator, Set
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from PySide6.QtCore import QByteArray, QObject, Qt, QTimer, Signal
from PySide6.QtWidgets import QApplication, QLayout, QMainWindow, QTabWidget, QWidget

from workbench.state.session.session import Selection
from workbench.ui.hub import Hub
from workbench.ui.panels import PANELS
from workbench.ui.panels.panel import Panel
from workbench.ui.shell.dock import Dock

_Area = Qt.DockWidgetArea
_LEFT, _RIGHT, _BOTTOM = _Area.LeftDockWidgetArea, _Area.RightDockWidgetArea, _Area.BottomDockWidgetArea


class _Side(NamedTuple):
    """The panels that a layout puts at one edge of the window."""

    depth: float  # The side takes this share of the window.
    panels: dict[str, float]  # Each panel takes its share of the side's length.
    tabs: tuple[str, ...] = ()  # These panels are tabs behind the last of `panels`.
    wide: bool = False  # The bottom side also takes the left corner.
    extras: tuple[str, ...] = ()  # These panels become tabs here when they open, for lack of room elsewhere.


_INSPECTORS = ("Branches", "Why", "Attention", "Lens", "Compare", "Text")
_TRAFFIC = ("Queues", "Pages", "Shared", "Messages", "Metrics", "Findings", "Passes", "Recordings")
_DEBUG = ("Evaluate", "Breakpoints", "Host calls")
_WIDE = ("Results", "Request")
# In every layout, these panels open as tabs at the bottom.
_BOTTOM_TABS = ("Curves", *_INSPECTORS, "Timeline", *_TRAFFIC, *_DEBUG)

LAYOUTS = {
    "Write": {
        _LEFT: _Side(0.15, {"Inferlets": 0.62, "Runs": 0.38}),
        _RIGHT: _Side(0.31, {"Tokens": 0.55, "Distribution": 0.45}),
        _BOTTOM: _Side(0.29, {"Launch": 0.45, "Console": 0.55}, extras=("Plots", "Request")),
    },
    "Inspect": {
        _LEFT: _Side(0.15, {"Runs": 1}),
        _RIGHT: _Side(0.46, {"Tokens": 0.48, "Distribution": 0.52}),
        _BOTTOM: _Side(0.6, {"Curves": 1}, (*_INSPECTORS, "Console"), wide=True, extras=("Plots", *_WIDE)),
    },
    "Traffic": {
        _LEFT: _Side(0.15, {"Runs": 1}),
        _RIGHT: _Side(0.3, {"Tokens": 0.62, "Console": 0.38}),
        _BOTTOM: _Side(0.64, {"Timeline": 1}, _TRAFFIC, wide=True, extras=("Plots", *_WIDE)),
    },
    "Debug": {
        _LEFT: _Side(0.25, {"Variables": 0.52, "Stack": 0.21, "Runs": 0.27}),
        _RIGHT: _Side(0.28, {"Tokens": 0.52, "Intervene": 0.48}),
        _BOTTOM: _Side(
            0.3, {"Console": 1}, (*_DEBUG, "Launch"), extras=("Plots", "Distribution", "Inferlets", *_WIDE)
        ),
    },
    # The chat takes the editor's place.
    "Chat": {
        _LEFT: _Side(0.16, {"Chats": 1}),
        _RIGHT: _Side(0.21, {"Chat settings": 1}),
        _BOTTOM: _Side(0.35, {}, extras=("Tokens", "Distribution", "Console", *_WIDE)),
    },
}

# Where they are not tabs, these panels open below the others on the right, with this share of the height.
_VISITORS = {"Plots": 0.35}
# These panels need width, so they open below the bottom panels, which keep `_ABOVE_FOOTER` of the height.
_FOOTERS, _ABOVE_FOOTER = {"Results": 0.33}, 0.24
# As a tab at the bottom, Request takes at least these shares of the window's width and height.
_REQUEST_WIDTH, _REQUEST_HEIGHT = 0.38, 0.36


def _stored(title: str) -> bytes:
    """Returns a dock's name as a saved arrangement spells it."""
    name = title.encode("utf-16-be")
    return len(name).to_bytes(4) + name


def _settle(widget: QWidget | None) -> None:
    """Lays a widget out now. Qt would do so only when the event loop next runs."""
    if widget and (layout := widget.layout()):
        layout.activate()


class Layouts(QObject):
    """Builds the panels and switches between layouts. Each layout remembers how the user rearranged it."""

    changed = Signal()
    focus_lost = Signal()  # The new arrangement does not show the panel that had the focus.

    def __init__(self, hub: Hub, window: QMainWindow, **services: Any) -> None:
        """A panel gets those of the `services` that its constructor has a parameter for."""
        super().__init__(window)
        self._settings = hub.settings
        self._window = window
        needs = {kind: services.keys() & inspect.signature(kind.__init__).parameters for kind in PANELS}
        self.panels = {kind: kind(hub, **{name: services[name] for name in needs[kind]}) for kind in PANELS}
        self.docks = {panel.title: Dock(panel, window) for panel in self.panels.values()}
        for panel in self.panels.values():
            panel.wanted.connect(partial(self.reveal, panel.title))
        for title, dock in self.docks.items():
            dock.toggleViewAction().triggered.connect(lambda _, title=title: self._make_room(title))
            dock.closing.connect(lambda title=title: self._closed.add(title))
        for title in _FOOTERS:
            self.docks[title].closing.connect(partial(self._give_room_back, self.docks[title]))
        hub.panel_requested.connect(self.reveal)
        hub.panel_offered.connect(self._offer)
        hub.selected.connect(self._follow_selection)
        hub.layout_requested.connect(self.switch)
        window.setDockNestingEnabled(True)
        window.setTabPosition(_Area.AllDockWidgetAreas, QTabWidget.TabPosition.North)
        window.setCorner(Qt.Corner.BottomRightCorner, _RIGHT)
        if self._settings.layout not in LAYOUTS:
            self._settings.layout = next(iter(LAYOUTS))
        self.reset()

    def switch(self, name: str) -> None:
        with self.rearranging():
            self.remember()
            leaving_chat = self._settings.layout == "Chat"
            self._settings.layout = name
            if leaving_chat:
                # The editor must come back first. The chat needs more height, and would squeeze the panels.
                self.changed.emit()
                _settle(self._window.centralWidget())
            self.arrange()
            self.changed.emit()

    @contextmanager
    def rearranging(self) -> Iterator[None]:
        """Keeps the focus in its panel, and the window at its size, while the docks move.

        Qt hides every dock meanwhile. It would also enlarge the window to fit a half-finished arrangement.
        """
        panel, layout = self.focused(), self._window.layout()
        assert layout
        layout.setSizeConstraint(QLayout.SizeConstraint.SetNoConstraint)
        try:
            yield
        finally:
            layout.activate()
            layout.setSizeConstraint(QLayout.SizeConstraint.SetDefaultConstraint)
        if panel and panel.on_screen:
            panel.take_focus()
        elif panel:
            self.focus_lost.emit()

    def show_editor(self) -> None:
        if self._settings.layout == "Chat":
            self.switch("Write")

    def reveal(self, title: str) -> None:
        """Opens a panel where the user last had it, without moving the focus."""
        dock = self.docks[title]
        if dock.isHidden():
            dock.show()
            self._make_room(title)
            self.changed.emit()
        dock.raise_()

    def raise_console(self) -> None:
        """Brings the Console in front of the tabs that share its place, in the layouts that rely on it."""
        console, panel = self.docks["Console"], self.focused()
        if self._settings.layout in ("Write", "Debug") and not console.isHidden():
            console.raise_()
            _settle(self._window)
            if panel and not panel.on_screen:  # Keys must not go to a panel that is now covered.
                self.focus_lost.emit()

    def focus(self, title: str) -> None:
        """Opens a panel and gives the keyboard to its main control, even if the panel is empty."""
        self.reveal(title)
        dock = self.docks[title]
        _settle(self._window)  # A tab that was behind another is on screen only after this.
        dock.panel.refresh_if_on_screen()
        dock.activateWindow()  # A floating panel is a window of its own.
        dock.panel.take_focus()

    def focused(self) -> Panel | None:
        """Returns the panel that has the keyboard's focus, in its content or in its title bar."""
        # While a menu or the palette is open, the window still knows which of its controls had the focus.
        window = QApplication.activeWindow()
        control = window and window.focusWidget()
        docks = self.docks.values()
        return next((dock.panel for dock in docks if control and dock.isAncestorOf(control)), None)

    @property
    def _closed(self) -> set[str]:
        return self._settings.closed_panels.setdefault(self._settings.layout, set())

    def _offer(self, title: str) -> None:
        if not (title in self._closed and self.docks[title].isHidden()):
            self.reveal(title)

    def _follow_selection(self, selection: Selection) -> None:
        """Request has nothing to show of the user's own run, so it must not hide that run's Console."""
        request, console = self.docks["Request"], self.docks["Console"]
        in_front = request.isVisible() and request.geometry().right() >= 0
        own = selection.run and not selection.run.top.request
        if own and in_front and console in self._window.tabifiedDockWidgets(request):
            console.raise_()

    def _make_room(self, title: str) -> None:
        """Enlarges a dock that has just opened. Qt makes a dock as small as it can when it first shows it."""
        window, dock = self._window, self.docks[title]
        dock.raise_()  # It may be a tab behind another.
        if dock.isHidden() or dock.isFloating():
            return
        self._closed.discard(title)
        bottom = LAYOUTS[self._settings.layout][_BOTTOM]
        if not bottom.panels and window.dockWidgetArea(dock) == _BOTTOM:
            height = max(
                dock.height() * bool(window.tabifiedDockWidgets(dock)), bottom.depth * window.height()
            )
            window.resizeDocks([dock], [int(height)], Qt.Orientation.Vertical)
        if title in _FOOTERS:
            self._make_room_below(dock, int(_FOOTERS[title] * window.height()))
        if title == "Request" and window.dockWidgetArea(dock) == _BOTTOM:
            self._enlarge(dock, int(_REQUEST_WIDTH * window.width()), int(_REQUEST_HEIGHT * window.height()))
        if title not in _VISITORS:
            return
        others = [
            other
            for other in self.docks.values()
            if other is not dock
            and other.isVisible()
            and not other.isFloating()
            and window.dockWidgetArea(other) == _RIGHT
        ]
        heights = [other.height() for other in others]
        _settle(window)
        height = int(_VISITORS[title] * window.height())
        if window.dockWidgetArea(dock) == _RIGHT and dock.height() < height:
            whole = max(sum(heights), 1)
            shrunk = [each * max(whole - height, 1) // whole + 1 for each in heights]
            window.resizeDocks([*others, dock], [*shrunk, height], Qt.Orientation.Vertical)
        if not others and dock.width() < (width := window.width() // 4):
            window.resizeDocks([dock], [width], Qt.Orientation.Horizontal)

    def _enlarge(self, dock: Dock, width: int, height: int) -> None:
        """It takes the width from its neighbours in the bottom row, and the height from the editor."""
        window = self._window
        _settle(window)
        beside = [
            each
            for each in self.docks.values()
            if each is not dock
            and each.isVisible()
            and each.x() >= 0
            and each.y() <= dock.y() < each.geometry().bottom()
            and window.dockWidgetArea(each) == _BOTTOM
        ]
        if beside and (lack := width - dock.width()) > 0:
            widths = [each.width() - lack // len(beside) for each in beside]
            window.resizeDocks([*beside, dock], [*widths, width], Qt.Orientation.Horizontal)
        if dock.height() < height:
            window.resizeDocks([dock], [height], Qt.Orientation.Vertical)

    def _above(self, dock: Dock) -> list[Dock]:
        """Returns the docks that lie above this one in the window's bottom area."""
        return [
            each
            for each in self.docks.values()
            if each.isVisible()
            and not (each.isFloating() or dock.isFloating())
            and {*map(self._window.dockWidgetArea, (each, dock))} == {_BOTTOM}
            and each.x() >= 0
            and each.geometry().bottom() < dock.y()
        ]

    def _make_room_below(self, dock: Dock, height: int) -> None:
        window = self._window
        _settle(window)
        if (above := self._above(dock)) and dock.height() < height:
            heights = [int(_ABOVE_FOOTER * window.height())] * len(above)
            window.resizeDocks([*above, dock], [*heights, height], Qt.Orientation.Vertical)

    def _give_room_back(self, dock: Dock) -> None:
        """Gives a closing dock's room to the editor. Qt would share it among the dock's neighbours."""
        if above := self._above(dock):
            heights = [each.height() for each in above]
            keep_heights = partial(self._window.resizeDocks, above, heights, Qt.Orientation.Vertical)
            QTimer.singleShot(0, self, keep_heights)

    def remember(self) -> None:
        self._settings.docks[self._settings.layout] = bytes(self._window.saveState().data())

    def reset(self) -> None:
        window, sides = self._window, LAYOUTS[self._settings.layout]
        for dock in self.docks.values():
            dock.setFloating(False)
            window.removeDockWidget(dock)
        wide = any(side.wide for side in sides.values())
        window.setCorner(Qt.Corner.BottomLeftCorner, _BOTTOM if wide else _LEFT)
        for area, side in sides.items():
            for title in side.panels:
                window.addDockWidget(area, self.docks[title])
                self.docks[title].show()
        self._place_rest(self.docks.keys() - {title for side in sides.values() for title in side.panels})
        _settle(window)  # Qt ignores sizes that are given before the docks have a place.
        for area, (depth, panels, *_) in sides.items():
            docks = [self.docks[title] for title in panels]
            width = Qt.Orientation.Horizontal, window.width()
            height = Qt.Orientation.Vertical, window.height()
            (across, whole), (along, length) = (height, width) if area == _BOTTOM else (width, height)
            window.resizeDocks(docks, [int(share * length) for share in panels.values()], along)
            window.resizeDocks(docks, [int(depth * whole)] * len(docks), across)

    def arrange(self) -> None:
        """Restores the saved arrangement of the current layout. The window must be showing already.

        In a hidden window, Qt leaves floating docks behind the window. It also keeps pointers into the
        restored state, which the next change frees.
        """
        # restoreState leaves old separators' grips on top of the panels. Qt shows again those that it uses.
        for grip in self._window.findChildren(QWidget, "qt_qmainwindow_extended_splitter"):
            grip.hide()
        state = self._settings.docks.get(self._settings.layout, b"")
        if _stored("Text") not in state:  # The first release had the Playground in its place.
            state = state.replace(_stored("Playground"), _stored("Text"))
        # restoreState does not move panels that are newer than the saved state, so they are placed here.
        newer = {title for title in self.docks if _stored(title) not in state}
        for title in newer:
            self.docks[title].setFloating(False)
            self._window.removeDockWidget(self.docks[title])
        if state and self._window.restoreState(QByteArray(state)):
            self._place_rest(newer)
        else:
            self.reset()

    def _place_rest(self, titles: Set[str]) -> None:
        """Gives each of these panels a place. Only those that the layout lists at the bottom are shown."""
        window, bottom = self._window, LAYOUTS[self._settings.layout][_BOTTOM]
        shown = [*bottom.panels, *bottom.tabs]
        host = next((self.docks[title] for title in reversed(shown) if title not in titles), None)
        for title in dict.fromkeys(title for title in (*shown, *self.docks) if title in titles):
            dock = self.docks[title]
            if host and not host.isFloating() and title in (*shown, *bottom.extras, *_BOTTOM_TABS):
                window.tabifyDockWidget(host, dock)
            elif not shown and title in (*bottom.extras, *_BOTTOM_TABS):
                window.addDockWidget(_BOTTOM, host := dock)
            elif title in _FOOTERS:
                window.addDockWidget(_BOTTOM, dock, Qt.Orientation.Vertical)
            else:
                window.addDockWidget(_RIGHT if title in _VISITORS else _LEFT, dock)
            dock.setVisible(title in shown)
        if host and titles:
            host.raise_()
