"""The Launch panel is a form with a field for each parameter of the current inferlet's `main`."""

import asyncio
import copy
import itertools
import math
import time
from functools import partial
from pathlib import Path

from PySide6.QtCore import QRegularExpression, Qt
from PySide6.QtGui import QRegularExpressionValidator
from PySide6.QtWidgets import QFormLayout, QLabel, QLineEdit, QScrollArea, QWidget

from engine.protocol.errors import EngineError
from engine.protocol.values import Parameter
from workbench.client.threads import in_thread
from workbench.state.spelling import counted
from workbench.state.workspace.gallery import obstacles
from workbench.state.workspace.launch_form import COMMAND_LINE, MOST_COPIES, SEED_PATTERN, LaunchForm
from workbench.state.workspace.table_preview import TablePreview, preview
from workbench.ui.hub import Action, Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.services.environments import PYTHON_FILES
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import (
    IconButton,
    choices,
    column,
    configure,
    confirm,
    plain_label,
    row,
    single_shot,
    spinner,
)
from workbench.ui.widgets.fields import FileField, as_text, first_sweep, sweep_field, value_field
from workbench.ui.widgets.focus import tab_stops

LEVELS = "everything", "a summary"
_TABLE_FILES = "Tables (*.csv *.tsv *.json *.jsonl *.ndjson);;All files (*)"
_TYPING_PAUSE_MS = 250


