"""A table's context menu, which lets the keyboard sort by a column."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QPoint, Qt
from PySide6.QtWidgets import QMenu, QTableView

from workbench.ui.widgets.basic import no_mnemonic


def offer_sorting(table: QTableView, place: QPoint, sort_by: Callable[[int], None]) -> None:
    """`sort_by` does what a click on a column's heading does."""
    menu, header = QMenu(table), table.horizontalHeader()
    menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    for section in range(header.count()):
        title = table.model().headerData(section, Qt.Orientation.Horizontal)
        if title and not header.isSectionHidden(section):
            text = f"Sort by {title}"
            if header.isSortIndicatorShown() and header.sortIndicatorSection() == section:
                ascending = header.sortIndicatorOrder() == Qt.SortOrder.AscendingOrder
                text = f"{text}, descending" if ascending else f"Stop sorting by {title}"
            menu.addAction(no_mnemonic(text), partial(sort_by, section))
    menu.popup(place)
