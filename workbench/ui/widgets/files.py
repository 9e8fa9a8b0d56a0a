"""Dialogs for choosing files, and the reading and saving of blobs and exports."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QFileDialog, QWidget

from engine.protocol.home import replacing
from workbench.client.programs import read_blob
from workbench.state.blobs import BlobKey, blob_name
from workbench.ui.hub import Hub
from workbench.ui.widgets.basic import answer, ask_text

GGUF_FILES = "GGUF models (*.gguf *.GGUF);;All files (*)"


async def choose_source(parent: QWidget, title: str, filters: str = "") -> str | None:
    dialog = QFileDialog(parent, title, filter=filters)
    dialog.setFileMode(QFileDialog.FileMode.ExistingFile)
    return dialog.selectedFiles()[0] if await answer(dialog) else None


async def choose_folder(parent: QWidget, title: str) -> str | None:
    dialog = QFileDialog(parent, title)
    dialog.setFileMode(QFileDialog.FileMode.Directory)
    return dialog.selectedFiles()[0] if await answer(dialog) else None


async def choose_for_engine(hub: Hub, parent: QWidget, title: str, filters: str | None = None) -> str | None:
    """Asks for a path on the engine's machine. It is a file's path, or a folder's without `filters`."""
    if not hub.remote:
        return await (choose_source(parent, title, filters) if filters else choose_folder(parent, title))
    label = f"The {'file' if filters else 'folder'}'s full path on the server"
    return await ask_text(parent, title, label, width=480) or None


def dragged_paths(event: QDropEvent) -> list[Path]:
    return [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]


async def choose_blob(hub: Hub, parent: QWidget) -> bytes | None:
    if not (name := await choose_source(parent, "Send a file to the run")):
        return None
    try:
        return await asyncio.to_thread(read_blob, Path(name))
    except OSError as error:
        hub.complain("file", f"Cannot send {name}: {error.strerror}.")
        return None


async def save_blob(hub: Hub, parent: QWidget, key: BlobKey) -> None:
    if (data := hub.session.blobs.kept.get(key)) is None:
        hub.complain("file", "That blob is no longer kept: newer ones have taken its place.")
    elif path := await choose_target(parent, "Save the blob", blob_name(key[1], data)):
        await save(hub, path, lambda: data)


async def choose_target(
    parent: QWidget, title: str, name: str, filters: str = "", asks: bool = True
) -> Path | None:
    """Asks where to save. A name without a suffix gets the suffix of the chosen filter.

    With `asks`, the user has to confirm the choice of a file that exists.
    """
    dialog = QFileDialog(parent, title, filter=filters)
    dialog.setOption(QFileDialog.Option.DontConfirmOverwrite, not asks)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.selectFile(name)
    if filters:
        dialog.setDefaultSuffix(Path(name).suffix)
        dialog.filterSelected.connect(
            lambda chosen: dialog.setDefaultSuffix(chosen.rpartition("*")[2].rstrip(")"))
        )
    if not await answer(dialog):
        return None
    path = Path(dialog.selectedFiles()[0])
    dialog.setDirectory(str(path.parent))  # The next dialog then starts there, even after a typed path.
    return path


async def save(hub: Hub, path: Path, make: Callable[[], bytes]) -> None:
    """Writes the bytes that `make` returns to `path`. `make` runs on another thread."""

    def write() -> None:
        with replacing(path.resolve()) as draft:
            draft.write_bytes(make())

    try:
        await asyncio.to_thread(write)
    except OSError as error:
        hub.complain("file", f"Cannot save {path}: {error.strerror}.")
