"""Launches the runs that answer the Why panel's questions, and keeps their results."""

import asyncio
from collections.abc import Awaitable

from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import Program
from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token
from workbench.state.why import programs
from workbench.state.why.question import Cell, Map, Plan, Question
from workbench.state.why.second_prompt import line_up
from workbench.state.why.spans import columns_of, spans_of, units_of
from workbench.state.why.study import Study
from workbench.state.why.subject import Subject
from workbench.ui.hub import Hub
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Unavailable

_KEPT_STUDIES = 64


class StudyRunner:
    """One question is worked on at a time. Asking another stops the last, which keeps what it has found."""

    def __init__(self, hub: Hub, inspector: Inspector) -> None:
        self._hub, self._inspector = hub, inspector
        self.studies: dict[Question, Study] = {}  # The latest comes last.
        self.starting: Question | None = None
        self.refusal: tuple[Question, str] | None = None  # This says why that question could not be asked.
        self._turn = asyncio.Lock()  # A launch must see the run of the launch before it, to stop that.

    def latest(self, answer: tuple[Token, ...]) -> Study | None:
        return next((each for key, each in reversed(self.studies.items()) if key.answer == answer), None)

    def start(self, subject: Subject, question: Question) -> None:
        """Does nothing if the question has been answered, or is being worked on."""
        known = self.studies.get(question)
        if question != self.starting and not (known and (known.run.live or known.run.status == "finished")):
            self.starting = question
            self._spawn(question, self._measure(subject, question))

    def open_source(self, subject: Subject, question: Question) -> None:
        async def work() -> None:
            self._hub.source_requested.emit(programs.measuring(await self._plan(subject, question)))

        self._spawn(question, work())

    def generate(self, study: Study, cell: Cell) -> None:
        self._spawn(study.plan.question, self._generate(study, cell))

    def stop(self, run: RunState | None) -> None:
        if run and run.live:
            self._hub.stop_requested.emit(run)

    async def _plan(self, subject: Subject, question: Question) -> Plan:
        """Raises Unavailable or EngineError."""
        prompt, parts, second = subject.prompt, question.parts, None
        if not isinstance(parts, Map):
            if not (spans := spans_of(prompt, parts)):
                raise Unavailable(f"The prompt has no {parts} that can be left out.")
            return Plan(question, subject, spans)
        if question.second is not None:
            if not (ids := await self._inspector.tokenize(subject.pieces, question.second)):
                raise Unavailable("The second prompt is empty.")
            if prompt[0].special and ids[0] != prompt[0].id and "message" not in units_of(prompt):
                ids.insert(0, prompt[0].id)  # A pasted text lacks the BOS.
            second = await asyncio.to_thread(line_up, [token.id for token in prompt], ids, subject.pieces)
            if not second.changes:
                raise Unavailable("The second prompt is the same as this one. Change a word in it.")
        spans = [] if parts.of_heads else columns_of(prompt, second.start if second else 0)
        spans = [span for span in spans if not second or any(map(second.has_partner, range(*span)))]
        return Plan(question, subject, spans, second)

    def _spawn(self, question: Question, work: Awaitable[None]) -> None:
        async def attempt() -> None:
            try:
                async with self._turn:
                    await work
            except EngineDied:
                pass
            except (Unavailable, EngineError) as problem:
                self.refusal = question, str(problem)
            self._hub.changed.emit()

        self.refusal = None
        self._hub.spawn(attempt())

    async def _measure(self, subject: Subject, question: Question) -> None:
        try:
            self._inspector.loaded(subject.model)
            plan = await self._plan(subject, question)
            for study in self.studies.values():
                self.stop(study.run)
            program = Program("why.py", programs.measuring(plan).encode())
            # Each span or cell has a context of its own. All their tokens would swamp the window.
            run = await self._inspector.launch(program, [], summary=True)
        finally:
            if self.starting is question:
                self.starting = None
        self.studies.pop(question, None)
        self.studies[question] = Study(plan, run)
        if len(self.studies) > _KEPT_STUDIES:
            del self.studies[next(iter(self.studies))]

    async def _generate(self, study: Study, cell: Cell) -> None:
        self._inspector.loaded(study.plan.subject.model)
        self.stop(study.outcome)
        run = await self._inspector.launch(
            Program("changed.py", programs.generating(study.plan, cell).encode()), []
        )
        study.picked, study.outcome = cell, run
