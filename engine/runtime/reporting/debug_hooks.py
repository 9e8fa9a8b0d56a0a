"""Defines the pending draws and messages that a debugger may hold, change or drop."""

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

_PASSED_OVER = 1e-9  # This is not 0, since programs take logarithms.


@dataclass(eq=False, slots=True)
class PendingDraw:
    """A token that was drawn, or a distribution that was read. It has no effect until `proceed` is called."""

    draw_id: int
    task: int | None
    candidate: Candidate
    logits: Floats | None  # They may be the backend's own buffer, which the next batch overwrites.
    proceed: Callable[["PendingDraw"], None]
    is_wanted: Callable[[], bool] = lambda: True
    handle: int = 0  # This is the handle of its context, if the guest has one.
    on_replace: Callable[[int], None] = lambda _: None  # It may refuse by raising ValueError.
    replacement: int | None = None
    forced: bool = False  # The user chose the replacement.

    @property
    def token(self) -> int | None:
        return choice.token if (choice := self.candidate.choice) else self.replacement

    def replace(self, token: int) -> None:
        """Puts another token in place of the drawn one. Raises ValueError if that is not possible."""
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
    """Returns a distribution that all but forces `token`, for a guest that samples for itself."""
    if token is None or not ids:
        return ids, probs
    others = [(each, prob) for each, prob in zip(ids, probs, strict=True) if each != token][: len(ids) - 1]
    return [token, *(each for each, _ in others)], [1.0, *(prob * _PASSED_OVER for _, prob in others)]


def favouring_logprobs(token: int | None, ids: list[int], logprobs: list[float]) -> list[float]:
    """Returns the log-probabilities of `ids` in the distribution that `favouring` makes."""
    if token is None:
        return logprobs
    pairs = zip(ids, logprobs, strict=True)
    return [0.0 if each == token else logprob + math.log(_PASSED_OVER) for each, logprob in pairs]


def chance_of(token: int, distribution: Distribution) -> float:
    """Returns the token's probability. For a token that is not listed, it returns an upper bound."""
    ids, probs = distribution.ids, distribution.probs
    return probs[ids.index(token)] if token in ids else probs[-1]


@dataclass(eq=False, slots=True)
class PendingMail:
    """A message on its way. A blob or the end of the input has no `message`, and only keeps its place."""

    message: HeldMessage | None
    deliver: Callable[[str], None]
    task: int | None = None
    arrivals: Sequence[Arrived] = ()  # These are what it would deliver to the run itself.
    entry: int | None = None  # This is its index on the tape, once the debugger holds it.

    @property
    def text(self) -> str:
        return self.message.text if self.message else ""


class DebugHooks(Protocol):
    """A run's debugger, as the runtime sees it."""

    @property
    def crowded(self) -> bool:
        """The debugger can hold no more messages."""

    @property
    def stopping(self) -> bool:
        """The guest is wanted in the debugger, so it must run even while its owner is behind."""

    @property
    def needs_guest(self) -> bool:
        """The guest must run even while the engine is paused."""

    def adopt(self, fiber: Fiber) -> None: ...
    def offer(self, item: PendingDraw | PendingMail) -> None: ...
    def foresee(self, handle: int) -> list[int]:
        """Returns the next tokens that a context will draw, as far as they are known."""

    def observe(self, event: Event) -> None: ...
    def witness(self, witness: Witness) -> None: ...
    def close(self) -> None: ...
