"""Runs every guest on the event loop's thread, and keeps busy ones from holding up the rest."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from engine.protocol.crashes import Activity, activity
from engine.sandbox.native.component import preempt
from engine.sandbox.native.fiber import Fiber, FiberState

SLICE_SECONDS = 0.003
_FREE_SLICES = 2  # A guest that computes for longer without waiting goes to the slow queue.
# ggml's threads spin at barriers, so one displaced thread stalls them all. While a model has every
# core, the slow queue therefore rests between slices.
_REST_SECONDS = 0.024
_TURN_SECONDS = 0.02
_GLANCE_SECONDS = 0.03
_BRIEF_SECONDS = 0.003  # Most host work for a guest, such as tokenizing a message, ends within this time.
_PREEMPTED, _ENDED = FiberState.PREEMPTED, FiberState.ENDED  # Looking up an enum's member is slow.


class _Guest(NamedTuple):
    activity: Activity
    on_end: Callable[[], None]


class _Watchdog:
    """Pre-empts a guest that has run for a slice.

    Waking a thread costs more than a guest's usual turn. So this thread only checks now and then while guests
    are active. It is woken for a guest that is known to be busy, and sleeps while no guest runs.
    """

    def __init__(self) -> None:
        self._started: float | None = None
        self._active = self._asleep = False
        self._preemptions = 0
        self._alarm = threading.Event()
        threading.Thread(target=self._watch, name="epoch", daemon=True).start()

    def run(self, fiber: Fiber, during: Activity, known_busy: bool) -> FiberState:
        """Gives the fiber a turn, and tells it how long that took."""
        self._started = started = time.perf_counter()
        self._active = True
        if fiber.preemptions != self._preemptions:
            fiber.preemptions = self._preemptions
            fiber.renew_deadline()
        if known_busy or self._asleep:
            self._alarm.set()
        try:
            state = during(fiber.resume)
        finally:
            self._started = None
        fiber.on_turn(time.perf_counter() - started, state is _PREEMPTED)
        return state

    def _watch(self) -> None:
        while True:
            self._asleep = True  # before looking, so that a guest that starts just now rings the alarm
            active, self._active = self._active, False
            self._asleep = not active
            self._alarm.wait(_GLANCE_SECONDS if active else None)
            self._asleep = False
            self._alarm.clear()
            while (started := self._started) is not None:
                left = started + SLICE_SECONDS - time.perf_counter()
                if left <= 0:
                    preempt()
                    self._preemptions += 1
                time.sleep(left if left > 0 else SLICE_SECONDS / 4)


class Fibers:
    def __init__(self, cores_taken: Callable[[], bool]) -> None:
        self._watchdog = _Watchdog()
        self._cores_taken = cores_taken
        self._loop = asyncio.get_running_loop()
        self._guests: dict[Fiber, _Guest] = {}
        self._ready: deque[tuple[Fiber, int]] = deque()  # with the slices used since it last waited
        self._slow: deque[Fiber] = deque()
        self._served: dict[Fiber, float] = {}  # The host has been working for these since that time.
        self._next_turn: asyncio.Handle | None = None
        self._settles_soon = False
        self._slow_turn_due = False

    def settle(self) -> bool:
        """Give the woken guests their turn now, for a limited time. Says whether all have had it."""
        deadline, self._settles_soon = time.perf_counter() + _TURN_SECONDS, True
        while self._ready and time.perf_counter() < deadline:
            self._resume(*self._ready.popleft())
        if self._next_turn:
            self._next_turn.cancel()
        self._next_turn = self._loop.call_soon(self.settle) if self._ready else None
        self._settles_soon = False
        return not self._ready

    def returning_soon(self) -> list[Any]:
        """Returns the guests for which the host has just begun some work. They will probably go on at once."""
        if not self._served:
            return []
        earliest = time.perf_counter() - _BRIEF_SECONDS
        self._served = {fiber: since for fiber, since in self._served.items() if since > earliest}
        return [fiber.guest for fiber in self._served]

    def expect_settle(self) -> None:
        """The caller promises to call `settle` next. That spares the loop a turn while the model starts."""
        self._settles_soon = True

    def start(self, fiber: Fiber, name: str, on_end: Callable[[], None]) -> None:
        """`name` stands for the guest in the report of a native crash."""
        self._guests[fiber] = _Guest(activity(f"running {name}"), on_end)
        fiber.on_wake = self._wake
        self._wake(fiber)

    def kill(self, fiber: Fiber) -> None:
        """End a fiber without calling its `on_end`."""
        self._guests.pop(fiber, None)
        self._served.pop(fiber, None)
        fiber.close()

    def _wake(self, fiber: Fiber, slices: int = 0) -> None:
        self._ready.append((fiber, slices))
        if not (self._settles_soon or self._next_turn):
            self._next_turn = self._loop.call_soon(self.settle)

    def _slow_turn(self) -> None:
        self._resume(self._slow.popleft(), _FREE_SLICES)
        self._slow_turn_due = False
        self._plan_slow_turn()

    def _plan_slow_turn(self) -> None:
        if self._slow and not self._slow_turn_due:
            self._slow_turn_due = True
            self._loop.call_later(_REST_SECONDS if self._cores_taken() else 0, self._slow_turn)

    def _resume(self, fiber: Fiber, slices: int) -> None:
        if fiber.ended or fiber.sits_out():
            return
        state = self._watchdog.run(fiber, self._guests[fiber].activity, slices > 0)
        if fiber.host_work and not (fiber.host_work.done or fiber.ended):
            self._served[fiber] = time.perf_counter()
        else:
            self._served.pop(fiber, None)
        if state is _ENDED:
            self._guests.pop(fiber).on_end()
        elif state is _PREEMPTED and slices < _FREE_SLICES:
            self._wake(fiber, slices + 1)
        elif state is _PREEMPTED:
            self._slow.append(fiber)
            self._plan_slow_turn()
