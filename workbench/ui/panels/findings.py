"""The Findings panel lists likely faults, such as repeated work or stuck runs, each with its evidence."""

import time

from PySide6.QtCore import QTimer

from workbench.state.spelling import counted
from workbench.state.traffic.activity import PassRecord
from workbench.state.traffic.findings import Finding
from workbench.state.traffic.messages import Message
from workbench.state.traffic.pools import Page
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, run_column, text_column
from workbench.ui.panels.panel import Panel
from workbench.ui.widgets.basic import button, column, plain_label, strip
from workbench.ui.widgets.table import Column, Table

_REVIEW_MS = 1000
_PANELS = {PassRecord: "Timeline", Page: "Pages", Message: "Messages"}


class FindingsPanel(Panel):
    title = "Findings"
    shows_all_runs = True

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.chosen: Finding | None = None
        columns: list[Column[Finding]] = [
            run_column(hub.theme, lambda each: each.run),
            text_column("Finding", "", lambda each: each.title, 29),
            count_column("Times", "", lambda each: each.count, 4),
            text_column("What was seen", "", lambda each: each.text, 20, grows=True),
        ]
        self.table = Table(hub.theme, self.title, columns)
        self.table.is_marked = lambda each: each is self.chosen
        self.advice = plain_label(wrap=True)
        self.evidence_button = button("Show the evidence", "", self.show_evidence)
        self.set_content(column(self.table, footing := strip(self.advice, self.evidence_button)))
        footing.setStretch(0, 1)
        self.table.picked_row.connect(self._choose)
        self.table.moved_to_row.connect(self._choose)
        self.table.entered_row.connect(lambda _: self.show_evidence())
        self.table.doubleClicked.connect(lambda _: self.show_evidence())
        timer = QTimer(self, interval=_REVIEW_MS)  # runs that are stuck send no events
        timer.timeout.connect(self._review)
        timer.start()
        hub.changed.connect(lambda: self.flagged.emit(len(hub.shown.traffic.findings.found)))

    def refresh(self) -> None:
        found = list(self.hub.shown.traffic.findings.found.values())[::-1]
        self.table.show_rows(found)
        if not found:
            self.show_empty(
                "Nothing so far. Work that is done twice, a short pool, idle pages, lost messages and stuck runs are reported here."
            )
            return
        self.chosen = chosen = self.chosen if self.chosen and self.chosen in found else found[0]
        self.advice.setText(f"{chosen.text} {chosen.advice}")
        self.show_content(counted(len(found), "finding"))

    def show_evidence(self) -> None:
        if chosen := self.chosen:
            self.hub.select_evidence(chosen.run, chosen.evidence)
            self.hub.focus_requested.emit(_PANELS.get(type(chosen.evidence), "Timeline"))

    def _choose(self, finding: Finding) -> None:
        self.chosen = finding
        self.hub.select_evidence(finding.run, finding.evidence)

    def _review(self) -> None:
        traffic = self.hub.session.traffic
        edition = traffic.findings.edition
        traffic.review(time.time())
        if traffic.findings.edition != edition or (self.hub.session.live and traffic.time < time.time() - 1):
            self.hub.touch()  # waits grow on the timeline too
