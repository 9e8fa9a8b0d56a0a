"""Opens the menu of the selected tokens, which is the same in every view."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QAction, QContextMenuEvent, QKeySequence
from PySide6.QtWidgets import QApplication, QMenu, QWidget

from workbench.ui.hub import Hub
from workbench.ui.widgets.table import Table

_Row = TypeVar("_Row")


class Spelled(Protocol):
    """A token of a run, of a stored answer or of a distribution."""

    @property
    def id(self) -> int: ...

    @property
    def piece(self) -> bytes: ...


def by_key(event: QContextMenuEvent) -> bool:
    return event.reason() == QContextMenuEvent.Reason.Keyboard


def popup_menu(parent: QWidget, name: str) -> QMenu:
    """Returns an empty menu that is deleted when it closes."""
    menu = QMenu(parent)
    menu.setAccessibleName(name)
    menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    return menu


def add_entry(
    menu: QMenu, text: str, act: Callable[[], object], keys: QKeySequence | str = "", enabled: bool = True
) -> QAction:
    """Adds an entry that shows its keys. The keys themselves stay with the command or the view that has them."""
    entry = menu.addAction(text, act)
    entry.setShortcut(QKeySequence(keys))
    entry.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
    entry.setShortcutVisibleInContextMenu(True)
    entry.setEnabled(enabled)
    return entry


def copy_text(tokens: Sequence[Spelled]) -> None:
    if tokens:
        data = b"".join(token.piece for token in tokens)
        QApplication.clipboard().setText(data.decode(errors="backslashreplace"))


def copy_ids(tokens: Sequence[Spelled]) -> None:
    if tokens:
        QApplication.clipboard().setText(", ".join(str(token.id) for token in tokens))


def add_copy_entries(
    menu: QMenu, tokens: Sequence[Spelled], copy: Callable[[], object] | None = None
) -> None:
    """`copy` is what Ctrl+C does in the view, if that copies the tokens' text."""
    whose, plural = ("their", "s") if len(tokens) > 1 else ("its", "")
    add_entry(menu, f"Copy {whose} text", copy or (lambda: copy_text(tokens)), "Ctrl+C" if copy else "")
    add_entry(menu, f"Copy {whose} id{plural}", lambda: copy_ids(tokens))


def add_token_entries(hub: Hub, menu: QMenu, copy: Callable[[], object] | None = None) -> None:
    """Adds what can be done with the selected tokens."""
    hub.token_menu_opening.emit(menu)
    add_copy_entries(menu, hub.selected_tokens, copy)


def show_token_menu(
    hub: Hub, parent: QWidget, point: QPoint, copy: Callable[[], object] | None = None
) -> None:
    """Opens the menu at a point of the screen."""
    add_token_entries(hub, menu := popup_menu(parent, "Token"), copy)
    menu.popup(point)


def offer_row_menu(table: Table[_Row], fill: Callable[[QMenu, _Row], object]) -> None:
    """Gives a table's rows a menu, which `fill` begins. Its last entry leads to the table's own menu."""

    def show(point: QPoint) -> None:
        menu, index = popup_menu(table, table.accessibleName()), table.currentIndex()
        if QApplication.mouseButtons() & Qt.MouseButton.RightButton:
            index = table.indexAt(point)
        elif index.isValid():
            top = table.rowViewportPosition(index.row())
            point = QPoint(table.viewport().width() // 4, top + table.rowHeight(index.row()))
        if index.isValid():
            fill(menu, table.rows[index.row()])
            menu.addSeparator()
        place, reason = table.viewport().mapToGlobal(point), QContextMenuEvent.Reason.Other
        add_entry(menu, "Sort…", lambda: table.contextMenuEvent(QContextMenuEvent(reason, point, place)))
        menu.popup(place)

    table.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
    table.customContextMenuRequested.connect(show)
