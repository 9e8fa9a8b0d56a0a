"""The Recordings panel lists the window's recordings, and sets how much disk space they may take."""

import time

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QMessageBox

from workbench.recordings.format import Contents
from workbench.recordings.library import in_budget
from workbench.state.spelling import counted, duration, one_line
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, number_column, text_column
from workbench.ui.panels.panel import Panel
from workbench.ui.services.recordings import Recordings
from workbench.ui.widgets.basic import answer, button, choices, column, plain_label, spinner, strip
from workbench.ui.widgets.table import Column, Table


def _runs(contents: Contents) -> str:
    if contents.request:
        return one_line(" · ".join([*(run.name for run in contents.runs if run.name), contents.request]))
    names = dict.fromkeys(
        run.name or run.program
        for run in sorted(contents.runs, key=lambda run: not run.name)
        if run.name or not run.parent
    )
    return one_line(", ".join(names)) + f" ({len(contents.runs)} runs)" * (len(contents.runs) > 1)


def _state(contents: Contents) -> str:
    summary = contents.level == "summary"
    kept = "pinned" if any(run.pinned for run in contents.runs) else "named" * contents.kept
    return ", ".join(filter(None, [kept, "summary" * summary, "unfinished" * (not contents.whole)]))


def _started(contents: Contents) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(contents.start))


_COLUMNS: list[Column[Contents]] = [
    text_column("Started", "", _started, 19),
    text_column("Runs", "Runs that overlap in time share a recording", _runs, 16, grows=True),
    number_column("Lasts", "", lambda each: each.end - each.start, duration, 8, spare=1),
    count_column("Events", "", lambda each: each.events, 9, spare=3),
    number_column("Size", "", lambda each: each.size / 1e6, "{:,.2f} MB".format, 9, spare=2),
    text_column("Kept", "Named and pinned ones are kept whole", _state, 12),
]


class RecordingsPanel(Panel):
    title = "Recordings"

    def __init__(self, hub: Hub, recordings: Recordings) -> None:
        super().__init__(hub)
        self._recordings = recordings
        self.chosen: Contents | None = None
        self._stale, self._listing = True, False
        self.table = Table(hub.theme, self.title, _COLUMNS)
        self.table.is_marked = lambda each: bool(self.chosen and each.path == self.chosen.path)
        self.open_button = button("Open", "", self._open)
        self.pin_button = button("Pin", "A pinned recording is kept whole", self._pin)
        self.delete_button = button("Delete", "", lambda: hub.spawn(self._delete()))
        self.kind = choices("Which recordings", ("Your runs", "Requests"), self._spoil)
        tip = (
            "Past this, the oldest recordings of your runs become summaries. The window's recordings of "
            "requests get as much again, and the oldest are deleted. Named and pinned ones are spared"
        )
        self.budget = spinner(tip, 0, 1_000_000, hub.settings.recording_budget, step=100, zero="off")
        self.budget.setSuffix(" MB")
        self.budget_button = button("Apply", "", lambda: recordings.set_budget(int(self.budget.value())))
        buttons = self.kind, self.open_button, self.pin_button, self.delete_button
        controls = strip(*buttons, plain_label("Disk budget", "muted"), self.budget, self.budget_button)
        controls.insertStretch(4)
        self.set_content(column(self.table, controls))
        self.table.picked_row.connect(self._choose)
        self.table.entered_row.connect(lambda _: self._open())
        self.table.doubleClicked.connect(lambda _: self._open())
        recordings.shelved.connect(self._spoil)

    def refresh(self) -> None:
        if self._stale and not self._listing:
            self._stale, self._listing = False, True
            self.hub.spawn(self._list())
        rows = self.table.rows
        self.chosen = chosen = next(filter(self.table.is_marked, rows), None)
        for each in (self.open_button, self.pin_button, self.delete_button):
            each.setEnabled(chosen is not None)
        self.pin_button.setText("Unpin" if chosen and any(run.pinned for run in chosen.runs) else "Pin")
        loose, kept = (
            sum(each.size for each in rows if in_budget(each) == flag) / 1e6 for flag in (True, False)
        )
        budget = self.hub.settings.recording_budget
        use = f"{loose:,.1f} of {budget:,} MB" if budget else "recording is off"
        use += f", and {kept:,.1f} MB named, pinned or summaries" * bool(kept)
        if self.kind.currentIndex():
            use = (
                f"{loose + kept:,.1f} MB · the oldest are deleted, unless pinned"
                + " · recording is off" * (not budget)
            )
        self.show_content(f"{counted(len(rows), 'recording')} · {use}")

    def showEvent(self, event: QShowEvent) -> None:
        self._stale = True  # A server may have recorded requests meanwhile.
        super().showEvent(event)

    async def _list(self) -> None:
        try:
            self.table.show_rows(await self._recordings.listing(requests=bool(self.kind.currentIndex())))
        finally:
            self._listing = False
        self.refresh()

    def _spoil(self) -> None:
        self._stale = True
        self.hub.touch()

    def _choose(self, contents: Contents) -> None:
        self.chosen = contents
        self.table.viewport().update()
        self.refresh()

    def _open(self) -> None:
        if self.chosen:
            self.hub.spawn(self._recordings.open(self.chosen.path))

    def _pin(self) -> None:
        if chosen := self.chosen:
            self.hub.spawn(self._recordings.pin(chosen, not any(run.pinned for run in chosen.runs)))

    async def _delete(self) -> None:
        if chosen := self.chosen:
            buttons = QMessageBox.StandardButton.Yes | QMessageBox.StandardButton.Cancel
            title, question = "Delete the recording", "Delete this recording for good?"
            box = QMessageBox(QMessageBox.Icon.Question, title, question, buttons, self)
            if await answer(box) == QMessageBox.StandardButton.Yes:
                await self._recordings.delete(chosen)
