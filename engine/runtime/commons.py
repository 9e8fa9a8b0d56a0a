"""What all of an engine's runs share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from engine.journal import Journal
from engine.resources.store import Store
from engine.runtime.brake import Brake
from engine.runtime.checkpoints import Checkpoints
from engine.runtime.ids import Ids
from engine.runtime.model import ServedModel
from engine.runtime.programs import Programs
from engine.runtime.shortages import Shortages
from engine.runtime.topics import Topics

if TYPE_CHECKING:
    from engine.runtime.run import Run


class Director(Protocol):
    """Whoever starts and ends runs."""

    def evict(self, number: int, reason: str) -> None:
        """End a run to get back what it holds."""

    def launch_child(self, parent: "Run", source: str | None, entry: tuple[str, str], seed: int) -> int:
        """Returns a ticket of the parent's for the child's end. Cancelling it stops the child."""


class Commons:
    def __init__(
        self,
        journal: Journal,
        ids: Ids,
        models: Mapping[str, ServedModel],
        programs: Programs,
        director: Director,
    ) -> None:
        self.director = director
        self.journal = journal
        self.ids = ids
        self.models = models
        self.programs = programs
        self.runs: dict[int, Run] = {}  # the live ones
        self.brake = Brake(journal, self.runs, models)
        self.store = Store()
        self.topics = Topics()
        self.checkpoints = Checkpoints()
        self.shortages = Shortages(self.runs, models, director.evict)
