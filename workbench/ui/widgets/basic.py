"""Small widgets and helpers that panels share. They show plain text, even where Qt would guess HTML."""

import asyncio
import html
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QKeyEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QDialog,
    QDoubleSpinBox,
    QInputDialog,
    QLabel,
    QMessageBox,
    QPlainTextEdit,
    QPushButton,
    QSizePolicy,
    QToolButton,
    QWidget,
)

from workbench.ui.style.theme import GAP, Theme
from workbench.ui.widgets.focus import ENTER_KEYS

_W = TypeVar("_W", bound=QWidget)
LayoutItem = QWidget | QBoxLayout
_Direction = QBoxLayout.Direction


def configure(widget: _W, **properties: object) -> _W:
    """Sets Qt properties by name. Constructors take them too, but their stubs omit inherited ones."""
    for name, value in properties.items():
        if name == "accessibleName":  # A widget made of several controls overrides this to name them all.
            widget.setAccessibleName(str(value))
        elif not widget.setProperty(name, value):
            raise AttributeError(f"{type(widget).__name__} has no property {name} that takes {value!r}")
    return widget


def plain_label(text: str = "", role: str = "", wrap: bool = False, selectable: bool = False) -> QLabel:
    label = configure(QLabel(text), objectName=role, wordWrap=wrap)
    label.setTextFormat(Qt.TextFormat.PlainText)
    if selectable:
        label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    return label


def plain_tooltip(text: str) -> str:
    return f"<p style='white-space:pre-wrap'>{html.escape(text)}</p>" if text else ""


def no_mnemonic(text: str) -> str:
    """Escapes `&`, which tabs, menus and buttons would take for a shortcut."""
    return text.replace("&", "&&")


def _box(
    direction: _Direction, items: tuple[LayoutItem, ...], margin: int, spacing: int, grow: LayoutItem | None
) -> QBoxLayout:
    layout = QBoxLayout(direction)
    layout.setContentsMargins(*[margin * GAP] * 4)
    layout.setSpacing(spacing * GAP)
    for item in items:
        if isinstance(item, QWidget):
            layout.addWidget(item, int(item is grow))
        else:
            layout.addLayout(item, int(item is grow))
    return layout


def row(*items: LayoutItem, margin: int = 0, spacing: int = 2, grow: LayoutItem | None = None) -> QBoxLayout:
    """Lays the items out from left to right. `grow` is the item that takes the spare room."""
    return _box(_Direction.LeftToRight, items, margin, spacing, grow)


def strip(*items: LayoutItem, spacing: int = 2) -> QBoxLayout:
    """Returns a row of controls, with the margins for a place above or below a view."""
    layout = row(*items, spacing=spacing)
    layout.setContentsMargins(2 * GAP, GAP, 2 * GAP, GAP)
    return layout


def column(
    *items: LayoutItem, margin: int = 0, spacing: int = 0, grow: LayoutItem | None = None
) -> QBoxLayout:
    return _box(_Direction.TopToBottom, items, margin, spacing, grow)


def single_shot(parent: QWidget, milliseconds: int, action: Callable[[], object]) -> QTimer:
    timer = QTimer(parent, singleShot=True, interval=milliseconds)
    timer.timeout.connect(action)
    return timer


def fit_screen(dialog: QWidget, width: int, height: int) -> None:
    """Gives a dialog this size, or as much of it as the screen holds beside the dialog's frame."""
    room = dialog.screen().availableSize() - QSize(4 * GAP, 10 * GAP)
    dialog.resize(QSize(width, height).boundedTo(room))


async def answer(dialog: QDialog) -> int:
    """Shows a dialog and returns its result. The event loop keeps running meanwhile."""
    results: asyncio.Queue[int] = asyncio.Queue()
    dialog.finished.connect(lambda result: results.put_nowait(result))
    dialog.open()
    try:
        return await results.get()
    finally:
        dialog.deleteLater()


