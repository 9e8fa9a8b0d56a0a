"""The Why panel shows which parts of the prompt, and of the model, caused the selected tokens."""

import asyncio
import time
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QKeySequence, QResizeEvent, QShortcut
from PySide6.QtWidgets import QProgressBar, QSplitter, QWidget

from workbench.figures.data import Figure
from workbench.state.spelling import figure
from workbench.state.tokens.branches import Token
from workbench.state.tokens.rivals import Finder, Ranking
from workbench.state.why.figures import figure_of
from workbench.state.why.question import Cell
from workbench.state.why.spans import Unit, default_unit
from workbench.state.why.study import Study
from workbench.state.why.subject import Subject, name_of
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import stacked
from workbench.ui.panels.panel import Panel
from workbench.ui.panels.why.prompt_view import PromptView
from workbench.ui.panels.why.question_bar import QuestionBar
from workbench.ui.panels.why.report import Report, report_of
from workbench.ui.panels.why.runner import StudyRunner
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Inquiry
from workbench.ui.style.theme import GAP, tint
from workbench.ui.text.legend import ScaleLegend
from workbench.ui.widgets.basic import (
    ElidedLabel,
    IconButton,
    column,
    configure,
    placeholder,
    plain_label,
    plain_tooltip,
    push,
    strip,
)
from workbench.ui.widgets.cell_map import ALL, CellMap, Place

_SIDE_BY_SIDE = 130 * GAP  # In a narrower panel, the report goes under the view.
_REPORT_WIDTH = 60 * GAP
_STEPS = 1000