class LaunchPanel(Panel):
    title = "Launch"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.fields: dict[str, QWidget] = {}
        self.sweepers: dict[str, IconButton] = {}
        self._name, self._parameters, self._entered = "", list[Parameter](), LaunchForm()
        self.problem = plain_label(role="error", wrap=True)
        self.problem.setMargin(2 * GAP)
        self.problem.hide()
        self.note = plain_label(role="muted", wrap=True)
        self.note.setMargin(2 * GAP)
        self.note.hide()
        self._example: str | None = None
        self.obstacle = plain_label(role="error", wrap=True)
        self.obstacle.setMargin(2 * GAP)
        self.obstacle.hide()
        self._folder, self._table = Path(), TablePreview()
        self._previewing: asyncio.Task[None] | None = None
        self._pause = single_shot(self, _TYPING_PAUSE_MS, self._start_preview)
        self.table_file = FileField(hub, "", "a run for each row", self._choose_table, filters=_TABLE_FILES)
        configure(
            self.table_file,
            accessibleName="table",
            toolTip="A CSV, TSV or JSON file. Each row is one run, and a column sets the parameter of its name.",
        )
        self.table_file.edit.setAccessibleName("Table whose rows are swept")
        self.table_note = plain_label(role="muted", wrap=True)
        self.seed = configure(QLineEdit(), placeholderText="random", accessibleName="Seed of the run")
        self.seed.setValidator(QRegularExpressionValidator(QRegularExpression(SEED_PATTERN), self))
        self.seed.textChanged.connect(partial(self._enter, "seed"))
        self.copies = spinner("Copies: how many runs to start, each with the next seed", 1, MOST_COPIES, 1)
        self.copies.valueChanged.connect(lambda value: self._enter("copies", int(value)))
        self.tools_file = FileField(hub, "", "none", self._choose_tools, filters=PYTHON_FILES)
        configure(
            self.tools_file,
            accessibleName="tools",
            toolTip="A Python file whose functions the run may call, or `example`.\n"
            "Run executes it with your rights, outside the sandbox.",
        )
        self.tools_file.edit.setAccessibleName("Tools file")
        self.level = choices("What to keep of the run", LEVELS, self._choose_level)
        self.level.setToolTip(
            "A summary has rows, output and plots, but no tokens. It keeps a long job small."
        )
        sheet = configure(QWidget(), objectName="sheet")
        self._form = QFormLayout(sheet)
        self._form.setContentsMargins(*[2 * GAP] * 4)
        self._form.setVerticalSpacing(GAP)
        self._form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        self._fixed = {
            "table": self.table_file,
            "run seed": self.seed,
            "copies": self.copies,
            "tools": self.tools_file,
            "keep": self.level,
        }
        for name, field in self._fixed.items():
            self._form.addRow(plain_label(name, "muted"), field)
        self._form.insertRow(1, self.table_note)
        self._form.setRowVisible(self.table_note, False)
        self._own_rows = self._form.rowCount()
        self._scroller = scroller = QScrollArea(widgetResizable=True)
        configure(scroller, accessibleName="Launch form", focusPolicy=Qt.FocusPolicy.NoFocus)
        scroller.setWidget(sheet)
        self.set_content(column(self.note, self.obstacle, self.problem, scroller))
        self.clear()

    def clear(
        self, text: str = "The parameters of an inferlet's main() appear here.", offer: Action | None = None
    ) -> None:
        self._entered, self.fields, self._table = LaunchForm(), {}, TablePreview()
        self.show_empty(text, action=offer)

    def take_focus(self) -> None:
        """Focuses the first parameter that has a field."""
        typed = (each for each in self.fields.values() if not isinstance(each, QLabel))
        if self.currentIndex() and (field := next(typed, None)):
            next(tab_stops(field), field).setFocus(Qt.FocusReason.ShortcutFocusReason)
            self._scroller.ensureWidgetVisible(field)
        else:
            super().take_focus()

    def show_note(self, text: str) -> None:
        """Says above the form why it is not that of the current tab."""
        self.note.setText(text)
        self.note.setVisible(bool(text))

    def show_example(self, name: str | None) -> None:
        """Takes the name of the example that is open and unchanged, if there is one."""
        self._example = name
        self.refresh()

    def refresh(self) -> None:
        self.obstacle.setText(text := obstacles(self.hub.session.models).get(self._example or "", ""))
        self.obstacle.setVisible(bool(text))

    def show_problem(self, text: str) -> None:
        self.problem.setText(text)
        self.problem.setVisible(bool(text))

    def show_parameters(
        self, name: str, parameters: list[Parameter], entered: LaunchForm, folder: Path
    ) -> None:
        """The form writes into `entered` whatever the user changes. A relative path begins in `folder`."""
        self._name, self._folder = name, folder
        if self._parameters != parameters or self._entered is not entered:
            self._parameters, self._entered, self._table = parameters, entered, TablePreview()
            while self._form.rowCount() > self._own_rows:
                self._form.removeRow(0)
            self.fields, self.sweepers = {}, {}
            for parameter in parameters:
                self._add(parameter)
            self._order_tabs()
            self.show_problem("")
            self.table_file.show_path(entered.table)
            self._form.setRowVisible(self.table_file, parameters is not COMMAND_LINE)
            self._form.setRowVisible(self.table_note, False)
            self.seed.setText(entered.seed)
            self.copies.setValue(entered.copies)
            self.tools_file.show_path(entered.tools)
            self._form.setRowVisible(self.tools_file, parameters is not COMMAND_LINE)
            self.level.setCurrentIndex(entered.summary)
        self.show_content()
        self._count()

    async def approve_tools(self, entered: LaunchForm, path: Path) -> None:
        """Asks before the first use of a tools file that an earlier window chose. Raises ValueError on a no."""
        text = f"The launch form has kept this tools file from an earlier start:\n{path}\n\n"
        text += "That file runs with your rights, outside the sandbox."
        if not (
            entered.tools_approved or await confirm(self.window(), "Run the tools file?", text, "Run it")
        ):
            raise ValueError("Nothing was run. To run without tools, empty the tools field under Launch.")
        entered.tools_approved = True

    def _add(self, parameter: Parameter) -> None:
        name, line = parameter.name, row(field := self._field(parameter), spacing=1)
        self._form.insertRow(len(self.fields), plain_label(name), line)
        self.fields[name] = field
        if self._parameters is not COMMAND_LINE:
            tip = f"Sweep {name}: a run for each of several values"
            sweeper = IconButton(
                self.hub.theme, "format-list-numbered", tip, partial(self._toggle, parameter), True
            )
            sweeper.setChecked(name in self._entered.swept)
            sweeper.setFocusPolicy(Qt.FocusPolicy.TabFocus)
            line.addWidget(sweeper)
            line.setStretch(0, 1)
            self.sweepers[name] = sweeper

    def _field(self, parameter: Parameter) -> QWidget:
        entered, name, default = self._entered, parameter.name, as_text(parameter.default)

        def on_change(text: str) -> None:
            if name in entered.swept:
                entered.swept[name] = text
            elif text == default:
                entered.values.pop(name, None)
            else:
                entered.values[name] = text
            self.show_problem("")
            self._changed()

        if name in entered.swept:
            field = sweep_field(self.hub, parameter, entered.swept[name], on_change)
        elif name in self._table.parameters:
            field = plain_label("from the table", "muted")
        else:
            field = value_field(self.hub, parameter, entered.values.get(name, default), on_change)
        for each in (field, field.focusProxy() or field):
            each.setAccessibleName(name)
        return field

    def _toggle(self, parameter: Parameter) -> None:
        entered, name = self._entered, parameter.name
        if entered.swept.pop(name, None) is None:
            entered.swept[name] = first_sweep(parameter, entered.values.get(name, as_text(parameter.default)))
        self._replace(parameter)
        self.fields[name].setFocus()
        self.show_problem("")
        self._changed()

    def _replace(self, parameter: Parameter) -> None:
        name = parameter.name
        old, self.fields[name] = self.fields[name], self._field(parameter)
        self._enable_sweeper(name)
        self._form.replaceWidget(old, self.fields[name])
        old.hide()
        old.deleteLater()
        self._order_tabs()

    def _enable_sweeper(self, name: str) -> None:
        self.sweepers[name].setEnabled(name in self._entered.swept or name not in self._table.parameters)

    def _order_tabs(self) -> None:
        own = (
            each for name, field in self.fields.items() for each in (field, self.sweepers.get(name)) if each
        )
        for first, second in itertools.pairwise([*own, *self._fixed.values()]):
            QWidget.setTabOrder(first, second)

    def _count(self) -> None:
        if self._previewing:
            self._previewing.cancel()
        if self._has_table:
            self._pause.start()
            self._show_size()
        else:
            self._show_table(TablePreview())

    @property
    def _has_table(self) -> bool:
        return any(not sweep.name for sweep in self._entered.sweeps(self._parameters))

    def _start_preview(self) -> None:
        async def read() -> None:
            work = partial(preview, copy.deepcopy(entered), self._parameters, self._folder)
            table = await asyncio.wrap_future(in_thread(work, "table"))
            if self._entered is entered:
                self._show_table(table)

        if self._has_table:
            entered = self._entered
            self._previewing = self.hub.spawn(read())

    def _show_table(self, table: TablePreview) -> None:
        """The parameters that the table sets lose their fields."""
        old, self._table = self._table, table
        for parameter in self._parameters:
            if (
                parameter.name in old.parameters ^ table.parameters
                and parameter.name not in self._entered.swept
            ):
                self._replace(parameter)
        self.table_note.setText(table.note)
        self._form.setRowVisible(self.table_note, bool(table.note))
        if self.problem.text() in ("", old.problem):
            self.show_problem(table.problem)
        self._show_size()

    def _show_size(self) -> None:
        """A sweep's size takes the place of the program's name."""
        copies = self._entered.copies
        text = f"{copies} copies of {self._name}" if copies > 1 else self._name
        if (sweeps := self._entered.sweeps(self._parameters)) and (self._table.rows or not self._has_table):
            try:
                if not self._has_table:
                    self._entered.settings(self._parameters)  # It raises if a value is unfit.
                sizes = [len(sweep.words()) if sweep.name else self._table.rows for sweep in sweeps]
                sizes += [copies] * (copies > 1)
                runs = counted(math.prod(sizes), "run")
                text = f"sweep of {' × '.join(map(str, sizes))} = {runs}" if sizes[1:] else f"sweep of {runs}"
            except EngineError as error:
                text = str(error)
        self.detail.setText(text)

    def _changed(self) -> None:
        self._entered.changed = time.time()
        self._count()
        self.hub.touch()  # The settings are then saved.

    def _enter(self, name: str, value: object) -> None:
        """A field also reports a value that `show_parameters` has put there. That is no change."""
        if getattr(self._entered, name) != value:
            setattr(self._entered, name, value)
            self._changed()

    def _choose_table(self, text: str) -> None:
        if text != self._entered.table:
            self.show_problem("")
        self._enter("table", text)

    def _choose_tools(self, text: str) -> None:
        self._entered.tools_approved |= text != self._entered.tools
        self._enter("tools", text)

    def _choose_level(self) -> None:
        self._enter("summary", bool(self.level.currentIndex()))
