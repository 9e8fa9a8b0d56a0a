"""The Results panel shows the rows that the selected run, or its whole sweep, has logged."""

import asyncio
import weakref
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QMenu, QSplitter

from engine.protocol.errors import EngineError
from workbench import tables
from workbench.figures.data import Figure
from workbench.state.analysis.results_table import Line, Sheet, View
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted, one_line
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import filter_field
from workbench.ui.panels.panel import Panel
from workbench.ui.panels.results.table import SheetTable
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import (
    ElidedLabel,
    IconButton,
    button,
    choices,
    column,
    configure,
    confirm,
    no_mnemonic,
    plain_tooltip,
    single_shot,
    strip,
)
from workbench.ui.widgets.files import choose_target

if TYPE_CHECKING:
    from workbench.ui.panels.results.plot import SheetPlot

_TYPING_PAUSE_MS = 150
_INCOMPLETE = "Some rows are missing here: they went to the client that launched the run. "


def _subject(run: RunState) -> RunState:
    """It stands for the whole table, whichever of its rows is selected."""
    return run.explored.top


class ResultsPanel(Panel):
    title = "Results"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.sheet = Sheet()
        self._groups: tuple[str, ...] = ()
        self._shown = -1
        self._announced: weakref.WeakSet[RunState] = weakref.WeakSet()
        self.table = SheetTable(self.sheet)
        self.filter = filter_field("Filter: a word, or score>0.5", "Filter the rows")
        self._typing = single_shot(self, _TYPING_PAUSE_MS, self.refresh)
        self.filter.textChanged.connect(lambda: self._typing.start())
        self.scope = choices("Whose rows", ("Whole sweep", "This run"), self.refresh)
        self.means = button(
            "Means by setting",
            "Group by the swept values, over all rows of a table",
            self._group_by_setting,
            True,
        )
        self.group_menu = QMenu(self)
        self.group_menu.aboutToShow.connect(self._list_groups)
        self.group_button = button(
            "Group by…", "A line for each value, with its count, means and intervals", self._offer
        )
        self.plot_button = button("Plot", "Plot what the table shows", self.refresh, True)
        self.resume = button("Resume", "Run the settings that have not finished", self._resume)
        self.notes = ElidedLabel("muted")
        self.notes.setIndent(2 * GAP)
        self.tools.append(
            IconButton(hub.theme, "export-variant", "Export as CSV or JSON Lines…", self.export)
        )
        self._halves = configure(QSplitter(), childrenCollapsible=False, handleWidth=1)
        self._halves.addWidget(self.table)
        controls = strip(
            self.filter, self.scope, self.means, self.group_button, self.plot_button, self.resume, spacing=1
        )
        self.set_content(layout := column(controls, self.notes, self._halves))
        layout.setStretch(2, 1)
        self.setFocusProxy(self.table)
        self.table.picked.connect(self._select)
        self.table.sort_changed.connect(self.refresh)
        hub.changed.connect(self._announce)

    @cached_property
    def plot(self) -> "SheetPlot":
        from workbench.ui.panels.results.plot import SheetPlot

        self._halves.addWidget(plot := SheetPlot(self.sheet, self.hub.theme))
        # The table ends at the edge of a column, since a number that is cut reads as another number.
        whole, header = self._halves.width(), self.table.horizontalHeader()
        edges = (header.sectionPosition(each) + header.sectionSize(each) for each in range(header.count()))
        fitting = [edge for edge in edges if 0.4 * whole <= edge <= 0.65 * whole]
        bar = self.table.verticalScrollBar()
        share = max(fitting) + bar.width() * bar.isVisible() if fitting else int(0.55 * whole)
        self._halves.setSizes([share, whole - share - self._halves.handleWidth()])
        return plot

    def figure(self) -> Figure | None:
        """The figure is the plot, which opens so that the user sees how to change it."""
        self.plot_button.setChecked(True)
        self.refresh()
        chart = self.plot.chart(self.sheet.lines)
        return [chart] if chart and chart.series else None

    def refresh(self) -> None:
        sheet, run = self.sheet, self.hub.selection.run and _subject(self.hub.selection.run)
        series = run.series if run else []
        runs = [run] if run and self.scope.currentIndex() else series
        text = sheet.view.filter if self._typing.isActive() else self.filter.text()
        sheet.update(runs, View(text, self._groups, *self.table.sort))
        if self._shown != sheet.edition:
            self._shown = sheet.edition
            self.table.catch_up()
        if not (run and any(each.results.shown or each.results.incomplete for each in series)):
            self.show_empty("A run that calls inferlet.log(**row) fills a table here, and so does a sweep.")
            return
        self.resume.setVisible(self.hub.can_resume(run))
        self.scope.setVisible(len(series) > 1)
        self.means.setVisible(bool(sheet.swept))
        self.means.setChecked(set(sheet.groups) == set(sheet.by_setting))
        notes = _INCOMPLETE * any(each.results.incomplete for each in runs) + run.provenance.notes
        self.notes.setVisible(bool(notes))
        self.notes.setText(one_line(notes))
        self.notes.setToolTip(plain_tooltip(notes))
        if self.plot_button.isChecked() or self._halves.count() > 1:
            self.plot.setVisible(self.plot_button.isChecked())
        if self.plot_button.isChecked():
            self.plot.draw()
        self.show_content(self._describe(runs))

    def export(self) -> None:
        self.refresh()  # it may be hidden
        if (run := self.hub.selection.run) and self.sheet.total:
            self.hub.spawn(self._export(f"{Path(run.program).stem}-results.csv"))
        else:
            self.hub.complain("file", "The selected run has no rows to export.")

    def _describe(self, runs: list[RunState]) -> str:
        sheet, first = self.sheet, runs[0]
        who = f"#{first.number}" + f" to #{runs[-1].number}" * (len(runs) > 1)
        rows = f"{sheet.matched:,} of " * (sheet.matched < sheet.total) + counted(sheet.total, "row")
        parts = [f"{who} {first.name or first.program}", rows]
        if sheet.groups:
            parts[-1] += f" in {counted(len(sheet.lines), 'group')}"
        for status in ("failed", "stopped"):
            if count := sum(run.status == status for run in runs):
                parts.append(f"{count} {status}" if runs[1:] else status)
        if any(run.summary for run in runs):
            parts.append("a summary, without tokens")
        return one_line(" · ".join(parts))

    def _announce(self) -> None:
        """Once for each run or sweep, so that a user who closes the panel is not overruled."""
        run = self.hub.selection.run
        if run and (run := run.top) not in self._announced and any(each.results.shown for each in run.series):
            if self._announced.isdisjoint(run.series):
                self.wanted.emit()
            self._announced.add(run)

    def _select(self, line: Line) -> None:
        tokens = [] if self.sheet.groups else line.row.tokens()
        if tokens:
            self.hub.select_tokens(tokens)
        else:
            self.hub.select(line.row.run)

    def _resume(self) -> None:
        if run := self.hub.selection.run:
            self.hub.resume_requested.emit(_subject(run))

    def _group_by_setting(self) -> None:
        self._groups = tuple(self.sheet.by_setting) if self.means.isChecked() else ()
        self.refresh()

    def _offer(self) -> None:
        self.group_menu.popup(self.group_button.mapToGlobal(self.group_button.rect().bottomLeft()))

    def _list_groups(self) -> None:
        menu = self.group_menu
        menu.clear()
        for name in self.sheet.swept | self.sheet.names:
            action = menu.addAction(no_mnemonic(one_line(name)[:60]), partial(self._toggle_group, name))
            action.setCheckable(True)
            action.setChecked(name in self._groups)
        menu.addSeparator()
        menu.addAction("No groups", partial(self._toggle_group, None)).setEnabled(bool(self.sheet.groups))

    def _toggle_group(self, name: str | None) -> None:
        others = tuple(each for each in self.sheet.groups if each != name and each in self.sheet.names)
        self._groups = () if name is None else others if name in self._groups else (*others, name)
        self.refresh()

    async def _export(self, name: str) -> None:
        """The table as it is shown now, with all digits."""
        rows, columns = self.sheet.exported()
        filters = "CSV (*.csv);;JSON Lines (*.jsonl)"
        if not (path := await choose_target(self, "Export the table", name, filters, asks=False)):
            return
        exists = await asyncio.to_thread(path.is_file)
        if exists and not await confirm(self, "Replace the file?", f"{path} exists.", "Replace"):
            return
        self.hub.notice_ended.emit("file")
        try:
            await asyncio.to_thread(tables.export, path, rows, exists, columns)
        except EngineError as error:
            self.hub.complain("file", str(error))
        except OSError as error:
            self.hub.complain("file", f"Cannot save {path}: {error.strerror}.")
