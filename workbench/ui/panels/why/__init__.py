"""The Why panel shows which parts of the prompt, and of the model, caused the selected tokens."""

import asyncio
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QKeySequence, QResizeEvent, QShortcut
from PySide6.QtWidgets import QProgressBar, QSplitter, QTabBar, QWidget

from engine.protocol.errors import EngineError
from workbench.figures.data import Figure
from workbench.state.spelling import figure, label
from workbench.state.tokens.branches import Odds, Token
from workbench.state.tokens.rivals import Finder, Ranking
from workbench.state.why import programs
from workbench.state.why.figures import figure_of
from workbench.state.why.question import MAPS, Cell, Map, Question
from workbench.state.why.spans import Unit, default_unit, units_of
from workbench.state.why.study import Study, shortened
from workbench.state.why.subject import Subject, text_of
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import stacked
from workbench.ui.panels.panel import Panel
from workbench.ui.panels.why.prompt_view import PromptView
from workbench.ui.panels.why.report import Report, report_of
from workbench.ui.panels.why.rival_field import RivalField
from workbench.ui.panels.why.runner import StudyRunner
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Inquiry, Unavailable
from workbench.ui.style.theme import GAP, tint
from workbench.ui.text.legend import ScaleLegend
from workbench.ui.widgets.basic import (
    ElidedLabel,
    IconButton,
    TextField,
    choices,
    column,
    configure,
    exact_text,
    placeholder,
    plain_label,
    plain_tooltip,
    push,
    strip,
)
from workbench.ui.widgets.cell_map import ALL, CellMap, Place
from workbench.ui.widgets.wrapping_row import WrappingRow

_METHODS = ("Set to zero", "Patch from a second prompt")
_SIDE_BY_SIDE = 130 * GAP  # In a narrower panel, the report goes under the view.
_LONG_PROMPT = 128  # For a longer prompt, the default map changes only the last token.
_STEPS = 1000


