"""Pauses the whole engine, and steps it one batch at a time."""

from collections.abc import Callable

from engine.journal import Journal
from engine.protocol.events import EnginePaused


class EnginePause:
    """In a step, guests run until a batch has formed, and then until they have taken in its results."""

    def __init__(self, journal: Journal, any_busy: Callable[[], bool], on_change: Callable[[], None]) -> None:
        self._journal = journal
        self._any_busy = any_busy
        self._on_change = on_change
        self._on = self._stepping = False
        self._steps = 0  # So many batches may still form.

    @property
    def holds_batches(self) -> bool:
        return self._on and not self._steps

    @property
    def holds_guests(self) -> bool:
        return self._on and not self._stepping

    def set(self, on: bool, cause: int) -> None:
        if on != self._on:
            self._journal.emit(EnginePaused(on, cause=cause))
        self._on, self._steps, self._stepping = on, 0, False
        self._on_change()

    def step(self, cause: int) -> None:
        if not self._on:
            self.set(True, cause)
        self._steps, self._stepping = self._steps + 1, True
        self._on_change()

    def note_batch(self) -> None:
        self._steps = max(self._steps - 1, 0)

    def note_rest(self) -> None:
        """A model calls this when it has formed no batch, although its guests have had their turn."""
        if self._stepping and not self._steps and not self._any_busy():
            self._stepping = False
            self._on_change()
