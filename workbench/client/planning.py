"""Checks all the settings of a job, and reads their files, before any of them runs."""

import asyncio
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from engine.protocol.commands import Describe, Description, Launch
from engine.protocol.errors import EngineError
from engine.protocol.events import RunEnded
from engine.protocol.values import MAX_FILES, Failure, InputFile, Program
from workbench.client.arguments import DATA_KINDS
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
    # Numbers and texts were checked when the settings were made. If only they differ, the engine is asked once.
    wanted, checked = dict[tuple[str, ...], list[str]](), set[str]()

    def unchecked(setting: Setting) -> tuple[str, ...]:
        return tuple(word for word in setting.arguments if word.partition("=")[0] not in checked)

    for index, setting in enumerate(settings):
        if unchecked(setting) not in wanted:
            with _naming_row(setting):
                description = await describe(connection, program, setting.arguments)
            parameters = description.signature.parameters if description.signature else []
            checked = {
                each.flag
                for each in parameters
                if each.name in setting.values and each.kind not in DATA_KINDS
            }
            wanted[unchecked(setting)] = description.files
        words = dict.fromkeys(wanted[unchecked(setting)])
        for word in [word for word in words if word not in known]:
            reading = in_thread(
                partial(read_files, [word], setting.arguments, (elsewhere or {}).get(word, folder)), "file"
            )
            with _naming_row(setting, word):
                known[word] = await asyncio.wrap_future(reading)
        files = [file for word in words for file in known[word]]
        if sum(len(file.data) for file in files) > MAX_FILES:
            raise EngineError(f"A run's files can have {MAX_FILES >> 20} MiB together.")
        launch = Launch(program, setting.arguments, seed, supplies=replace(supplies, files=files))
        steps.append(PlannedRun(setting, launch, (index, len(settings)) if setting.values else None))
    return steps


@contextmanager
def _naming_row(setting: Setting, file: str = "") -> Iterator[None]:
    """Says which row of a table has the cell that the engine refuses, or that names an unreadable `file`."""
    try:
        yield
    except EngineError as error:
        flags = {"--" + name.replace("_", "-") for name in setting.columns}
        blamed = re.split(r"[\s:\[]", str(error))[0]  # The guest begins with the parameter's flag or name.
        place = " and ".join(table.place(number) for table, number in setting.rows)
        if isinstance(error, Unfit) and blamed in (*flags, *setting.columns):
            raise Unfit(replace(error.failure, message=f"{place}: {error}")) from None
        if file and any(f"{flag}={file}" in setting.arguments for flag in flags):
            raise EngineError(f"{place}: {error}") from None
        raise


def returned(event: RunEnded) -> Any:
    """Decodes the value that `main` returned."""
    if event.is_json:
        with suppress(ValueError, RecursionError):  # The guest wrote the text, so it may not be JSON.
            return json.loads(event.value or "null")
    return event.value
