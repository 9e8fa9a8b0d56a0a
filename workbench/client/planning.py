"""Checks all the settings of a job, and reads their files, before any of them runs."""

import asyncio
import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from engine.protocol.commands import Describe, Description, Launch
from engine.protocol.errors import EngineError
from engine.protocol.events import RunEnded
from engine.protocol.values import MAX_FILES, Failure, InputFile, Program
from workbench.client.connection import Connection
from workbench.client.environment import RunEnvironment, read_files
from workbench.client.programs import examples
from workbench.client.progress import Place
from workbench.client.settings import Setting
from workbench.client.threads import in_thread


class PlannedRun(NamedTuple):
    """One setting that is ready to be launched. It has a `place` only in a sweep."""

    setting: Setting
    launch: Launch
    place: Place | None = None


class Unfit(EngineError):
    """The program, or its arguments, cannot be run."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


async def describe(
    connection: Connection, program: Program, arguments: list[str] | None = None
) -> Description:
    description = await connection.request(Describe(program, arguments))
    if description.failure:
        raise Unfit(description.failure)
    return description


def module_folder(path: Path) -> Path | None:
    """Returns the folder of a program's modules, or None for an example, which has none."""
    path = path.resolve()
    return None if any(path == each.resolve() for each in examples().values()) else path.parent


async def plan(
    connection: Connection,
    program: Program,
    settings: Sequence[Setting],
    environment: RunEnvironment,
    seed: int | None,
    folder: Path | None = None,
    elsewhere: Mapping[str, Path] | None = None,
) -> list[PlannedRun]:
    """Plans a run for each setting, all with one seed. Each file is read once, relative to `folder`.

    `elsewhere` has another folder for some of the words that name files.
    """
    seed = secrets.randbelow(10**9) if seed is None else seed
    steps, known = [], dict[str, list[InputFile]]()
    supplies = await asyncio.to_thread(environment.supplies)
    for index, setting in enumerate(settings):
        words = dict.fromkeys((await describe(connection, program, setting.arguments)).files)
        for word in [word for word in words if word not in known]:
            reading = in_thread(
                partial(read_files, [word], setting.arguments, (elsewhere or {}).get(word, folder)), "file"
            )
            known[word] = await asyncio.wrap_future(reading)
        files = [file for word in words for file in known[word]]
        if sum(len(file.data) for file in files) > MAX_FILES:
            raise EngineError(f"A run's files can have {MAX_FILES >> 20} MiB together.")
        launch = Launch(program, setting.arguments, seed, supplies=replace(supplies, files=files))
        steps.append(PlannedRun(setting, launch, (index, len(settings)) if setting.values else None))
    return steps


def returned(event: RunEnded) -> Any:
    """Decodes the value that `main` returned."""
    if event.is_json:
        with suppress(ValueError, RecursionError):  # The guest wrote the text, so it may not be JSON.
            return json.loads(event.value or "null")
    return event.value
