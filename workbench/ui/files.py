"""Blobs to and from the user's files."""

import asyncio
from pathlib import Path

from PySide6.QtWidgets import QFileDialog, QWidget

from engine.protocol.home import replacing
from workbench.programs import read_blob
from workbench.state.blobs import BlobKey, blob_name
from workbench.ui.hub import Hub
from workbench.ui.widgets import answer


async def choose_blob(hub: Hub, parent: QWidget) -> bytes | None:
    dialog = QFileDialog(parent, "Send a file to the run")
    dialog.setFileMode(QFileDialog.FileMode.ExistingFile)
    if not await answer(dialog):
        return None
    try:
        return await asyncio.to_thread(read_blob, Path(dialog.selectedFiles()[0]))
    except OSError as error:
        hub.complain("file", f"Cannot send {dialog.selectedFiles()[0]}: {error.strerror}.")
        return None


async def save_blob(hub: Hub, parent: QWidget, key: BlobKey) -> None:
    if (data := hub.session.blobs.kept.get(key)) is None:
        hub.complain("file", "That blob is no longer kept: newer ones have taken its place.")
        return
    dialog = QFileDialog(parent, "Save the blob")
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.selectFile(blob_name(key[1], data))
    if await answer(dialog):
        path = Path(dialog.selectedFiles()[0])
        try:
            await asyncio.to_thread(_write, path, data)
        except OSError as error:
            hub.complain("file", f"Cannot save {path}: {error.strerror}.")


def _write(path: Path, data: bytes) -> None:
    with replacing(path.resolve()) as draft:
        draft.write_bytes(data)
