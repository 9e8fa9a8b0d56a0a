"""Offers sliders that preview other sampler settings on a recorded distribution."""

from functools import partial

import msgspec
from PySide6.QtCore import QSignalBlocker, Qt, Signal
from PySide6.QtWidgets import QGridLayout, QSlider, QWidget

from engine.protocol.values import Sampler
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import configure, plain_label

# For each setting: its name, the slider's steps in one unit, and the last step.
_SETTINGS = {
    "temperature": ("Temperature", 100, 300),
    "top_k": ("Top-k", 1, 200),
    "top_p": ("Top-p", 100, 100),
    "min_p": ("Min-p", 200, 200),
}


class Sliders(QWidget):
    moved = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.sampler = Sampler()
        self.sliders: dict[str, QSlider] = {}
        self._values = {name: plain_label() for name in _SETTINGS}
        self._recorded: Sampler | None = None
        grid = QGridLayout(self)
        grid.setContentsMargins(2 * GAP, GAP, 2 * GAP, 0)
        grid.setVerticalSpacing(0)
        for index, (name, (title, _, last)) in enumerate(_SETTINGS.items()):
            slider = self.sliders[name] = configure(
                QSlider(Qt.Orientation.Horizontal), maximum=last, accessibleName=title
            )
            slider.valueChanged.connect(partial(self._move, name))
            self._values[name].setMinimumWidth(self.fontMetrics().horizontalAdvance("0.000"))
            for offset, widget in enumerate((plain_label(title, "muted"), slider, self._values[name])):
                grid.addWidget(widget, index // 2, 3 * (index % 2) + offset)
        self.start_from(self.sampler)

    def start_from(self, recorded: Sampler) -> None:
        """The user's settings stay for as long as the tokens were drawn with the same ones."""
        if recorded != self._recorded:
            self._recorded = self.sampler = recorded
            for name, (_, steps, _) in _SETTINGS.items():
                with QSignalBlocker(slider := self.sliders[name]):
                    slider.setValue(min(round(getattr(recorded, name) * steps), slider.maximum()))
            self._label()

    def _move(self, name: str, position: int) -> None:
        steps = _SETTINGS[name][1]
        value = position / steps if steps > 1 else position
        self.sampler = msgspec.structs.replace(self.sampler, **{name: value})
        self._label()
        self.moved.emit()

    def _label(self) -> None:
        for name, shown in self._values.items():
            value = getattr(self.sampler, name)
            off = name != "temperature" and value == getattr(Sampler(), name)
            shown.setText("off" if off else f"{value:g}")
