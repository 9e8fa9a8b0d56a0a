"""Keeps the editor large enough to work in when the window is small."""

from collections.abc import Collection

from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtWidgets import QApplication, QMainWindow, QWidget

from workbench.ui.shell.dock import Dock
from workbench.ui.widgets.basic import single_shot

_Area = Qt.DockWidgetArea
# The editor keeps this many characters and lines of the window's font, but no more than these shares of it.
_CHARACTERS, _WIDTH_SHARE = 60, 0.36
_LINES, _HEIGHT_SHARE = 14, 0.3


class EditorRoom(QObject):
    """Takes room back from the panels. Qt takes it from the editor alone when the window shrinks or a banner opens.

    A minimum size would do the same, but it could make the window larger than the screen.
    """

    def __init__(self, window: QMainWindow, editor: QWidget, docks: Collection[Dock]) -> None:
        super().__init__(window)
        self._window, self._editor, self._docks = window, editor, docks
        self._soon = single_shot(window, 0, self._take_room)
        editor.installEventFilter(self)

    def eventFilter(self, _: QObject, event: QEvent) -> bool:
        # A user who drags a separator may make the editor as small as they like.
        if event.type() == QEvent.Type.Resize and not QApplication.mouseButtons():
            self._soon.start()
        return False

    def _take_room(self) -> None:
        window, editor, metrics = self._window, self._editor, self._window.fontMetrics()
        if not editor.isVisible():
            return
        width = min(_CHARACTERS * metrics.averageCharWidth(), int(_WIDTH_SHARE * window.width()))
        height = min(_LINES * metrics.height(), int(_HEIGHT_SHARE * window.height()))
        if editor.width() < width and (
            beside := self._in(_Area.LeftDockWidgetArea, _Area.RightDockWidgetArea)
        ):
            kept = 1 - (width - editor.width()) / max(window.width() - editor.width(), 1)
            widths = [int(kept * dock.width()) for dock in beside]
            window.resizeDocks(beside, widths, Qt.Orientation.Horizontal)
        if editor.height() < height and (below := self._in(_Area.BottomDockWidgetArea)):
            depth = max(dock.geometry().bottom() for dock in below) - min(dock.y() for dock in below)
            kept = 1 - (height - editor.height()) / max(depth, 1)
            heights = [max(int(kept * dock.height()), 1) for dock in below]
            window.resizeDocks(below, heights, Qt.Orientation.Vertical)

    def _in(self, *areas: Qt.DockWidgetArea) -> list[Dock]:
        return [
            dock
            for dock in self._docks
            if dock.panel.on_screen and not dock.isFloating() and self._window.dockWidgetArea(dock) in areas
        ]
