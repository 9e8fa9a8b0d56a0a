"""Draws Material Design icons from qtawesome's font.

The package itself is not imported, because the window would then take a fifth longer to start.
"""

import functools
import json
from importlib.util import find_spec
from pathlib import Path

from PySide6.QtCore import QPoint, QRect, QSize, Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QIconEngine, QPainter, QPixmap

_FILLED = 0.875  # A glyph fills this share of the icon's height.


@functools.cache
def _font() -> tuple[str, dict[str, str]]:
    """Loads the icon font. Returns its family, and each icon's code point by name."""
    package = find_spec("qtawesome")
    assert package
    assert package.origin
    folder = Path(package.origin).with_name("fonts")
    font, names = (next(folder.glob(f"materialdesignicons6-*.{kind}")) for kind in ("ttf", "json"))
    font_id = QFontDatabase.addApplicationFontFromData(font.read_bytes())
    return QFontDatabase.applicationFontFamilies(font_id)[0], json.loads(names.read_bytes())


class _Glyph(QIconEngine):
    def __init__(self, character: str, colour: QColor, disabled: QColor) -> None:
        super().__init__()
        self._character, self._colour, self._disabled = character, colour, disabled

    def clone(self) -> QIconEngine:
        return _Glyph(self._character, self._colour, self._disabled)

    def paint(self, painter: QPainter, rect: QRect, mode: QIcon.Mode, _: QIcon.State) -> None:
        font = QFont(_font()[0])
        font.setPixelSize(max(round(_FILLED * rect.height()), 1))
        painter.save()
        painter.setFont(font)
        painter.setPen(self._disabled if mode == QIcon.Mode.Disabled else self._colour)
        painter.drawText(rect, Qt.AlignmentFlag.AlignCenter, self._character)
        painter.restore()

    def pixmap(self, size: QSize, mode: QIcon.Mode, state: QIcon.State) -> QPixmap:
        pixmap = QPixmap(size)
        pixmap.fill(Qt.GlobalColor.transparent)
        with QPainter(pixmap) as painter:
            self.paint(painter, QRect(QPoint(), size), mode, state)
        return pixmap


def glyph(name: str, colour: QColor, disabled: QColor) -> QIcon:
    return QIcon(_Glyph(chr(int(_font()[1][name], 16)), colour, disabled))
