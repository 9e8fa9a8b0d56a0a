"""The fields of the launch form."""

from collections.abc import Callable
from typing import Any

import shiboken6
from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QCheckBox, QComboBox, QLineEdit, QWidget

from engine.protocol.values import MAX_MESSAGE, Parameter
from workbench.state.workspace.launch_form import quoted
from workbench.ui.hub import Hub
from workbench.ui.widgets.basic import IconButton, TextField, configure, exact_text, row
from workbench.ui.widgets.files import choose_source, dragged_paths

OnChange = Callable[[str], None]

_FILE_HINTS = {"file": "", "json": "a table's file or JSON", "array": "an array's file or JSON"}


def as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def _line(text: str, hint: str, on_change: OnChange) -> QLineEdit:
    line = QLineEdit(placeholderText=hint, maxLength=MAX_MESSAGE)  # Qt's default would cut a long paste.
    line.setText(text)
    line.textChanged.connect(on_change)
    return line


def _box(text: str, hint: str, on_change: OnChange) -> TextField:
    box = TextField()
    box.setPlainText(text)
    box.setPlaceholderText(hint)
    box.textChanged.connect(lambda: on_change(exact_text(box)))
    return box


class FileField(QWidget):
    """A field for a path that is typed, picked or dropped. With a `separator`, it collects several paths."""

    def __init__(
        self, hub: Hub, text: str, hint: str, on_change: OnChange, separator: str = "", filters: str = ""
    ) -> None:
        super().__init__()
        self._separator, self._filters = separator, filters
        self.edit = (_box if separator == "\n" else _line)(text, hint, on_change)
        self.edit.setAcceptDrops(False)
        self.picker = IconButton(
            hub.theme, "folder-open-outline", "Choose a file…", lambda: hub.spawn(self._pick())
        )
        self.setLayout(row(self.edit, self.picker, spacing=1))
        self.setFocusProxy(self.edit)
        self.setAcceptDrops(True)

    def setAccessibleName(self, name: str) -> None:
        """Names the text box too, since that is the control which takes the focus."""
        super().setAccessibleName(name)
        self.edit.setAccessibleName(name)
        self.picker.setAccessibleName(f"Choose a file for {name}")

    def show_path(self, text: str) -> None:
        if isinstance(self.edit, TextField):
            self.edit.setPlainText(text)
        else:
            self.edit.setText(text)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(dragged_paths(event)))

    def dropEvent(self, event: QDropEvent) -> None:
        for path in dragged_paths(event):
            self._take(str(path))
        event.accept()

    async def _pick(self) -> None:
        name = await choose_source(self.window(), f"Choose a file for {self.accessibleName()}", self._filters)
        if name and shiboken6.isValid(self):  # The form may have been rebuilt while the dialog was open.
            self._take(name)

    def _take(self, path: str) -> None:
        if isinstance(self.edit, TextField):
            paths = [exact_text(self.edit).rstrip("\n"), path]
        else:
            paths = [self.edit.text(), quoted(path)] if self._separator else [path]
        self.show_path(self._separator.join(filter(None, paths)))


def sweep_field(hub: Hub, parameter: Parameter, text: str, on_change: OnChange) -> QWidget:
    hint = "values, with commas between"
    is_file = parameter.kind in _FILE_HINTS
    field = FileField(hub, text, hint, on_change, ", ") if is_file else _line(text, hint, on_change)
    field.setToolTip('Values, with commas between. Quote a list, or a text that has commas: "8,16", "32,64"')
    return field


def first_sweep(parameter: Parameter, text: str) -> str:
    """Returns the text that a sweep field starts with: all the parameter's choices, or else its value."""
    if not parameter.many and (parameter.choices or parameter.kind == "bool"):
        return ", ".join(quoted(str(each)) for each in parameter.choices or [False, True])
    return text and quoted(text.replace("\n", ",") if parameter.many else text)


def value_field(hub: Hub, parameter: Parameter, text: str, on_change: OnChange) -> QWidget:
    without_default = "required" if parameter.required else "None" if parameter.nullable else ""
    unset = parameter.default_code or without_default
    hint = ", ".join(filter(None, [unset, _FILE_HINTS.get(parameter.kind), "one per line" * parameter.many]))
    definite = not (parameter.nullable or parameter.required or parameter.default_code)
    if parameter.kind in _FILE_HINTS:
        return FileField(hub, text, hint, on_change, "\n" * parameter.many)
    if parameter.many or (parameter.kind == "str" and not parameter.choices):
        return _box(text, hint, on_change)
    if parameter.kind == "bool" and definite:
        check = configure(QCheckBox(), checked=text == "True")
        check.toggled.connect(lambda on: on_change(str(on)))
        return check
    if parameter.choices or parameter.kind == "bool":
        combo = QComboBox()
        if not definite:
            combo.addItem(f"({unset})", "")
        for choice in map(as_text, parameter.choices or [True, False]):
            combo.addItem(choice, choice)
        combo.setCurrentIndex(combo.findData(text))
        combo.currentIndexChanged.connect(lambda: on_change(combo.currentData()))
        return combo
    return _line(text, hint, on_change)
