"""Stores the adapter checkpoints that guests save by name. They outlive the engine."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine.protocol.home import data_dir, replacing
from engine.protocol.spaces import OWNER, SHARED
from engine.protocol.values import MAX_BLOB

MAX_NAME_BYTES = 64
MAX_FOLDER_BYTES = 16 << 30


def checkpoint_path(name: str, space: str = OWNER) -> Path:
    """Returns a path in the space's folder. Different names get different files, even where case is ignored."""
    if (size := len(name.encode())) > MAX_NAME_BYTES:
        raise ValueError(f"the checkpoint's name has {size:,} bytes; the limit is {MAX_NAME_BYTES}")
    safe = re.sub(rb"[^a-z0-9_.-]", lambda byte: b"%%%02X" % byte[0][0], name.encode()).decode()
    folder, file = data_dir() / "adapters", f"adapter_{safe}.safetensors"
    # A file in the owner's folder stays the owner's, even if its name looks like a shared one.
    if name.startswith(SHARED) and not (space == OWNER and (folder / file).exists()):
        return folder / "shared" / file
    return folder / file if space == OWNER else folder / "users" / space / file


class Checkpoints:
    def __init__(self) -> None:
        self._disk = ThreadPoolExecutor(1, "checkpoints")  # With one thread, saves stay in order.
        self._promised: dict[Path, asyncio.Future[None]] = {}

    def promise(self, path: Path) -> asyncio.Future[None]:
        """Returns a future. Loads of `path` wait until the caller has resolved it."""
        future = self._promised[path] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: self._promised.get(path) is future and self._promised.pop(path))
        return future

    def save(self, path: Path, data: bytes) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._disk.submit(_write, path, data))

    async def load(self, name: str, space: str) -> bytes:
        path = checkpoint_path(name, space)
        if path in self._promised:
            await asyncio.wait([self._promised[path]])
        try:
            return await asyncio.wrap_future(self._disk.submit(_read, path))
        except FileNotFoundError:
            raise ValueError(f"the blob is empty, and no checkpoint is saved as {name!r}") from None
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror or error}") from None


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_BLOB:
        raise OSError(f"it is larger than {MAX_BLOB >> 20} MiB")
    return path.read_bytes()


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    others = sum(file.stat().st_size for file in path.parent.glob("*.safetensors") if file != path)
    if others + len(data) > MAX_FOLDER_BYTES:
        limit = MAX_FOLDER_BYTES >> 30
        raise OSError(f"its folder would pass the limit of {limit} GiB; delete old checkpoints")
    with replacing(path) as draft:
        draft.write_bytes(data)
