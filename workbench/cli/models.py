"""`pie-workbench models`: listing, fetching and deleting models, and the folders that are searched."""

import signal
import sys
from collections.abc import Callable

from engine.protocol.commands import ListFolders, ListModels, PullModel, RemoveModel, SetFolder
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import STARTER_MODEL, ModelFolder, StoredModel, spelled_size
from workbench.cli.printer import Printer
from workbench.cli.run import FAILED, WRONG_CALL, exit_on_signal
from workbench.client.connection import Connection

_WIDEST = 60  # a longer path shifts only its own row


def manage(action: str, argument: str) -> int:
    signal.signal(signal.SIGTERM, exit_on_signal)
    printer = Printer()
    client = Connection(None, printer.show)
    try:
        lines = _ACTIONS[action](client, argument)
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


def _list(client: Connection, _: str) -> list[str]:
    models = client.ask(ListModels())
    try:
        folders = client.ask(ListFolders())
        warnings = [f"cannot read {folder.path}: {folder.problem}" for folder in folders if folder.problem]
    except EngineError as error:
        warnings = [str(error)]
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if not models:
        print(
            f"No models were found. `pie-workbench models pull {STARTER_MODEL}` fetches one, "
            "and `pie-workbench models add-folder DIR` finds your own.",
            file=sys.stderr,
        )
        return []
    rows = [[model.source, spelled_size(model.size), model.place, _note(model)] for model in models]
    return _table([["MODEL", "SIZE", "PLACE", "NOTE" if any(row[3] for row in rows) else ""], *rows])


def _pull(client: Connection, source: str) -> list[str]:
    return [client.ask(PullModel(source))]


def _remove(client: Connection, source: str) -> list[str]:
    removal = client.ask(RemoveModel(source))
    left = [f"Kept what Pie Workbench did not store, in {removal.left}"] if removal.left else []
    return [f"Removed what was stored for {source}: {spelled_size(removal.freed or 0)}", *left]


def _folders(client: Connection, _: str) -> list[str]:
    folders: list[ModelFolder] = client.ask(ListFolders())
    return _table([[folder.path, folder.tool or "added", folder.problem or ""] for folder in folders])


def _add_folder(client: Connection, path: str) -> list[str]:
    return [f"Models are now looked for in {client.ask(SetFolder(path, True))}"]


def _drop_folder(client: Connection, path: str) -> list[str]:
    return [f"Models are no longer looked for in {client.ask(SetFolder(path, False))}"]


_ACTIONS: dict[str, Callable[[Connection, str], list[str]]] = {
    "list": _list,
    "pull": _pull,
    "remove": _remove,
    "folders": _folders,
    "add-folder": _add_folder,
    "drop-folder": _drop_folder,
}
