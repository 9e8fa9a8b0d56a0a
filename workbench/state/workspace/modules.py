"""Tells a module from a program, and finds the name by which a program's runs know a file."""

import ast
import functools
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

_MAIN = re.compile(r"^(?:(?:async\s+)?def\s+main\b|__main__\s*=)", re.MULTILINE)


@functools.lru_cache(maxsize=32)
def defines_main(text: str) -> bool:
    """Returns whether the text is a program. It also judges a text that is half typed and does not parse."""
    if not _MAIN.search(text):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return True
    lines = text.split("\n")  # The match may be inside a string, such as the source of a child run.
    return any(_MAIN.match(lines[each.lineno - 1]) for each in statements if each.lineno <= len(lines))


class ModuleFolder:
    """The folder of a program, from which its runs import their modules."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def file_of(self, path: Path) -> str | None:
        """Returns the file that a run's events give for this resolved path, or None if no import can reach it."""
        if path.is_relative_to(self.path):
            relative = path.relative_to(self.path)
        else:
            linked = (name / path.relative_to(to) for name, to in self._links if path.is_relative_to(to))
            relative = next(linked, Path())
        importable = relative.suffix == ".py" and all(map(str.isidentifier, relative.with_suffix("").parts))
        return relative.as_posix() if importable else None

    @functools.cached_property
    def _links(self) -> list[tuple[Path, Path]]:
        """The folder's symbolic links, each with its target. The editor knows a file only by the target."""
        with suppress(OSError), os.scandir(self.path) as entries:
            return [(Path(each.name), Path(os.path.realpath(each))) for each in entries if each.is_symlink()]
        return []
