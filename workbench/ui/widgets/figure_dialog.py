"""The dialog that exports a figure. It chooses the format, the page and the titles, beside a preview."""

import asyncio
from functools import partial
from typing import get_args

from msgspec.structs import replace
from PySide6.QtCore import QRect, Qt
from PySide6.QtGui import QImage, QPainter, QPaintEvent
from PySide6.QtWidgets import QCheckBox, QDialog, QFormLayout, QLineEdit, QPushButton, QWidget

from workbench.figures.data import Figure
from workbench.figures.page import (
    FONT_SIZES,
    LONGEST,
    PRESETS,
    RESOLUTIONS,
    SHORTEST,
    FigureError,
    Format,
    Page,
)
from workbench.figures.titles import retitled, titles_of
from workbench.state.spelling import one_line
from workbench.ui.hub import Hub
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import (
    choices,
    column,
    configure,
    fit_screen,
    plain_label,
    push,
    row,
    single_shot,
    spinner,
)
from workbench.ui.widgets.files import choose_target, save

_FORMATS: tuple[Format, ...] = get_args(Format)
_CUSTOM = "Custom"
_PREVIEW_PIXELS, _PREVIEW_DPI = 2_000_000, 600
_TYPING_PAUSE_MS = 250
_MOST_TITLES = 6


def _render(figure: Figure, page: Page, format: Format, most_pixels: int | None = None) -> bytes:
    """Runs on another thread, since it imports matplotlib."""
    from workbench.figures.render import render

    return render(figure, page, format, most_pixels)


class Preview(QWidget):
    def __init__(self) -> None:
        super().__init__()
        configure(self, accessibleName="Preview")
        self.setMinimumSize(100 * GAP, 80 * GAP)
        self.image = QImage()

    def show_image(self, image: QImage) -> None:
        self.image = image
        self.update()

    def paintEvent(self, _: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), Qt.GlobalColor.gray)
            if self.image.isNull():
                return
            room = self.rect().adjusted(2 * GAP, 2 * GAP, -2 * GAP, -2 * GAP)
            box = QRect(
                room.topLeft(), self.image.size().scaled(room.size(), Qt.AspectRatioMode.KeepAspectRatio)
            )
            box.moveCenter(room.center())
            pixels = box.size() * self.devicePixelRatioF()
            painter.drawImage(box, self.image.scaled(pixels, mode=Qt.TransformationMode.SmoothTransformation))


