"""The window's light and dark themes: colours, spacing, the style sheet and icons."""

import functools
from dataclasses import dataclass
from importlib import resources

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPalette
from PySide6.QtWidgets import QApplication

from workbench.state.workspace.settings import ThemeName
from workbench.ui.style.icons import glyph

GAP = 4  # Margins and spacings are multiples of this many pixels.


@dataclass(frozen=True)
class Colours:
    window: str
    base: str
    border: str
    text: str
    muted: str
    accent: str
    on_accent: str
    selection: str
    error: str
    warning: str
    success: str
    keyword: str
    string: str
    number: str
    likely: str  # People with any kind of colour blindness can tell this blue from the orange of `unlikely`.
    middling: str
    unlikely: str
    paused: str  # It marks a live run that is paused.
    past: str  # It marks a moment in a run's past.
    runs: tuple[str, ...]


LIGHT = Colours(
    window="#f2f3f5",
    base="#ffffff",
    border="#d8dbe0",
    text="#1f2329",
    muted="#666e7a",
    accent="#1f6fd0",
    on_accent="#ffffff",
    selection="#d5e6fb",
    error="#c02c2c",
    warning="#9a5b00",
    success="#1d7a46",
    keyword="#7d3cc0",
    string="#1d7a46",
    number="#a85200",
    likely="#3d8fe8",
    middling="#b46bd0",
    unlikely="#f08a1c",
    paused="#c27c00",
    past="#8448d0",
    runs=("#0072b2", "#c96a00", "#00896a", "#b35c96", "#5b5fc7", "#857a00"),
)
DARK = Colours(
    window="#23262c",
    base="#1a1c21",
    border="#373b44",
    text="#dfe2e8",
    muted="#939aa7",
    accent="#62a8f5",
    on_accent="#0e1622",
    selection="#29436a",
    error="#f58080",
    warning="#eab05c",
    success="#6ccb92",
    keyword="#c79bf2",
    string="#8fd1a0",
    number="#f0b070",
    likely="#4d9bef",
    middling="#b878d8",
    unlikely="#f5962f",
    paused="#f0c050",
    past="#bb92f5",
    runs=("#56b4e9", "#e69f00", "#34c39c", "#dd94c0", "#9b9ff5", "#d8cc48"),
)

_STYLE = """
QMainWindow::separator {{ background: {border}; width: 1px; height: 1px; }}
QMenuBar, QToolBar, QStatusBar {{ background: {window}; border: none; }}
QMenuBar::item:selected {{ background: {selection}; }}
QToolBar {{ border-bottom: 1px solid {border}; padding: 4px 6px; spacing: 4px; }}
QStatusBar {{ border-top: 1px solid {border}; }}
QStatusBar::item {{ border: none; }}
QToolButton, QPushButton {{ border: 1px solid transparent; border-radius: 4px; padding: 3px 8px; }}
QPushButton, QToolButton#picker {{ border-color: {border}; background: {base}; }}
QToolButton#picker {{ padding-right: 18px; }}
QToolButton#picker::menu-indicator {{ subcontrol-position: right center; right: 6px; }}
QToolButton#bare {{ padding: 1px; }}
QToolButton#step {{ padding: 3px 1px; }}
QToolBar::separator {{ background: {border}; width: 1px; margin: 4px 2px; }}
QToolButton#small {{ padding: 1px 4px; border-color: {border}; }}
QToolButton#small:hover, QToolButton#small:focus {{ border-color: {accent}; }}
QToolButton:hover, QPushButton:hover, QToolButton:focus, QPushButton:focus {{ border-color: {accent}; }}
QToolButton:checked {{ background: {selection}; }}
QToolButton#primary, QPushButton#primary {{ background: {accent}; color: {on_accent}; font-weight: bold; }}
QPushButton#primary:disabled, QToolButton#primary:disabled {{ background: {border}; color: {muted}; }}
QLineEdit, QDoubleSpinBox, QPlainTextEdit#field {{ background: {base}; border: 1px solid {border};
    border-radius: 4px; }}
QLineEdit {{ padding: 3px; }}
QDoubleSpinBox {{ padding: 1px 3px; }}
QComboBox:editable {{ background-color: {window}; }}
QLineEdit:focus, QDoubleSpinBox:focus, QPlainTextEdit#field:focus {{ border-color: {accent}; }}
QTreeView, QListView, QTableView, QScrollArea, QTabWidget::pane {{ border: none; }}
QTreeView, QListView {{ outline: none; }}
QTreeView::item, QListView::item {{ padding: 3px 2px; }}
QTreeView#dense::item {{ padding: 1px 2px; min-height: 17px; }}
QCheckBox::indicator:unchecked, QTreeView::indicator:unchecked {{ background: {base}; border: 1px solid {muted};
    border-radius: 2px; width: 11px; height: 11px; }}
QTreeView::item:selected, QListView::item:selected {{ background: {selection}; color: {text}; }}
QHeaderView::section {{ background: {base}; color: {muted}; border: none; border-bottom: 1px solid {border};
    padding: 3px 6px; }}
QTableView#rows::item {{ padding: 0 3px; border: none; }}
QTableView#rows::item:selected {{ background: {selection}; color: {text}; }}
QTableView#rows QHeaderView {{ background: {base}; }}
QTabBar::tab {{ background: {window}; color: {muted}; padding: 5px 6px 5px 12px;
    border-top: 2px solid transparent; border-right: 1px solid {border}; }}
QMainWindow > QTabBar::tab, QTabBar#even::tab {{ padding: 4px 12px; }}
QTabBar::tab:selected {{ background: {base}; color: {text}; border-top-color: {accent}; }}
QSplitter::handle {{ background: {border}; }}
QProgressBar {{ border: none; border-radius: 3px; background: {border}; max-height: 6px; }}
QProgressBar::chunk {{ border-radius: 3px; background: {accent}; }}
QScrollBar {{ background: {base}; border: none; }}
QScrollBar:vertical {{ width: 11px; }}
QScrollBar:horizontal {{ height: 11px; }}
QScrollBar::handle {{ background: {border}; border-radius: 3px; margin: 2px; min-width: 7px; min-height: 7px; }}
QScrollBar::handle:vertical {{ min-height: 28px; }}
QScrollBar::handle:horizontal {{ min-width: 28px; }}
QScrollBar::handle:hover {{ background: {muted}; }}
QScrollBar::add-line, QScrollBar::sub-line {{ width: 0; height: 0; }}
QScrollBar::add-page, QScrollBar::sub-page {{ background: none; }}
QToolTip {{ background: {base}; color: {text}; border: 1px solid {border}; padding: 4px; }}
QLabel#muted {{ color: {muted}; }}
QLabel#placeholder {{ color: {muted}; background: {base}; }}
QWidget#sheet {{ background: {base}; }}
QLabel#error {{ color: {error}; }}
QLabel#heading {{ color: {muted}; font-weight: bold; }}
QFrame#banner {{ border-bottom: 1px solid {border}; }}
QFrame#banner QToolButton#small {{ background: {base}; }}
QFrame#rule {{ background: {border}; }}
QLabel#popup, QListView#popup {{ background: {window}; border: 1px solid {border}; }}
QListView#popup::item {{ padding: 1px 2px; }}
QFrame#palette {{ background: {base}; border: 1px solid {accent}; }}
"""


