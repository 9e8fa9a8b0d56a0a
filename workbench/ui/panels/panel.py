"""Defines the base class of all panels: a title, a line of detail, and a message for when it is empty."""

import math
from functools import partial
from typing import Any, ClassVar

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QBoxLayout, QPushButton, QStackedWidget, QWidget

from workbench.figures.data import Figure
from workbench.ui.hub import Action, Hub
from workbench.ui.services.pending_query import Inquiry
from workbench.ui.widgets.basic import (
    ElidedLabel,
    IconButton,
    answer,
    column,
    configure,
    no_mnemonic,
    placeholder,
)
from workbench.ui.widgets.figure_dialog import FigureDialog
from workbench.ui.widgets.focus import holds_focus, is_usable, tab_stops

_MOST_DEMANDED = QSize(440, 110)
_STALE_RUNS = 32  # A hidden panel keeps at most so many runs in memory that have left the list.
# These panels show tokens or passes, which a run that is kept as a summary does not have.
_IN_DETAIL = {
    *("Tokens", "Distribution", "Curves", "Branches", "Attention", "Lens", "Compare"),
    *("Timeline", "Queues", "Passes", "Host calls"),
}


class Panel(QStackedWidget):
    """A view of the hub. `refresh` runs after the session or selection changes, if the panel is on screen.

    A panel names its main control with `setFocusProxy`. Otherwise that is the first control that Tab reaches.
    """

    title: ClassVar[str]
    shows_all_runs: ClassVar[bool] = False  # Such a panel is refreshed now and then while it is hidden too.
    wanted = Signal()  # The panel has something new to show, and asks to be opened.
    flagged = Signal(int)  # This many items deserve a look. The panel's tab shows the number.

    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName=self.title)
        self.hub = hub
        self.detail = ElidedLabel("muted")
        self.placeholder = placeholder()
        self.placeholder.setFocusPolicy(Qt.FocusPolicy.StrongFocus)  # An empty panel can hold the focus too.
        self.offer = QPushButton()
        self.offer.clicked.connect(lambda: self._action and self._action[1]())
        self._action: Action | None = None
        self._dropped = math.inf  # So many runs had left the list at the last refresh, if there was one.
        self.tools: list[QWidget] = []  # These sit in the title bar, and hide while the panel is empty.
        self._figure_tools: list[QWidget] = []
        if self.has_figure:
            self._figure_tools.append(
                IconButton(hub.theme, "image-outline", "Export a figure…", self.export_figure)
            )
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

    def take_focus(self) -> None:
        """Focuses the main control. An empty panel focuses its button, or else its message."""
        page = self.currentWidget() or self
        main = self.focusProxy() if self.currentIndex() else self.offer
        control = main if main and is_usable(main, self) else next(tab_stops(page), page)
        control.setFocus(Qt.FocusReason.ShortcutFocusReason)

    @property
    def title_tools(self) -> list[QWidget]:
        return [*self.tools, *self._figure_tools]

    @property
    def has_figure(self) -> bool:
        return type(self).figure is not Panel.figure

    def figure(self) -> Figure | None:
        """Describes what the panel shows, or returns None if there is nothing to draw.

        A panel that overrides this gets a button and a command that export the figure. It is called only while
        the panel shows its content. The figure is drawn later, on another thread, so its data must not change.
        """
        return None

    def export_figure(self) -> None:
        if not self.on_screen:
            self.hub.panel_requested.emit(self.title)
        self.refresh_if_on_screen()
        if self.on_screen and self.currentIndex() and (figure := self.figure()):
            self.hub.spawn(answer(FigureDialog(self.hub, self.window(), figure, self.title.lower())))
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
        """Shows why an inquiry has no answer: it has failed, or it is still being computed."""
        if inquiry.problem:
            self.show_empty(str(inquiry.problem), action=inquiry.problem.action)
        elif inquiry.just_asked and self.currentIndex():
            self.detail.setText("computing…")
        else:
            self.show_empty("Running the pass again…")

    def _show(self, page: int, detail: str) -> None:
        self.detail.setText(detail)
        keep_focus = page != self.currentIndex() and holds_focus(self)
        self.setCurrentIndex(page)
        if keep_focus:
            self.take_focus()
        for tool in self.title_tools:
            tool.setVisible(bool(page))

    def refresh(self) -> None:
        """Updates the panel from the hub's session and selection."""

    @property
    def on_screen(self) -> bool:
        """Whether the user sees the panel. Qt calls a dock behind another tab visible, but moves it away."""
        dock = self.parentWidget()
        return self.isVisible() and (not dock or dock.isWindow() or dock.geometry().right() >= 0)

    def minimumSizeHint(self) -> QSize:
        """Caps the minimum size, or Qt would take room from the neighbours for all that a panel can show."""
        return super().minimumSizeHint().boundedTo(_MOST_DEMANDED)

    def showEvent(self, _: QShowEvent) -> None:
        self.refresh_if_on_screen()

    def refresh_if_on_screen(self) -> None:
        dropped = self.hub.session.dropped
        is_stale = self.shows_all_runs and dropped >= self._dropped + _STALE_RUNS
        if not (self.on_screen or is_stale):
            return
        self._dropped = dropped
        if (run := self.hub.selection.run) and self.title in _IN_DETAIL and run.summary:
            self.show_empty(
                f"Only a summary of #{run.number} is kept: its rows, output and plots, but no tokens or passes.",
                action=("Run again in full", partial(self.hub.repeat_requested.emit, run, False)),
            )
        else:
            self.refresh()
