"""The file that a job records to. An older recording is kept until the job is complete."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from engine.protocol.home import names_beside
from workbench.recordings.claims import Claimed, claim
from workbench.recordings.format import RecordingError, is_recording, settle_journal


class Target:
    def __init__(self, path: Path, in_place: bool = False) -> None:
        """Claims the file until `close`. Raises RecordingError if it must not or cannot be written.

        With `in_place`, an older recording moves aside, so that the new one can be read by its name at once.
        """
        self._in_place = in_place
        self._older: Path | None = None
        self._named = path  # Messages use the user's own spelling.
        self._path = self._written = Path(os.path.realpath(path))
        self._claims = ExitStack()
        if not os.access(self._path.parent, os.W_OK):
            raise RecordingError(f"Cannot record to {path}: its folder is missing or cannot be written.")
        try:
            if path.exists() and (not path.is_file() or (path.stat().st_size and not is_recording(path))):
                raise RecordingError(f"Cannot record to {path}: it exists, and is not a recording.")
            self._claims.enter_context(claim(self._path))
        except OSError as error:
            raise RecordingError(f"Cannot record to {path}: {error.strerror}.") from None

    def begin(self) -> Path:
        """Returns the file to write. Beside an older recording, that is the first free unfinished name."""
        path = self._path
        if self._in_place and path.exists() and path.stat().st_size:
            settle_journal(path)
            self._older = path.rename(
                next(each for each in names_beside(path, "earlier") if not os.path.lexists(each))
            )
        for beside in names_beside(path, "unfinished") if path.exists() and path.stat().st_size else ():
            if not os.path.lexists(beside):
                with suppress(Claimed):
                    self._claims.enter_context(claim(beside))
                    self._written = beside
                    break
        return self._written

    def close(self, complete: bool) -> str | None:
        """Returns a sentence for the user if the new recording stays beside the older one."""
        with self._claims:
            if self._older:
                with suppress(OSError):
                    if complete:
                        self._older.unlink()
                        return None
                return f"Not every run in {self._named} has finished, so the older recording is kept as {self._older}"
            if self._written == self._path or not self._written.exists():
                return None
            why = "this job or its recording is unfinished"
            if complete:
                try:
                    settle_journal(self._path)
                    self._written.replace(self._path)
                    return None
                except OSError as error:
                    why = f"it cannot be replaced ({error.strerror})"
            return f"{self._named} is unchanged, because {why}. The new recording is {self._written}"
