"""Shows a sheet of results as a table. It reads only the cells that are in view."""

from typing import Any

from PySide6.QtCore import QAbstractTableModel, QItemSelectionModel, QModelIndex, Qt, Signal
from PySide6.QtWidgets import QAbstractItemView, QTableView

from workbench.state.analysis.result_cells import brief, text_of
from workbench.state.analysis.results_table import Line, Sheet
from workbench.state.spelling import one_line
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import configure, plain_tooltip
from workbench.ui.widgets.table import Index

_ROOT = QModelIndex()
_Align, _Role = Qt.AlignmentFlag, Qt.ItemDataRole
_WIDEST, _MEASURED_LINES, _LONGEST_TIP = 64 * GAP, 30, 2000


class _Model(QAbstractTableModel):
    def __init__(self, sheet: Sheet, parent: QTableView) -> None:
        super().__init__(parent)
        self._sheet = sheet
        self.columns: list[str] = []
        self.lines: list[Line] = []

    def catch_up(self) -> bool:
        """The scroll position stays. Returns whether the columns have changed."""
        lines, old = self._sheet.lines[:], len(self.lines)
        if self.columns != self._sheet.columns:
            self.beginResetModel()
            self.columns, self.lines = self._sheet.columns, lines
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
        return self._present(self.columns[section], self.columns[section], role)

    def data(self, index: Index, role: int = _Role.DisplayRole) -> Any:
        name = self.columns[index.column()]
        return self._present(name, self.lines[index.row()].values.get(name), role)

    def _present(self, column: str, value: Any, role: int) -> Any:
        if role == _Role.DisplayRole:
            return one_line(brief(value))
        if role == _Role.TextAlignmentRole:
            side = _Align.AlignLeft if column in self._sheet.wordy else _Align.AlignRight
            return _Align.AlignVCenter | side
        return plain_tooltip(text_of(value)[:_LONGEST_TIP]) if role == _Role.ToolTipRole else None


class SheetTable(QTableView):
    picked = Signal(object)  # a line, by the mouse or the keys
    sort_changed = Signal()

    def __init__(self, sheet: Sheet) -> None:
        super().__init__()
        configure(self, showGrid=False, wordWrap=False, tabKeyNavigation=False, accessibleName="Rows")
        self.setObjectName("rows")
        self.sort: tuple[str | None, bool] = None, False  # the column, and whether it descends
        self._model = _Model(sheet, self)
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
        self.activated.connect(self._pick)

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
        header.setSortIndicatorShown(name in model.columns)
        if name in model.columns:
            order = Qt.SortOrder.DescendingOrder if descending else Qt.SortOrder.AscendingOrder
            header.setSortIndicator(model.columns.index(name), order)
        self.viewport().update()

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
        for index, name in enumerate(model.columns):
            texts = (one_line(brief(line.values.get(name))) for line in model.lines[self._measured : count])
            width = min(max(measure(one_line(name)) + 2 * GAP, *map(measure, texts)) + 5 * GAP, _WIDEST)
            self.setColumnWidth(index, max(width, self.columnWidth(index) if self._measured else 0))
        self._measured = count

    def _sort_by(self, section: int) -> None:
        """Up, down, and as they came."""
        name = self._model.columns[section]
        self.sort = (None, False) if self.sort == (name, True) else (name, self.sort == (name, False))
        self.sort_changed.emit()

    def _pick(self) -> None:
        if not self._following and (rows := self.selectionModel().selectedRows()):
            self._chosen = self._model.lines[rows[0].row()]
            self.picked.emit(self._chosen)
