"""Finds the controls that the keyboard can reach."""

from collections.abc import Iterator

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication, QWidget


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
