"""Moves the keyboard's focus among the parts of the window, and does by keys what otherwise needs a mouse."""

from collections.abc import Callable

import shiboken6
from PySide6.QtCore import QObject, QPoint, Qt, Signal
from PySide6.QtWidgets import QApplication, QDockWidget, QMenuBar, QWidget

from workbench.ui.shell.dock import Dock
from workbench.ui.shell.parts import WindowParts
from workbench.ui.text.view import TokenView
from workbench.ui.widgets.basic import single_shot
from workbench.ui.widgets.focus import cursor_point, holds_focus, step_focus, tab_stops

_Area = Qt.DockWidgetArea
_CLOCKWISE = _Area.RightDockWidgetArea, _Area.BottomDockWidgetArea, _Area.LeftDockWidgetArea
_RESIZE_STEP = 0.08  # One key press changes a panel's size by this share of the window.


class Navigation(QObject):
    moved = Signal()  # The focus is on another control.

    def __init__(self, window: WindowParts) -> None:
        super().__init__(window)
        self._window, self._layouts = window, window.layouts
        self._last: Dock | None = None  # This dock had the focus last, unless the user has since left it.
        self._rescue = single_shot(window, 0, self._keep_focus_in_sight)
        for dock in self._layouts.docks.values():
            dock.escaped.connect(self.to_centre)
            dock.visibilityChanged.connect(self._note_change)
        self._layouts.focus_lost.connect(self.to_centre)
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        application.focusChanged.connect(self._follow_focus)

    def to_centre(self) -> None:
        """Focuses the editor, or the chat that has taken its place."""
        window = self._window
        window.activateWindow()
        self._last = None
        if centre := window.chat if window.chatting else window.editors.current:
            centre.setFocus(Qt.FocusReason.ShortcutFocusReason)

    def step(self, forward: bool) -> None:
        """Focuses the next part that is on screen: the editor, then the panels, and then the bars."""
        window = self._window
        docks = [dock for dock in self._layouts.docks.values() if dock.panel.on_screen]
        bars = window.banners, window.strips, window.time_bar, window.statusBar()
        centre = window.chat if window.chatting else window.editors
        parts: list[QWidget] = [centre] if window.chatting or window.editors.current else []
        parts += sorted(docks, key=self._place)
        parts += [bar for bar in bars if bar.isVisible() and any(tab_stops(bar))]
        if not parts:
            return
        here = next((index for index, part in enumerate(parts) if holds_focus(part)), -1 if forward else 0)
        part = parts[(here + (1 if forward else -1)) % len(parts)]
        if isinstance(part, Dock):
            self._layouts.focus(part.panel.title)
        elif part is centre:
            self.to_centre()
        else:
            window.activateWindow()
            step_focus(list(tab_stops(part)), forward=True)

    def close_panel(self) -> None:
        if dock := self._dock:
            self.to_centre()
            dock.close()

    def float_or_dock_panel(self) -> None:
        if dock := self._dock:
            dock.setFloating(not dock.isFloating())
            self._layouts.focus(dock.panel.title)

    def resize_panel(self, steps: int) -> None:
        """Makes the focused panel larger, or smaller for negative `steps`."""
        if not (dock := self._dock):
            return
        window = self._window
        size = dock.size() + window.size() * (steps * _RESIZE_STEP)
        if dock.isFloating():
            dock.resize(size)
        else:
            window.resizeDocks([dock], [max(size.width(), 1)], Qt.Orientation.Horizontal)
            window.resizeDocks([dock], [max(size.height(), 1)], Qt.Orientation.Vertical)

    def at_cursor(self, act: Callable[[QWidget, QPoint], None]) -> None:
        """Calls `act` with the focused control and the place of its cursor."""
        if not (control := QApplication.focusWidget()):
            return
        token = self._window.hub.selection.token
        if isinstance(control, TokenView) and token and control.place:
            act(control, control.rect_of(token).center())
        else:
            act(control, cursor_point(control))

    @property
    def _dock(self) -> Dock | None:
        panel = self._layouts.focused()
        return self._layouts.docks[panel.title] if panel else None

    def _place(self, dock: QDockWidget) -> tuple[int, int, int]:
        area = self._window.dockWidgetArea(dock)
        side = _CLOCKWISE.index(area) if area in _CLOCKWISE and not dock.isFloating() else len(_CLOCKWISE)
        return side, dock.y(), dock.x()

    def _follow_focus(self, _: QWidget | None, control: QWidget | None) -> None:
        if not shiboken6.isValid(self._window):
            return  # A floating panel loses the focus while the window is being deleted.
        if isinstance(control, QMenuBar):
            return  # The menu bar borrows the focus, and gives it back before a command runs.
        focused = self._dock
        for dock in self._layouts.docks.values():
            dock.mark(dock is focused)
        # When a panel closes, Qt passes the focus to any control, even one behind another tab.
        if control and (not self._last or self._last.panel.on_screen):
            self._last = focused
        self._note_change()
        self.moved.emit()

    def _note_change(self) -> None:
        self._rescue.start()

    def _keep_focus_in_sight(self) -> None:
        """Takes the focus out of a panel that has closed or gone behind a tab, since keys would act unseen."""
        last, window = self._last, self._window
        if not last or last.panel.on_screen or not window.isActiveWindow():
            return
        self._last = self._dock
        if not last.isHidden() and self._last is not last:
            return  # A command has put the focus somewhere else.
        if self._last and self._last.panel.on_screen:
            return
        siblings = [] if last.isHidden() else window.tabifiedDockWidgets(last)
        if front := next(
            (each for each in siblings if isinstance(each, Dock) and each.panel.on_screen), None
        ):
            self._last = front
            front.panel.take_focus()
        else:
            self.to_centre()