async def confirm(parent: QWidget, title: str, text: str, verb: str, harmless: bool = False) -> bool:
    """Enter cancels, unless the action is `harmless`."""
    buttons = QMessageBox.StandardButton
    box = QMessageBox(QMessageBox.Icon.NoIcon, title, "", buttons.Yes | buttons.Cancel, parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setText(text)
    box.button(buttons.Yes).setText(verb)
    box.setDefaultButton(buttons.Yes if harmless else buttons.Cancel)
    return await answer(box) == buttons.Yes


async def ask_text(
    parent: QWidget, title: str, label: str, text: str = "", multiline: bool = False, width: int = 0
) -> str | None:
    """Returns the text that the user enters, stripped, or None if they cancel."""
    dialog = QInputDialog(parent)
    dialog.setOption(QInputDialog.InputDialogOption.UsePlainTextEditForTextInput, multiline)
    dialog.setWindowTitle(title)
    dialog.setLabelText(label)
    dialog.setTextValue(text)
    for field in dialog.findChildren(QPlainTextEdit):
        configure(field, accessibleName=label, tabChangesFocus=True)  # Otherwise no key would reach OK.
    if width:
        dialog.resize(width, dialog.sizeHint().height())
    return dialog.textValue().strip() if await answer(dialog) else None


class ElidedLabel(QLabel):
    """One line of plain text, which is cut short with an ellipsis if it does not fit."""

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
    def __init__(
        self, theme: Theme, icon: str, name: str, action: Callable[[], object], checkable: bool = False
    ) -> None:
        super().__init__()
        configure(self, objectName="bare", toolTip=name, accessibleName=name, iconSize=QSize(14, 14))
        self._theme, self._icon = theme, icon
        self.setCheckable(checkable)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # A click leaves the focus where the user is working.
        self.clicked.connect(lambda: action())
        theme.changed.connect(self._restyle)
        self._restyle()

    def _restyle(self) -> None:
        self.setIcon(self._theme.icon(self._icon))


def button(text: str, tip: str, action: Callable[[], object], checkable: bool = False) -> QToolButton:
    made = configure(QToolButton(), objectName="small", text=text, toolTip=tip, checkable=checkable)
    made.clicked.connect(lambda: action())
    return made


def push(text: str, tip: str, action: Callable[[], object]) -> QPushButton:
    """Returns a dialog's button, which Enter in a field does not press."""
    made = configure(QPushButton(text), toolTip=tip, autoDefault=False)
    made.clicked.connect(lambda: action())
    return made


class ButtonRow(QWidget):
    """A changing row of small buttons. It is hidden while it has none."""

    def __init__(self, leading: bool = False) -> None:
        """`leading` aligns the buttons to the left, and stacks them if the row is too narrow."""
        super().__init__()
        self._leading = leading
        self.buttons: list[QToolButton] = []
        self._acts: list[Callable[[], object]] = []
        self._layout = row(spacing=1)
        self._layout.addStretch()
        self.setLayout(self._layout)
        self.hide()

    def show_actions(self, actions: Sequence[tuple[str, Callable[[], object]]]) -> None:
        self._acts = [act for _, act in actions]
        for index in range(len(self.buttons), len(actions)):
            self.buttons.append(button("", "", partial(self._act, index)))
            place = index if self._leading else -1
            self._layout.insertWidget(place, self.buttons[-1], 0, Qt.AlignmentFlag.AlignLeft)
        for index, each in enumerate(self.buttons):
            each.setText(no_mnemonic(actions[index][0]) if index < len(actions) else "")
            each.setVisible(index < len(actions))
        self.setVisible(bool(actions))

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        needed = sum(each.sizeHint().width() + GAP for each in self.buttons if not each.isHidden()) - GAP
        stacked = self._leading and needed > self.width()
        self._layout.setDirection(_Direction.TopToBottom if stacked else _Direction.LeftToRight)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Enter presses the focused button. A tool button itself answers only to Space."""
        focused = next((each for each in self.buttons if each.hasFocus()), None)
        if focused and event.key() in ENTER_KEYS and not event.isAutoRepeat():
            focused.click()
        else:
            super().keyPressEvent(event)

    def _act(self, index: int) -> None:
        self._acts[index]()


def choices(name: str, items: Iterable[str], action: Callable[[], object]) -> QComboBox:
    combo = configure(QComboBox(), accessibleName=name, toolTip=name)
    combo.addItems(list(items))
    combo.activated.connect(lambda _: action())
    return combo


def spinner(
    name: str, low: float, high: float, value: float, step: float = 1, zero: str = ""
) -> QDoubleSpinBox:
    """Returns a field for a number. It shows the text `zero`, if given, in place of the lowest value."""
    box = configure(QDoubleSpinBox(), accessibleName=name, toolTip=name, specialValueText=zero)
    box.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)  # It then looks like other fields.
    box.setDecimals(2 * (step < 1))
    box.setRange(low, high)
    box.setSingleStep(step)
    box.setValue(value)
    return box


def placeholder(text: str = "") -> QLabel:
    """Returns the label of an empty view, which says what will appear there."""
    label = plain_label(text, "placeholder", wrap=True)
    label.setAlignment(Qt.AlignmentFlag.AlignCenter)
    label.setMargin(4 * GAP)
    return label


class TextField(QPlainTextEdit):
    """A text box that grows with its text, up to `most_lines` lines."""

    def __init__(self, most_lines: int = 4, padding: int = 0) -> None:
        super().__init__()
        self._most_lines, self._padding = most_lines, padding
        self.setViewportMargins(*[padding] * 4)
        configure(self, objectName="field", tabChangesFocus=True)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.textChanged.connect(self._fit)
        self._fit()

    def sizeHint(self) -> QSize:
        return QSize(30 * GAP, self.height())

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit()

    def _fit(self) -> None:
        # This call lays the block out. Until then, the block counts as one line.
        self.blockBoundingRect(self.document().firstBlock())
        lines = min(max(int(self.document().size().height()), 1), self._most_lines)
        self.setFixedHeight(lines * (self.fontMetrics().lineSpacing() + 1) + 3 * GAP - 1 + 2 * self._padding)


def exact_text(field: QPlainTextEdit) -> str:
    """Returns the field's text with its no-break spaces, which `toPlainText` would turn into plain ones."""
    return field.document().toRawText().replace("\u2029", "\n").replace("\u2028", "\n")