def tint(colour: str | QColor, opacity: float) -> QColor:
    result = QColor(colour)
    result.setAlphaF(opacity)
    return result


@functools.cache
def ink(colour: str, opacity: float = 1) -> QColor:
    """Returns a cached `tint`, for loops that paint. The colour is shared, so callers must not change it."""
    return tint(colour, opacity)


def code_font() -> QFont:
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    font.setStyleHint(QFont.StyleHint.Monospace)
    font.setPointSizeF(max(QApplication.font().pointSizeF(), 10))
    return font


@functools.cache
def _blend(stops: tuple[str, str, str], level: float) -> QColor:
    upper = level > 0.5
    low, high, share = QColor(stops[upper]), QColor(stops[upper + 1]), min(2 * level - upper, 1)
    ends = (low.redF(), high.redF()), (low.greenF(), high.greenF()), (low.blueF(), high.blueF())
    red, green, blue = (a + (b - a) * share for a, b in ends)
    return QColor.fromRgbF(red, green, blue)


def app_icon() -> QIcon:
    return QIcon(str(resources.files("assets") / "icon.svg"))


class Theme(QObject):
    changed = Signal()

    def __init__(self, name: ThemeName, parent: QObject) -> None:
        super().__init__(parent)
        self.name = name
        self.colours = LIGHT
        self._icons: dict[tuple[str, str], QIcon] = {}
        QApplication.setStyle("Fusion")
        QApplication.styleHints().colorSchemeChanged.connect(self._apply)
        self._apply()

    def choose(self, name: ThemeName) -> None:
        self.name = name
        self._apply()

    def icon(self, name: str, colour: str | None = None) -> QIcon:
        key = name, colour or self.colours.muted
        if key not in self._icons:
            self._icons[key] = glyph(name, QColor(key[1]), tint(self.colours.muted, 0.4))
        return self._icons[key]

    def run_colour(self, number: int) -> str:
        return self.colours.runs[(number - 1) % len(self.colours.runs)]

    def probability_colour(self, probability: float) -> QColor:
        """Returns a colour between orange, for an unlikely token, and blue, for a certain one."""
        colours = self.colours
        return _blend((colours.unlikely, colours.middling, colours.likely), round(probability, 2))

    def surprise_shade(self, level: float) -> QColor:
        """Returns a background for text. It is faint for an expected token, so that surprises stand out."""
        return tint(self.probability_colour(level), 0.13 + 0.47 * (1 - level) ** 2)

    def _apply(self) -> None:
        system_dark = QApplication.styleHints().colorScheme() == Qt.ColorScheme.Dark
        dark = self.name == "dark" or (self.name == "system" and system_dark)
        self.colours = colours = DARK if dark else LIGHT
        role = QPalette.ColorRole
        text_roles = role.Text, role.WindowText, role.ButtonText
        palette = QPalette(QColor(colours.window))
        for roles, colour in (
            ((role.Base, role.ToolTipBase), colours.base),
            ((role.AlternateBase,), colours.window),
            ((*text_roles, role.ToolTipText, role.HighlightedText), colours.text),
            ((role.Highlight,), colours.selection),
            ((role.PlaceholderText,), colours.muted),
            ((role.Link, role.Accent), colours.accent),
        ):
            for each in roles:
                palette.setColor(each, QColor(colour))
        for each in text_roles:
            palette.setColor(QPalette.ColorGroup.Disabled, each, tint(colours.muted, 0.6))
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        application.setPalette(palette)
        application.setStyleSheet(_STYLE.format(**vars(colours)))
        self.changed.emit()
