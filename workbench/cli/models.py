"""`pie-workbench models`: finds, lists, fetches and deletes models, and sets the folders that are searched."""

import signal
import sys

from engine.protocol.commands import (
    ListFolders,
    ListModels,
    ListRepository,
    PullModel,
    RemoveModel,
    SearchHub,
    SetFolder,
)
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.features import spelled_lacks
from engine.protocol.hub_values import HubModel
from engine.protocol.values import STARTER_MODEL, StoredModel, spelled_size
from workbench.cli.printer import Printer
from workbench.cli.run import FAILED, WRONG_CALL, exit_on_signal
from workbench.client.connection import Connection
from workbench.client.terminal import warn

_WIDEST = 60  # A cell that is longer than this shifts only its own row.


def manage(action: str, argument: str) -> int:
    signal.signal(signal.SIGTERM, exit_on_signal)
    printer = Printer()
    client = Connection(None, printer.show)
    try:
        lines = _carry_out(client, action, argument)
    except EngineError as error:
        printer.error(str(error))
        return FAILED if isinstance(error, EngineDied) else WRONG_CALL
    finally:
        client.close()
        printer.close()
    for line in lines:
        print(line)
    return 0


def _table(rows: list[list[str]]) -> list[str]:
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _note(model: StoredModel) -> str:
    if model.problem:
        return f"cannot be loaded; it is {model.problem}"
    return "converted at its first load" if model.unconverted else ""


def _list(client: Connection) -> list[str]:
    models = client.ask(ListModels())
    try:
        folders = client.ask(ListFolders())
        warnings = [f"cannot read {folder.path}: {folder.problem}" for folder in folders if folder.problem]
    except EngineError as error:
        warnings = [str(error)]
    for warning in warnings:
        warn(warning)
    if not models:
        print(
            f"No models were found. `pie-workbench models pull {STARTER_MODEL}` fetches one, "
            "and `pie-workbench models add-folder DIR` finds your own.",
            file=sys.stderr,
        )
        return []
    rows = [[model.source, spelled_size(model.size), model.place, _note(model)] for model in models]
    return _table([["MODEL", "SIZE", "PLACE", "NOTE" if any(row[3] for row in rows) else ""], *rows])


def _search(client: Connection, words: str) -> list[str]:
    if not (found := client.ask(SearchHub(words))):
        print(f"No language model on Hugging Face has {words!r} in its name.", file=sys.stderr)
        return []
    rows = [[each.id, f"{each.downloads:,}", each.kind] for each in found]
    return _table([["REPOSITORY", "DOWNLOADS", "FILES"], *rows])


def _files(client: Connection, source: str) -> list[str]:
    def cells(model: HubModel) -> list[str]:
        lacks = model.facts.lacks if model.facts else ()
        notes = [
            "The name that you gave means this one." * (model.source == listing.meant),
            model.problem or "It is converted from safetensors." * (not model.file),
            f"It cannot {'; '.join(spelled_lacks(lacks))}." * bool(lacks),
        ]
        memory = "" if model.problem else spelled_size(model.memory)
        name = f"{listing.repository}:{model.name}"
        return [name, spelled_size(model.size), memory, model.verdict, " ".join(filter(None, notes))]

    listing = client.ask(ListRepository(source))
    warn(listing.problem)
    return _table([["MODEL", "SIZE", "MEMORY", "STATE", "NOTE"], *map(cells, listing.models)])


def _carry_out(client: Connection, action: str, argument: str) -> list[str]:
    """Returns the lines to print."""
    match action:
        case "search":
            return _search(client, argument)
        case "files":
            return _files(client, argument)
        case "pull":
            return [client.ask(PullModel(argument))]
        case "remove":
            removal = client.ask(RemoveModel(argument))
            left = [f"Kept what Pie Workbench did not store, in {removal.left}"] if removal.left else []
            return [f"Removed what was stored for {argument}: {spelled_size(removal.freed or 0)}", *left]
        case "folders":
            folders = client.ask(ListFolders())
            return _table([[folder.path, folder.tool or "added", folder.problem or ""] for folder in folders])
        case "add-folder":
            return [f"Models are now looked for in {client.ask(SetFolder(argument, True))}"]
        case "drop-folder":
            return [f"Models are no longer looked for in {client.ask(SetFolder(argument, False))}"]
    return _list(client)
