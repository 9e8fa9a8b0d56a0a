"""Shows a sheet of results as a table. It reads only the cells that are in view."""

from typing import Any, NamedTuple

from PySide6.QtCore import QAbstractTableModel, QItemSelectionModel, QModelIndex, Qt, Signal
from PySide6.QtGui import QContextMenuEvent
from PySide6.QtWidgets import QAbstractItemView, QTableView

from workbench.state.analysis.result_cells import brief, range_text, text_of
from workbench.state.analysis.results_table import Line, Sheet
from workbench.state.spelling import one_line
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import configure, plain_tooltip
from workbench.ui.widgets.sort_menu import offer_sorting
from workbench.ui.widgets.table import Index

_ROOT = QModelIndex()
_Align, _Role = Qt.AlignmentFlag, Qt.ItemDataRole
_WIDEST, _MEASURED_LINES, _LONGEST_TIP = 64 * GAP, 30, 2000


_METHODS = {
    "rate": "Wilson's interval for a proportion",
    "share": "Student's t interval, cut off at 0 and 1",
    "amount": "Student's t interval",
}


class _Column(NamedTuple):
    """A column of the sheet, or the confidence intervals of a column of means."""

    name: str
    intervals: bool = False

    @property
    def title(self) -> str:
        return "95% CI" if self.intervals else one_line(self.name)

    def text(self, line: Line) -> str:
        if self.intervals:
            return range_text(*ends) if (ends := line.intervals.get(self.name)) else ""
        return one_line(brief(line.values.get(self.name)))


class _Model(QAbstractTableModel):
    def __init__(self, sheet: Sheet, parent: QTableView) -> None:
        super().__init__(parent)
        self._sheet = sheet
        self.columns: list[_Column] = []
        self.lines: list[Line] = []

    def catch_up(self) -> bool:
        """The scroll position stays. Returns whether the columns have changed."""
        lines, old = self._sheet.lines[:], len(self.lines)
        columns = []
        for name in self._sheet.columns:
            columns += [_Column(name)] + [_Column(name, True)] * (name in self._sheet.means)
        if self.columns != columns:
            self.beginResetModel()
            self.columns, self.lines = columns, lines
            self.endResetModel()
            return True
        if len(lines) > old:
            self.beginInsertRows(_ROOT, old, len(lines) - 1)
            self.lines = lines
            self.endInsertRows()
        elif len(lines) < old:
            self.beginRemoveRows(_ROOT, len(lines), old - 1)
            self.lines = lines
            self.endRemoveRows()
        self.lines = lines
        return False

    def rowCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.lines)

    def columnCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> Any:
        if orientation != Qt.Orientation.Horizontal or section >= len(self.columns):
            return None
        tip = name = (column := self.columns[section]).name
        if column.intervals:
            tip = f"The 95% confidence interval of {name}. It is {_METHODS[self._sheet.kind_of(name)]}."
        if role == _Role.ToolTipRole:
            return plain_tooltip(tip[:_LONGEST_TIP])
        return column.title if role == _Role.DisplayRole else self._alignment(column, role)

    def data(self, index: Index, role: int = _Role.DisplayRole) -> Any:
        column, line = self.columns[index.column()], self.lines[index.row()]
        if role == _Role.ToolTipRole:
            value = (line.intervals if column.intervals else line.values).get(column.name)
            return plain_tooltip(text_of(value)[:_LONGEST_TIP])
        return column.text(line) if role == _Role.DisplayRole else self._alignment(column, role)

    def _alignment(self, column: _Column, role: int) -> Qt.AlignmentFlag | None:
        if role != _Role.TextAlignmentRole:
            return None
        wordy = column.intervals or column.name in self._sheet.wordy
        return _Align.AlignVCenter | (_Align.AlignLeft if wordy else _Align.AlignRight)