class WhyPanel(Panel):
    title = "Why"

    def __init__(self, hub: Hub, inspector: Inspector) -> None:
        super().__init__(hub)
        self._inspector, self.runner = inspector, StudyRunner(hub, inspector)
        self.subject: Subject | None = None  # The controls belong to this.
        self.study: Study | None = None  # This answers the question that the controls ask.
        self._answer: tuple[Token, ...] = ()
        self._units: list[Unit] = []
        self._limit = 0.0
        self._wanted = False  # The user has asked for the answer, whose subject is not known yet.
        self._inquiry: Inquiry[tuple[Subject, Unit]] = Inquiry(hub)
        self.whole: Inquiry[tuple[Ranking, Finder]] = Inquiry(hub)
        self.tabs = configure(QTabBar(), objectName="even", accessibleName="What to change", drawBase=False)
        self.tabs.addTab("Prompt")
        self.tabs.addTab("Inside")
        self._target, self.rival = plain_label(), RivalField()
        self.unit = choices("What to leave out", (), self.refresh)
        self.unit.setSizeAdjustPolicy(self.unit.SizeAdjustPolicy.AdjustToContents)
        self.kind = choices("Which map", (each.name for each in MAPS), self.refresh)
        self.method = choices("How to change each cell", _METHODS, self.refresh)
        self.second = configure(TextField(3), accessibleName="Second prompt", toolTip="The second prompt")
        self.run_button = configure(push("Explain", "Ctrl+Enter", self.explain_or_stop), objectName="primary")
        self.problem = plain_label(role="error", wrap=True)
        self.prompt = PromptView(hub, self._colour)
        self.map = CellMap(hub.theme, "The change for each layer", self._colour)
        self._invitation = placeholder()
        self.report, self.caption = Report(hub.theme), ElidedLabel("muted")
        self.legend = ScaleLegend(lambda share: self._shade(2 * share - 1))
        self.progress = configure(
            QProgressBar(), textVisible=False, maximum=_STEPS, accessibleName="Progress"
        )
        self._lay_out()
        self.tools.append(IconButton(hub.theme, "code-tags", "Open as inferlet", self.open_as_inferlet))
        self.add_figure_tool()
        self.map.describe = lambda place: self.study.describe(self._cell(place)) if self.study else ""
        for signal in (self.prompt.moved, self.map.moved, self.rival.changed, self.second.textChanged):
            signal.connect(self.refresh)
        self.tabs.currentChanged.connect(lambda _: self.refresh())
        self.prompt.picked.connect(self._generate)
        self.map.activated.connect(self._generate)
        self.rival.entered.connect(self.explain)
        hub.why_requested.connect(self._open)
        keys = QShortcut(QKeySequence("Ctrl+Return"), self, self.explain_or_stop)
        keys.setKeys([QKeySequence("Ctrl+Return"), QKeySequence("Ctrl+Enter")])
        keys.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)

    def _lay_out(self) -> None:
        self._views = stacked(self.prompt, self.map, self._invitation)
        self._halves = QSplitter(childrenCollapsible=False, handleWidth=1)
        self._halves.addWidget(self._views)
        self._halves.addWidget(self.report)
        self._halves.setStretchFactor(0, 1)
        self._halves.setSizes([1, 56 * GAP])
        self._second_row, self._footing = QWidget(), QWidget()
        self._second_row.setLayout(strip(self.second))
        self._footing.setLayout(footing := strip(self.caption, self.legend))
        footing.setStretch(0, 1)
        self.problem.setContentsMargins(2 * GAP, 0, 2 * GAP, GAP)
        self.progress.setFixedHeight(GAP)
        policy = self.progress.sizePolicy()
        policy.setRetainSizeWhenHidden(True)
        self.progress.setSizePolicy(policy)
        self.run_button.setMinimumWidth(self.run_button.sizeHint().width())
        controls = WrappingRow(
            self.tabs, self._target, self.rival, self.unit, self.kind, self.method, self.run_button
        )
        parts = controls, self._second_row, self.problem, self.progress, self._halves, self._footing
        self.set_content(column(*parts, grow=self._halves))

    @property
    def question(self) -> Question | None:
        if not self.subject:
            return None
        if not self.tabs.currentIndex():
            return Question(self._answer, self.rival.rival, self._units[self.unit.currentIndex()])
        second = exact_text(self.second) if self.method.currentIndex() else None
        return Question(self._answer, self.rival.rival, MAPS[self.kind.currentIndex()], second)

    def explain(self) -> None:
        """Asks the question that the controls show, unless that has been answered or is under way."""
        if self.rival.commit() and self.subject and (question := self.question):
            known = self.runner.studies.get(question)
            if question != self.runner.starting and not (
                known and (known.run.live or known.run.status == "finished")
            ):
                self.runner.start(self.subject, question)
        self.refresh()

    def explain_or_stop(self) -> None:
        if self.study and self.study.run.live:
            self.runner.stop(self.study.run)
        else:
            self.explain()

    def open_as_inferlet(self) -> None:
        if self.study:
            self.hub.source_requested.emit(self.study.run.source)
        elif self.subject and (question := self.question):
            self.hub.spawn(self._open_source(self.subject, question))

    def figure(self) -> Figure | None:
        study = self.study
        return figure_of(study, self._measure()) if study and study.baseline is not None else None

    def refresh(self) -> None:
        answer = tuple(token.original for token in self.hub.selected_tokens if token.previous)
        if answer != self._answer:
            self._answer, self.subject, self.study = answer, None, None
            self.whole.cancel()
            self.rival.show_token(None, None)
        if not answer:
            self._inquiry.cancel()
            self._wanted = False
            self.show_empty(
                "Nothing comes before the first token, so nothing caused it."
                if self.hub.selection.token
                else "Select a token, or a range of them, to see what in the prompt and in the model caused it."
            )
            return
        if not self.subject:
            self._find_subject()
        if not self.subject and self._inquiry.problem:
            self._wanted = False
            self.show_wait(self._inquiry)
            return
        if self.subject:
            self.whole.ask(answer[0], partial(self._inspector.searchable_ranking, answer[0]))
            self.rival.know(self.whole.answer)
            if self._wanted:
                self._wanted = False
                self.explain()
        self._show_study()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        wide = self.width() >= _SIDE_BY_SIDE
        if wide != (self._halves.orientation() == Qt.Orientation.Horizontal):
            self._halves.setOrientation(Qt.Orientation.Horizontal if wide else Qt.Orientation.Vertical)
            self._halves.setSizes([1, 56 * GAP if wide else self.height() // 4])

    def _open(self) -> None:
        self._wanted = True
        self.wanted.emit()
        self.refresh()
        self.rival.setFocus()

    def _find_subject(self) -> None:
        """A token that has been explained before comes back with its last question."""
        if known := self.runner.latest(self._answer):
            self._adopt(known.plan.subject, known.plan.question)
            return
        self._inquiry.ask(self._answer, partial(self._prepare, self._answer))
        if self._inquiry.answer:
            subject, unit = self._inquiry.answer
            self._adopt(subject, Question(self._answer, None, unit), fresh=True)

    async def _prepare(self, answer: tuple[Token, ...]) -> tuple[Subject, Unit]:
        subject = await self._inspector.subject(answer)
        return subject, await asyncio.to_thread(default_unit, subject)

    def _adopt(self, subject: Subject, question: Question, fresh: bool = False) -> None:
        """Sets the controls. Their signals find no subject meanwhile, and so ask nothing."""
        parts, self._units = question.parts, units_of(subject.prompt)
        self.rival.show_token(subject.answer[0], question.rival)
        self.unit.clear()
        self.unit.addItems([f"Leave out each {unit}" for unit in self._units])
        self.unit.setCurrentIndex(
            self._units.index(default_unit(subject) if isinstance(parts, Map) else parts)
        )
        for control in (self.second, self.tabs):
            control.blockSignals(True)
        self.second.setPlainText(text_of(subject.prompt) if question.second is None else question.second)
        if isinstance(parts, Map):
            self.kind.setCurrentIndex(MAPS.index(parts))
            self.method.setCurrentIndex(question.second is not None)
        elif MAPS[self.kind.currentIndex()].of_heads:
            self.kind.setCurrentIndex(len(subject.prompt) > _LONG_PROMPT)
        if not fresh:
            self.tabs.setCurrentIndex(isinstance(parts, Map))
        for control in (self.second, self.tabs):
            control.blockSignals(False)
        self.subject = subject

    def _show_study(self) -> None:
        question, inside, runner = self.question, bool(self.tabs.currentIndex()), self.runner
        study = runner.studies.get(question) if question and not self.rival.problem else None
        if study:
            study.update()
        if study is not self.study:
            self.map.chosen = (
                (study.layers.index(study.picked[0]), study.picked[1])
                if study and study.picked
                else (ALL, ALL)
            )
        self.study, self._limit = study, study.limit if study else 0.0
        self._show_controls(inside)
        self.prompt.show_study(self.subject, None if inside else study)
        mapped = inside and study is not None and study.baseline is not None
        if study and mapped:
            title = "Head" if study.map and study.map.of_heads else "Position"
            self.map.show_values(study.changes, list(map(str, study.layers)), study.column_labels(), title)
        self._invitation.setText("" if study else self._invite())
        self._views.setCurrentWidget(self.map if mapped else self._invitation if inside else self.prompt)
        lines = report_of(study, self._measure(), self._inspected()) if study else []
        self.report.show_lines(lines or ([] if study or inside else [("muted", self._invite())]))
        self.legend.setVisible(self._limit > 0)
        self.legend.set_ends(figure(-self._limit), f"+{figure(self._limit)} nats")
        self.legend.update()
        self.caption.setText(
            study.describe(cell) if study and (cell := self._chosen()) else self._explain_colours()
        )
        self.caption.setToolTip(plain_tooltip(self.caption.text()))
        refusal = runner.refusal[1] if runner.refusal and runner.refusal[0] == question else ""
        failure = study.run.failure.message if study and study.run.failure else ""
        self.problem.setText(self.rival.problem or refusal or failure)
        self.problem.setVisible(bool(self.problem.text()))
        self._show_progress(study)

    def _show_controls(self, inside: bool) -> None:
        study = self.study
        self._target.setText(f"{self._name()} against")
        self.unit.setVisible(not inside)
        self.kind.setVisible(inside)
        self.method.setVisible(inside)
        self._second_row.setVisible(inside and bool(self.method.currentIndex()))
        self.run_button.setText("Stop" if study and study.run.live else "Explain")
        self.run_button.setEnabled(not (study and study.run.status == "finished"))

    def _show_progress(self, study: Study | None) -> None:
        live = bool(study and study.run.live)
        self.progress.setVisible(live)
        if not study:
            self.show_content("starting…" if self.question and self.question == self.runner.starting else "")
            return
        done, total = study.counts
        self.progress.setValue(_STEPS * done // max(total, 1))
        state = f"{done:,} of {total:,}" if done < total and study.baseline is not None else ""
        if live and (outlook := study.run.outlook(self.hub.now)):
            state = outlook.text
        status = study.run.status if not live and study.run.status != "finished" else ""
        self.show_content(
            " · ".join(filter(None, (f"#{study.run.number} {study.run.program}", status, state)))
        )

    def _invite(self) -> str:
        if not self.subject:
            return ""
        if not self.tabs.currentIndex():
            unit = self._units[self.unit.currentIndex()]
            return (
                f"Explain leaves out each {unit} in turn, and colours it by the change in {self._measure()}."
            )
        parts = MAPS[self.kind.currentIndex()]
        what = "each head's output" if parts.of_heads else f"{parts.point} at each layer and position"
        if self.method.currentIndex():
            return (
                f"Change the second prompt above. Explain then replaces {what} in turn with that prompt's, "
                f"and maps the change in {self._measure()}."
            )
        return f"Explain sets {what} to zero in turn, and maps the change in {self._measure()}."

    def _explain_colours(self) -> str:
        if not self._limit:
            return ""
        what = (
            "cell to generate with its change"
            if self.tabs.currentIndex()
            else "span for the answer without it"
        )
        return f"Blue supports {self._name()}, and orange opposes it. Click a {what}."

    def _name(self) -> str:
        return shortened(label(b"".join(token.piece for token in self._answer[:24])), 20)

    def _measure(self) -> str:
        rival, pieces = self.rival.rival, self._answer[0].branch.pieces
        return f"log p({self._name()})" + ("" if rival is None else f" − log p({label(pieces[rival])})")

    def _inspected(self) -> float | None:
        """Returns the baseline as Tokens and Distribution give it, if they know all its parts."""
        ranking, (first, *rest) = self.whole.answer[0] if self.whole.answer else None, self._answer

        def looked_up(token: int) -> float | None:
            return ranking.logprobs.item(ranking.places.item(token)) if ranking else None

        parts = [looked_up(first.id) if first.own.logprob is None else first.own.logprob]
        parts += [token.own.logprob for token in rest]
        if (rival := self.rival.rival) is not None:
            against = Odds(rival, first.distribution, None).logprob or looked_up(rival)
            parts.append(against and -against)
        return None if None in parts else sum(filter(None, parts))

    def _shade(self, share: float) -> QColor:
        colours = self.hub.theme.colours
        return tint(colours.likely if share < 0 else colours.unlikely, min(abs(share), 1))

    def _colour(self, change: float) -> QColor:
        return self._shade(change / (self._limit or 1))

    def _cell(self, place: Place) -> Cell:
        assert self.study
        return self.study.layers[place[0]], place[1]

    def _chosen(self) -> Cell | None:
        if self.tabs.currentIndex():
            return None if ALL in self.map.chosen else self._cell(self.map.chosen)
        return None if self.prompt.chosen is None else (0, self.prompt.chosen)

    def _generate(self) -> None:
        if self.study and (cell := self._chosen()):
            self.runner.generate(self.study, cell)

    async def _open_source(self, subject: Subject, question: Question) -> None:
        try:
            self.hub.source_requested.emit(programs.measuring(await self.runner.plan(subject, question)))
        except (Unavailable, EngineError) as problem:
            self.runner.refusal = question, str(problem)
            self.refresh()
