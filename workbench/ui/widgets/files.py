"""Blobs and exports, to and from the user's files."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QFileDialog, QInputDialog, QWidget

from engine.protocol.home import replacing
from workbench.client.programs import read_blob
from workbench.state.blobs import BlobKey, blob_name
from workbench.ui.hub import Hub
from workbench.ui.widgets.basic import answer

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
    """A path on the engine's machine: of a file or, without `filters`, of a folder."""
    if not hub.remote:
        return await (choose_source(parent, title, filters) if filters else choose_folder(parent, title))
    dialog = QInputDialog(parent)
    dialog.setWindowTitle(title)
    dialog.setLabelText(f"The {'file' if filters else 'folder'}'s full path on the server")
    dialog.resize(480, dialog.sizeHint().height())
    return dialog.textValue().strip() or None if await answer(dialog) else None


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
        return
    if path := await choose_target(parent, "Save the blob", blob_name(key[1], data)):
        await save(hub, path, lambda: data)


async def choose_target(
    parent: QWidget, title: str, name: str, filters: str = "", asks: bool = True
) -> Path | None:
    """A name without a suffix gets that of the chosen filter. It `asks` before naming a file that exists."""
    dialog = QFileDialog(parent, title, filter=filters)
    dialog.setOption(QFileDialog.Option.DontConfirmOverwrite, not asks)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.selectFile(name)
    if filters:
        dialog.setDefaultSuffix(Path(name).suffix)
        dialog.filterSelected.connect(
            lambda chosen: dialog.setDefaultSuffix(chosen.rpartition("*")[2].rstrip(")"))
        )
    return Path(dialog.selectedFiles()[0]) if await answer(dialog) else None


async def save(hub: Hub, path: Path, make: Callable[[], bytes]) -> None:
    """`make` runs on another thread."""

    def write() -> None:
        with replacing(path.resolve()) as draft:
            draft.write_bytes(make())

    try:
        await asyncio.to_thread(write)
    except OSError as error:
        hub.complain("file", f"Cannot save {path}: {error.strerror}.")
