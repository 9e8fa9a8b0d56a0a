"""The selected run's tokens, context by context, as they stream."""

from PySide6.QtGui import QLinearGradient, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.panels.tokens.view import TokenView
from workbench.ui.theme import GAP, Theme
from workbench.ui.widgets import ElidedLabel, column, configure, plain_label, row


class _Scale(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        configure(self, accessibleName="Colour scale from unlikely to certain")
        self._theme = theme
        self.setFixedSize(16 * GAP, 2 * GAP)

    def paintEvent(self, _: QPaintEvent) -> None:
        gradient = QLinearGradient(0, 0, self.width(), 0)
        for stop in (0, 0.5, 1):
            gradient.setColorAt(stop, self._theme.probability_colour(stop))
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), gradient)


class TokensPanel(Panel):
    title = "Tokens"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.view = TokenView(hub)
        key = ElidedLabel("muted")
        key.setText("  Grey: given · struck: removed")
        key.setToolTip("Grey tokens were given, struck ones removed, and pale ones are hidden from attention")
        legend = row(
            plain_label("Probability 0", "muted"),
            _Scale(hub.theme),
            plain_label("1", "muted"),
            key,
            margin=2,
            spacing=1,
        )
        legend.setStretch(3, 1)
        self.set_content(column(self.view, legend))

    def refresh(self) -> None:
        run = self.hub.selection.run
        self.view.refresh()
        if run is None:
            self.show_empty("A run's tokens stream in here, coloured by how likely the model found them.")
        elif not any(branch.tokens for branch in run.branches):
            self.show_empty(
                "No tokens yet." if run.live else "This run had no tokens.", f"#{run.number} {run.program}"
            )
        else:
            self.show_content(f"#{run.number} {run.program} · {run.generated:,} generated")