class WhyPanel(Panel):
    title = "Why"

    def __init__(self, hub: Hub, inspector: Inspector) -> None:
        super().__init__(hub)
        self._inspector, self.runner = inspector, StudyRunner(hub, inspector)
        self.study: Study | None = None  # This answers the question that the controls ask.
        self._answer: tuple[Token, ...] = ()
        self._limit = 0.0
        self._wanted = False  # The user has asked about the answer, whose subject is not known yet.
        self._inquiry: Inquiry[tuple[Subject, Unit]] = Inquiry(hub)
        self.whole: Inquiry[tuple[Ranking, Finder]] = Inquiry(hub)
        self.run_button = configure(push("Explain", "Ctrl+Enter", self.explain_or_stop), objectName="primary")
        self.bar = QuestionBar(self.run_button)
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
        self.map.describe = lambda place: self.study.describe(self._cell(place)) if self.study else ""
        for signal in (self.prompt.moved, self.map.moved, self.bar.changed):
            signal.connect(self.refresh)
        self.prompt.picked.connect(self._generate)
        self.map.activated.connect(self._generate)
        self.bar.rival.entered.connect(self.explain)
        keys = QShortcut(QKeySequence("Ctrl+Return"), self, self.explain_or_stop)
        keys.setKeys([QKeySequence("Ctrl+Return"), QKeySequence("Ctrl+Enter")])
        keys.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)

    def _lay_out(self) -> None:
        self._views = stacked(self.prompt, self.map, self._invitation)
        self._halves = QSplitter(childrenCollapsible=False, handleWidth=1)
        self._halves.addWidget(self._views)
        self._halves.addWidget(self.report)
        self._halves.setStretchFactor(0, 1)
        self._halves.setSizes([1, _REPORT_WIDTH])
        footing = QWidget()
        footing.setLayout(layout := strip(self.caption, self.legend))
        layout.setStretch(0, 1)
        self.problem.setContentsMargins(2 * GAP, 0, 2 * GAP, GAP)
        self.progress.setFixedHeight(GAP)
        policy = self.progress.sizePolicy()
        policy.setRetainSizeWhenHidden(True)
        self.progress.setSizePolicy(policy)
        self.run_button.setMinimumWidth(self.run_button.sizeHint().width())
        parts = self.bar, self.problem, self.progress, self._halves, footing
        self.set_content(column(*parts, grow=self._halves))

    def explain(self) -> None:
        """Asks the question that the controls show."""
        bar = self.bar
        if not bar.subject:
            self._wanted = True
        elif bar.rival.commit() and (question := bar.question):
            self.runner.start(bar.subject, question)
        self.refresh()

    def explain_selection(self) -> None:
        self.refresh()
        self.explain()
        self.bar.rival.setFocus()

    def explain_or_stop(self) -> None:
        if self.study and self.study.run.live:
            self.runner.stop(self.study.run)
        else:
            self.explain()

    def open_as_inferlet(self) -> None:
        if self.bar.subject and (question := self.bar.question):
            self.runner.open_source(self.bar.subject, question)

    def figure(self) -> Figure | None:
        return figure_of(study) if (study := self.study) and study.baseline is not None else None

    def refresh(self) -> None:
        answer, bar = tuple(token.original for token in self.hub.selected_tokens if token.previous), self.bar
        if answer != self._answer:
            self._answer, self._wanted, self.study = answer, False, None
            self.whole.cancel()
            bar.clear()
        if not answer:
            self._inquiry.cancel()
            self.show_empty(
                "Nothing comes before the first token, so nothing caused it."
                if self.hub.selection.token
                else "Select a token, or a range of them, to see what in the prompt and in the model caused it."
            )
            return
        if not bar.subject:
            self._find_subject()
        if not bar.subject and self._inquiry.problem:
            self.show_wait(self._inquiry)
            return
        if bar.subject:
            self.whole.ask(answer[0], partial(self._inspector.searchable_ranking, answer[0]))
            bar.rival.know(self.whole.answer)
            if self._wanted:
                self._wanted = False
                self.explain()
        self._show_study()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        wide = self.width() >= _SIDE_BY_SIDE
        if wide != (self._halves.orientation() == Qt.Orientation.Horizontal):
            self._halves.setOrientation(Qt.Orientation.Horizontal if wide else Qt.Orientation.Vertical)
            self._halves.setSizes([1, _REPORT_WIDTH if wide else self.height() // 4])

    def _find_subject(self) -> None:
        """A token that has been explained before comes back with its last question."""
        if known := self.runner.latest(self._answer):
            self.bar.adopt(known.plan.subject, default_unit(known.plan.subject), known.plan.question)
            return
        self._inquiry.ask(self._answer, partial(self._prepare, self._answer))
        if self._inquiry.answer:
            self.bar.adopt(*self._inquiry.answer, None)

    async def _prepare(self, answer: tuple[Token, ...]) -> tuple[Subject, Unit]:
        subject = await self._inspector.subject(answer)
        return subject, await asyncio.to_thread(default_unit, subject)

    def _show_study(self) -> None:
        bar, question, runner = self.bar, self.bar.question, self.runner
        study = runner.studies.get(question) if question and not bar.rival.problem else None
        if study:
            study.update()
        if study is not self.study:
            picked = study.picked if study and study.map else None
            self.map.chosen = (study.layers.index(picked[0]), picked[1]) if study and picked else (ALL, ALL)
        self.study, self._limit = study, study.limit if study else 0.0
        bar.target.setText(f"“{name_of(self._answer)}” against")
        self._show_view(question.invitation if question and not (study or bar.rival.problem) else "")
        self.legend.setVisible(self._limit > 0)
        self.legend.set_ends(figure(-self._limit), f"+{figure(self._limit)} nats")
        self.legend.update()
        self.caption.setText(
            study.describe(cell) if study and (cell := self._chosen()) else self._explain_colours()
        )
        self.caption.setToolTip(plain_tooltip(self.caption.text()))
        refusal = runner.refusal[1] if runner.refusal and runner.refusal[0] == question else ""
        failure = study.run.failure.message if study and study.run.failure else ""
        self.problem.setText(bar.rival.problem or refusal or failure)
        self.problem.setVisible(bool(self.problem.text()))
        self._show_progress(study)

    def _show_view(self, invitation: str) -> None:
        study, inside = self.study, self.bar.inside
        self.prompt.show_study(self.bar.subject, None if inside else study)
        self._invitation.setText(invitation)
        if study and study.map and study.baseline is not None:
            layers = list(map(str, study.layers))
            self.map.show_values(study.changes, layers, study.column_labels(), study.map.across)
            self._views.setCurrentWidget(self.map)
        else:
            self._views.setCurrentWidget(self._invitation if inside else self.prompt)
        view = self._views.currentWidget()
        self.setFocusProxy(view if study and view and view is not self._invitation else self.run_button)
        if study:
            self.report.show_lines(report_of(study, self.whole.answer[0] if self.whole.answer else None))
        else:
            self.report.show_lines([("muted", invitation)])
        self.report.setVisible(bool(study) or not inside)

    def _show_progress(self, study: Study | None) -> None:
        live = bool(study and study.run.live)
        self.progress.setVisible(live)
        self.run_button.setText("Stop" if live else "Explain")
        self.run_button.setEnabled(not (study and study.run.status == "finished"))
        if not study:
            starting = self.runner.starting and self.runner.starting == self.bar.question
            self.show_content("starting…" if starting else "")
            return
        done, total = study.counts
        self.progress.setValue(_STEPS * done // max(total, 1))
        state = f"{done:,} of {total:,}" if done < total and study.baseline is not None else ""
        if live and (outlook := study.run.outlook(time.time())):
            state = outlook.text
        status = study.run.status if not live and study.run.status != "finished" else ""
        self.show_content(
            " · ".join(filter(None, (f"#{study.run.number} {study.run.program}", status, state)))
        )

    def _explain_colours(self) -> str:
        if not self._limit:
            return ""
        orange = "opposes it" if self.bar.rival.rival is None else "its rival"
        click = "a cell to try its change" if self.bar.inside else "a span to try without it"
        return f"Blue supports “{name_of(self._answer)}”, and orange {orange}. Click {click}."

    def _shade(self, share: float) -> QColor:
        colours = self.hub.theme.colours
        return tint(colours.likely if share < 0 else colours.unlikely, min(abs(share), 1))

    def _colour(self, change: float) -> QColor:
        return self._shade(change / (self._limit or 1))

    def _cell(self, place: Place) -> Cell:
        assert self.study
        return self.study.layers[place[0]], place[1]

    def _chosen(self) -> Cell | None:
        if self.bar.inside:
            return None if ALL in self.map.chosen else self._cell(self.map.chosen)
        return None if self.prompt.chosen is None else (0, self.prompt.chosen)

    def _generate(self) -> None:
        if self.study and (cell := self._chosen()):
            self.runner.generate(self.study, cell)
