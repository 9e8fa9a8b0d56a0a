"""Loads and safely saves the editor's source files, and follows lines through edits."""

import difflib
import functools
import hashlib
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from engine.protocol.home import replacing
from engine.protocol.source import SourceForm, decode_source, encode_source
from engine.protocol.wasm import MAGIC, is_wasm
from workbench.client.programs import read_source

_MOST_COMPARED, _LONGEST_COMPARED = 20, 200  # These limit the lines and characters compared in a rewrite.


class ChangedOnDisk(Exception):
    """Saving would overwrite someone else's change."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Stored:
    """A file as it was last loaded or saved."""

    text: str = ""
    form: SourceForm = field(default_factory=SourceForm)
    digest: str = ""
    component_size: int | None = None  # It is set for a WebAssembly file, which has no text.


def load(path: Path) -> Stored:
    """Reads a file. Raises OSError, or ValueError if the file is not source code."""
    with path.open("rb") as file:
        if is_wasm(path.name, file.read(len(MAGIC))):
            status = os.fstat(file.fileno())
            return Stored(digest=str(status.st_mtime_ns), component_size=status.st_size)
    data = read_source(path)
    text, form = decode_source(data)
    if odd := re.search("[\u2029\ufdd0\ufdd1]", text):  # Qt treats these characters as line ends.
        line = text.count("\n", 0, odd.start()) + 1
        raise ValueError(f"line {line} holds a character that the editor cannot keep; write it as {odd[0]!a}")
    return Stored(text, form, _digest(data))


def save(path: Path, text: str, form: SourceForm, expected_digest: str | None) -> Stored:
    """Replaces the file in one step, keeping its form, its permissions and any link to it."""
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
    """Returns where `line` of `old` is in `new`, or None if it has been deleted."""
    if old == new:
        return line
    for old_start, old_end, new_start, new_end in _stretches(old, new):
        if old_start < line <= old_end and new_end > new_start:
            place = min(new_start + line - old_start, new_end)
            if old_end - old_start == new_end - new_start or new_end - new_start > _MOST_COMPARED:
                return place
            text, lines = old.split("\n")[line - 1][:_LONGEST_COMPARED], new.split("\n")
            return max(
                (place, *range(new_start + 1, new_end + 1)),
                key=lambda each: difflib.SequenceMatcher(
                    None, text, lines[each - 1][:_LONGEST_COMPARED]
                ).ratio(),
            )
    return None


def same_line(old: str, new: str, line: int) -> int | None:
    """Works like `moved_line`, but never mistakes an edited neighbour for a line that was deleted."""
    moved = moved_line(old, new, line)
    return moved if moved and moved_line(new, old, moved) == line else None


@functools.lru_cache(maxsize=4)
def _stretches(old: str, new: str) -> list[tuple[int, int, int, int]]:
    """Returns corresponding line ranges. It runs at every keystroke, so it diffs only the changed middle."""
    before, after = old.split("\n"), new.split("\n")
    head = _common(before, after)
    tail = _common(before[head:][::-1], after[head:][::-1])
    old_end, new_end = len(before) - tail, len(after) - tail
    middle = difflib.SequenceMatcher(None, before[head:old_end], after[head:new_end]).get_opcodes()
    return [
        (0, head, 0, head),
        *((head + a, head + b, head + c, head + d) for _, a, b, c, d in middle),
        (old_end, len(before), new_end, len(after)),
    ]


def _common(one: list[str], other: list[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
