"""The tokens and distributions that a pass was asked for."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from engine.backend.questions import Answers, Questions, Top
from engine.protocol.values import Sampler
from engine.resources.allowance import Charge
from engine.runtime.queue import Queue
from engine.runtime.results import Result
from engine.runtime.tracer import Places
from engine.scheduler.work import LogitRow, Mask, Readout


class Request(NamedTuple):
    input: int
    sampler: Sampler
    top_k: int | None  # set for a distribution, which takes only the sampler's temperature


class Outputs(Result[bool]):
    """Once ready, `tokens` and `distributions` are in the order that they were asked for."""

    def __init__(self, queue: Queue, requests: list[Request], charge: Charge) -> None:
        super().__init__(None if requests else True)
        self.wanted = bool(requests)
        self.tokens: list[int] = []
        self.distributions: list[Top] = []
        self.entropies: list[float] = []  # the model's own, for each distribution
        self._queue = queue
        self._requests = requests
        self._charge = charge
        self._answers: dict[int, Answers] = {}
        self._left = 0

    def read(self, rows: Mapping[int, LogitRow], allowed: Mask | None, places: Places) -> None:
        """Each row is read as soon as it has been computed, so that a long pass never holds all its logits."""
        queue = self._queue
        asked: dict[int, Questions] = {}
        for index, sampler, top_k in self._requests:
            questions = asked.setdefault(index, Questions({}, set()))
            if top_k is None:
                questions.draws.setdefault(sampler, []).append(queue.random.random())
            else:
                questions.tops.add((sampler.temperature, top_k))
        self._left = len(asked)
        for index, questions in sorted(asked.items()):
            compute = partial(queue.model.backend.answer, questions=questions, allowed=allowed)
            temperature = next(iter(questions.draws)).temperature if questions.draws else 1.0
            deliver = partial(self._take, index, places)
            queue.model.submit(Readout(queue.run.id, rows[index], compute, deliver, temperature))

    def _take(self, index: int, places: Places, answers: Answers) -> None:
        places.note(
            index, answers.distribution, [choice for each in answers.choices.values() for choice in each]
        )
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
