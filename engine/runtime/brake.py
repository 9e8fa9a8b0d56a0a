"""Pausing the whole engine, and stepping it a batch at a time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from engine.journal import Journal
from engine.protocol.events import EnginePaused

if TYPE_CHECKING:
    from engine.runtime.model import ServedModel
    from engine.runtime.run import Run

_REASON = "engine"


class Brake:
    """For a step, guests run until a batch has formed, and then until they have taken in its results."""

    def __init__(
        self, journal: Journal, runs: Mapping[int, "Run"], models: Mapping[str, "ServedModel"]
    ) -> None:
        self.on = False
        self._journal = journal
        self._runs = runs
        self._models = models
        self._steps = 0  # batches that may yet form
        self._stepping = False

    @property
    def holds_batches(self) -> bool:
        return self.on and not self._steps

    def set(self, on: bool, cause: int) -> None:
        if on != self.on:
            self._journal.emit(EnginePaused(on, cause=cause))
        self.on, self._steps, self._stepping = on, 0, False
        self._apply_to_all()

    def step(self, cause: int) -> None:
        if not self.on:
            self.set(True, cause)
        self._steps, self._stepping = self._steps + 1, True
        self._apply_to_all()

    def note_batch(self) -> None:
        self._steps = max(self._steps - 1, 0)

    def note_rest(self) -> None:
        """A model has formed no batch, although its guests have had their turn."""
        if self._stepping and not self._steps and not any(model.busy for model in self._models.values()):
            self._stepping = False
            self._apply_to_all()

    def apply(self, run: "Run") -> None:
        still = self.on and not self._stepping
        run.clock.stop(_REASON, still)
        if run.fiber:
            run.fiber.freeze(_REASON, still and not (run.watcher and run.watcher.needs_guest))

    def _apply_to_all(self) -> None:
        for run in self._runs.values():
            self.apply(run)
        if not self.holds_batches:
            for model in self._models.values():
                model.wake()
