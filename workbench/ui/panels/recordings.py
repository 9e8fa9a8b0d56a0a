"""The Recordings panel lists the window's recordings, and sets how much disk space they may take."""

import itertools
import time
from pathlib import Path

from PySide6.QtCore import QItemSelection, QItemSelectionModel
from PySide6.QtGui import QShowEvent

from workbench.recordings.format import Contents
from workbench.recordings.library import in_budget, served_folder
from workbench.state.spelling import counted, duration, one_line
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, number_column, text_column
from workbench.ui.panels.controls import filter_field
from workbench.ui.panels.panel import Panel
from workbench.ui.services.recordings import Recordings
from workbench.ui.widgets.basic import button, choices, column, confirm, plain_label, spinner, strip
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


def _recorder(contents: Contents) -> str:
    return "serve" if contents.path.parent == served_folder() else "window"


def _started(contents: Contents) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(contents.start))


_COLUMNS: list[Column[Contents]] = [
    text_column("Started", "", _started, 19),
    text_column("Runs", "Runs that overlap in time share a recording", _runs, 24, grows=True),
    text_column("By", "A window or `serve --record` has recorded it. Each keeps its own copy", _recorder, 6),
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
        self._listed: list[Contents] = []
        self._chosen: set[Path] = set()  # The table selects by place, and new recordings move the rows.
        self._arranging = False
        self._stale, self._listing = True, False
        self.table = Table(hub.theme, self.title, _COLUMNS)
        self.table.is_marked = lambda each: each.path in self._chosen
        self.table.describe = lambda each: f"{_runs(each)}\n{each.path}"
        self.table.setSelectionMode(Table.SelectionMode.ExtendedSelection)
        self.filter = filter_field("Filter", "Filter the recordings")
        self.open_button = button("Open", "", self._open)
        self.pin_button = button("Pin", "A pinned recording is kept whole", self._pin)
        self.delete_button = button("Delete", "", lambda: hub.spawn(self._delete()))
        self.kind = choices("Which recordings", ("Your runs", "Requests"), self._spoil)
        tip = (
            "Past this, the oldest recordings of your runs become summaries. The window's recordings of "
            "requests get as much again, and the oldest are deleted. Named and pinned ones are spared"
        )
        self.budget = spinner(tip, 0, 1_000_000, hub.settings.recording_budget, step=100, zero="off")
        self.budget.setAccessibleName("Disk budget")
        self.budget.setSuffix(" MB")
        self.budget_button = button("Apply", "", lambda: recordings.set_budget(int(self.budget.value())))
        buttons = self.open_button, self.pin_button, self.delete_button
        controls = strip(*buttons, plain_label("Disk budget", "muted"), self.budget, self.budget_button)
        controls.insertStretch(3)
        self.set_content(column(strip(self.kind, self.filter), self.table, controls))
        self.setFocusProxy(self.table)
        self.filter.textChanged.connect(self._arrange)
        self.table.horizontalHeader().sortIndicatorChanged.connect(self._arrange)
        self.table.selectionModel().selectionChanged.connect(self._choose)
        self.table.entered_row.connect(lambda _: self._open())
        self.table.doubleClicked.connect(lambda _: self._open())
        recordings.shelved.connect(self._spoil)

    @property
    def chosen(self) -> Contents | None:
        """The selected recording, if there is just one."""
        return next(filter(self.table.is_marked, self.table.rows), None) if len(self._chosen) == 1 else None

    def refresh(self) -> None:
        if self._stale and not self._listing:
            self._stale, self._listing = False, True
            self.hub.spawn(self._list())
        rows, chosen = self.table.rows, self.chosen
        for each in (self.open_button, self.pin_button):
            each.setEnabled(chosen is not None)
        self.delete_button.setEnabled(bool(self._chosen))
        self.pin_button.setText("Unpin" if chosen and any(run.pinned for run in chosen.runs) else "Pin")
        loose, kept = (
            sum(each.size for each in self._listed if in_budget(each) == flag) / 1e6 for flag in (True, False)
        )
        budget = self.hub.settings.recording_budget
        use = f"{loose:,.1f} of {budget:,} MB" if budget else "recording is off"
        use += f", and {kept:,.1f} MB named, pinned or summaries" * bool(kept)
        if self.kind.currentIndex():
            use = (
                f"{loose + kept:,.1f} MB · the oldest are deleted, unless pinned"
                + " · recording is off" * (not budget)
            )
        some = f"{len(rows):,} of " * (len(rows) < len(self._listed))
        self.show_content(f"{some}{counted(len(self._listed), 'recording')} · {use}")

    def showEvent(self, event: QShowEvent) -> None:
        self._stale = True  # A server may have recorded requests meanwhile.
        super().showEvent(event)

    async def _list(self) -> None:
        try:
            self._listed = await self._recordings.listing(requests=bool(self.kind.currentIndex()))
        finally:
            self._listing = False
        self._arrange()

    def _arrange(self) -> None:
        """Shows the recordings that have all the filter's words. Only those stay selected."""
        table, words, self._arranging = self.table, self.filter.text().casefold().split(), True
        texts = (
            (each, f"{_started(each)} {_runs(each)} {_recorder(each)} {_state(each)}")
            for each in self._listed
        )
        rows = [each for each, text in texts if all(word in text.casefold() for word in words)]
        table.leave_out(*["By"] * (not self.kind.currentIndex()), *["Kept"] * (not any(map(_state, rows))))
        table.show_rows(rows)
        self._chosen &= {each.path for each in rows}
        selection, model, flag = QItemSelection(), table.model(), QItemSelectionModel.SelectionFlag
        for _, group in itertools.groupby(enumerate(table.rows), lambda pair: table.is_marked(pair[1])):
            if table.is_marked((stretch := list(group))[0][1]):
                selection.select(model.index(stretch[0][0], 0), model.index(stretch[-1][0], 0))
        table.selectionModel().select(selection, flag.ClearAndSelect | flag.Rows)
        self._arranging = False
        self.refresh()

    def _spoil(self) -> None:
        self._stale = True
        self.hub.touch()

    def _choose(self) -> None:
        if self._arranging:
            return
        self._chosen = {self.table.rows[each.row()].path for each in self.table.selectedIndexes()}
        self.table.viewport().update()
        self.refresh()

    def _open(self) -> None:
        if self.chosen:
            self.hub.spawn(self._recordings.open(self.chosen.path))

    def _pin(self) -> None:
        if chosen := self.chosen:
            self.hub.spawn(self._recordings.pin(chosen, not any(run.pinned for run in chosen.runs)))

    async def _delete(self) -> None:
        chosen = list(filter(self.table.is_marked, self.table.rows))
        question = f"Delete {'this recording' if len(chosen) == 1 else f'these {len(chosen):,} recordings'} for good?"
        if len(chosen) > 1 and (kept := sum(each.kept for each in chosen)):
            question += f" That includes {kept:,} that you have named or pinned."
        if chosen and await confirm(self, "Delete recordings", question, "Delete"):
            await self._recordings.delete({each.path for each in chosen})
