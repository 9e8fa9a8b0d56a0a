"""The Text panel continues and scores plain text, so that the user need not write code."""

from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QCheckBox, QScrollArea, QSplitter, QTabWidget, QWidget

from workbench.figures import data
from workbench.figures.data import ColouredText, Figure, Span
from workbench.state.analysis.colour_scales import SURPRISE
from workbench.state.analysis.token_figures import bar_of
from workbench.state.plain_text.passage import Passage
from workbench.state.plain_text.spans import rarest
from workbench.state.plain_text.words import most_surprising, perplexity
from workbench.state.spelling import counted, figure
from workbench.state.workspace.settings import SavedText
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import stacked
from workbench.ui.panels.panel import Panel
from workbench.ui.panels.text.editor import PassageEditor
from workbench.ui.panels.text.runner import PassageRunner
from workbench.ui.panels.text.words import WordTable
from workbench.ui.services.inspector import Inspector
from workbench.ui.style.theme import GAP
from workbench.ui.text.legend import ScaleLegend
from workbench.ui.widgets.basic import ElidedLabel, IconButton, column, configure, placeholder, push, strip
from workbench.ui.widgets.sampler_form import SamplerForm

_MAX_TOKENS, _LISTED_WORDS = 256, 50


class TextPanel(Panel):
    title = "Text"

    def __init__(self, hub: Hub, inspector: Inspector, debugger: Debugger) -> None:
        super().__init__(hub)
        settings, theme = hub.settings, hub.theme
        saved = settings.text or SavedText(settings.playground.text, settings.playground.samplers)
        self.passage = Passage(saved.text, saved.cut_off)
        self.runner = runner = PassageRunner(hub, inspector, debugger, self.passage, self._arguments)
        self.editor = editor = PassageEditor(hub, self.passage)
        self.samplers = SamplerForm(theme, saved.samplers, _MAX_TOKENS)
        self.words = WordTable(hub)
        self._words_page = stacked(
            placeholder("Score the text to list its most surprising words."), self.words
        )
        self._listed: object = None  # The list of words was made from this.
        self.run_button = configure(
            push("Continue", "Ctrl+Enter", runner.continue_or_stop), objectName="primary"
        )
        self.retry_button = push("Retry", "Replace the last continuation", runner.retry)
        self.score_button = push("Score", "Colour all the text by surprise, without generating", runner.score)
        self.status = ElidedLabel("muted")
        self.colour = configure(QCheckBox("Surprise"), checked=True, toolTip="Colour the words by surprise")
        self.undo_button = IconButton(theme, "undo", "Undo (Ctrl+Z)", editor.undo)
        self.debug_button = IconButton(theme, "bug-outline", "Debug", runner.debug)
        self.open_button = IconButton(
            theme, "code-tags", "Open as inferlet", lambda: hub.source_requested.emit(runner.source())
        )
        self.tools += [self.undo_button, self.debug_button, self.open_button]
        self.side = configure(QTabWidget(), accessibleName="Samplers and surprising words")
        self._lay_out()
        self.setFocusProxy(editor)
        self.colour.toggled.connect(editor.show_colours)
        editor.edited.connect(runner.note_edit)
        editor.undoAvailable.connect(lambda _: self._show_state())
        editor.rival_picked.connect(runner.go_on_from)
        runner.began.connect(editor.begin_run)
        runner.advanced.connect(self._show_passage)
        runner.changed.connect(self._show_state)
        self.samplers.changed.connect(self._store)
        keys = QShortcut(QKeySequence("Ctrl+Return"), self, runner.continue_or_stop)
        keys.setKeys([QKeySequence("Ctrl+Return"), QKeySequence("Ctrl+Enter")])
        keys.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
        inspector.rival_takers.append(lambda token, rival: self.on_screen and runner.go_on_from(token, rival))
        self._show_state()

    def show_text(self, saved: SavedText) -> None:
        """Replaces the text, in one step that the user can undo, and the samplers."""
        if self.runner.busy:
            self.hub.complain("run", "The Text panel is busy. Stop its run first.")
            return
        self.editor.selectAll()
        self.editor.insertPlainText(saved.text)
        self.samplers.show_chosen(saved.samplers)
        self._store()

    def figure(self) -> Figure | None:
        text, spans, end = self.passage.text, [], 0
        for span in self.passage.spans:
            spans += [Span(text[end : span.start])] * (span.start > end)
            spans.append(Span(text[span.start : span.end], SURPRISE.level(rarest(span.tokens))))
            end = span.end
        return [ColouredText([data.Passage([*spans, Span(text[end:])])], bar_of(SURPRISE))] if text else None

    def refresh(self) -> None:
        self.samplers.recommend(model.recommended if (model := self.runner.model) else {})
        self.editor.show_selection()
        self.words.viewport().update()
        if not self.runner.busy and self._list_words():  # Tokens may have scored the run's prompt.
            self.editor.recolour()

    def _arguments(self) -> dict[str, Any]:
        self.refresh()
        return self.samplers.arguments()

    def _lay_out(self) -> None:
        legend = ScaleLegend(self.hub.theme.surprise_shade)
        legend.set_ends(SURPRISE.low, SURPRISE.high)
        self.colour.toggled.connect(legend.setVisible)
        buttons = strip(self.run_button, self.retry_button, self.score_button, self.status, spacing=1)
        buttons.insertSpacing(3, GAP)
        buttons.setStretchFactor(self.status, 1)
        colours = strip(self.colour, legend)
        colours.addStretch()
        text, form = QWidget(), configure(QWidget(), objectName="sheet")
        text.setLayout(column(self.editor, colours, buttons, grow=self.editor))
        form.setLayout(rows := column(self.samplers, margin=2))
        rows.addStretch()
        scroller = configure(QScrollArea(widgetResizable=True), accessibleName="Samplers")
        scroller.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        scroller.setWidget(form)
        self.side.tabBar().setAccessibleName(self.side.accessibleName())
        self.side.addTab(scroller, "Samplers")
        self.side.addTab(self._words_page, "Surprising words")
        splitter = QSplitter(childrenCollapsible=False, handleWidth=1)
        splitter.addWidget(text)
        splitter.addWidget(self.side)
        splitter.setStretchFactor(0, 1)
        splitter.setSizes([1, 64 * GAP])
        self.side.setMinimumWidth(60 * GAP)
        self.set_content(column(splitter))

    def _show_passage(self, replaced: bool) -> None:
        self.editor.show_passage()
        if replaced:
            self.editor.recolour()
        self._store()

    def _store(self) -> None:
        saved = SavedText(self.passage.text, dict(self.samplers.chosen), self.passage.cut_off)
        if saved != self.hub.settings.text:
            self.hub.settings.text = saved
            self.hub.touch()

    def _show_state(self) -> None:
        runner, last = self.runner, self.runner.last
        self.editor.setReadOnly(runner.writing)
        self.editor.viewport().update()
        self.run_button.setText("Stop" if runner.live else "Continue")
        self.retry_button.setEnabled(runner.can_retry)
        self.undo_button.setEnabled(not runner.busy and self.editor.document().isUndoAvailable())
        for each in (self.score_button, self.debug_button):
            each.setEnabled(not runner.busy)
        if runner.live:
            self.status.setText("Scoring…" if runner.live.scores else "")
        else:
            self.status.setText("Starting…" if runner.busy else last.ending if last else "")
        self._list_words()
        if last and last.given and last.scores:
            self.side.setCurrentWidget(self._words_page)
        self._store()

    def _list_words(self) -> bool:
        """Returns whether the tokens or their odds have changed since the last call."""
        spans, last = self.passage.spans, self.runner.last
        listed = spans[-1:], last, last and last.run.tree.scorings
        if listed == self._listed:
            return False
        self._listed = listed
        self.words.show_rows(most_surprising(self.passage.text, spans, _LISTED_WORDS))
        self._words_page.setCurrentIndex(bool(self.words.rows))
        value, count = perplexity(spans)
        summary = f"Perplexity {figure(value)} over {counted(count, 'token')}"
        self.show_content(summary if count else "Continue or score plain text, without a chat template")
        return True
