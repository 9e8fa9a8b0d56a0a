"""Talks to the debugger inside a Python guest, `inferlet/_debugger`."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from engine.protocol.debugging import Place
from engine.protocol.errors import EngineError
from engine.sandbox.interface import Later, Trap

STUCK_SECONDS = 3  # This is the guest's own time. It can stop endless Python itself, but not native code.

_T = TypeVar("_T")


class Arrival(Struct, frozen=True):
    """Where the guest has stopped. Without a `reason`, it stopped because the engine asked it to."""

    place: Place
    tick: int
    reason: Literal["breakpoint", "step", "problem", "exception", "log", "end"] | None
    text: str
    line: int
    module: str = ""


class _Answer(Struct, Generic[_T]):
    value: _T | None = None
    error: str | None = None


class Stuck(Exception):
    """The guest will never answer."""


class GuestChannel:
    def __init__(self, on_arrival: Callable[[Arrival], None], on_stuck: Callable[[], None]) -> None:
        self.arrival: Arrival | None = None  # It is set while the guest is in the debugger.
        self.aside = False  # The guest's calls are made for the debugger, and are no part of the run.
        self.attached = False  # The guest has been in the debugger, so it counts its lines and polls.
        self.risk = "", 0  # The guest last warned that this code, at this tick, might never return.
        self._on_arrival = on_arrival
        self._on_stuck = on_stuck
        self._request: Later | None = None
        self._answer: asyncio.Future[str] | None = None
        self._spent = 0.0

    def exchange(self, text: str) -> Later:
        self._request, self._spent, self.aside = Later(), 0, True
        if self._answer:
            answer, self._answer = self._answer, None
            answer.set_result(text)
            return self._request
        try:
            self.arrival = msgspec.json.decode(text, type=Arrival)
        except msgspec.DecodeError as error:
            raise Trap(f"the inferlet's report to the debugger is malformed: {error}") from None
        self._on_arrival(self.arrival)
        self.attached = True
        return self._request

    def set_aside(self, on: bool) -> None:
        self.aside, self._spent = on, 0

    def note_risk(self, name: str, tick: int) -> None:
        self.risk, self._spent = (name, tick), 0

    def note_turn(self, seconds: float) -> None:
        if self.aside or self.arrival:
            self._spent += seconds
            if self._spent > STUCK_SECONDS:
                self._spent = -STUCK_SECONDS
                self._on_stuck()

    async def ask(self, kind: type[_T], op: str, taped: bool = False, **fields: Any) -> _T:
        """Asks the guest. With `taped`, what it does meanwhile is part of the run. Never cancel this."""
        self._answer = answer = asyncio.get_running_loop().create_future()
        self._send(op, fields, aside=not taped)
        try:
            decoded = msgspec.json.decode(await answer, type=_Answer[kind])  # type: ignore[valid-type]
        except msgspec.DecodeError as error:
            raise EngineError(f"The inferlet's answer to the debugger is malformed: {error}.") from None
        if decoded.value is None:
            raise EngineError(decoded.error or "The inferlet gave the debugger no answer.")
        return decoded.value

    def dismiss(self, **orders: Any) -> None:
        self.arrival = None
        self._send("go", orders, aside=False)

    def lose(self, error: Exception) -> None:
        """Forgets a guest that is gone. An open question fails with `error`."""
        answer, self._answer, self._request, self.arrival = self._answer, None, None, None
        self.aside, self._spent = False, 0
        if answer:
            answer.set_exception(error)

    def _send(self, op: str, fields: dict[str, Any], aside: bool) -> None:
        request, self._request, self.aside = self._request, None, aside
        if not request:
            self._answer = None
            raise EngineError("The run is not standing still.")
        request.resolve(msgspec.json.encode({"op": op, **fields}).decode())
