"""The Passes panel lists the selected run's forward passes, and the batches that they ran in."""

from collections.abc import Callable
from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, Qt
from PySide6.QtWidgets import QAbstractItemView, QHeaderView, QTableView

from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted, label
from workbench.state.traffic.activity import PassRecord
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import column, configure, plain_tooltip
from workbench.ui.widgets.table import Index

_ROOT = QModelIndex()


def _milliseconds(seconds: float | None) -> str:
    return f"{seconds * 1e3:,.1f} ms" if seconds is not None else ""


def _line(record: PassRecord) -> object:
    site = record.site
    return site and (site.line if site.file == record.queue.run.program else f"{site.file}:{site.line}")


def _picked(record: PassRecord) -> str:
    token = record.token
    return label(token.piece) if token and token.distribution and token.pass_id == record.id else ""


_COLUMNS: list[tuple[str, str, Callable[[PassRecord], object]]] = [
    ("Pass", "One call of the model on a context's new tokens", lambda record: record.id),
    ("Context", "The context, as numbered under Tokens", lambda record: record.branch.number),
    ("Line", "The source line that asked for it", _line),
    ("Batch size", "Passes in its batch, from all runs", lambda record: record.batch and record.batch.size),
    ("Cached", "Tokens that it read from KV pages", lambda record: record.cached),
    (
        "Reused",
        "Tokens that it took from the prefix cache, in no batch",
        lambda record: record.size if record.reused else None,
    ),
    ("New", "Tokens that it computed", lambda record: 0 if record.reused else record.size),
    (
        "Again",
        "New tokens that its context had computed before it was evicted",
        lambda record: record.again or None,
    ),
    (
        "Batch",
        "The batch that it ran in; for a long pass, the last",
        lambda record: record.batch and record.batch.number,
    ),
    (
        "Batch replay",
        "Earlier tokens that its batches ran again, to rebuild the recurrent states of all their passes",
        lambda record: record.replayed or None,
    ),
    ("Queued", "Time from submission to its first batch", lambda record: _milliseconds(record.waited)),
    ("Ran", "Time of its batches, sampling included", lambda record: _milliseconds(record.seconds or None)),
    ("Token", "The token picked from its logits", _picked),
    (
        "Steered",
        "The layers to whose output a vector was added",
        lambda record: ", ".join(map(str, record.trace.steered)),
    ),
    (
        "Patched",
        "The points at which activations of its tokens were replaced",
        lambda record: ", ".join(record.trace.patched),
    ),
]


class _Passes(QAbstractTableModel):
    def __init__(self, parent: QTableView) -> None:
        super().__init__(parent)
        self.run: RunState | None = None
        self._rows = 0

    def follow(self, run: RunState) -> None:
        if run is not self.run:
            self.beginResetModel()
            self.run, self._rows = run, len(run.passes)
            self.endResetModel()
        elif len(run.passes) > self._rows:
            self.beginInsertRows(_ROOT, self._rows, len(run.passes) - 1)
            self._rows = len(run.passes)
            self.endInsertRows()

    def rowCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else self._rows

    def columnCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(_COLUMNS)

    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole
    ) -> Any:
        if orientation == Qt.Orientation.Horizontal and role == Qt.ItemDataRole.DisplayRole:
            return _COLUMNS[section][0]
        if orientation == Qt.Orientation.Horizontal and role == Qt.ItemDataRole.ToolTipRole:
            return _COLUMNS[section][1]
        return None

    def data(self, index: Index, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.DisplayRole and self.run:
            value = _COLUMNS[index.column()][2](self.run.passes[index.row()])
            return "" if value is None else str(value)
        if role == Qt.ItemDataRole.ToolTipRole and _COLUMNS[index.column()][0] in (
            "Line",
            "Steered",
            "Patched",
        ):
            return plain_tooltip(self.data(index))  # These seldom fit their cells.
        if role == Qt.ItemDataRole.TextAlignmentRole:
            return Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        return None


class PassesPanel(Panel):
    title = "Passes"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.table = configure(
            QTableView(), showGrid=False, wordWrap=False, tabKeyNavigation=False, accessibleName=self.title
        )
        self._model = _Passes(self.table)
        self._selecting = False
        self.table.setModel(self._model)
        self.table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.table.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.table.verticalHeader().hide()
        self.table.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 2 * GAP)
        header = self.table.horizontalHeader()
        header.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        header.geometriesChanged.connect(self._fit_columns)
        header.setDefaultAlignment(Qt.AlignmentFlag.AlignRight)
        header.setHighlightSections(False)
        self.table.selectionModel().selectionChanged.connect(self._on_pick)
        self.set_content(column(self.table))
        self._shown: object = None

    def refresh(self) -> None:
        (run, token), selection = self.hub.selection, (self.hub.selection, self.hub.record)
        if not run or not run.passes:
            self.show_empty(
                "Each call of the model is a pass. A run's passes and their batches are listed here."
            )
            return
        bar = self.table.verticalScrollBar()
        following = token is None and run.live and bar.value() == bar.maximum()
        self._selecting = True
        self._model.follow(run)
        activity, steered = run.activity, any(branch.steered for branch in run.tree.branches)
        reused = activity.tally.reused or activity.evicted_pages
        rare = {"Reused": reused, "Again": activity.tally.again, "Steered": steered}
        rare["Batch replay"] = activity.tally.replayed
        rare["Patched"] = any(branch.patched for branch in run.tree.branches)
        for index, (title, _, _) in enumerate(_COLUMNS):
            self.table.setColumnHidden(index, not rare.get(title, True))
        self._fit_columns()
        if selection != self._shown:
            record = self.hub.record
            if record and record.queue.run is run:
                self.table.selectRow(record.index)
            else:
                self.table.clearSelection()
        self._selecting, self._shown = False, selection
        if following:
            self.table.scrollToBottom()
        self.table.viewport().update()
        self.show_content(f"#{run.number} {run.program} · {counted(len(run.passes), 'pass')}")

    def _fit_columns(self) -> None:
        """Each column has room for its heading, and they share the rest equally."""
        header, least = (
            self.table.horizontalHeader(),
            self.fontMetrics().horizontalAdvance("000.0 ms") + 2 * GAP,
        )
        shown = (index for index in range(len(_COLUMNS)) if not header.isSectionHidden(index))
        needs = {index: max(header.sectionSizeHint(index), least) for index in shown}
        spare = max(self.table.viewport().width() - sum(needs.values()), 0) // len(needs)
        for index, need in needs.items():
            header.resizeSection(index, need + spare)

    def _on_pick(self) -> None:
        rows, run = self.table.selectionModel().selectedRows(), self._model.run
        if rows and run and not self._selecting:
            self.hub.select(run, (record := run.passes[rows[0].row()]).token, record)
