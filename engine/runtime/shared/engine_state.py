"""What all the runs of an engine share."""

from dataclasses import dataclass, field

from engine.journal import Journal
from engine.resources.store import Store
from engine.runtime.ids import Ids
from engine.runtime.serving.served_model import ServedModel
from engine.runtime.shared.array_files import ArrayFiles
from engine.runtime.shared.checkpoints import Checkpoints
from engine.runtime.shared.programs import Programs
from engine.runtime.shared.topics import Topics


@dataclass
class EngineState:
    journal: Journal
    programs: Programs
    ids: Ids = field(default_factory=Ids)
    models: dict[str, ServedModel] = field(default_factory=dict)  # The first one is the default.
    store: Store = field(default_factory=Store)
    topics: Topics = field(default_factory=Topics)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    array_files: ArrayFiles = field(default_factory=ArrayFiles)
