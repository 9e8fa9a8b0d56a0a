"""Lets only one process at a time write, reduce or delete a recording, or write a job's table."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.recordings.format import RecordingError


class Claimed(RecordingError):
    """Another job or window is writing the recording."""


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Raises Claimed at once, or OSError. The system ends the claim of a process that is killed."""
    lock = FileLock(path.with_name(f".{path.name}.lock"), thread_local=False, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise Claimed(f"Another job or window is recording to {path}. Give another name.") from None
    try:
        yield
    finally:
        # The file goes first. Otherwise one process could lock the deleted file, and another a new one.
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
