"""The launch form: a field for each parameter of the current inferlet's `main`."""

import itertools
import shlex
from collections.abc import Callable
from typing import Any

from PySide6.QtCore import QRegularExpression
from PySide6.QtGui import QRegularExpressionValidator
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFormLayout,
    QLineEdit,
    QScrollArea,
    QWidget,
)

from engine.protocol.values import Parameter
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.theme import GAP
from workbench.ui.widgets import TextField, column, configure, exact_text, plain_label, spinner

MOST_COPIES = 128
# A component declares no parameters, so its form is one command line.
COMMAND_LINE = [Parameter("arguments", "str", default_code="as in a shell: --name 'two words'")]


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def arguments_for(parameters: list[Parameter], values: dict[str, str]) -> list[str]:
    """Flags for the fields that the user changed. The others follow the defaults in the source."""
    if parameters is COMMAND_LINE:
        try:
            return shlex.split(values.get("arguments", ""))
        except ValueError as error:
            raise ValueError(f"Cannot split the arguments: {str(error).lower()}.") from None
    arguments = []
    for parameter in parameters:
        text = values.get(parameter.name)
        if text is None:
            continue
        if parameter.nullable and not text:
            arguments.append("--no-" + parameter.flag[2:])
        elif parameter.many:
            arguments += [f"{parameter.flag}={line}" for line in text.split("\n") if line] or [parameter.flag]
        else:
            arguments.append(f"{parameter.flag}={text}")
    return arguments


def _field(parameter: Parameter, text: str, on_change: Callable[[str], None]) -> QWidget:
    unset = parameter.default_code or (
        "required" if parameter.required else "None" if parameter.nullable else ""
    )
    definite = not (parameter.nullable or parameter.required or parameter.default_code)
    if parameter.many or (parameter.kind == "str" and not parameter.choices):
        box = TextField()
        box.setPlainText(text)
        box.setPlaceholderText(", ".join(filter(None, [unset, "one per line" * parameter.many])))
        box.textChanged.connect(lambda: on_change(exact_text(box)))
        return box
    if parameter.kind == "bool" and definite:
        check = configure(QCheckBox(), checked=text == "True")
        check.toggled.connect(lambda on: on_change(str(on)))
        return check
    if parameter.choices or parameter.kind == "bool":
        combo = QComboBox()
        if not definite:
            combo.addItem(f"({unset})", "")
        for choice in map(_as_text, parameter.choices or [True, False]):
            combo.addItem(choice, choice)
        combo.setCurrentIndex(combo.findData(text))
        combo.currentIndexChanged.connect(lambda: on_change(combo.currentData()))
        return combo
    line = QLineEdit(text, placeholderText=unset)
    line.textChanged.connect(on_change)
    return line


class LaunchPanel(Panel):
    title = "Launch"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.fields: dict[str, QWidget] = {}
        self._shown: tuple[list[Parameter], dict[str, str]] | None = None
        self.problem = plain_label(role="error", wrap=True)
        self.problem.setMargin(2 * GAP)
        self.problem.hide()
        self.seed = configure(QLineEdit(), placeholderText="random", accessibleName="Seed of the run")
        self.seed.setValidator(QRegularExpressionValidator(QRegularExpression("[0-9]{0,18}"), self))
        sheet = configure(QWidget(), objectName="sheet")
        self._form = QFormLayout(sheet)
        self._form.setContentsMargins(*[2 * GAP] * 4)
        self._form.setVerticalSpacing(GAP)
        self._form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        self._form.addRow(plain_label("run seed", "muted"), self.seed)
        self.copies = spinner("Copies: how many runs to start, each with the next seed", 1, MOST_COPIES, 1)
        self._form.addRow(plain_label("copies", "muted"), self.copies)
        scroller = QScrollArea(widgetResizable=True)
        scroller.setWidget(sheet)
        self.set_content(column(self.problem, scroller))
        self.clear()

    def clear(self, text: str = "The parameters of an inferlet's main() appear here.") -> None:
        self._shown = None
        self.show_empty(text)

    def show_problem(self, text: str) -> None:
        self.problem.setText(text)
        self.problem.setVisible(bool(text))

    def show_parameters(self, name: str, parameters: list[Parameter], values: dict[str, str]) -> None:
        """The form writes into `values` whatever the user changes."""
        self.show_content(name)
        if self._shown and self._shown[0] == parameters and self._shown[1] is values:
            return
        self._shown = parameters, values
        while self._form.rowCount() > 2:
            self._form.removeRow(0)
        self.fields = {}
        for parameter in parameters:
            default = _as_text(parameter.default)

            def on_change(text: str, name: str = parameter.name, default: str = default) -> None:
                values[name] = text
                if text == default:
                    del values[name]
                self.show_problem("")

            field = _field(parameter, values.get(parameter.name, default), on_change)
            field.setAccessibleName(parameter.name)
            self._form.insertRow(len(self.fields), plain_label(parameter.name), field)
            self.fields[parameter.name] = field
        for first, second in itertools.pairwise([*self.fields.values(), self.seed, self.copies]):
            QWidget.setTabOrder(first, second)
