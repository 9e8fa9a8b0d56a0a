"""Turns a widget into a small PNG file."""

from PIL import Image, ImageQt
from PySide6.QtCore import QPoint, QRect
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import QApplication

_LAST_FRAME_MS = 500  # Some views draw only after a pause.


def shoot(user, subject):
    """The subject is a widget, or a rectangle of the window."""
    user.window.hub.changed.emit()
    user.qtbot.wait(_LAST_FRAME_MS)
    if bug := user.window.banners.shown.get("bug"):
        raise AssertionError(bug.text.text())
    picture = user.window.grab(subject) if isinstance(subject, QRect) else subject.grab()
    with QPainter(picture) as painter:  # Popups are windows of their own, which a grab leaves out.
        for popup in QApplication.topLevelWidgets():
            if popup.isVisible() and popup.parent() and popup.parentWidget().window() is subject:
                painter.drawPixmap(subject.mapFromGlobal(popup.mapToGlobal(QPoint())), popup.grab())
    return ImageQt.fromqpixmap(picture).convert("RGB")


def save(picture, path):
    """A palette makes the file a third of the size. Pillow's other methods visibly shift some colours."""
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE).save(
        path, optimize=True
    )
