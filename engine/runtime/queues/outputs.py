"""Reads the tokens and distributions that a guest asked of a pass."""

from functools import partial

from engine.backend.sampling.questions import Answers, Questions, Top
from engine.protocol.debugging import Candidate
from engine.protocol.values import Choice, Sampler
from engine.resources.memory_allowance import Charge
from engine.runtime.pending_result import Result
from engine.runtime.queues.queue import Queue
from engine.runtime.reporting import tape
from engine.runtime.reporting.debug_hooks import DebugHooks, PendingDraw, favouring
from engine.runtime.reporting.tracer import Places
from engine.scheduler.work import LogitRow, Mask, Readout

# This is an input's index, a sampler and a top-k. The last is set for a distribution, which uses only the
# sampler's temperature.
OutputRequest = tuple[int, Sampler, int | None]


def _drawn(answers: Answers) -> list[Choice]:
    drawn: list[Choice] = []
    for choices in answers.choices.values():
        drawn += choices
    return drawn


class Outputs(Result[bool]):
    """Once ready, `tokens` and `distributions` are in the order that they were asked for."""

    def __init__(self, queue: Queue, requests: list[OutputRequest], charge: Charge) -> None:
        super().__init__(None if requests else True)
        self.wanted = bool(requests)
        self.tokens: list[int] = []
        self.distributions: list[Top] = []
        self.entropies: list[float] = []  # Each is the model's own entropy for one of the distributions.
        self._queue = queue
        self._requests = requests
        self._charge = charge
        self._answers: dict[int, Answers] = {}
        self._left = 0
        self._draw_id = queue.run.next_draw_request()

    def read(self, rows: list[LogitRow], allowed: Mask | None, places: Places) -> None:
        """Reads each row as soon as it is computed, so that a long pass never holds all its logits."""
        queue = self._queue
        asked: dict[int, Questions] = {}
        for index, sampler, top_k in self._requests:
            questions = asked.setdefault(index, Questions({}, set()))
            if top_k is None:
                questions.draws.setdefault(sampler, []).append(queue.random.random())
            else:
                questions.tops.add((sampler.temperature, top_k))
        self._left = len(asked)
        for row in rows:
            if row.index not in asked:
                continue
            questions = asked[row.index]
            compute = partial(queue.model.backend.answer, questions=questions, allowed=allowed)
            temperature = next(iter(questions.draws)).temperature if questions.draws else 1.0
            deliver = partial(self._deliver, row, places)
            queue.model.submit(Readout(queue.run.id, row, compute, deliver, temperature))

    def _deliver(self, row: LogitRow, places: Places, answers: Answers) -> None:
        run = self._queue.run
        if run.events.debugger:
            self._offer(run.events.debugger, row, places, answers)
            return
        moment, task, drawn = run.tape.length, places.caller.task, _drawn(answers)
        for choice in drawn:
            run.tape.add(tape.Pick(self._draw_id, choice.token, task))
        if not drawn:
            run.tape.add(tape.Pick(self._draw_id, None, task))
        places.tracer.note(places, row.index, answers.distribution, drawn, moment)
        self._take(row.index, answers)

    def _offer(self, debugger: DebugHooks, row: LogitRow, places: Places, answers: Answers) -> None:
        """Passes a row's draws through the run's debugger. A row without draws goes as a distribution."""
        run, task = self._queue.run, places.caller.task
        slots = [(drawn, index) for drawn in answers.choices.values() for index in range(len(drawn))]
        choices: list[Choice | None] = [drawn[index] for drawn, index in slots] or [None]
        moments: list[int] = []

        def proceed(draw: PendingDraw) -> None:
            if choice := draw.candidate.choice:
                drawn, index = slots[len(moments)]
                drawn[index] = choice
            else:
                answers.tops.update({key: favouring(draw.token, *top) for key, top in answers.tops.items()})
            moments.append(run.tape.length - 1)
            if len(moments) == len(choices):
                places.tracer.note(places, row.index, answers.distribution, _drawn(answers), moments[0])
                self._take(row.index, answers)

        where = self._queue.model.name, *places.place_of(row.index), row.pass_id
        for choice in choices:
            candidate = Candidate(*where, answers.distribution, choice)
            debugger.offer(PendingDraw(self._draw_id, task, candidate, row.values, proceed))

    def _take(self, index: int, answers: Answers) -> None:
        self._answers[index] = answers
        for choices in answers.choices.values():
            choices.reverse()
        self._left -= 1
        if self._left:
            return
        for index, sampler, top_k in self._requests:
            model, unused, tops = self._answers[index]
            if top_k is None:
                self.tokens.append(unused[sampler].pop().token)
            else:
                self.distributions.append(tops[sampler.temperature, top_k])
                self.entropies.append(model.entropy)
        self._answers.clear()
        self.resolve(True)
