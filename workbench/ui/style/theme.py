"""The window's light and dark themes: colours, spacing, the style sheet and icons."""

import functools
from importlib import resources
from pathlib import Path

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPalette
from PySide6.QtWidgets import QApplication

from workbench.state.colours import DARK, LIGHT, level_colour, level_opacity
from workbench.state.colours import Colours as Colours
from workbench.state.workspace.settings import ThemeName
from workbench.ui.style.icons import glyph

GAP = 4  # Margins and spacings are multiples of this many pixels.


_STYLE = """
QMainWindow::separator {{ background: {border}; width: 1px; height: 1px; }}
QDialogButtonBox {{ dialogbuttonbox-buttons-have-icons: 0; }}
QMenuBar, QToolBar, QStatusBar {{ background: {window}; border: none; }}
QMenuBar::item {{ background: transparent; padding: 3px 8px; margin-top: 2px; }}
QMenuBar::item:selected {{ background: {selection}; }}
QToolBar {{ border-bottom: 1px solid {border}; padding: 4px 6px; spacing: 4px; }}
QStatusBar {{ border-top: 1px solid {border}; }}
QStatusBar::item {{ border: none; }}
QToolButton, QPushButton {{ border: 1px solid transparent; border-radius: 4px; padding: 3px 8px; }}
QPushButton, QToolButton#picker {{ border-color: {border}; background: {base}; }}
QToolButton#picker {{ padding-right: 18px; }}
QToolButton#picker::menu-indicator {{ subcontrol-position: right center; right: 6px; }}
QToolButton#bare {{ padding: 1px; }}
QToolButton#layout {{ padding: 1px 2px; margin-top: 2px; }}
QToolButton#step {{ padding: 3px 1px; }}
QToolBar::separator {{ background: {border}; width: 1px; margin: 4px 2px; }}
QToolButton#small {{ padding: 1px 4px; border-color: {border}; }}
QToolButton#small:hover, QToolButton#small:focus {{ border-color: {accent}; }}
QToolButton:hover, QPushButton:hover, QToolButton:focus, QPushButton:focus {{ border-color: {accent}; }}
QToolButton:checked {{ background: {selection}; }}
QToolButton#primary:focus, QPushButton#primary:focus {{ border-color: {text}; }}
QTabBar::tab:selected:focus {{ background: {selection}; }}
QToolButton#primary, QPushButton#primary {{ background: {accent}; color: {on_accent}; font-weight: bold; }}
QPushButton#primary:disabled, QToolButton#primary:disabled {{ background: {border}; color: {muted}; }}
QLineEdit, QDoubleSpinBox, QPlainTextEdit#field {{ background: {base}; border: 1px solid {border};
    border-radius: 4px; }}
QLineEdit {{ padding: 3px; }}
QDoubleSpinBox {{ padding: 1px 3px; }}
QComboBox:editable {{ background-color: {window}; }}
QComboBox:focus:!editable, QCheckBox:focus {{ background-color: {selection}; }}
QLineEdit:focus, QDoubleSpinBox:focus, QPlainTextEdit#field:focus {{ border-color: {accent}; }}
QTreeView, QListView, QTableView, QScrollArea, QTabWidget::pane {{ border: none; }}
QTreeView, QListView {{ outline: none; }}
QTreeView::item, QListView::item {{ padding: 3px 2px; }}
QTreeView#dense::item {{ padding: 1px 2px; min-height: 17px; }}
QCheckBox::indicator:unchecked, QTreeView::indicator:unchecked {{ background: {base}; border: 1px solid {muted};
    border-radius: 2px; width: 11px; height: 11px; }}
QCheckBox::indicator:checked, QTreeView::indicator:checked {{ background: {ticked}; border: 1px solid {accent};
    border-radius: 2px; width: 11px; height: 11px; image: url("{tick}"); }}
QCheckBox::indicator:checked:disabled {{ background: {muted}; border-color: {muted}; }}
QTreeView::item:selected, QListView::item:selected, QTreeView::item:focus, QListView::item:focus {{
    background: {selection}; color: {text}; }}
QHeaderView::section {{ background: {base}; color: {muted}; border: none; border-bottom: 1px solid {border};
    padding: 3px 6px; }}
QTableView#rows::item {{ padding: 0 3px; border: none; }}
QTableView#rows::item:selected {{ background: {selection}; color: {text}; }}
QTableView#rows QHeaderView {{ background: {base}; }}
QTabBar::tab {{ background: {window}; color: {muted}; padding: 5px 6px 5px 12px;
    border-top: 2px solid transparent; border-right: 1px solid {border}; }}
QMainWindow > QTabBar::tab {{ padding: 4px 7px; }}
QTabBar#even::tab {{ padding: 4px 12px; }}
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
        return ink(level_colour(self.colours, probability))

    def surprise_shade(self, level: float) -> QColor:
        """Returns a background for text. It is faint for an expected token, so that surprises stand out."""
        return tint(self.probability_colour(level), level_opacity(level, steep=True))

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
        # The tick is white, so its box has the darker accent in both themes.
        tick = Path(str(resources.files("assets") / "tick.svg")).as_posix()
        application.setStyleSheet(_STYLE.format(**vars(colours), tick=tick, ticked=LIGHT.accent))
        self.changed.emit()
