"""A sortable table of plain text, whose cells may have bars."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, QRect, Qt, Signal
from PySide6.QtGui import QColor, QContextMenuEvent, QFontMetrics, QKeyEvent, QPainter, QResizeEvent
from PySide6.QtWidgets import QHeaderView, QStyle, QStyledItemDelegate, QStyleOptionViewItem, QTableView

from workbench.ui.style.theme import GAP, Theme, code_font, tint
from workbench.ui.widgets.basic import configure, plain_tooltip
from workbench.ui.widgets.sort_menu import offer_sorting

Index = QModelIndex | QPersistentModelIndex
_Row = TypeVar("_Row")
_ROOT = QModelIndex()
_LEGIBLE = 8  # When room is short, a growing column shrinks to no fewer characters than this.
_Align, _Role = Qt.AlignmentFlag, Qt.ItemDataRole


class Column(NamedTuple, Generic[_Row]):
    title: str
    help: str
    text: Callable[[_Row], str]
    characters: int  # This is the column's smallest width.
    key: Callable[[_Row], Any] | None = None  # This is the sort key. Rows whose key is None come last.
    bar: Callable[[_Row], tuple[float, QColor] | None] | None = None
    grows: bool = False
    words: bool = False  # Words are aligned to the left, and numbers to the right.
    spare: int = 0  # When room is short, the highest value is hidden first. A column with 0 always stays.
    colour: Callable[[_Row], str | None] | None = None  # It colours a mark at the cell's left edge.
    ends: bool = False  # A text that is too long keeps both ends and loses its middle.


class _Model(QAbstractTableModel):
    def __init__(self, table: "Table[Any]") -> None:
        super().__init__(table)
        self._table = table

    def rowCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self._table.rows)

    def columnCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self._table.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> Any:
        if orientation != Qt.Orientation.Horizontal:
            return None
        column = self._table.columns[section]
        if role == _Role.TextAlignmentRole:
            return _Align.AlignVCenter | (_Align.AlignLeft if column.words else _Align.AlignRight)
        if role == _Role.DisplayRole:
            return column.title
        return column.help if role == _Role.ToolTipRole else None

    def data(self, index: Index, role: int = _Role.DisplayRole) -> Any:
        if role not in (_Role.DisplayRole, _Role.ToolTipRole):
            return None
        row = self._table.rows[index.row()]
        text = self._table.columns[index.column()].text(row)
        return text if role == _Role.DisplayRole else plain_tooltip(self._table.describe(row) or text)


class _Cells(QStyledItemDelegate):
    def __init__(self, table: "Table[Any]", theme: Theme) -> None:
        super().__init__(table)
        self._table, self._theme, self._font = table, theme, code_font()
        self._metrics = QFontMetrics(self._font)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        table, colours, box = self._table, self._theme.colours, option.rect
        row, column = table.rows[index.row()], table.columns[index.column()]
        if table.is_marked(row):
            painter.fillRect(box, tint(colours.accent, 0.1))
        # Qt puts the cursor on the first row when the focus arrives, but does not select that row.
        at_cursor = index.row() == table.currentIndex().row() and not table.selectionModel().hasSelection()
        if (option.state & QStyle.StateFlag.State_Selected or at_cursor) and table.hasFocus():
            painter.fillRect(box, QColor(colours.selection))
        if column.bar and (bar := column.bar(row)) and bar[0] > 0:
            room = box.adjusted(GAP, 2, -GAP, -2)
            room.setWidth(max(round(room.width() * min(bar[0], 1)), 1))
            painter.fillRect(room, bar[1])
        box = box.adjusted(6, 0, -6, 0)
        if column.colour and (colour := column.colour(row)):
            mark = QRect(box.left() - GAP, box.top() + GAP, 3, box.height() - 2 * GAP)
            painter.fillRect(mark, QColor(colour))
            box.adjust(2, 0, 0, 0)
        painter.setFont(self._font)
        painter.setPen(QColor(colours.muted if table.is_faint(row) else colours.text))
        cut = Qt.TextElideMode.ElideMiddle if column.ends else Qt.TextElideMode.ElideRight
        text = self._metrics.elidedText(column.text(row), cut, box.width() + 1)
        side = _Align.AlignLeft if column.words else _Align.AlignRight
        flags = side | _Align.AlignVCenter | _Align.AlignAbsolute | Qt.TextFlag.TextSingleLine
        painter.drawText(box, flags, text)


class Table(QTableView, Generic[_Row]):
    entered_row = Signal(object)  # Enter was pressed on the row.
    picked_row = Signal(object)  # The row was clicked, or Enter was pressed on it.
    moved_to_row = Signal(object)  # A key moved the cursor to the row.

    def __init__(self, theme: Theme, name: str, columns: list[Column[_Row]]) -> None:
        super().__init__()
        configure(self, showGrid=False, wordWrap=False, tabKeyNavigation=False, accessibleName=name)
        self.columns = columns
        self.rows: list[_Row] = []
        self.is_marked: Callable[[_Row], bool] = lambda _: False
        self.is_faint: Callable[[_Row], bool] = lambda _: False
        self.describe: Callable[[_Row], str] = lambda _: ""
        self._given: Sequence[_Row] = []
        self._left_out: set[str] = set()
        self.clicked.connect(lambda index: self.picked_row.emit(self.rows[index.row()]))
        self.entered_row.connect(self.picked_row)
        self._model = _Model(self)
        self.setModel(self._model)
        self.setItemDelegate(_Cells(self, theme))
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.verticalHeader().hide()
        self.verticalHeader().setMinimumSectionSize(1)
        self.verticalHeader().setDefaultSectionSize(QFontMetrics(code_font()).height() + GAP + 1)
        header = self.horizontalHeader()
        header.setHighlightSections(False)
        header.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        header.setSectionsClickable(True)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        header.setSortIndicatorClearable(True)
        header.sortIndicatorChanged.connect(lambda: self.show_rows(self._given))

    def show_rows(self, rows: Sequence[_Row]) -> None:
        header, self._given = self.horizontalHeader(), rows
        ordered = list(rows)
        header.setSortIndicatorShown(is_sorted := header.sortIndicatorSection() >= 0)
        if is_sorted:
            column = self.columns[header.sortIndicatorSection()]
            key = column.key or column.text
            known = [row for row in rows if key(row) is not None]
            known.sort(key=key, reverse=header.sortIndicatorOrder() == Qt.SortOrder.DescendingOrder)
            ordered = known + [row for row in rows if key(row) is None]
        old, new = len(self.rows), len(ordered)  # A reset would lose the scroll position and the cursor.
        if new > old:
            self._model.beginInsertRows(_ROOT, old, new - 1)
            self.rows = ordered
            self._model.endInsertRows()
        elif new < old:
            self._model.beginRemoveRows(_ROOT, new, old - 1)
            self.rows = ordered
            self._model.endRemoveRows()
        self.rows = ordered
        self.viewport().update()
        self._fit()

    def leave_out(self, *titles: str) -> None:
        """Hides the columns with these titles, from the next call of `show_rows` on."""
        self._left_out = set(titles)

    def put_cursor(self, row: _Row) -> None:
        if self.currentIndex().row() != (place := self.rows.index(row)):
            self.setCurrentIndex(self._model.index(place, 0))

    def reveal_marked(self) -> None:
        marked = next((index for index, row in enumerate(self.rows) if self.is_marked(row)), 0)
        page = self.viewport().height() // self.verticalHeader().defaultSectionSize()
        self.verticalScrollBar().setValue(marked - page + 1)  # It scrolls just far enough to show the row.

    def currentChanged(self, current: Index, previous: Index) -> None:
        super().currentChanged(current, previous)
        self.viewport().update()  # The cursor colours its whole row, but Qt repaints only its cell.

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter) and self.currentIndex().isValid():
            if not self.selectionModel().hasSelection():
                self.selectRow(self.currentIndex().row())
            self.entered_row.emit(self.rows[self.currentIndex().row()])
        else:
            before = self.currentIndex().row()
            super().keyPressEvent(event)
            if (now := self.currentIndex().row()) not in (before, -1):
                self.moved_to_row.emit(self.rows[now])

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        if self.horizontalHeader().sectionsClickable():
            offer_sorting(self, event.globalPos(), self._sort_by)

    def _sort_by(self, section: int) -> None:
        header, order = self.horizontalHeader(), Qt.SortOrder
        if header.sortIndicatorSection() != section:
            header.setSortIndicator(section, order.AscendingOrder)
        elif header.sortIndicatorOrder() == order.AscendingOrder:
            header.setSortIndicator(section, order.DescendingOrder)
        else:
            header.setSortIndicator(-1, order.AscendingOrder)

    def _fit(self) -> None:
        digit, room = QFontMetrics(code_font()).horizontalAdvance("0"), self.viewport().width()
        width_of, padding = self.fontMetrics().horizontalAdvance, 3 * GAP + 1
        widths = {
            index: max(column.characters * digit, width_of(column.title)) + padding
            for index, column in enumerate(self.columns)
            if column.title not in self._left_out
        }
        for index in sorted(widths, key=lambda index: -self.columns[index].spare):
            if self.columns[index].spare and sum(widths.values()) > room:
                del widths[index]
        growing = [index for index in widths if self.columns[index].grows]
        extra = (room - sum(widths.values())) // max(len(growing), 1)
        for index in range(len(self.columns)):
            self.setColumnHidden(index, index not in widths)
            if index in widths:
                least = min(widths[index], _LEGIBLE * digit)
                self.setColumnWidth(index, max(widths[index] + extra * (index in growing), least))
