"""Runs the type checker ty, which reads the source and never runs it."""

import os
import subprocess
import sys
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from ty import find_ty_bin

from workbench.assist.modules import SDK, Modules

_PATIENCE_SECONDS = 20


class Diagnostic(NamedTuple):
    """`start` and `end` count the characters of the source."""

    rule: str
    start: int
    end: int
    message: str


def line_starts(source: str) -> list[int]:
    return list(accumulate((len(line) + 1 for line in source.split("\n")), initial=0))


def check(sources: list[str], modules: Modules) -> list[list[Diagnostic]]:
    """Returns the diagnostics of each source, as the sandbox's version of Python would have it."""
    folder, settings = modules.scratch / "checked", modules.scratch / "ty.toml"
    folder.mkdir(exist_ok=True)
    settings.touch()  # It is empty, and takes the place of the user's own settings for ty.
    names = [f"source-{index}.py" for index in range(len(sources))]  # No import can name these files.
    for name, source in zip(names, sources, strict=True):
        (folder / name).write_text(source, "utf-8", newline="\n")
    command = [find_ty_bin(), "check", "--config-file", str(settings), "--output-format", "gitlab"]
    command += ["--python", str(modules.environment), "--extra-search-path", str(SDK)]
    command += ["--python-version", "3.14", "--python-platform", "wasi", *names]
    # These variables would add the host's packages, or change how the files are named in the report.
    hidden = ("PYTHONPATH", "CI_PROJECT_DIR", "TY_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW
    report = subprocess.run(
        command,
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_PATIENCE_SECONDS,
        creationflags=flags,
    )
    entries = msgspec.json.decode(report.stdout)
    return [
        [_diagnostic(entry, starts) for entry in entries if entry["location"]["path"] == name]
        for name, starts in zip(names, map(line_starts, sources), strict=True)
    ]


def _diagnostic(entry: dict[str, Any], starts: list[int]) -> Diagnostic:
    positions = entry["location"]["positions"]
    start, end = (
        starts[positions[key]["line"] - 1] + positions[key]["column"] - 1 for key in ("begin", "end")
    )
    return Diagnostic(entry["check_name"], start, end, entry["description"].partition(": ")[2])
