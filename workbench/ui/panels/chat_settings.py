"""The Chat settings panel sets the current chat's system prompt, models, samplers, tools and program."""

from typing import Any, get_args

from msgspec.structs import replace
from PySide6.QtCore import Qt
from PySide6.QtGui import QRegularExpressionValidator
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFormLayout,
    QLineEdit,
    QScrollArea,
    QSizePolicy,
    QTabBar,
    QWidget,
)

from workbench.state.chat.setup import MAX_TOKENS, Imported, Responder, Setup, Thinking
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.services.answers import Answers
from workbench.ui.services.chats import Chats
from workbench.ui.services.environments import PYTHON_FILES
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import TextField, button, choices, column, configure, exact_text, plain_label
from workbench.ui.widgets.fields import FileField
from workbench.ui.widgets.sampler_form import SamplerForm

_THINKING: tuple[Thinking, ...] = get_args(Thinking)


def _form(*rows: tuple[str, QWidget]) -> QFormLayout:
    form = QFormLayout()
    form.setVerticalSpacing(GAP)
    form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for name, field in rows:
        field.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        form.addRow(configure(plain_label(name, "muted"), toolTip=field.toolTip()), field)
    return form


class ChatSettingsPanel(Panel):
    title = "Chat settings"

    def __init__(self, hub: Hub, chats: Chats, answers: Answers) -> None:
        super().__init__(hub)
        self._chats, self._programs = chats, answers.programs
        self._showing = False  # The fields are being filled, so their signals are no edits.
        self._offered: list[
            tuple[str, str | None, str]
        ] = []  # Each is a text, a model's name and its source.
        self.system = configure(TextField(most_lines=10), accessibleName="System prompt")
        self.system.setPlaceholderText("The model's own")
        self.system.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAsNeeded)
        self.pair = QCheckBox("Two answers side by side")
        self.pair.setToolTip("Each question gets two answers, from two models or two settings")
        self.sides = configure(QTabBar(), accessibleName="Whose settings", drawBase=False)
        for name in ("Left answer", "Right answer"):
            self.sides.addTab(name)
        self.model = choices("Model", (), self._choose_model)
        self.model.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.thinking = choices("Thinking", ("As the model does", "On", "Off"), self._choose_thinking)
        self.budget = configure(QLineEdit(placeholderText="no limit"), accessibleName="Thinking budget")
        self.budget.setValidator(QRegularExpressionValidator("[0-9]{0,6}", self.budget))
        self.budget.setToolTip(
            "After so many tokens of thinking, the model has to answer. 0 skips the thinking."
        )
        self.samplers = SamplerForm(hub.theme, max_tokens=MAX_TOKENS)
        self.tools_file = FileField(hub, "", "none", self._choose_tools, filters=PYTHON_FILES)
        tip = "A Python file whose functions the model may call, or `example`.\n"
        configure(
            self.tools_file,
            accessibleName="tools",
            toolTip=tip + "It runs with your rights, outside the sandbox.",
        )
        self.calls = choices(
            "Tool calls", ("The model decides", "Must call a tool first"), self._choose_calls
        )
        self.calls.setToolTip(
            "Whether the answer to your message has to call a tool. Small models seldom call one unless they must."
        )
        self.program = FileField(hub, "", "assistant.py", lambda text: self._change(program=text))
        configure(
            self.program, accessibleName="the chat's program", toolTip="The inferlet that writes each answer"
        )
        self.imported = plain_label(role="muted", wrap=True)
        self.drop_imported = button("Drop these", "Answer without them from now on", self._drop_imported)
        self._lay_out()
        self.system.textChanged.connect(lambda: self._change(system=exact_text(self.system)))
        self.pair.clicked.connect(self._choose_pair)
        self.sides.currentChanged.connect(self._show_setup)
        self.budget.textChanged.connect(self._choose_budget)
        self.samplers.changed.connect(lambda: self._change_responder(samplers=dict(self.samplers.chosen)))
        chats.opened.connect(self._show_setup)
        self._show_setup()
        self.show_content()

    @property
    def _setup(self) -> Setup:
        return self._chats.current.head.setup

    @property
    def _responder(self) -> Responder:
        return self._setup.second if self._setup.second and self.sides.currentIndex() else self._setup.first

    def refresh(self) -> None:
        """Offers the loaded models, and then those on this machine, which load when they are first asked."""
        models, responder = self.hub.session.models, self._responder
        loaded = self._programs.loaded(responder)
        offered: list[tuple[str, str | None, str]] = [("The default model", None, "")]
        offered += [(name, name, model.source) for name, model in models.items()]
        local = self._programs.models
        in_use = [local.stored_as(model.source) for model in models.values()]
        others = [each for each in local.stored if not (self.hub.remote or each.problem or each in in_use)]
        offered += [(f"{each.name} (not loaded)", each.name, each.source) for each in others]
        wanted = (
            (loaded.name, loaded.source)
            if loaded and responder.model
            else (responder.model, responder.source)
        )
        if wanted not in [each[1:] for each in offered]:
            offered.append((f"{responder.model} (not loaded)", *wanted))
        if offered != self._offered:
            self._offered = offered
            self.model.clear()
            self.model.addItems([text for text, *_ in offered])
            self.model.view().setMinimumWidth(self.model.view().sizeHintForColumn(0) + 6 * GAP)
        if not self.model.view().isVisible():
            self.model.setCurrentIndex([each[1:] for each in offered].index(wanted))
        self.samplers.recommend(loaded.recommended if loaded else {})

    def _lay_out(self) -> None:
        rows = column(plain_label("System prompt", "heading"), self.system, margin=2, spacing=1)
        rows.addSpacing(2 * GAP)
        for widget in (plain_label("Answers", "heading"), self.pair, self.sides):
            rows.addWidget(widget)
        rows.addLayout(_form(("Model", self.model), ("Thinking", self.thinking), ("Budget", self.budget)))
        rows.addSpacing(GAP)
        rows.addWidget(self.samplers)
        rows.addSpacing(2 * GAP)
        rows.addWidget(plain_label("Code", "heading"))
        rows.addLayout(_form(("Tools", self.tools_file), ("Calls", self.calls), ("Program", self.program)))
        rows.addWidget(self.imported)
        rows.addWidget(self.drop_imported, 0, Qt.AlignmentFlag.AlignLeft)
        rows.addStretch()
        sheet = configure(QWidget(), objectName="sheet")
        sheet.setLayout(rows)
        scroller = QScrollArea(widgetResizable=True)
        scroller.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        scroller.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        scroller.setWidget(sheet)
        # It cannot scroll sideways, so it asks for the width of its form.
        scroller.setMinimumWidth(sheet.minimumSizeHint().width() + 3 * GAP)
        self.set_content(column(scroller))

    def _show_setup(self) -> None:
        setup, responder, self._showing = self._setup, self._responder, True
        if exact_text(self.system) != setup.system:
            self.system.setPlainText(setup.system)
        self.pair.setChecked(bool(setup.second))
        self.sides.setVisible(bool(setup.second))
        self.thinking.setCurrentIndex(_THINKING.index(responder.thinking))
        self.budget.setText("" if responder.thinking_budget is None else str(responder.thinking_budget))
        self.budget.setEnabled(responder.thinking != "off")
        self.samplers.show_chosen(responder.samplers)
        self.tools_file.show_path(setup.tools)
        self.calls.setCurrentIndex(setup.must_call)
        self.calls.setEnabled(bool(setup.tools.strip()))
        self.program.show_path(setup.program)
        names = ", ".join(setup.imported.names)[:300]
        calls = " Only the request's client can carry out a call." * bool(setup.imported.tools)
        self.imported.setText(f"From the request: {names}.{calls}")
        for each in (self.imported, self.drop_imported):
            each.setVisible(bool(names))
        self._showing = False
        self.refresh()

    def _drop_imported(self) -> None:
        self._change(imported=Imported())
        self._show_setup()

    def _change(self, **changes: Any) -> None:
        if not self._showing:
            self._chats.current.head.setup = replace(self._setup, **changes)
            self._chats.note(turns=False)

    def _change_responder(self, **changes: Any) -> None:
        side = "second" if self._setup.second and self.sides.currentIndex() else "first"
        self._change(**{side: replace(self._responder, **changes)})

    def _choose_pair(self, paired: bool) -> None:
        self._change(second=self._setup.first if paired else None)
        self.sides.setCurrentIndex(paired)
        self._show_setup()

    def _choose_model(self) -> None:
        _, name, source = self._offered[self.model.currentIndex()]
        self._change_responder(model=name, source=source)
        self.refresh()

    def _choose_thinking(self) -> None:
        self._change_responder(thinking=_THINKING[self.thinking.currentIndex()])
        self._show_setup()

    def _choose_budget(self, text: str) -> None:
        self._change_responder(thinking_budget=int(text) if text else None)

    def _choose_calls(self) -> None:
        self._change(must_call=bool(self.calls.currentIndex()))

    def _choose_tools(self, text: str) -> None:
        if not self._showing:
            self._programs.approved.add(text.strip())
            self._change(tools=text)
            self.calls.setEnabled(bool(text.strip()))
