"""Carries out the commands that find, list, fetch and delete models, without blocking the loop."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec

from engine.jobs import Report, run_job
from engine.models import library, removal, search_folders
from engine.models.choice import downloaded_gguf
from engine.models.file_checks import checked_gguf
from engine.models.memory_estimate import facts_from, header_and_size
from engine.models.mends import mends_for
from engine.models.ollama import chat_layers
from engine.models.sources import Repository, parse_source, ready_file
from engine.protocol import commands
from engine.protocol.errors import EngineError
from engine.protocol.hub_values import HubListing, HubRepository
from engine.protocol.values import ModelFacts, ModelOptions

_LONGEST_NAME = 4096

Housekeeping = (
    commands.ListModels
    | commands.RemoveModel
    | commands.ListFolders
    | commands.SetFolder
    | commands.SearchHub
    | commands.ListRepository
)


async def pull(text: str, report: Report) -> Path:
    """Returns the model's GGUF file, downloaded and converted if need be."""
    try:
        path = await asyncio.to_thread(lambda: ready_file(parse_source(text)))
        path = path or Path(await run_job("engine.models.fetch_and_convert", [text], report))
        return await asyncio.to_thread(checked_gguf, path)
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"Cannot read {text}: {error}") from None


def inspect(text: str, options: ModelOptions, first: bool) -> ModelFacts:
    """`first` says that the engine has yet to import what every model needs."""
    try:
        source = parse_source(text)
        path = ready_file(source)
        if not path and isinstance(source, Repository):
            path = downloaded_gguf(source)
        if not path:
            raise EngineError(f"{text} has no GGUF file yet. Pull it first.")
        header, size = header_and_size(checked_gguf(path))
        header.values.update(mends_for(header, chat_layers(text)))
        return facts_from(source.name, header, size, options, first)
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"Cannot read {text}: {error}") from None


async def _browse(action: str, text: str, reply: Any) -> Any:
    if not text.isprintable() or len(text) > _LONGEST_NAME:
        raise EngineError(f"A name must be one line of at most {_LONGEST_NAME:,} characters.")
    result = await run_job("engine.models.browse", [action, text], lambda *_, **__: None)
    return msgspec.json.decode(result, type=reply)


async def execute(command: Housekeeping) -> Any:
    match command:
        case commands.ListModels():
            return await asyncio.to_thread(library.stored_models)
        case commands.RemoveModel(source):
            return await asyncio.to_thread(removal.remove, source)
        case commands.SearchHub(text):
            return await _browse("search", text.strip(), list[HubRepository])
        case commands.ListRepository(source):
            return await _browse("list", source.strip(), HubListing)
        case commands.ListFolders():
            return await asyncio.to_thread(library.model_folders)
        case commands.SetFolder(path, searched):
            return await asyncio.to_thread(
                search_folders.add_folder if searched else search_folders.drop_folder, path
            )
