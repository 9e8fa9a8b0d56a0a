"""Carries out the commands that list, fetch and delete models, without blocking the loop."""

import asyncio
from pathlib import Path
from typing import Any

from engine.jobs import Report, run_job
from engine.models import library, removal, search_folders
from engine.models.file_checks import checked_gguf
from engine.models.sources import parse_source, ready_file
from engine.protocol import commands
from engine.protocol.errors import EngineError

Housekeeping = commands.ListModels | commands.RemoveModel | commands.ListFolders | commands.SetFolder


async def pull(text: str, report: Report) -> Path:
    """Returns the model's GGUF file, downloaded and converted if need be."""
    try:
        path = await asyncio.to_thread(lambda: ready_file(parse_source(text)))
        path = path or Path(await run_job("engine.models.fetch_and_convert", [text], report))
        return await asyncio.to_thread(checked_gguf, path)
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"Cannot read {text}: {error}") from None


async def execute(command: Housekeeping) -> Any:
    match command:
        case commands.ListModels():
            return await asyncio.to_thread(library.stored_models)
        case commands.RemoveModel(source):
            return await asyncio.to_thread(removal.remove, source)
        case commands.ListFolders():
            return await asyncio.to_thread(library.model_folders)
        case commands.SetFolder(path, searched):
            return await asyncio.to_thread(
                search_folders.add_folder if searched else search_folders.drop_folder, path
            )
