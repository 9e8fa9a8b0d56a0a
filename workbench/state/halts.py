"""Where a run stands still, now or in its past, and how a run that branches off is related to its original."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.protocol.debugging import Halt, Visit

if TYPE_CHECKING:
    from workbench.state.branches import Token
    from workbench.state.runs import RunState


@dataclass(eq=False)
class Stand:
    """With a `visit`, it is a replay that stands there, and the run itself may be anywhere."""

    run: "RunState"
    halt: Halt
    visit: Visit | None = None
    left: bool = False  # it has been told to go on

    @property
    def past(self) -> bool:
        return self.visit is not None

    @property
    def number(self) -> int:
        """By which the engine knows it."""
        return self.visit.number if self.visit else self.run.id

    @property
    def horizon(self) -> float:
        """What has a `moment` below this has happened."""
        return self.halt.moment.entry if self.past else math.inf

    @property
    def can_branch(self) -> bool:
        """A new run can take over here."""
        return self.past and (self.halt.reason != "end" or self.halt.inspectable)

    def has(self, token: "Token") -> bool:
        """Whether that token had come by then, or was just being picked."""
        return (token.joined or 0) < self.horizon or token.moment == self.halt.subject


def original_of(run: "RunState", runs: "Iterable[RunState]") -> "RunState | None":
    """The run that it branches off from. That may be in a recording, or no longer be kept."""
    if not (origin := run.origin):
        return None
    alike = [other for other in runs if (other.id, other.started) == (origin.run, origin.started)]
    return min(alike, key=lambda other: other.session is not run.session, default=None)


def offshoots_of(run: "RunState", runs: "Iterable[RunState]") -> "list[RunState]":
    return [
        other
        for other in runs
        if other.origin and (other.origin.run, other.origin.started) == (run.id, run.started)
    ]
