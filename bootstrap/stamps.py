"""The small files in `.venv` that record what is installed, and the lock that guards them."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bootstrap.shell import say


def read(path: Path) -> str | None:
    return path.read_text("utf-8") if path.exists() else None


def write(path: Path, text: str | None) -> None:
    """None deletes the file."""
    if text is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")


def _try_lock(descriptor: int) -> bool:
    """The lock lasts until the file is closed."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("ab") as lock:
        if not _try_lock(lock.fileno()):
            say("Waiting for another start.py to finish installing.")
            while not _try_lock(lock.fileno()):
                time.sleep(0.5)
        yield
