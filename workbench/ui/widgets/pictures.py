"""Saves any view as a PNG or SVG picture."""

from PySide6.QtCore import QBuffer, QPoint, Qt
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgGenerator
from PySide6.QtWidgets import QGraphicsView, QWidget

from workbench.ui.hub import Hub
from workbench.ui.widgets.files import choose_target, save

_PNG_SCALE = 2


def _render(widget: QWidget, painter: QPainter) -> None:
    if isinstance(widget, QGraphicsView):
        QGraphicsView.render(widget, painter, widget.rect(), widget.viewport().rect())
    else:
        widget.render(painter, QPoint())


def picture(widget: QWidget, svg: bool) -> bytes:
    buffer = QBuffer()
    buffer.open(QBuffer.OpenModeFlag.WriteOnly)
    if svg:
        drawing = QSvgGenerator()
        drawing.setOutputDevice(buffer)
        drawing.setSize(widget.size())
        drawing.setViewBox(widget.rect())
        drawing.setResolution(widget.logicalDpiX())
        drawing.setTitle(widget.accessibleName())
        drawing.setDescription("")
        with QPainter(drawing) as painter:
            _render(widget, painter)
    else:
        image = QImage(widget.size() * _PNG_SCALE, QImage.Format.Format_ARGB32_Premultiplied)
        image.setDevicePixelRatio(_PNG_SCALE)
        image.setDotsPerMeterX(dots := round(widget.logicalDpiX() / 0.0254))
        image.setDotsPerMeterY(dots)
        image.fill(Qt.GlobalColor.transparent)
        with QPainter(image) as painter:
            _render(widget, painter)
        image.save(buffer, "PNG")  # type: ignore[call-overload]
    return bytes(buffer.data().data())


async def save_picture(hub: Hub, widget: QWidget, name: str) -> None:
    # Both formats are drawn first, because the view may change while the dialog is open.
    pictures = {".png": picture(widget, False), ".svg": picture(widget, True)}
    if path := await choose_target(widget, "Save as a picture", f"{name}.png", "PNG (*.png);;SVG (*.svg)"):
        await save(hub, path, lambda: pictures.get(path.suffix.lower(), pictures[".png"]))
