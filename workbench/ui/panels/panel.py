"""What every panel has: a title, a line of detail beside it, and a message while it is empty."""

from functools import partial
from typing import Any, ClassVar

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QBoxLayout, QPushButton, QStackedWidget, QWidget

from workbench.ui.hub import Action, Hub
from workbench.ui.services.inquiry import Inquiry
from workbench.ui.widgets.basic import ElidedLabel, IconButton, column, configure, no_mnemonic, placeholder
from workbench.ui.widgets.pictures import save_picture

_MOST_DEMANDED = QSize(440, 110)
# The panels that show what a summary leaves out.
_IN_DETAIL = {
    *("Tokens", "Distribution", "Curves", "Branches", "Attention", "Lens", "Compare"),
    *("Timeline", "Queues", "Passes", "Host calls"),
}


class Panel(QStackedWidget):
    """A thin view of the hub. `refresh` runs after the session or the selection changed, if it is visible."""

    title: ClassVar[str]
    wanted = Signal()  # it has something new to show, and asks to be opened
    flagged = Signal(int)  # how many things on it deserve a look, for its tab to show

    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName=self.title)
        self.hub = hub
        self.detail = ElidedLabel("muted")
        self.placeholder = placeholder()
        self.offer = QPushButton()
        self.offer.clicked.connect(lambda: self._action and self._action[1]())
        self._action: Action | None = None
        self.tools: list[QWidget] = []  # for its title bar; they show with its content
        layout = column(self.placeholder, self.offer)
        layout.setAlignment(self.offer, Qt.AlignmentFlag.AlignHCenter)
        layout.insertStretch(0)
        layout.addStretch()
        self.set_content(layout)
        hub.changed.connect(self.refresh_if_on_screen)

    def set_content(self, layout: QBoxLayout) -> None:
        content = configure(QWidget(), objectName="sheet")
        content.setLayout(layout)
        self.addWidget(content)

    def add_picture_tool(self) -> None:
        self.tools.append(
            IconButton(self.hub.theme, "image-outline", "Save as PNG or SVG…", self.save_picture)
        )

    @property
    def has_picture(self) -> bool:
        return type(self).pictured is not Panel.pictured

    def pictured(self) -> QWidget | None:
        """What there is to save as a picture."""
        return None

    def save_picture(self) -> None:
        if self.on_screen and self.currentIndex() and (widget := self.pictured()):
            self.hub.spawn(save_picture(self.hub, widget, self.title.lower()))
        else:
            self.hub.complain("file", f"The {self.title} panel is showing nothing to save.")

    def show_content(self, detail: str = "") -> None:
        self._show(1, detail)

    def show_empty(self, text: str, detail: str = "", action: Action | None = None) -> None:
        self.placeholder.setText(text)
        self._action = action
        self.offer.setText(no_mnemonic(action[0]) if action else "")
        self.offer.setVisible(action is not None)
        self._show(0, detail)

    def show_wait(self, inquiry: Inquiry[Any]) -> None:
        """For one without an answer."""
        if inquiry.problem:
            self.show_empty(str(inquiry.problem), action=inquiry.problem.action)
        elif inquiry.just_asked and self.currentIndex():
            self.detail.setText("computing…")
        else:
            self.show_empty("Running the pass again…")

    def _show(self, page: int, detail: str) -> None:
        self.detail.setText(detail)
        self.setCurrentIndex(page)
        for tool in self.tools:
            tool.setVisible(bool(page))

    def refresh(self) -> None:
        """Catch up with the hub."""

    @property
    def on_screen(self) -> bool:
        """Qt keeps a dock whose tab is behind another visible, and moves it out of the window."""
        dock = self.parentWidget()
        return self.isVisible() and (not dock or dock.isWindow() or dock.geometry().right() >= 0)

    def minimumSizeHint(self) -> QSize:
        """Qt would keep room for all that a panel can show, at its neighbours' cost."""
        return super().minimumSizeHint().boundedTo(_MOST_DEMANDED)

    def showEvent(self, _: QShowEvent) -> None:
        self.refresh_if_on_screen()

    def refresh_if_on_screen(self) -> None:
        if not self.on_screen:
            return
        if (run := self.hub.selection.run) and self.title in _IN_DETAIL and run.summary:
            self.show_empty(
                f"Only a summary of #{run.number} is kept: its rows, output and plots, but no tokens or passes.",
                action=("Run again in full", partial(self.hub.repeat_requested.emit, run, False)),
            )
        else:
            self.refresh()
