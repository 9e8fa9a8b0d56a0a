"""Where a run that the window has launched gets its modules and tools."""

from dataclasses import dataclass, field
from pathlib import Path

from engine.protocol.events import ModuleRead
from workbench.hosting import Host
from workbench.tools import Toolbox


@dataclass(eq=False)
class Supply:
    folder: Path | None
    tools: Toolbox | None
    tools_path: Path | None
    modules: dict[str, ModuleRead]  # they come before the folder's
    host: Host = field(init=False)

    def __post_init__(self) -> None:
        self.host = Host(self.folder, self.tools, modules=self.modules)
