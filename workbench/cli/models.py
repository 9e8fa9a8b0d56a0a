"""`pie-workbench models`: lists, fetches and deletes models, and sets the folders that are searched."""

import signal
import sys

from engine.protocol.commands import ListFolders, ListModels, PullModel, RemoveModel, SetFolder
from engine.protocol.errors import EngineDied, EngineError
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


def _carry_out(client: Connection, action: str, argument: str) -> list[str]:
    """Returns the lines to print."""
    match action:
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
