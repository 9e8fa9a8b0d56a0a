"""What all the runs of an engine share."""

from dataclasses import dataclass, field

from engine.journal import Journal
from engine.resources.store import Store
from engine.runtime.checkpoints import Checkpoints
from engine.runtime.ids import Ids
from engine.runtime.model import ServedModel
from engine.runtime.programs import Programs
from engine.runtime.topics import Topics


@dataclass
class Commons:
    journal: Journal
    programs: Programs
    ids: Ids = field(default_factory=Ids)
    models: dict[str, ServedModel] = field(default_factory=dict)  # The first one is the default.
    store: Store = field(default_factory=Store)
    topics: Topics = field(default_factory=Topics)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
