"""Feeds a guest from a tape, and notices when the guest diverges from it."""

from bisect import bisect_left
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from engine.protocol.debugging import Moment, Place
from engine.runtime.reporting import tape
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Refusal, Trap
from engine.sandbox.native.fiber import Import
from engine.sandbox.replay import Replay


class Diverged(Trap):
    def __init__(self, how: str) -> None:
        super().__init__(f"the replay has left its record: {how}")


class TapeEnded(Trap):
    """The guest has made a call that the run never completed."""


class Appointment(NamedTuple):
    """A moment at which the guest must stop. It is the replay's goal, or the place of an `edit`."""

    moment: Moment
    after: int  # The cursor is here once the last call before the moment has been served.
    edit: tape.Edit | None = None


class Player:
    def __init__(self, run: Run, entries: list[tape.Entry]) -> None:
        self.entries = entries
        self.cursor = 0
        self.goal: Appointment | None = None
        self._run = run
        self._calls = [index for index, entry in enumerate(entries) if type(entry) is tape.Call]
        self._edits = deque(
            self._appointment(Moment(index, entry.moment.place, entry.moment.tick), entry)
            for index, entry in enumerate(entries)
            if type(entry) is tape.Edit
        )

    @property
    def ticks(self) -> list[int]:
        """The ticks of the next appointments that are at a line, which only the guest can notice."""
        nearest = [self._edits[0] if self._edits else None, self.goal]
        return [each.moment.tick for each in nearest if each and each.moment.place == "line"]

    @property
    def next_call(self) -> int:
        """The index of the next call's entry, or the tape's length if no call is left."""
        index = bisect_left(self._calls, self.cursor)
        return self._calls[index] if index < len(self._calls) else len(self.entries)

    def aim(self, moment: Moment | None) -> None:
        """Sets the goal. A moment without a place means the first possible stop once its entry is due."""
        if moment and moment.place is None and self._run.program.info:
            moment = Moment(moment.entry + (type(self.at(moment.entry)) is tape.Call), "wait")
        self.goal = self._appointment(moment) if moment else None

    def at(self, index: int) -> tape.Entry | None:
        return self.entries[index] if index < len(self.entries) else None

    def due(self, place: Place, tick: int = 0) -> Appointment | None:
        edit, goal = self._edits[0] if self._edits else None, self.goal
        if goal and self._is_due(goal, place, tick):
            edit_first = edit and edit.moment.entry < goal.moment.entry and self._is_due(edit, place, tick)
            return edit if edit_first else goal
        return edit if edit and self._is_due(edit, place, tick) else None

    async def keep(self, appointment: Appointment) -> None:
        """Goes through the entries between the last call and the appointment, and removes the latter."""
        await self._advance(appointment.moment.entry)
        if appointment.edit:
            self._edits.popleft()
            self.cursor += 1
        else:
            self.goal = None

    def prepare(self, import_: Import, values: list[Any]) -> None:
        """Is called before `call`. The guest may leave the call for an appointment, and make it again."""

    def call(self, import_: Import, values: list[Any]) -> Any:
        raise NotImplementedError

    def free(self, import_: Import, values: list[Any]) -> Any:
        """Handles a call that frees something. Such calls are not on the tape."""

    async def _advance(self, end: int) -> None:
        self.cursor = max(self.cursor, end)

    def _appointment(self, moment: Moment, edit: tape.Edit | None = None) -> Appointment:
        before = bisect_left(self._calls, moment.entry)
        return Appointment(moment, self._calls[before - 1] + 1 if before else 0, edit)

    def _is_due(self, appointment: Appointment, place: Place, tick: int) -> bool:
        moment = appointment.moment
        if self.cursor < appointment.after:
            return False
        if moment.place is None:
            return place == "wait" or self.cursor > moment.entry or self.next_call == len(self.entries)
        return place == moment.place and (place != "line" or tick == moment.tick)

    def _recorded(self, import_: Import, values: list[Any]) -> tape.Call:
        """Returns the entry for a call. The call must be the next one that the original run made."""
        index, label, goal = self.next_call, import_.label, self.goal
        missed = self._edits and self._edits[0].moment.entry < index
        if missed or (goal and goal.moment.place and goal.after and goal.moment.entry <= index):
            raise Diverged("the program did not come to a place where it had stood")
        if not isinstance(entry := self.at(index), tape.Call):
            raise TapeEnded("the record ends here")
        if entry.label != label:
            raise Diverged(f"the program called {label} where it had called {entry.label}")
        if entry.digest != tape.digest(import_, values):
            raise Diverged(f"the program called {label} with other arguments than it had")
        return entry


class VisitPlayer(Player):
    """Answers each call from the tape. It needs no model, and has no effect."""

    def __init__(self, run: Run, entries: list[tape.Entry], made: Mapping[int, Any] | None = None) -> None:
        """With `made`, the run is live and only its guest is new. It maps tape indices to resources."""
        super().__init__(run, entries)
        self._made = made

    def call(self, import_: Import, values: list[Any]) -> Any:
        entry, index = self._recorded(import_, values), self.next_call
        self.cursor = index + 1
        if self._made is None:
            self._run.clock.set(entry.clock or self._run.clock())
            if import_.replay is Replay.LOCAL:
                import_.function(*values)
        elif index in self._made:
            return self._made[index]
        if entry.how == tape.ENDED:
            raise Trap(f"{import_.label.rpartition('.')[2]}: {entry.outcome}")
        return Refusal(entry.outcome) if entry.how == tape.REFUSED else entry.outcome
