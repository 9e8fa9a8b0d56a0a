"""The Timeline panel shows batches, passes, guest time, spans and pauses along a time axis."""

from workbench.figures.data import Figure
from workbench.state.spelling import duration
from workbench.state.traffic.holdings import Shortage
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import filter_field
from workbench.ui.panels.panel import Panel
from workbench.ui.panels.timeline.styles import Key
from workbench.ui.panels.timeline.tracks import describe_holders, stretches_of, tracks_of
from workbench.ui.panels.timeline.view import TimelineView
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import button, column, configure, plain_label, strip


class TimelinePanel(Panel):
    title = "Timeline"
    shows_all_runs = True

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.view = TimelineView(hub)
        self.filter = configure(filter_field("Filter runs"), maximumWidth=36 * GAP)
        self.follow_button = button(
            "Follow",
            "Keep the present in view",
            lambda: self.view.follow(self.follow_button.isChecked()),
            True,
        )
        self.fit_button = button(
            "Fit",
            "Show all (F). The wheel or W and S zoom, dragging or A and D pan, Shift and dragging measure",
            self.view.fit,
        )
        controls = strip(Key(hub.theme), self.filter, self.follow_button, self.fit_button)
        self.holders = configure(plain_label(wrap=True), margin=2 * GAP)
        self.set_content(column(self.view, self.holders, controls, grow=self.view))
        controls.setStretch(0, 1)
        self.setFocusProxy(self.view)
        self.filter.textChanged.connect(self.refresh)
        self.view.changed.connect(self.refresh)

    def figure(self) -> Figure | None:
        view = self.view
        low, high = sorted(view.measured or (view.start, view.start + view.span))
        stretches = stretches_of(self.hub.shown, view.tracks, low, high, self.hub.now)
        return [stretches] if stretches.labels and high > low else None

    def refresh(self) -> None:
        session, view = self.hub.shown, self.view
        if not session.runs:
            self.show_empty(
                "Each run gets a track here: when it was queued, when it ran, and what it waited for."
            )
            return
        view.show_tracks(tracks_of(session, view.unfolded, self.filter.text()))
        focus = self.hub.focus
        self.holders.setText(describe_holders(session, focus) if isinstance(focus, Shortage) else "")
        self.holders.setVisible(isinstance(focus, Shortage))
        self.follow_button.setChecked(view.following)
        facts, tracks = [f"{duration(view.span)} across"], session.traffic.scheduling.batches.values()
        if view.measured:
            low, high = sorted(view.measured)
            batches = [track.items[index] for track in tracks for index in track.within(low, high)[0]]
            batches = [each for each in batches if each.end <= high]
            tokens = sum(each.tokens for each in batches)
            facts = [
                f"Measured {duration(high - low)}: {len(batches):,} batches ended, with {tokens:,} tokens"
            ]
        elif view.caret.stop:
            facts += view.caret.description.splitlines()[:1]
        facts += ["the oldest times are no longer kept"] * any(track.forgotten for track in tracks)
        facts += ["only some arrows are drawn"] * view.crowded
        self.show_content(" · ".join(facts))
