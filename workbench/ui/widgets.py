"""Small pieces that panels share. Those that show text keep it plain, wherever Qt would guess rich text."""

import asyncio
import html
from collections.abc import Callable
from typing import TypeVar

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QBoxLayout, QDialog, QLabel, QSizePolicy, QToolButton, QWidget

from workbench.ui.theme import GAP, Theme

_W = TypeVar("_W", bound=QWidget)


def configure(widget: _W, **properties: object) -> _W:
    """Set Qt properties by name. Constructors take them too, but their type stubs omit the inherited ones."""
    for name, value in properties.items():
        if not widget.setProperty(name, value):
            raise AttributeError(f"{type(widget).__name__} has no property {name} that takes {value!r}")
    return widget


def plain_label(text: str = "", role: str = "", wrap: bool = False) -> QLabel:
    label = configure(QLabel(text), objectName=role, wordWrap=wrap)
    label.setTextFormat(Qt.TextFormat.PlainText)
    return label


def plain_tooltip(text: str) -> str:
    return f"<p style='white-space:pre-wrap'>{html.escape(text)}</p>" if text else ""


def no_mnemonic(text: str) -> str:
    """For tabs, menus and buttons, which would take `&` for a shortcut."""
    return text.replace("&", "&&")


def _box(
    direction: QBoxLayout.Direction, items: tuple[QWidget | QBoxLayout, ...], margin: int, spacing: int
) -> QBoxLayout:
    layout = QBoxLayout(direction)
    layout.setContentsMargins(*[margin * GAP] * 4)
    layout.setSpacing(spacing * GAP)
    for item in items:
        if isinstance(item, QWidget):
            layout.addWidget(item)
        else:
            layout.addLayout(item)
    return layout


def row(*items: QWidget | QBoxLayout, margin: int = 0, spacing: int = 2) -> QBoxLayout:
    return _box(QBoxLayout.Direction.LeftToRight, items, margin, spacing)


def column(*items: QWidget | QBoxLayout, margin: int = 0, spacing: int = 0) -> QBoxLayout:
    return _box(QBoxLayout.Direction.TopToBottom, items, margin, spacing)


def single_shot(parent: QWidget, milliseconds: int, action: Callable[[], object]) -> QTimer:
    timer = QTimer(parent, singleShot=True, interval=milliseconds)
    timer.timeout.connect(action)
    return timer


async def answer(dialog: QDialog) -> int:
    """Show a dialog and wait for its result, while the event loop goes on."""
    results: asyncio.Queue[int] = asyncio.Queue()
    dialog.finished.connect(lambda result: results.put_nowait(result))
    dialog.open()
    try:
        return await results.get()
    finally:
        dialog.deleteLater()


class ElidedLabel(QLabel):
    """One line of plain text that gives way when space is short."""

    def __init__(self, role: str = "") -> None:
        super().__init__()
        configure(self, objectName=role)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    def paintEvent(self, _: QPaintEvent) -> None:
        text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, self.width())
        with QPainter(self) as painter:
            painter.drawText(self.rect(), self.alignment(), text)


class IconButton(QToolButton):
    def __init__(self, theme: Theme, icon: str, name: str, action: Callable[[], object]) -> None:
        super().__init__()
        configure(self, objectName="bare", toolTip=name, accessibleName=name, iconSize=QSize(14, 14))
        self._theme, self._icon = theme, icon
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.clicked.connect(lambda: action())
        theme.changed.connect(self._restyle)
        self._restyle()

    def _restyle(self) -> None:
        self.setIcon(self._theme.icon(self._icon))


def placeholder(text: str = "") -> QLabel:
    """What an empty view shows: a line on what will appear there."""
    label = plain_label(text, "placeholder", wrap=True)
    label.setAlignment(Qt.AlignmentFlag.AlignCenter)
    label.setMargin(4 * GAP)
    return label
