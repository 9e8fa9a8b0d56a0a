"""The Tokens panel streams the selected run's text token by token, as the model saw it."""

import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QKeyEvent, QKeySequence
from PySide6.QtWidgets import QMenu

from workbench.figures.data import ColouredText, Figure, Passage
from workbench.state.analysis import exports
from workbench.state.analysis.colour_scales import MEASURES, scale_of
from workbench.state.analysis.token_figures import bar_of, spans_of
from workbench.state.analysis.token_html import page
from workbench.state.session.run_state import HaltedRun, RunState
from workbench.state.tokens.branches import Token
from workbench.state.tokens.reuse import account_of, nearest_lookup
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Alert, Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Inquiry
from workbench.ui.text.legend import Colouring, KindLegend
from workbench.ui.text.search import SearchBar
from workbench.ui.text.texts import AllContexts, OnePath
from workbench.ui.text.token_painter import Look, look_of, marks_miss, shares_nothing
from workbench.ui.text.view import TokenView
from workbench.ui.text.wrapping import Section, Text
from workbench.ui.widgets.basic import IconButton, button, choices, column, plain_label, row, strip
from workbench.ui.widgets.files import choose_target, save

EXPORTS = {
    "Tokens as CSV…": "tokens.csv",
    "Distributions as CSV…": "distributions.csv",
    "Tokens and distributions as JSON…": "tokens.json",
    "Coloured text as HTML…": "text.html",
}
_MANY_CONTEXTS = 16
_TABLES = {
    "tokens.csv": exports.tokens_csv,
    "distributions.csv": exports.distributions_csv,
    "tokens.json": exports.as_json,
}