class FigureDialog(QDialog):
    def __init__(self, hub: Hub, parent: QWidget, figure: Figure, name: str) -> None:
        """`name` is offered for the file, without a suffix."""
        super().__init__(parent)
        self.setWindowTitle("Export a figure")
        self._hub, self._figure, self._name = hub, figure, name
        self._previewing: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._look: object = None  # This is all that the preview depends on.
        self._typing = single_shot(self, _TYPING_PAUSE_MS, self._start_preview)
        page = hub.settings.figure_page
        self.format = choices("Format", [each.upper() for each in _FORMATS], self._note_change)
        self.format.setCurrentText(hub.settings.figure_format.upper())
        self.preset = choices("Size", [*PRESETS, _CUSTOM], self._take_preset)
        self.width_box = spinner("Width", SHORTEST, LONGEST, page.width)
        self.height_box = spinner("Height", 0, LONGEST, page.height, zero="as needed")
        self.font_box = spinner("Font size", *FONT_SIZES, page.font_size)
        self.dpi_box = spinner("Resolution", *RESOLUTIONS, page.dpi, 50)
        self.headed = configure(QCheckBox("Title above the figure"), checked=page.titles)
        self.headed.toggled.connect(self._note_change)
        self.titles: dict[str, QLineEdit] = {}
        self.preview, self.facts = Preview(), plain_label("Drawing…", "muted", wrap=True)
        self.problem = plain_label(role="error", wrap=True)
        self.save_button = configure(QPushButton("Save…"), objectName="primary", default=True)
        self.save_button.clicked.connect(self._start_saving)
        self.finished.connect(self._stop)
        self._lay_out()
        self._note_change()
        self._start_preview()

    @property
    def page(self) -> Page:
        sizes = self.width_box.value(), self.height_box.value(), self.font_box.value()
        return Page(*sizes, int(self.dpi_box.value()), self.headed.isChecked())

    @property
    def figure(self) -> Figure:
        changed = {old: field.text() for old, field in self.titles.items() if field.text() != one_line(old)}
        return retitled(self._figure, changed)

    def _lay_out(self) -> None:
        form = QFormLayout()
        form.setSpacing(2 * GAP)
        form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        units = {self.width_box: "mm", self.height_box: "mm", self.font_box: "pt", self.dpi_box: "dpi"}
        for box, unit in units.items():
            box.setSuffix(f" {unit}")
            box.valueChanged.connect(self._note_change)
        for control in (self.format, self.preset, *units):
            form.addRow(plain_label(control.accessibleName(), "muted"), control)
        if any(part.title for part in self._figure):
            form.addRow(self.headed)
        for text, role in list(titles_of(self._figure).items())[:_MOST_TITLES]:
            self.titles[text] = field = configure(
                QLineEdit(one_line(text)), accessibleName=role, cursorPosition=0
            )
            field.textChanged.connect(self._note_change)
            form.addRow(plain_label(role, "muted"), field)
        buttons = row(push("Cancel", "", self.reject), self.save_button)
        buttons.insertStretch(0)
        side = QWidget()
        side.setFixedWidth(76 * GAP)
        side.setLayout(fields := column(self.problem, self.facts, buttons, spacing=2))
        fields.insertLayout(0, form)
        fields.insertStretch(1)
        self.setLayout(row(self.preview, side, margin=4, spacing=4, grow=self.preview))
        fit_screen(self, 250 * GAP, 140 * GAP)

    def _take_preset(self) -> None:
        if page := PRESETS.get(self.preset.currentText()):
            self.width_box.setValue(page.width)
            self.height_box.setValue(page.height)
            self.font_box.setValue(page.font_size)

    def _note_change(self) -> None:
        page = self.page
        sizes = {(each.width, each.height, each.font_size): name for name, each in PRESETS.items()}
        self.preset.setCurrentText(sizes.get((page.width, page.height, page.font_size), _CUSTOM))
        self.dpi_box.setEnabled(self.format.currentText() == "PNG")
        look = replace(page, dpi=_PREVIEW_DPI), [field.text() for field in self.titles.values()]
        if look != self._look:
            self._look = look
            self._typing.start()

    def _start_preview(self) -> None:
        """A thread cannot be stopped, so the next preview waits for the one that is being drawn."""
        self._typing.stop()
        if self._previewing and not self._previewing.done():
            self._typing.start()
        else:
            self._previewing = self._hub.spawn(self._show_preview())

    async def _show_preview(self) -> None:
        page = self.page
        sharp = replace(page, dpi=_PREVIEW_DPI)
        try:
            image = QImage.fromData(
                await asyncio.to_thread(_render, self.figure, sharp, "png", _PREVIEW_PIXELS)
            )
        except FigureError as error:
            self.preview.show_image(QImage())
            self._show_outcome("", str(error))
        except Exception as error:  # The dialog hides the window's banner, which reports it too.
            self._show_outcome("", f"The figure cannot be drawn: {error}")
            raise
        else:
            self.preview.show_image(image)
            height = page.height or page.width * image.height() / image.width()
            self._show_outcome(f"{page.width:,.0f} × {height:,.0f} mm", "")

    def _show_outcome(self, facts: str, problem: str) -> None:
        self.facts.setText(facts)
        self.problem.setText(problem)

    def _start_saving(self) -> None:
        if not self._saving or self._saving.done():
            self._saving = self._hub.spawn(self._save())

    async def _save(self) -> None:
        chosen, page = _FORMATS[self.format.currentIndex()], self.page
        filters = f"{chosen.upper()} (*.{chosen})"
        if not (path := await choose_target(self, "Save the figure", f"{self._name}.{chosen}", filters)):
            return
        self._show_outcome("Saving…", "")
        try:
            if not (format := next((each for each in _FORMATS if path.suffix.lower() == f".{each}"), None)):
                raise FigureError("The file's name must end in .pdf, .svg or .png.")
            data = await asyncio.to_thread(_render, self.figure, page, format)
        except FigureError as error:
            self._show_outcome("", str(error))
            return
        self._hub.settings.figure_page, self._hub.settings.figure_format = page, format
        self._hub.touch()
        self._hub.spawn(save(self._hub, path, partial(bytes, data)))
        self.accept()

    def _stop(self) -> None:
        self._typing.stop()
        for task in filter(None, (self._previewing, self._saving)):
            task.cancel()
