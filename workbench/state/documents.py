"""Source files in the editor: reading them, and saving without losing anything."""

import difflib
import hashlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from engine.protocol.home import replacing
from engine.protocol.source import SourceForm, decode_source, encode_source
from engine.protocol.wasm import MAGIC, is_wasm
from workbench.programs import read_source


class ChangedOnDisk(Exception):
    """Saving would overwrite someone else's change."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Stored:
    """A file as we last saw it."""

    text: str = ""
    form: SourceForm = field(default_factory=SourceForm)
    digest: str = ""
    component_size: int | None = None  # set if it is WebAssembly, which has no text


def load(path: Path) -> Stored:
    """Raises OSError, or ValueError if it is not source code."""
    with path.open("rb") as file:
        if is_wasm(path.name, file.read(len(MAGIC))):
            status = os.fstat(file.fileno())
            return Stored(digest=str(status.st_mtime_ns), component_size=status.st_size)
    data = read_source(path)
    return Stored(*decode_source(data), _digest(data))


def save(path: Path, text: str, form: SourceForm, expected_digest: str | None) -> Stored:
    """Replace the file in one step, keeping its form, its permissions and any link to it."""
    data, target = encode_source(text, form), path.resolve()
    exists = target.exists()
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(13, "the file is read-only")
    if exists and expected_digest is not None and _digest(read_source(target)) != expected_digest:
        raise ChangedOnDisk
    with replacing(target) as draft:
        draft.write_bytes(data)
        if exists:
            shutil.copymode(target, draft)
    return Stored(text, form, _digest(data))


def moved_line(old: str, new: str, line: int) -> int | None:
    """Where `line` of `old` is in `new`, or None if it has been deleted."""
    if old == new:
        return line
    matcher = difflib.SequenceMatcher(None, old.split("\n"), new.split("\n"))
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if old_start < line <= old_end and new_end > new_start:
            return min(new_start + line - old_start, new_end)
    return None