class SheetTable(QTableView):
    picked = Signal(object)  # a line, by the mouse or the keys
    sort_changed = Signal()

    def __init__(self, sheet: Sheet) -> None:
        super().__init__()
        configure(self, showGrid=False, wordWrap=False, tabKeyNavigation=False, accessibleName="Rows")
        self.setObjectName("rows")
        self.sort: tuple[str | None, bool] = None, False  # the column, and whether it descends
        self._sheet, self._model = sheet, _Model(sheet, self)
        self._chosen: Line | None = None
        self._following = False
        self._measured = 0
        self.setModel(self._model)
        self.setAlternatingRowColors(True)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.verticalHeader().hide()
        self.verticalHeader().setMinimumSectionSize(1)
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + GAP + 1)
        self.horizontalHeader().setHighlightSections(False)
        self.horizontalHeader().sectionClicked.connect(self._sort_by)
        self.selectionModel().selectionChanged.connect(self._pick)
        self.activated.connect(self._activate)

    def catch_up(self) -> None:
        """The selected row stays selected, wherever it has moved."""
        model, header = self._model, self.horizontalHeader()
        self._following = True
        if model.catch_up():
            self._measured = 0
        if self._measured < (count := min(len(model.lines), _MEASURED_LINES)):
            self._fit(count)
        self._find_chosen()
        self._following = False
        name, descending = self.sort
        column = None if name is None else _Column(name)
        header.setSortIndicatorShown(column in model.columns)
        if column in model.columns:
            order = Qt.SortOrder.DescendingOrder if descending else Qt.SortOrder.AscendingOrder
            header.setSortIndicator(model.columns.index(column), order)
        self.viewport().update()

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        offer_sorting(self, event.globalPos(), self._sort_by)

    def _activate(self, index: QModelIndex) -> None:
        """Enter also picks the first row, which has the cursor before it is selected."""
        if self.selectionModel().hasSelection():
            self._pick()
        else:
            self.selectRow(index.row())

    def _find_chosen(self) -> None:
        lines, selection = self._model.lines, self.selectionModel()
        row, rows = self._chosen and self._chosen.row, selection.selectedRows()
        if not row or (rows and lines[rows[0].row()].row is row):
            return
        found = next((index for index, line in enumerate(lines) if line.row is row), -1)
        flags = QItemSelectionModel.SelectionFlag
        self.setAutoScroll(False)
        selection.setCurrentIndex(self._model.index(found, 0), flags.ClearAndSelect | flags.Rows)
        self.setAutoScroll(True)

    def _fit(self, count: int) -> None:
        model, measure = self._model, self.fontMetrics().horizontalAdvance
        for index, column in enumerate(model.columns):
            texts = map(column.text, model.lines[self._measured : count])
            width = min(max(measure(column.title) + 2 * GAP, *map(measure, texts)) + 5 * GAP, _WIDEST)
            self.setColumnWidth(index, max(width, self.columnWidth(index) if self._measured else 0))
        self._measured = count
        if self._sheet.swept != self._sheet.varied:
            self._narrow()

    def _narrow(self) -> None:
        """A swept table's long texts give way, so that the outcome in the last columns stays in view."""
        widths = [self.columnWidth(index) for index in range(len(self._model.columns))]
        room = self.width() - self.verticalScrollBar().sizeHint().width() - GAP
        fitting = (
            most
            for most in range(_WIDEST, _WIDEST // 2, -GAP)
            if sum(min(each, most) for each in widths) <= room
        )
        most = next(fitting, _WIDEST // 2)
        for index, width in enumerate(widths):
            self.setColumnWidth(index, min(width, most))

    def _sort_by(self, section: int) -> None:
        """Up, down, and as they came."""
        name = self._model.columns[section].name
        self.sort = (None, False) if self.sort == (name, True) else (name, self.sort == (name, False))
        self.sort_changed.emit()

    def _pick(self) -> None:
        if not self._following and (rows := self.selectionModel().selectedRows()):
            self._chosen = self._model.lines[rows[0].row()]
            self.picked.emit(self._chosen)
