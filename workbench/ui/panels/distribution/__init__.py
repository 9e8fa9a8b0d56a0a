"""The Distribution panel shows the model's and the sampler's probabilities at the selected token."""

import math
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QEvent, QModelIndex, QObject, Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QMenu, QStackedWidget

from engine.protocol.values import Sampler
from workbench.figures.data import Figure
from workbench.state.analysis.token_path import Trail
from workbench.state.lines import line_of
from workbench.state.session.run_state import HaltedRun
from workbench.state.spelling import bits, counted, label, percent
from workbench.state.tokens.branches import Combination, Pieces, Token
from workbench.state.tokens.combinations import Contender
from workbench.state.tokens.descriptions import steered_at
from workbench.state.tokens.rivals import Finder, Preview, Ranking, Rival, describe, recorded
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import filter_field
from workbench.ui.panels.distribution.columns import RivalTable
from workbench.ui.panels.distribution.combined import CombinedView
from workbench.ui.panels.distribution.figure import rival_bars
from workbench.ui.panels.distribution.pinned import PinningFrame
from workbench.ui.panels.distribution.sliders import Sliders
from workbench.ui.panels.panel import Panel
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Inquiry, Remedy
from workbench.ui.text.extents import fenced
from workbench.ui.text.menu import add_copy_entries, add_entry, offer_row_menu
from workbench.ui.widgets.basic import (
    ElidedLabel,
    IconButton,
    button,
    choices,
    column,
    plain_label,
    plain_tooltip,
    single_shot,
    strip,
)
from workbench.ui.widgets.table import Table

if TYPE_CHECKING:
    from workbench.ui.panels.distribution.ranks import RankPlot

_LIVE_MS = 300  # between redraws while following a run: faster is unreadable, and takes a core from the model
_STEPS = {Qt.Key.Key_Left: -1, Qt.Key.Key_Right: 1}
_OWN_PICK = "Picked by the inferlet's own code."
_MAY_DIFFER = (
    "Values marked ≈ may differ from the run's. They are exact only for a context that was never hidden, "
    "steered or adapted, with Q8_0 or Q4_0 weights on the same CPU."
)


