"""What every panel has: a title, a line of detail beside it, and a message while it is empty."""

from typing import ClassVar

from PySide6.QtCore import Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QBoxLayout, QStackedWidget, QWidget

from workbench.ui.hub import Hub
from workbench.ui.widgets import ElidedLabel, configure, placeholder


class Panel(QStackedWidget):
    """A thin view of the hub. `refresh` runs after the session or the selection changed, if it is visible."""

    title: ClassVar[str]
    wanted = Signal()  # it has something new to show, and asks to be opened

    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName=self.title)
        self.hub = hub
        self.detail = ElidedLabel("muted")
        self.placeholder = placeholder()
        self.addWidget(self.placeholder)
        hub.changed.connect(self._refresh_if_visible)

    def set_content(self, layout: QBoxLayout) -> None:
        content = configure(QWidget(), objectName="sheet")
        content.setLayout(layout)
        self.addWidget(content)

    def show_content(self, detail: str = "") -> None:
        self.detail.setText(detail)
        self.setCurrentIndex(1)

    def show_empty(self, text: str, detail: str = "") -> None:
        self.detail.setText(detail)
        self.placeholder.setText(text)
        self.setCurrentIndex(0)

    def refresh(self) -> None:
        """Catch up with the hub."""

    def showEvent(self, _: QShowEvent) -> None:
        self.refresh()

    def _refresh_if_visible(self) -> None:
        if self.isVisible():
            self.refresh()
