"""Finds the controls that the keyboard can reach, and does for the keyboard what pointing does."""

from collections.abc import Iterator, Sequence

from PySide6.QtCore import QEvent, QPoint, QRect, Qt
from PySide6.QtGui import QContextMenuEvent, QHelpEvent
from PySide6.QtWidgets import (
    QAbstractItemView,
    QAbstractScrollArea,
    QApplication,
    QPlainTextEdit,
    QScrollArea,
    QTextEdit,
    QWidget,
)

ENTER_KEYS = Qt.Key.Key_Return, Qt.Key.Key_Enter


def holds_focus(widget: QWidget) -> bool:
    """Returns whether the keyboard's focus is on this widget or inside it."""
    focused = QApplication.focusWidget()
    return focused is not None and (focused is widget or widget.isAncestorOf(focused))


def is_usable(control: QWidget, within: QWidget) -> bool:
    return control.isEnabled() and control.isVisibleTo(within)


def tab_stops(within: QWidget) -> Iterator[QWidget]:
    """Yields the usable controls inside a widget, in the order in which Tab visits them."""
    each = within.nextInFocusChain()
    while each is not None and each is not within:
        takes_tab = each.focusPolicy() & Qt.FocusPolicy.TabFocus
        if takes_tab and within.isAncestorOf(each) and is_usable(each, within) and not each.focusProxy():
            yield each
        each = each.nextInFocusChain()


def step_focus(stops: Sequence[QWidget], forward: bool) -> bool:
    """Focuses the stop after or before the focused one, going round at the ends. Returns whether there is one."""
    if not stops:
        return False
    focused = QApplication.focusWidget()
    here = stops.index(focused) if focused in stops else -1 if forward else 0
    reason = Qt.FocusReason.TabFocusReason if forward else Qt.FocusReason.BacktabFocusReason
    control = stops[(here + (1 if forward else -1)) % len(stops)]
    control.setFocus(reason)
    outer = control.parentWidget()
    while outer:
        if isinstance(outer, QScrollArea):
            outer.ensureWidgetVisible(control)
        outer = outer.parentWidget()
    return True


def cursor_point(control: QWidget) -> QPoint:
    """Returns the place of a control's cursor: its current row, its text cursor, or else its middle.

    A view that paints itself names its cursor by answering Qt's `ImCursorRectangle` query. For a view that
    scrolls, the point is in its viewport.
    """
    if isinstance(control, QAbstractItemView) and control.currentIndex().isValid():
        return control.visualRect(control.currentIndex()).center()
    if isinstance(control, QPlainTextEdit | QTextEdit):
        return control.cursorRect().center()
    box = control.inputMethodQuery(Qt.InputMethodQuery.ImCursorRectangle)
    return (box if isinstance(box, QRect) else control.rect()).center()


def show_context_menu(control: QWidget, point: QPoint) -> None:
    """Does what the Menu key does."""
    place = _surface(control).mapToGlobal(point)
    QApplication.sendEvent(control, QContextMenuEvent(QContextMenuEvent.Reason.Keyboard, point, place))


def show_tooltip(control: QWidget, point: QPoint) -> None:
    """Does what resting the pointer on the point does."""
    surface = _surface(control)
    QApplication.sendEvent(surface, QHelpEvent(QEvent.Type.ToolTip, point, surface.mapToGlobal(point)))


def _surface(control: QWidget) -> QWidget:
    return control.viewport() if isinstance(control, QAbstractScrollArea) else control
