"""Which libraries are installed, and whether the pinned ones are the right ones."""

import platform
import re
import shlex
import sys
from collections.abc import Iterator
from importlib import metadata

from engine.protocol.values import Check

_SHOWN = ("torch", "huggingface-hub", "pyside6-essentials", "pyqtgraph", "websockets")


def shell_command(*words: str) -> str:
    """Returns the command in backquotes, quoted for this system's shell."""
    if sys.platform == "win32":
        quoted = [f'"{word}"' if re.search(r"[\s<>&|^,;]", word) else word for word in words]
        return f"`{' '.join(quoted)}`"
    return f"`{shlex.join(words)}`"


def _libraries(pinned_only: bool) -> Iterator[Check]:
    for requirement in metadata.requires("pie-workbench") or ():
        if ";" in requirement or not (match := re.match(r"([\w.-]+)(?:==([\w.]+))?", requirement)):
            continue
        package, pinned = match[1], match[2]
        if pinned_only and not pinned:
            continue
        fix = f"Run {shell_command(sys.executable, '-m', 'pip', 'install', requirement)}."
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            yield Check(package, "not installed", fix)
            continue
        if pinned and found.partition("+")[0] != pinned:  # a build for CUDA may add a local label
            yield Check(package, f"{found}, but only {pinned} works", fix)
        elif pinned or package.lower() in _SHOWN:
            yield Check(package, found)


def versions() -> Iterator[Check]:
    yield Check("Pie Workbench", metadata.version("pie-workbench"))
    yield Check("Python", f"{platform.python_version()} on {platform.platform()}")
    yield from _libraries(pinned_only=False)


def wrong_pins() -> str:
    """Returns which pinned libraries are wrong. We read their C structures, so they could corrupt memory."""
    return "\n".join(f"{each.topic} is {each.text}. {each.fix}" for each in _libraries(True) if each.fix)
