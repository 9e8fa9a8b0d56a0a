"""What all of an engine's runs share."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from engine.journal import Journal
from engine.resources.store import Store
from engine.runtime.checkpoints import Checkpoints
from engine.runtime.ids import Ids
from engine.runtime.model import ServedModel
from engine.runtime.programs import Programs
from engine.runtime.shortages import Shortages
from engine.runtime.topics import Topics

if TYPE_CHECKING:
    from engine.runtime.run import Run


class Commons:
    def __init__(
        self,
        journal: Journal,
        ids: Ids,
        models: Mapping[str, ServedModel],
        programs: Programs,
        evict: Callable[[int, str], None],
    ) -> None:
        """`evict` ends a run, with the reason, to get back what it holds."""
        self.journal = journal
        self.ids = ids
        self.models = models
        self.programs = programs
        self.runs: dict[int, Run] = {}  # the live ones
        self.store = Store()
        self.topics = Topics()
        self.checkpoints = Checkpoints()
        self.shortages = Shortages(self.runs, models, evict)
