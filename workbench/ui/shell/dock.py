"""The frame around a panel. Its title bar holds the panel's tools, and shows whether the panel has the focus."""

from functools import partial

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QCloseEvent, QKeyEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QDockWidget, QMainWindow, QWidget

from workbench.ui.panels.panel import Panel
from workbench.ui.style.theme import GAP, ink
from workbench.ui.widgets.basic import IconButton, configure, plain_label, row
from workbench.ui.widgets.focus import step_focus, tab_stops


class Dock(QDockWidget):
    closing = Signal()
    escaped = Signal()  # The user has pressed Esc, and no control in the panel had a use for it.

    def __init__(self, panel: Panel, window: QMainWindow) -> None:
        super().__init__(panel.title, window)
        configure(self, objectName=panel.title)
        self.panel = panel
        self.marked = False
        hide = IconButton(panel.hub.theme, "close", f"Hide {panel.title}", self.close)
        self._bar = bar = QWidget()
        self.heading = plain_label(panel.title, "heading")
        bar.setLayout(layout := row(self.heading, panel.detail, *panel.title_tools, hide, grow=panel.detail))
        layout.setContentsMargins(2 * GAP, GAP, GAP, GAP)
        self.setTitleBarWidget(bar)
        self.setWidget(panel)
        panel.flagged.connect(lambda count: self.setWindowTitle(panel.title + f" ({count})" * bool(count)))
        self.setAttribute(Qt.WidgetAttribute.WA_ShowWithoutActivating)
        self.visibilityChanged.connect(
            lambda shown: shown and QTimer.singleShot(0, self, partial(self._appear, panel))
        )
        self.topLevelChanged.connect(lambda _: QTimer.singleShot(0, self, partial(self._appear, panel)))

    def mark(self, focused: bool) -> None:
        if focused != self.marked:
            self.marked = focused
            self.update(self._bar.geometry())

    def _appear(self, panel: Panel) -> None:
        window = self.parentWidget()
        siblings = window.tabifiedDockWidgets(self) if isinstance(window, QMainWindow) else []
        tabbed = any(each.isVisible() for each in siblings)
        self.heading.setVisible(self.isFloating() or not tabbed)  # A tab already shows the title.
        panel.refresh_if_on_screen()

    def focusNextPrevChild(self, forward: bool) -> bool:
        """Keeps Tab inside the panel. Qt would go on to panels that are hidden behind other tabs."""
        stops = [*tab_stops(self.panel), *tab_stops(self._bar)] if self.isVisible() else []
        return step_focus(stops, forward) or super().focusNextPrevChild(forward)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape:
            self.escaped.emit()
        else:
            super().keyPressEvent(event)

    def closeEvent(self, event: QCloseEvent) -> None:
        self.closing.emit()
        super().closeEvent(event)

    def paintEvent(self, _: QPaintEvent) -> None:
        colours, bar = self.panel.hub.theme.colours, self._bar.geometry()
        with QPainter(self) as painter:
            if self.marked:
                painter.fillRect(bar, ink(colours.accent, 0.16))
                painter.fillRect(bar.adjusted(0, bar.height() - 2, 0, 0), ink(colours.accent))
            if self.isFloating():  # Qt draws no frame around a dock that has a custom title bar.
                painter.setPen(ink(colours.muted))
                painter.drawRect(self.rect().adjusted(0, 0, -1, -1))
