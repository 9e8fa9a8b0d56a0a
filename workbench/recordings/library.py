"""The window's own recordings, and their budget."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from engine.protocol.home import data_dir, in_use
from workbench.recordings.format import SUFFIX, Contents, RecordingError, read_contents


def folder() -> Path:
    return data_dir() / "recordings"


def new_path() -> Path:
    folder().mkdir(parents=True, exist_ok=True, mode=0o700)
    return folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}{SUFFIX}"


def lock_of(path: Path) -> BaseFileLock:
    """Its writer holds it, so that no window prunes it meanwhile."""
    return FileLock(path.with_suffix(".lock"), thread_local=False, blocking=False)


def delete(path: Path) -> bool:
    """False while it is being written or, on Windows, read."""
    try:
        with lock_of(path):
            for file in (path, path.with_name(path.name + "-journal")):
                file.unlink(missing_ok=True)
    except OSError as error:
        if isinstance(error, Timeout) or in_use(error):
            return False
        raise
    with suppress(OSError):
        path.with_suffix(".lock").unlink()
    return True


class Library:
    """Use it on one thread."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[object, Contents]] = {}

    def listing(self) -> list[Contents]:
        """The newest first. A file that cannot be read is not ours to list, or to prune."""
        known, self._known = self._known, {}
        for path in folder().glob(f"*{SUFFIX}"):
            with suppress(OSError, RecordingError):
                status = path.stat()
                stamp, old = (status.st_mtime_ns, status.st_size), known.get(path)
                self._known[path] = old if old and old[0] == stamp else (stamp, read_contents(path))
        return sorted((contents for _, contents in self._known.values()), key=lambda each: -each.start)

    def forget(self, path: Path) -> None:
        self._known.pop(path, None)

    def prune(self, budget: int) -> int:
        """Deletes the oldest until the rest fit, and returns the bytes to spare. Kept ones do not count."""
        listing = [each for each in self.listing() if not each.kept]
        room = budget - sum(each.size for each in listing)
        for contents in reversed(listing):
            if room < 0 and delete(contents.path):
                room += contents.size
        return room
