"""The form for all the samplers. A setting follows the model's recommendation until the user changes it."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from PySide6.QtCore import QLocale, QSignalBlocker, Qt, Signal
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QDoubleSpinBox, QGridLayout, QLabel, QSizePolicy, QWidget

from workbench.state.workspace.samplers import CONTROLS, Chosen, arguments_of, is_on, stops_of, values_of
from workbench.ui.style.theme import GAP, Theme
from workbench.ui.widgets.basic import IconButton, TextField, button, configure, exact_text, plain_label

_FIRST = list(CONTROLS)[: list(CONTROLS).index("seed") + 1]  # The others are folded away.
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def _escaped(text: str) -> str:
    return text.translate(str.maketrans(_ESCAPES))


def _unescaped(text: str) -> str:
    meanings = {escape: meaning for meaning, escape in _ESCAPES.items()}
    return re.sub(r"\\[\\nt]", lambda found: meanings[found[0]], text)


class _Number(QDoubleSpinBox):
    def __init__(self, name: str) -> None:
        super().__init__()
        control = CONTROLS[name]
        configure(self, accessibleName=control.label, toolTip=control.tip, minimumWidth=16 * GAP)
        self.setLocale(QLocale.c())
        self.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setDecimals(0 if control.step == 1 else 6)
        self.setRange(control.low, control.high)
        self.setSingleStep(control.step)
        if control.off == control.low:
            self.setSpecialValueText("random" if name == "seed" else "off")

    def textFromValue(self, value: float) -> str:
        return f"{value:f}".rstrip("0").rstrip(".")

    def wheelEvent(self, event: QWheelEvent) -> None:
        """Scrolling past the form must not change it."""
        if self.hasFocus():
            super().wheelEvent(event)
        else:
            event.ignore()


class SamplerForm(QWidget):
    """`chosen` has only what the user has changed. Store that when `changed` is emitted."""

    changed = Signal()

    def __init__(self, theme: Theme, chosen: Chosen | None = None, max_tokens: int | None = None) -> None:
        """`max_tokens` replaces the usual default of that setting."""
        super().__init__()
        self.chosen: Chosen = {}
        self._length = {"max_tokens": max_tokens} if max_tokens else {}
        self._recommended: Mapping[str, float] = {}
        self.boxes = {name: _Number(name) for name in CONTROLS}
        self.stop = configure(TextField(), accessibleName="Stop at", placeholderText="one on each line")
        self.stop.setToolTip("The text ends before any of these. Write \\n for a line break.")
        self.stop.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.more = button("More samplers", "", self._show_rows, checkable=True)
        self.note = plain_label(role="muted", wrap=True)
        self.resets: dict[str, IconButton] = {}
        self._rows: dict[str, tuple[QLabel, QWidget]] = {}
        self._grid = grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setSpacing(GAP)
        grid.setColumnStretch(1, 1)
        for name, box in self.boxes.items():
            self._add_row(theme, name, box)
            box.valueChanged.connect(partial(self._choose, name))
            if name == _FIRST[-1]:
                grid.addWidget(self.more, grid.rowCount(), 0, 1, 3, Qt.AlignmentFlag.AlignLeft)
        self._add_row(theme, "stop", self.stop)
        self.stop.textChanged.connect(self._choose_stops)
        grid.addWidget(self.note, grid.rowCount(), 0, 1, 3)
        self.show_chosen(chosen or {})

    def arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments of `generate` that the form shows."""
        return arguments_of(self.chosen, self._defaults())

    def show_chosen(self, chosen: Chosen) -> None:
        self.chosen = dict(chosen)
        with QSignalBlocker(self):
            self.stop.setPlainText("\n".join(map(_escaped, stops_of(chosen))))
        self._show_values()

    def recommend(self, recommended: Mapping[str, float]) -> None:
        """Takes the `ModelInfo.recommended` of the model that will generate."""
        if recommended != self._recommended:
            self._recommended = recommended
            self._show_values()

    def _defaults(self) -> dict[str, float]:
        return {**self._recommended, **self._length}

    def _add_row(self, theme: Theme, name: str, field: QWidget) -> None:
        label = configure(plain_label(field.accessibleName(), "muted"), toolTip=field.toolTip())
        reset = IconButton(theme, "restore", f"Reset {field.accessibleName()}", partial(self._reset, name))
        policy = reset.sizePolicy()
        policy.setRetainSizeWhenHidden(name in _FIRST)
        reset.setSizePolicy(policy)
        self._rows[name], self.resets[name], line = (label, field), reset, self._grid.rowCount()
        for place, widget in enumerate((label, field, reset)):
            self._grid.addWidget(widget, line, place)

    def _choose(self, name: str, value: float) -> None:
        self.chosen[name] = int(value) if CONTROLS[name].step == 1 else value
        self._show_rows()
        self.changed.emit()

    def _choose_stops(self) -> None:
        self.chosen.pop("stop", None)
        if stops := [_unescaped(line) for line in exact_text(self.stop).split("\n") if line]:
            self.chosen["stop"] = stops
        self._show_rows()
        self.changed.emit()

    def _reset(self, name: str) -> None:
        self.show_chosen({key: value for key, value in self.chosen.items() if key != name})
        self.changed.emit()

    def _show_values(self) -> None:
        for name, value in values_of(self.chosen, self._defaults()).items():
            with QSignalBlocker(self.boxes[name]):
                self.boxes[name].setValue(value)
        known = [(CONTROLS[name], value) for name, value in self._recommended.items() if name in CONTROLS]
        listed = ", ".join(f"{control.label} {value:g}" for control, value in known)
        self.note.setText(f"The model recommends {listed}." if listed else "")
        self.note.setVisible(bool(listed))
        self._show_rows()

    def _show_rows(self) -> None:
        """A setting that is in effect is never folded away."""
        values, in_effect = values_of(self.chosen, self._defaults()), self.arguments()
        for name, (label, field) in self._rows.items():
            shown = name in _FIRST or name in in_effect or self.more.isChecked() or field.hasFocus()
            label.setVisible(shown)
            field.setVisible(shown)
            field.setEnabled(name == "stop" or not CONTROLS[name].needs or is_on(name, values))
            self.resets[name].setVisible(shown and name in self.chosen)
