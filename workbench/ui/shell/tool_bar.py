"""The tool bar, which becomes more compact in a narrow window, and the buttons that switch the layout."""

from collections.abc import Mapping

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QAction, QResizeEvent
from PySide6.QtWidgets import QMainWindow, QSizePolicy, QToolBar, QToolButton, QWidget

from workbench.ui.shell.debug_menu import DebugMenu
from workbench.ui.shell.layouts import LAYOUTS
from workbench.ui.shell.model_picker import ModelPicker
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import configure, row

_Style = Qt.ToolButtonStyle


class ToolBar(QToolBar):
    def __init__(
        self, window: QMainWindow, actions: Mapping[str, QAction], picker: ModelPicker, debug: DebugMenu
    ) -> None:
        super().__init__("Main", window)
        configure(self, objectName="Main", movable=False, iconSize=QSize(16, 16))
        self.toggleViewAction().setVisible(False)
        self.setToolButtonStyle(_Style.ToolButtonTextBesideIcon)
        self._picker = picker
        self._full_width = 0  # The bar needs this width when it is not compact.
        self._compact = False
        self.addWidget(picker)
        self.run_button, *self._worded = (
            self._add_button(actions[name]) for name in ("Run: Run", "Debug: Debug", "Run: Stop")
        )
        self.run_button.setObjectName("primary")
        debug.fill(self)
        switches = [actions[f"View: {name} layout"] for name in LAYOUTS]
        for action in (*self.actions(), *switches):
            keys = action.shortcut().toString()
            action.setToolTip(action.text() + f" ({keys})" * bool(keys))
        self.layout_buttons = [self._switch(action) for action in switches]
        group = QWidget()
        group.setLayout(layout := row(*self.layout_buttons, spacing=0))
        layout.setContentsMargins(0, 0, GAP, 0)
        if window.menuBar().isNativeMenuBar():  # The desktop draws the menus, so they have no corner to use.
            layout.insertStretch(0)
            group.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
            self.addWidget(group)
        else:
            window.menuBar().setCornerWidget(group)
        self._group = group  # PySide would delete a corner widget that Python does not refer to.
        window.addToolBar(self)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if not self._compact:
            self._full_width = self.sizeHint().width()
        if self._compact != (compact := self.width() < self._full_width):
            self._compact = compact
            self._picker.set_narrow(compact)
            for each in self._worded:
                each.setToolButtonStyle(_Style.ToolButtonIconOnly if compact else self.toolButtonStyle())

    def _add_button(self, action: QAction) -> QToolButton:
        self.addAction(action)
        button = self.widgetForAction(action)
        assert isinstance(button, QToolButton)
        return button

    @staticmethod
    def _switch(action: QAction) -> QToolButton:
        button = configure(QToolButton(), objectName="layout", accessibleName=action.text())
        button.setDefaultAction(action)
        button.setToolButtonStyle(_Style.ToolButtonTextBesideIcon)
        button.setIconSize(QSize(14, 14))
        return button