class TokensPanel(Panel):
    title = "Tokens"

    def __init__(self, hub: Hub, debugger: Debugger, inspector: Inspector) -> None:
        super().__init__(hub)
        self._debugger, self._inspector = debugger, inspector
        self.view = TokenView(hub, self.title, self.look)
        self.search = SearchBar(hub, self.view)
        self.measure = choices("Colour by", MEASURES, self._choose_measure)
        self.legend = Colouring(hub, named=False)
        self.kinds = KindLegend(hub.theme)
        self.reuse = plain_label(role="muted", wrap=True)
        self.miss_button = button(
            "Show", "Select the token at which the prefix cache failed", self._show_miss
        )
        self._missed: Token | None = None
        self.score_button = button(
            "Score the prompt", "Colour the supplied text too, by running it again", self.score
        )
        self.one_path = IconButton(
            hub.theme,
            "source-commit",
            "Show only the selected token's context, with all that it inherits",
            self._choose_scope,
            True,
        )
        self._scoring: Inquiry[None] = Inquiry(hub)
        self._past: HaltedRun | None = None
        self._contexts: AllContexts | None = None
        self._path = OnePath()
        self._scopes: weakref.WeakKeyDictionary[RunState, bool] = weakref.WeakKeyDictionary()
        menu = QMenu(self)
        for name in EXPORTS:
            menu.addAction(name, partial(self.export, name))
        exporter = IconButton(
            hub.theme,
            "export-variant",
            "Export",
            lambda: menu.popup(exporter.mapToGlobal(exporter.rect().bottomLeft())),
        )
        self.tools += [
            self.one_path,
            IconButton(hub.theme, "magnify", "Find (Ctrl+F)", self.search.open),
            exporter,
        ]
        controls = row(self.measure, self.legend, self.score_button)
        controls.insertStretch(2)
        footing = column(row(self.reuse, self.miss_button, grow=self.reuse), controls, self.kinds, spacing=1)
        self.set_content(column(self.search, self.view, strip(footing), grow=self.view))
        self.setFocusProxy(self.view)
        self.view.activated.connect(debugger.go_to_token)
        hub.changed.connect(self._report_scoring)
        hub.score_requested.connect(lambda: None if self._scoring.busy else self.score())

    def figure(self) -> Figure | None:
        """It has the selected range of tokens, or else all that the panel lists."""
        if not (run := self.hub.selection.run):
            return None
        scale, selected = scale_of(self.hub.settings.colour_by, run), self.hub.selected_tokens
        sections = [each for each in self.view.text.sections if each.tokens]
        passages = [
            Passage(
                spans_of(each.tokens, scale.level),
                each.heading() if each.heading and len(sections) > 1 else "",
            )
            for each in ([Section(selected)] if len(selected) > 1 else sections)
        ]
        return [ColouredText(passages, bar_of(scale))]

    def refresh(self) -> None:
        run, halted = self.hub.selection.run, self._debugger.halted
        if not self._debugger.seeking:
            self._past = halted if halted and halted.past else None
        self.view.show_text(self._text(run) if run else Text(), live=bool(run and run.live))
        self.search.refresh()
        if run is None:
            self._contexts = None
            self.show_empty("A run's tokens stream in here, coloured by how likely the model found them.")
        elif not self.view.flow.rows:
            self.show_empty(
                "No tokens yet." if run.live else "This run had no tokens.", f"#{run.number} {run.program}"
            )
        else:
            self.measure.setCurrentText(self.hub.settings.colour_by)
            self.legend.follow(run)
            tip = self._path.trail.tip if self.view.text is self._path else None
            what = f"{run.tree.generated:,} generated"
            if tip:
                what = f"context {tip.branch.number} of {len(run.tree.branches)}"
            steered = any(each.steered for each in run.tree.branches)
            patched = any(each.patched for each in run.tree.branches)
            self._show_reuse()
            cache = bool(run.activity.tally.reused), self._missed is not None
            self.kinds.show_extras(
                run.tree.moments.any_forced, self._past is not None, steered, patched, *cache
            )
            self.show_content(f"{'past of ' * bool(self._past)}#{run.number} {run.program} · {what}")

    def look(self, token: Token) -> Look:
        look = look_of(token, self.legend.shade(token))
        if self._past and not self._past.has(token):
            return look._replace(ahead=True, struck=False)
        if self._past and token.left is not None and token.left >= self._past.horizon:
            return look._replace(struck=False)
        if self.view.text is self._path and (tip := self._path.trail.tip) and not tip.rewound:
            return look._replace(struck=False, pale=tip.branch.hides(token))  # as this context has it
        return look

    def step_to_uncertain(self, step: int) -> None:
        self.refresh()  # it may be hidden
        self.view.step_to_uncertain(step)

    def score(self) -> None:
        """Or give up doing so."""
        run, busy = self.hub.selection.run, self._scoring.busy
        self._scoring.cancel()
        self.hub.notice_ended.emit("score")
        if run and not busy:
            self._scoring.ask(run, partial(self._inspector.score, run))
        self._report_scoring()

    def export(self, name: str) -> None:
        if run := self.hub.selection.run:
            self.hub.spawn(self._export(run, EXPORTS[name]))

    def event(self, event: QEvent) -> bool:
        """While the focus is in here, the keys for finding are not the editor's."""
        if isinstance(event, QKeyEvent) and (
            event.matches(QKeySequence.StandardKey.Find) or event.key() == Qt.Key.Key_F3
        ):
            pressed = event.type() == QEvent.Type.KeyPress
            if pressed and event.key() == Qt.Key.Key_F3 and not self.search.isHidden():
                self.search.step(backward=bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier))
            elif pressed:
                self.search.open()
            event.accept()
            return True
        return super().event(event)

    def _show_reuse(self) -> None:
        token = self.hub.selection.token or self.hub.tip
        branch = nearest_lookup(token.branch if token else None)
        missed = branch.missed if branch else None
        self._missed = missed if missed and marks_miss(missed) else None
        if missed and shares_nothing(missed):
            branch = None
        self.reuse.setText(account_of(branch) if branch else "")
        self.reuse.setVisible(branch is not None)
        self.miss_button.setVisible(self._missed is not None)

    def _show_miss(self) -> None:
        if self._missed:
            self.hub.select_token(self._missed)

    def _choose_measure(self) -> None:
        self.hub.settings.colour_by = self.measure.currentText()
        self.hub.changed.emit()

    def _choose_scope(self) -> None:
        if run := self.hub.selection.run:
            self._scopes[run] = self.one_path.isChecked()
        self.refresh()

    def _text(self, run: RunState) -> Text:
        token, contexts = self.hub.selection.token, len(run.tree.branches)
        scattered = contexts > _MANY_CONTEXTS and run.tree.generated < 2 * contexts  # as beams are
        self.one_path.setChecked(self._scopes.get(run, bool(run.tree.graft) or scattered))
        if self.one_path.isChecked() or (token and token.origin == "draft"):
            self._path.follow(self.hub.tip)
            return self._path
        if not self._contexts or self._contexts.run is not run:
            self._contexts = AllContexts(run)
        return self._contexts

    def _report_scoring(self) -> None:
        self.score_button.setText("Stop scoring" if self._scoring.busy else "Score the prompt")
        if problem := self._scoring.problem:
            self._scoring.cancel()
            self.hub.noticed.emit(Alert("score", str(problem), True, problem.action))

    async def _export(self, run: RunState, name: str) -> None:
        suffix, make = Path(name).suffix, partial(_TABLES[name], run) if name in _TABLES else self._page(run)
        filters = f"{suffix[1:].upper()} (*{suffix})"
        if path := await choose_target(self, "Export", f"{Path(run.program).stem}-{name}", filters):
            await save(self.hub, path, make)

    def _page(self, run: RunState) -> Callable[[], bytes]:
        return partial(page, run, scale_of(self.hub.settings.colour_by, run), self.hub.theme.colours)
