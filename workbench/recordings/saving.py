"""Saves some runs, or a whole recording, to a file that the user names. Its functions raise RecordingError."""

import sqlite3
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.home import replacing
from workbench.recordings import format
from workbench.recordings.claims import claim
from workbench.recordings.excerpt import excerpt
from workbench.recordings.format import Contents, RecordedRun, RecordingError, read_contents
from workbench.state.provenance import Provenance
from workbench.state.spelling import counted, one_line


def save_runs(chosen: Mapping[Path, Collection[int]], target: Path, series: str = "") -> Contents:
    """Saves the runs with these ids in each recording, those of a `series`, and all that they launched."""
    sources = [read_contents(path) for path in chosen]
    with _writing(target, chosen) as draft:
        summary = all(source.level == "summary" for source in sources)
        writer, offset, whole = format.Writer(draft, "summary" if summary else "full"), 0, True
        try:
            for source in sources:
                runs = _family(source, chosen[source.path], series)
                for batch in excerpt(source.path, runs):
                    writer.add([format.renumbered(event, offset) for event in batch])
                if (source.level, read_contents(source.path).level) == ("full", "summary"):
                    raise RecordingError(
                        "The recording became a summary while it was being saved. Save it again."
                    )
                for run in runs.values():
                    _copy_marks(source, run, draft, run.run + offset)
                whole &= source.whole or all(run.status for run in runs.values())
                offset += max(runs, default=0)
        finally:
            writer.close(whole)
        if not (saved := read_contents(draft)).runs:
            raise RecordingError("The recording was cut off before that run.")
    return saved


def save_whole(listed: Contents, target: Path) -> None:
    """Saves a recording, unless it has gained runs since it was `listed` for the user."""
    with _writing(target, [listed.path]) as draft:
        format.copy(listed.path, draft)
        if len(read_contents(draft).runs) != len(listed.runs):
            raise RecordingError("Another run has joined the recording, so it was not saved. Save it again.")


def inventory(contents: Contents) -> list[str]:
    """Returns a line for each run of a recording, and for each thing that came from outside its runs."""
    starts: dict[int | None, events.RunStarted] = {}
    first_messages: dict[int | None, str] = {}
    outside: dict[str, None] = {}
    for batch in format.read_batches(contents.path):
        for event in batch:
            match event:
                case events.RunStarted():
                    starts[event.run] = event
                case events.MessageReceived():
                    first_messages.setdefault(event.run, event.text[:60])
                case events.StoreChanged(key, str(), run=None):
                    outside[f"Stored value {key}"] = None
                case events.ResourcesChanged(action="exported", run=None):
                    outside[f"Name of the export {event.name}"] = None
                case events.Broadcast(run=None):
                    outside[f"Messages on the topic {event.topic}"] = None
    children, lines = Counter(run.parent for run in contents.runs), []
    for run in contents.runs:
        if (start := starts.get(run.run)) and (not run.parent or run.name or run.pinned):
            notes = Provenance.decode(contents.annotations.get(run.run, "{}")).notes
            launched = children[run.run]
            parts = [
                time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.started)),
                " ".join([run.program, *start.arguments])[:120],
                start.user and f"by {start.user}",
                run.name and f"named {run.name}",
                notes and f"notes: {notes[:60]}",
                f"first message: {first_messages[run.run]}" if run.run in first_messages else "",
                f"launched {counted(launched, 'run')}" * bool(launched),
            ]
            lines.append(" · ".join(filter(None, parts)))
    return [one_line(line) for line in (*lines, *outside)]


def _family(source: Contents, ids: Collection[int], series: str) -> dict[int, RecordedRun]:
    found: dict[int, RecordedRun] = {}
    for run in source.runs:  # A run's id is above its parent's.
        in_series = series and Provenance.decode(source.annotations.get(run.run, "{}")).series == series
        if run.run in ids or in_series or run.parent in found:
            found[run.run] = run
    return found


def _copy_marks(source: Contents, run: RecordedRun, draft: Path, number: int) -> None:
    if run.name or run.pinned:
        format.mark(draft, number, run.name, bool(run.pinned))
    provenance = Provenance.decode(source.annotations.get(run.run, "{}"))
    if source.level == "summary":
        provenance = replace(provenance, summary=True)
    if provenance != Provenance():
        format.annotate(draft, number, provenance.encode())


@contextmanager
def _writing(target: Path, sources: Collection[Path]) -> Iterator[Path]:
    try:
        if target.exists() and any(map(target.samefile, sources)):
            raise RecordingError(f"{target} is the recording that is being saved. Give another name.")
        with claim(real := target.resolve()), replacing(real) as draft:
            yield draft
            format.settle_journal(real)
    except (OSError, sqlite3.Error) as error:
        raise RecordingError(f"Cannot save {target}: {getattr(error, 'strerror', None) or error}.") from None
