"""Draws the popups beside the cursor: the list of completions, and cards with a signature and docstring.

They are children of the main window, not windows, so the editor keeps the focus on every desktop.
"""

import html
import re

from PySide6.QtCore import QPoint, QRect, QSize, Qt
from PySide6.QtWidgets import QLabel, QListWidget, QListWidgetItem, QWidget

from workbench.assist.messages import Name, SignatureHelp
from workbench.ui.style.theme import GAP, Theme, code_font
from workbench.ui.widgets.basic import configure

_ROWS = 9
_MOST_NAMES = 300
_LONGEST_DOC = 700
_ICONS = {
    "function": "function",
    "class": "cube-outline",
    "module": "package-variant-closed",
    "keyword": "key-outline",
    "param": "equal",
}


def _unbroken(code: str) -> str:
    """Escaped, and with line breaks possible only after commas."""
    return re.sub(r"(?<!,) ", "&nbsp;", html.escape(code)).replace("|", "|\u2060")


def help_markup(found: SignatureHelp, theme: Theme, brief: bool = False) -> str:
    """Both texts come from the user's source, so all of them is escaped. `brief` keeps one paragraph."""
    signature, (start, end) = found.signature, found.marked
    before, marked, after = map(_unbroken, (signature[:start], signature[start:end], signature[end:]))
    if marked:
        marked = f"<b style='color:{theme.colours.accent}'><u>{marked}</u></b>"
    code = f"style=\"font-family:'{code_font().family()}'\""
    markup = f"<div {code}>{before}{marked}{after}</div>"
    doc = found.doc.split("\n\n")[0] if brief else found.doc
    doc = doc[:_LONGEST_DOC] + "…" * (len(doc) > _LONGEST_DOC)
    for paragraph in filter(None, doc.split("\n\n")):
        flowing = re.sub(r"(?<=\S)\n(?=[\w`(])", " ", paragraph)  # lists and indented code keep their lines
        text = re.sub(r"`([^`]+)`", lambda quoted: f"<span {code}>{quoted[1]}</span>", html.escape(flowing))
        markup += f"<div style='white-space:pre-wrap; margin-top:{GAP}px'>{text}</div>"
    return markup


def _within(window: QWidget, box: QRect) -> QPoint:
    left, top = min(box.left(), window.width() - box.width()), min(box.top(), window.height() - box.height())
    return QPoint(max(left, 0), max(top, 0))


class Card(QLabel):
    def __init__(self, theme: Theme, window: QWidget, name: str) -> None:
        super().__init__(window)
        configure(self, objectName="popup", accessibleName=name, wordWrap=True, margin=GAP + 2)
        self.setTextFormat(Qt.TextFormat.RichText)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self._theme = theme
        self.help: SignatureHelp | None = None
        self.hide()

    def show_above(self, found: SignatureHelp, line: QRect, right: int) -> None:
        """It ends before `right` if it can, and goes below the line rather than cover it."""
        self._fill(found, 160 * GAP, brief=True)
        top = line.top() - self.height() - 1
        self._show_at(QPoint(min(line.left(), right - self.width()), top if top >= 0 else line.bottom() + 2))

    def show_beside(self, found: SignatureHelp, names: QRect, upward: bool) -> None:
        self._fill(found, 110 * GAP)
        fits = names.right() + self.width() < self.window().width()
        left = names.right() if fits else names.left() - self.width() + 1
        self._show_at(QPoint(left, names.bottom() + 1 - self.height() if upward else names.top()))

    def _fill(self, found: SignatureHelp, widest: int, brief: bool = False) -> None:
        self.help = found
        self.setText(help_markup(found, self._theme, brief))
        self.setWordWrap(False)
        width = min(self.sizeHint().width() + 1, widest, self.window().width())
        self.setWordWrap(True)
        self.resize(width, self.heightForWidth(width))

    def _show_at(self, corner: QPoint) -> None:
        self.move(_within(self.window(), QRect(corner, self.size())))
        self.show()
        self.raise_()


class NameList(QListWidget):
    def __init__(self, theme: Theme, window: QWidget) -> None:
        super().__init__(window)
        configure(self, objectName="popup", accessibleName="Completions", uniformItemSizes=True)
        self.setFont(code_font())
        self.setIconSize(QSize(14, 14))
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._theme = theme
        self.names: list[str] = []
        self.upward = False
        self.hide()

    @property
    def current(self) -> str:
        return self.names[self.currentRow()]

    def show_names(self, names: list[Name], line: QRect) -> None:
        """Below `line`, where the window has room."""
        names, window = names[:_MOST_NAMES], self.window()
        self.clear()
        self.names = [name.text for name in names]
        for name in names:
            self.addItem(QListWidgetItem(self._theme.icon(_ICONS.get(name.kind, "variable")), name.text))
        self.ensurePolished()
        longest = self.fontMetrics().horizontalAdvance(max(self.names, key=len))
        height = min(len(names), _ROWS) * self.sizeHintForRow(0) + 2
        self.resize(min(max(longest + 14 * GAP, 50 * GAP), 100 * GAP), height)
        self.upward = line.bottom() + height >= window.height()
        corner = QPoint(line.left() - 6 * GAP - 1, line.top() - height if self.upward else line.bottom() + 2)
        self.move(_within(window, QRect(corner, self.size())))
        self.show()
        self.raise_()
        self.setCurrentRow(0)

    def step(self, rows: int) -> None:
        row, count = self.currentRow() + rows, self.count()
        self.setCurrentRow(row % count if abs(rows) == 1 else max(min(row, count - 1), 0))
