"""Tokens and messages on their way, which a debugger may hold, change or drop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from engine.protocol.debugging import Candidate, HeldMessage
from engine.protocol.events import Event
from engine.protocol.values import Choice, Distribution
from engine.runtime.reporting.tape import Arrived, Witness
from engine.sandbox.native.fiber import Fiber
from engine.scheduler.work import Floats

_PASSED_OVER = 1e-9  # not 0, since programs take logarithms


@dataclass(eq=False, slots=True)
class PendingDraw:
    """A token that was drawn, or a distribution that was read. Nothing follows from it until `proceed`."""

    draw_id: int
    task: int | None
    candidate: Candidate
    logits: Floats | None  # they may be the backend's own buffer, which the next batch overwrites
    proceed: Callable[["PendingDraw"], None]
    is_wanted: Callable[[], bool] = lambda: True
    handle: int = 0  # of its context, if the guest has one
    on_replace: Callable[[int], None] = lambda _: None  # may refuse, with a ValueError
    replacement: int | None = None
    forced: bool = False  # by the user, rather than by a tape

    @property
    def token(self) -> int | None:
        return choice.token if (choice := self.candidate.choice) else self.replacement

    def replace(self, token: int) -> None:
        """Raises ValueError."""
        candidate = self.candidate
        if candidate.choice and token != candidate.choice.token:
            choice = self._opinion(candidate.choice, token)
            self.on_replace(token)
            self.candidate = replace(candidate, choice=choice)
        self.replacement = token

    def _opinion(self, drawn: Choice, token: int) -> Choice:
        top, logits = drawn.distribution, self.logits
        index = top.ids.index(token) if token in top.ids else None
        if logits is not None and top.log_total is not None:
            logprob, rank = logits.item(token) - top.log_total, int(np.sum(logits > logits[token])) + 1
        elif index is not None and top.probs[index]:
            logprob, rank = math.log(top.probs[index]), index + 1
        else:
            raise ValueError(f"only the {len(top.ids)} likeliest tokens of this draw have been kept")
        chance = drawn.sampler_probs[index] if index is not None and drawn.sampler_probs else None
        return replace(drawn, token=token, logprob=logprob, rank=rank, sampler_prob=chance)


def favouring(token: int | None, ids: list[int], probs: list[float]) -> tuple[list[int], list[float]]:
    """What a guest that picks for itself gets, when the user has picked for it."""
    if token is None or not ids:
        return ids, probs
    others = [(each, prob) for each, prob in zip(ids, probs, strict=True) if each != token][: len(ids) - 1]
    return [token, *(each for each, _ in others)], [1.0, *(prob * _PASSED_OVER for _, prob in others)]


def chance_of(token: int, distribution: Distribution) -> float:
    """For a token that it does not list, the most that is possible."""
    ids, probs = distribution.ids, distribution.probs
    return probs[ids.index(token)] if token in ids else probs[-1]


@dataclass(eq=False, slots=True)
class PendingMail:
    """Without a `message`, it is a blob or the end of the input, which only keeps its place among messages."""

    message: HeldMessage | None
    deliver: Callable[[str], None]
    task: int | None = None
    arrivals: Sequence[Arrived] = ()  # what it would bring to the run itself
    entry: int | None = None  # on the tape, once it is held

    @property
    def text(self) -> str:
        return self.message.text if self.message else ""


class DebugHooks(Protocol):
    """A run's debugger, as the runtime sees it."""

    @property
    def crowded(self) -> bool:
        """It can hold no more letters."""

    @property
    def stopping(self) -> bool:
        """The guest is wanted in the debugger, so it must run even while its owner is behind."""

    @property
    def needs_guest(self) -> bool:
        """The guest must run even while the engine is paused."""

    def adopt(self, fiber: Fiber) -> None: ...
    def offer(self, item: PendingDraw | PendingMail) -> None: ...
    def foresee(self, handle: int) -> list[int]:
        """The next tokens that a context will draw, as far as they are known."""

    def observe(self, event: Event) -> None: ...
    def witness(self, witness: Witness) -> None: ...
    def close(self) -> None: ...
