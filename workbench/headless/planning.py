"""Checks all the settings of a job, and reads their files, before any of them runs."""

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.protocol.client import Client
from engine.protocol.commands import Describe, Description, Launch
from engine.protocol.errors import EngineError
from engine.protocol.events import RunEnded
from engine.protocol.values import MAX_FILES, Failure, InputFile, Program
from workbench.headless.waiting import result_of
from workbench.hosting import Host, read_files
from workbench.programs import examples
from workbench.sweeps import Setting


class Unfit(EngineError):
    """The program, or its arguments, cannot be run."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def describe(client: Client, program: Program, arguments: list[str] | None = None) -> Description:
    description = result_of(client.request(Describe(program, arguments)))
    if description.failure:
        raise Unfit(description.failure)
    return description


def module_folder(path: Path) -> Path | None:
    """An example has no modules beside it."""
    path = path.resolve()
    return None if any(path == each.resolve() for each in examples().values()) else path.parent


def plan(
    client: Client, program: Program, settings: Sequence[Setting], host: Host, seed: int | None
) -> list[Launch]:
    """All have one seed, and each file is read once."""
    seed = secrets.randbelow(10**9) if seed is None else seed
    launches, known = [], dict[str, list[InputFile]]()
    for setting in settings:
        words = dict.fromkeys(describe(client, program, setting.arguments).files)
        known |= {word: read_files([word], setting.arguments) for word in words if word not in known}
        files = [file for word in words for file in known[word]]
        if sum(len(file.data) for file in files) > MAX_FILES:
            raise EngineError(f"A run's files can have {MAX_FILES >> 20} MiB together.")
        launches.append(Launch(program, setting.arguments, seed, supplies=host.supplies(files)))
    return launches


def returned(event: RunEnded) -> Any:
    """What `main` returned."""
    if event.is_json:
        with suppress(ValueError, RecursionError):  # the text is the guest's
            return json.loads(event.value or "null")
    return event.value
