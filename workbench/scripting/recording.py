"""Defines `Recording`, which reads the runs of a `.pierec` file without an engine."""

import os
from pathlib import Path

from engine.protocol import events
from workbench.recordings.format import decode_batch, read_contents, read_packed
from workbench.scripting.run import Run, shown
from workbench.state.provenance import Provenance
from workbench.state.spelling import counted


class Recording:
    """`runs` has every run in the order of their starts, each with only its own rows. Raises RecordingError."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from workbench.recordings.trees import RunTrees  # Most scripts start sooner without its imports.

        self.path: Path = Path(path).expanduser()
        self.runs: list[Run] = []
        contents = read_contents(self.path)
        packed = read_packed(self.path)  # Tokens are read on demand, when the file may be gone.

        def read(number: int) -> list[events.Event] | None:
            return decode_batch(self.path, packed[number - 1]) if number <= len(packed) else None

        trees = RunTrees(contents, read)
        live: dict[int | None, Run] = {}
        for event in (event for batch in packed for event in decode_batch(self.path, batch)):
            if isinstance(event, events.RunStarted):
                parent, note = live.get(event.parent), contents.annotations.get(event.run or 0, "{}")
                live[event.run] = new = Run(None, (parent or Provenance.decode(note)).setting)
                new._trees = trees.find
                self.runs.append(new)
                if parent:
                    parent._adopt(new)
            if isinstance(event, events.RunEnded) and event.run in live:
                live.pop(event.run)._conclude(event)
            elif run := live.get(event.run):
                run._take(event)
        for run in self.runs:
            if run.status == "running":
                run._end("unfinished")

    def __repr__(self) -> str:
        return f"<Recording {self.path}, {counted(len(self.runs), 'run')}>"

    def _repr_html_(self) -> str | None:
        return shown([run for run in self.runs if not run.parent])
