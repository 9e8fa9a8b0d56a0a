"""Shows one model: the facts in its header, its settings, its chat template and a sample prompt."""

import asyncio

from PySide6.QtWidgets import QPlainTextEdit, QTabWidget, QWidget

from engine.protocol.commands import InspectModel, RenderChat
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelFacts, ModelInfo, ModelOptions, StoredModel
from workbench.state.spelling import counted
from workbench.ui.hub import Hub
from workbench.ui.model_manager.form import OptionsForm
from workbench.ui.model_manager.loras import LoraList
from workbench.ui.model_manager.sheet import Sheet
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.models import Models
from workbench.ui.style.theme import code_font
from workbench.ui.widgets.basic import (
    ElidedLabel,
    button,
    column,
    configure,
    exact_text,
    plain_label,
    plain_tooltip,
    row,
    single_shot,
)

SAMPLE_CHAT = [("user", "Hello!"), ("assistant", "Hello. How can I help?"), ("user", "Why is the sky blue?")]
_PAUSE_MS = 150


def _text_box(name: str) -> QPlainTextEdit:
    box = configure(QPlainTextEdit(), objectName="field", accessibleName=name, tabChangesFocus=True)
    box.setFont(code_font())
    box.setAcceptDrops(False)  # The model manager handles dropped files.
    return box


class Details(QWidget):
    def __init__(self, hub: Hub, link: EngineLink, models: Models) -> None:
        super().__init__()
        self._hub, self._link, self._models = hub, link, models
        self._model: StoredModel | None = None
        self._loaded: ModelInfo | None = None
        self._loads = 0
        self._options: ModelOptions | None = None  # The fields show these options.
        self._reading: asyncio.Task[None] | None = None
        self._soon = single_shot(self, _PAUSE_MS, self._read_again)
        self.facts: ModelFacts | None = None
        self.title, self.source = ElidedLabel("heading"), ElidedLabel("muted")
        self.problem = plain_label(wrap=True)
        self.sheet = Sheet()
        self.form = OptionsForm(models.options.fixed)
        self.loras = LoraList(hub, "loras" in models.options.fixed)
        self.template, self.prompt = _text_box("Chat template"), _text_box("Sample prompt")
        self.prompt.setReadOnly(True)
        self.template_note, self.prompt_note = ElidedLabel("muted"), plain_label(role="muted", wrap=True)
        self.restore = button("Use the file's", "Drop your template", self._restore_template)
        self.tabs = QTabWidget()
        note = row(self.template_note, self.restore, grow=self.template_note)
        for title, layout in (
            ("Chat template", column(self.template, note, spacing=1)),
            ("Sample prompt", column(self.prompt, self.prompt_note, spacing=1)),
        ):
            page = QWidget()
            page.setLayout(layout)
            self.tabs.addTab(page, title)
        parts = column(self.title, self.source), self.problem, self.sheet, self.form, self.loras, self.tabs
        whole = column(*parts, spacing=2, grow=self.tabs)
        whole.addStretch()
        self.setLayout(whole)
        for edited in (self.form.edited, self.loras.edited):
            edited.connect(lambda: self._keep(self._override))
        self.template.textChanged.connect(self._template_edited)

    def show_model(self, model: StoredModel, loaded: ModelInfo | None) -> None:
        loads = self._hub.session.loads  # The first load of a model changes every memory estimate.
        options = self._models.options.of(model.source)
        if (model, loaded, loads, options) == (self._model, self._loaded, self._loads, self._options):
            return
        other = model != self._model
        if options != self._options:
            self.form.show_options(options)
            self.loras.show_files(options.loras)
        self._model, self._loaded, self._loads, self._options = model, loaded, loads, options
        if other:
            self.title.setText(model.name)
            self.source.setText(model.source)
            self.source.setToolTip(plain_tooltip(model.source))
            self._show_facts(None, "Reading its header…")
        self.prompt.clear()
        self._read_again()

    @property
    def _override(self) -> str | None:
        return self._models.options.of(self._model.source).chat_template if self._model else None

    def _keep(self, template: str | None) -> None:
        if self._model:
            self._models.options.keep(self._model.source, self.form.options(template, self.loras.files))
            self._options = self._models.options.of(self._model.source)
            self._describe_template()
            self._hub.touch()
            self._soon.start()

    def _template_edited(self) -> None:
        text = exact_text(self.template)
        self._keep(text if text.strip() and self.facts and text != self.facts.chat_template else None)

    def _restore_template(self) -> None:
        self._keep(None)
        self._fill_template()

    def _fill_template(self) -> None:
        self.template.blockSignals(True)
        self.template.setPlainText(self._override or (self.facts and self.facts.chat_template) or "")
        self.template.blockSignals(False)
        self._describe_template()

    def _describe_template(self) -> None:
        if self._override:
            note = "Your template takes the place of the file's."
        elif self.facts and self.facts.chat_template:
            note = "The file's own template. Edit it to use yours."
        else:
            note = "The file has no template. Write one in Jinja to chat."
        self.template_note.setText(note)
        self.restore.setEnabled(bool(self._override))

    def _show_facts(self, facts: ModelFacts | None, problem: str = "") -> None:
        fresh, self.facts = self.facts is None, facts
        self.problem.setText(problem)
        self.problem.setVisible(bool(problem))
        self.sheet.show_facts(facts, self._loaded.lacks if self._loaded else ())
        self.tabs.setVisible(facts is not None)
        for fields in (self.form, self.loras):
            fields.setVisible(bool(self._model and not self._model.problem))
        if facts and fresh:
            self._fill_template()
        self._hub.touch()

    def _read_again(self) -> None:
        if self._reading:
            self._reading.cancel()
        if self._model:
            self._reading = self._hub.spawn(self._read(self._model))

    async def _read(self, model: StoredModel) -> None:
        if model.problem:
            self._show_facts(None, f"It cannot be loaded: it is {model.problem}.")
            return
        if model.unconverted:
            advice = "These are safetensors. Convert them to see the details, or load them at once."
            self._show_facts(None, advice)
            return
        request, options = self._link.request, self._models.options.of(model.source)
        try:
            self._show_facts(await request(InspectModel(model.source, options)))
        except EngineError as error:
            self._show_facts(None, str(error))
            return
        text, note = "", "Load the model to see the exact prompt that a sample chat renders to."
        if self._loaded:
            try:
                prompt = await request(RenderChat(self._loaded.name, SAMPLE_CHAT, options.chat_template))
                text = prompt.text
                note = f"A chat of three turns under this template: {counted(prompt.tokens, 'token')}."
            except EngineError as error:
                note = str(error)
        self.prompt.setPlainText(text)
        self.prompt_note.setText(note)
