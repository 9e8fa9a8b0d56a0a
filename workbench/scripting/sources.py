"""Makes a program of what a script gives: a path, an example's name, source text or a function."""

import inspect
import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from engine.protocol.errors import EngineError
from engine.protocol.source import source_digest
from engine.protocol.values import Failure, Program
from workbench.client.planning import module_folder
from workbench.client.programs import find_program, read_program
from workbench.client.terminal import spelled_failure
from workbench.scripting.annotating import Given, annotated
from workbench.scripting.cells.bundle import Bundle

Runnable = str | os.PathLike[str] | Callable[..., Any]


class Source(NamedTuple):
    program: Program
    folder: Path | None  # Its modules come from here.
    key: str  # A resume knows the program by this.
    path: str | None = None
    bundle: Bundle | None = None

    def explain(self, failure: Failure) -> str:
        """Spells a failure. A function's lines are those of its cell or file."""
        text, name = spelled_failure(failure, self.program.name), re.escape(self.program.name)
        if not (bundle := self.bundle):
            return text

        def relocate(match: re.Match[str]) -> str:
            if not (found := bundle.locate(int(match[2]))):
                return match[0]
            is_file = match[1] and not found[0].startswith("Cell ")
            return ('File "{}", line {}' if is_file else "{}, line {}").format(*found)

        return re.sub(rf'(?:(File "){name}"|\A{name}), line (\d+)', relocate, text)


def source_of(program: Runnable, given: Given) -> Source:
    """In a function or a text, bare parameters get the types of the `given` values. Raises EngineError."""
    if isinstance(program, str) and re.search(r"\n|\bdef \w+\(", program):
        text = textwrap.dedent(program) if re.match(r"(\s*\n)?[ \t]+\S", program) else program
        return _of_text("source.py", annotated(text, "main", given))
    if isinstance(program, str | os.PathLike):
        return _of_file(os.fspath(program))
    if inspect.iscoroutine(program):
        program.close()
        raise EngineError(f"Give the function without calling it, as in engine.run({program.__name__}, n=3).")
    if inspect.ismethod(program) or not inspect.isfunction(inspect.unwrap(program)):
        kinds = "a path, an example's name, source text or a function"
        raise EngineError(f"A program is {kinds}, and not a value of the type {type(program).__name__}.")
    bundle = Bundle(program)
    name = bundle.name
    while (bundle.folder / f"{name}.py").exists():  # The function may import that module.
        name += "_"
    text = annotated(bundle.source, bundle.entry, given)
    return _of_text(f"{name}.py", text)._replace(folder=bundle.folder, bundle=bundle)


def _of_text(name: str, text: str) -> Source:
    try:
        data = text.encode("utf-8-sig")  # The byte order mark overrides any coding line.
    except UnicodeEncodeError as error:
        raise EngineError(f"The source text holds the lone surrogate {text[error.start]!a}.") from None
    return Source(Program(name, data), None, source_digest(text))


def _of_file(name: str) -> Source:
    try:
        path = find_program(name)
        return Source(read_program(path), module_folder(path), str(path.resolve()), str(path.absolute()))
    except OSError as error:
        raise EngineError(f"Cannot read {name}: {error.strerror}." if error.strerror else error) from None