class DistributionPanel(Panel):
    title = "Distribution"

    def __init__(self, hub: Hub, debugger: Debugger, inspector: Inspector) -> None:
        super().__init__(hub)
        self._debugger, self._inspector = debugger, inspector
        self.token: Token | None = None
        self.whole: Inquiry[tuple[Ranking, Finder]] = Inquiry(hub)
        self._drawn: object = None
        self._rest = single_shot(self, _LIVE_MS, hub.touch)
        self.table, self.sliders, self._plot_place = RivalTable(hub.theme), Sliders(), QStackedWidget()
        self.frame, self.combined = PinningFrame(hub.theme, self.table), CombinedView(hub.theme)
        self.scope = choices("Which distribution", ("Combined", "Model alone"), self.refresh)
        self.summary, self.note = ElidedLabel(), plain_label(role="muted", wrap=True)
        self.remedy = Remedy(self.whole)
        self.search = filter_field("Find any token")
        self.search.setToolTip("Search the whole vocabulary, by text or as #id")
        self.search.setFixedWidth(120)
        self.previewing = IconButton(
            hub.theme, "tune-variant", "Preview other sampler settings", self.refresh, True
        )
        self.plotting = IconButton(
            hub.theme, "chart-line", "Plot the whole vocabulary by rank", self.refresh, True
        )
        self.why = button("Why?", "Show what caused this token (Ctrl+E)", self._ask_why)
        self.tools += [self.why, self.previewing, self.plotting]
        heading, footing = strip(self.summary, self.search, self.scope), strip(self.note, self.remedy)
        heading.setStretch(0, 1)
        footing.setStretch(0, 1)
        layout = column(heading, self.frame, self._plot_place, self.combined, self.sliders, footing)
        self.set_content(layout)
        for view in (self.frame, self._plot_place, self.combined):
            layout.setStretchFactor(view, 1)
        self.search.textChanged.connect(self.refresh)
        self.sliders.moved.connect(self.refresh)
        tables: list[Table[Any]] = [self.table, self.combined.table]
        for table in tables:
            table.clicked.connect(partial(self._on_click, table))
            table.entered_row.connect(lambda row: self._explore(row.id))
            table.installEventFilter(self)
            offer_row_menu(table, self._fill_menu)
        self.search.returnPressed.connect(self.table.setFocus)
        self.search.textChanged.connect(lambda: self.frame.refresh(from_top=True))
        self.setFocusProxy(self.table)

    @cached_property
    def plot(self) -> "RankPlot":
        from workbench.ui.panels.distribution.ranks import RankPlot

        self._plot_place.addWidget(plot := RankPlot())
        return plot

    @property
    def rivals(self) -> list[Rival]:
        return self.table.rows

    def figure(self) -> Figure | None:
        if self.combined.isVisible():
            return [self.combined.bars()]
        if self._plot_place.isVisible():
            return [self.plot.chart()]
        return [rival_bars(self.rivals, self.table.chosen)] if self.rivals else None

    def refresh(self) -> None:
        run, selected = self.hub.selection
        halted = self._debugger.halted
        if halted and halted.run is run and not selected and self._show_held(halted):
            return
        token = selected or (run.tree.latest if run else None)
        following = bool(run and run.status == "running" and not selected)
        if following and token is not self.token and self._rest.isActive():
            return
        modes = self.search.text(), self.previewing.isChecked(), self.plotting.isChecked()
        alone = bool(token and token.distribution and self.scope.currentIndex())
        combination = token.combination if token and not alone else None
        given = bool(combination or (token and not token.distribution))
        if token and any(modes) and not following and not given:
            self.whole.ask(token, partial(self._inspector.searchable_ranking, token))
        else:
            self.whole.cancel()
        if token is not self.token:
            self._rest.start()
            self.sliders.start_from((token and token.choice and token.choice.sampler) or Sampler())
        whole = self.whole.answer, self.whole.problem, self.whole.just_asked
        subject = token, token and token.choice, following, selected, combination
        drawn = subject, modes, whole, self.sliders.sampler, self.hub.theme.colours
        if drawn == self._drawn:
            return
        self._drawn, moved, self.token = drawn, token is not self.token, token
        if token is None:
            self.table.show_rows([])
            self.show_empty("Select a generated token to see what else the model might have said.")
            return
        place, run = f"token {token.position}", self.hub.selection.run
        place += f" · {line_of(token.site, run.program)}" if token.site and run else ""
        place += f" · {steered_at(token.steering)}" if token.steering else ""
        self._arrange(combination is not None, bool(token.combination and token.distribution))
        if combination:
            self.show_content(place + " · latest" * (not selected))
            self._draw_combination(combination, token.branch.pieces, token.id, token.intervention)
            return
        if not token.distribution:
            self.table.show_rows([])
            if token.origin == "draft":
                why, offer = "follows a rejected draft, so its odds were not read.", None
            elif token.id < 0:
                why, offer = "is a vector that was given to the model, so it has no probability.", None
            else:
                why = "was given to the model, and nothing was predicted here."
                offer = ("Score the prompt", self.hub.score_requested.emit) if token.previous else None
            self.show_empty(f"“{label(token.piece)}” {why}", place, offer)
            return
        self.show_content(place + " · latest" * (not selected))
        self._draw(token)
        self.frame.refresh(from_top=moved)

    def eventFilter(self, _: QObject, event: QEvent) -> bool:
        """In a table, Left and Right select the token before or after this one."""
        if not (
            isinstance(event, QKeyEvent) and event.type() == QEvent.Type.KeyPress and event.key() in _STEPS
        ):
            return False
        if self.token:
            self.hub.select_token(self.token)
            (trail := Trail()).follow(self.hub.tip)
            step, position = _STEPS[Qt.Key(event.key())], self.token.position
            others = trail.tokens[position + 1 :] if step > 0 else reversed(trail.tokens[:position])
            if token := next((each for each in others if each.odds.distribution), None):
                self.hub.select_token(token)
        return True

    def _fill_menu(self, menu: QMenu, row: Rival | Contender) -> None:
        add_entry(menu, "Explore from it", partial(self._explore, row.id), "Return", self.token is not None)
        add_copy_entries(menu, [row])

    def _ask_why(self) -> None:
        if self.token and not self.hub.selection.token:  # The panel is following the run's latest token.
            self.hub.select_token(self.token)
        self.hub.why_requested.emit()

    def _show_held(self, halted: HaltedRun) -> bool:
        """If it is paused at a combination, which no token has come of yet."""
        if not ((held := halted.halt.candidate) and held.operands):
            return False
        branches = [halted.run.tree.by_id.get(each.context or 0) for each in held.operands]
        combination = Combination(held.formula, held.distribution, held.operands, held.choice, branches)
        if combination.is_plain:
            return False
        if self._drawn is not halted:
            self._drawn, self.token = halted, None
            self.whole.cancel()
            self._arrange(True, False)
            self.show_content("paused at the draw")
            chosen = held.choice.token if held.choice else -1
            note = "" if held.choice else "The inferlet will pick."
            self._draw_combination(combination, halted.run.tree.pieces(held.model), chosen, note)
        return True

    def _arrange(self, combined: bool, both: bool) -> None:
        """The whole vocabulary is known only for the model alone."""
        old, table = self.focusProxy(), self.combined.table if combined else self.table
        focused = old is not table and old is not None and old.hasFocus()
        self.setFocusProxy(table)
        self.combined.setVisible(combined)
        self.scope.setVisible(both)
        self.search.setVisible(not combined)
        for tool in (self.previewing, self.plotting):
            tool.setEnabled(not combined)
        if combined:
            for view in (self.frame, self._plot_place, self.sliders):
                view.hide()
        if focused:
            table.setFocus()

    def _draw_combination(self, combination: Combination, pieces: Pieces, chosen: int, note: str) -> None:
        self.combined.show_combination(combination, pieces, chosen)
        self.combined.frame.refresh(from_top=True)
        own = next((row.rival for row in self.combined.table.rows if row.id == chosen), None)
        parts = (
            [f"{fenced(label(pieces[chosen]))}   {percent(own.probability)}, rank {own.rank:,}"]
            if own
            else []
        )
        parts.append(f"{bits(combination.distribution.entropy):.2f} bits of entropy")
        self.summary.setText(" · ".join(parts))
        self.summary.setToolTip(plain_tooltip(self.summary.text()))
        sampler = combination.choice and combination.choice.sampler
        self.note.setText(note or (f"Sampler: {describe(sampler)}." if sampler else _OWN_PICK))
        self.note.setToolTip("")
        self.remedy.refresh()

    def _draw(self, token: Token) -> None:
        ranking, finder = self.whole.answer or (None, None)
        sampler, query = token.choice and token.choice.sampler, self.search.text()
        rivals, notes = recorded(token, alone=True), [_provenance(token)]
        known = {rival.id: rival for rival in rivals}
        actual = Preview(token, ranking, sampler) if sampler and ranking else None

        def looked_up(token_id: int) -> Rival:
            assert ranking
            fresh = ranking.rival(token_id)
            if old := known.get(token_id):
                return old if old.cumulative else fresh._replace(chance=old.chance, stage=old.stage)
            return actual.apply(fresh) if actual else fresh

        if ranking and finder and query:
            ids, count = finder.find(query, ranking)
            rivals = list(map(looked_up, ids))
            ending = f"; the first {len(ids)}." if count > len(ids) else "."
            notes = [f"{counted(count, 'token')} of {len(ranking.ids):,} match{ending}"]
        elif ranking:
            rivals = list(map(looked_up, dict.fromkeys([*known, token.id])))
        elif query:
            wanted = label(query.encode(errors="replace")).casefold()
            rivals = [rival for rival in rivals if wanted in label(rival.piece).casefold()]
            notes = ["Searched only the recorded tokens."]
        shown = actual
        if self.previewing.isChecked():
            shown = Preview(token, ranking, self.sliders.sampler)
            rivals = list(map(shown.apply, rivals))
            notes = [*notes[: bool(query)], _describe_preview(shown)]
        self._show_rivals(token, rivals, bool(sampler or self.previewing.isChecked()))
        plotted = bool(ranking and self.plotting.isChecked() and not query)
        if ranking and plotted:
            sifting = shown.sifting if shown and not (token.choice and token.choice.shaped) else None
            self.plot.draw(ranking, token, sifting, self.hub.theme.colours)
        if not (self.plotting.isChecked() and self.whole.just_asked):
            self._plot_place.setVisible(plotted)
            self.frame.setVisible(not plotted)
        self.sliders.setVisible(self.previewing.isChecked())
        self._show_notes(token, notes, ranking)

    def _show_rivals(self, token: Token, rivals: list[Rival], sampled: bool) -> None:
        own = next((rival for rival in rivals if rival.id == token.id), None)
        probability, rank = (own.probability, own.rank) if own else (token.own.probability, token.own.rank)
        entropy = f" · {bits(token.distribution.entropy):.2f} bits of entropy" if token.distribution else ""
        if probability is None or rank is None:
            self.summary.setText(f"{label(token.piece)} is not among the recorded tokens")
        else:
            self.summary.setText(
                f"{fenced(label(token.piece))}   {percent(probability)}, rank {rank:,}{entropy}"
            )
        self.summary.setToolTip(plain_tooltip(self.summary.text()))
        self.table.show_rivals(rivals, token.id, sampled)

    def _show_notes(self, token: Token, notes: list[str], ranking: Ranking | None) -> None:
        problem = self.whole.problem
        if problem:
            notes.append(str(problem))
        elif self.whole.busy:
            notes.append("Running the pass again…")
        elif ranking and ranking.exact and not token.rescored:
            notes.append("Computed again, with the run's exact numbers.")
        elif ranking and (deviation := ranking.deviation(token)) is not None:
            notes.append(f"≈ Computed again; within {_rounded_up(deviation)} of the record.")
        elif token.rescored:
            notes.append("≈ " * (not token.exact) + "Computed afterwards.")
        elif (self.search.text() or self.plotting.isChecked()) and not ranking:
            notes.append("Select a token for the whole vocabulary.")
        self.note.setText(" ".join(notes))
        self.note.setToolTip(plain_tooltip(_MAY_DIFFER) if notes[-1].startswith("≈") else "")
        self.remedy.refresh()

    def _on_click(self, table: Table[Any], index: QModelIndex) -> None:
        if table.columns[index.column()].title == "Token":
            self._explore(table.rows[index.row()].id)

    def _explore(self, rival: int) -> None:
        if self.token:
            self._inspector.go_on_from(self.token, rival)


def _describe_preview(preview: Preview) -> str:
    if preview.known_mass is None:
        return f"Preview: {counted(preview.sifting.count, 'token')} can be drawn."
    return f"Approximate preview, from recorded tokens that hold {percent(preview.known_mass)}."


def _provenance(token: Token) -> str:
    if token.intervention:
        return token.intervention
    if token.combination:
        return "What this context alone predicted. The token was picked from the combination."
    if token.choice and token.choice.sampler:
        return f"Sampler: {describe(token.choice.sampler)}."
    if token.origin == "draft":
        return "A draft, which was rejected."
    return _OWN_PICK if token.kind == "generated" else "Given, not drawn."


def _rounded_up(deviation: float) -> str:
    unit = 10 ** math.floor(math.log10(max(deviation, 1e-6)))
    return f"{max(math.ceil(deviation / unit), 1) * unit:.6f}".rstrip("0")
