"""The recordings in the data folder, and the budget of those of the user's own runs."""

import secrets
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from engine.protocol.home import data_dir, in_use
from workbench.recordings.claims import Claimed, claim
from workbench.recordings.format import SUFFIX, Contents, RecordingError, read_contents
from workbench.recordings.reduction import reduce_step


def folder() -> Path:
    return data_dir() / "recordings"


def requests_folder() -> Path:
    """The window records requests here."""
    return folder() / "requests"


def served_folder() -> Path:
    """`serve --record` records requests here. It has its own folder, because it has its own budget."""
    return folder() / "served"


def make_folder(path: Path) -> None:
    for each in (folder(), path):
        each.mkdir(parents=True, exist_ok=True, mode=0o700)


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(5)}{SUFFIX}"


def new_path() -> Path:
    make_folder(folder())
    return folder() / new_name()


def delete(path: Path) -> bool:
    """False while it is being written or, on Windows, read."""
    try:
        with claim(path):
            for file in (path, path.with_name(path.name + "-journal")):
                file.unlink(missing_ok=True)
    except Claimed:
        return False
    except OSError as error:
        if in_use(error):
            return False
        raise
    return True


def in_budget(contents: Contents) -> bool:
    """Whether a recording counts towards the budget, which is for the token detail that may be dropped."""
    return contents.level == "full" and not contents.kept


class Library:
    """Use it on one thread."""

    def __init__(self) -> None:
        self._known: dict[Path, dict[Path, tuple[object, Contents]]] = {}  # The first key is a folder.

    def listing(self, where: Path | None = None) -> list[Contents]:
        """Lists the user's own runs, or another folder. The newest come first.

        A file that cannot be read is not ours to list, to reduce or to delete.
        """
        where = where or folder()
        known = self._known.get(where, {})
        found = self._known[where] = {}
        for path in where.glob(f"*{SUFFIX}"):
            with suppress(OSError, RecordingError):
                status = path.stat()
                stamp, old = (status.st_mtime_ns, status.st_size), known.get(path)
                found[path] = old if old and old[0] == stamp else (stamp, read_contents(path))
        return sorted((contents for _, contents in found.values()), key=lambda each: -each.start)

    def requests(self) -> list[Contents]:
        """Lists the requests that windows and servers have recorded. The newest come first."""
        both = *self.listing(requests_folder()), *self.listing(served_folder())
        return sorted(both, key=lambda each: -each.start)

    def forget(self, path: Path) -> None:
        self._known.get(path.parent, {}).pop(path, None)

    def reduce(self, budget: int, own: Path | None) -> Iterator[tuple[Contents, Exception | None]]:
        """Turns the oldest recordings into summaries until the rest fit. The caller is writing `own`.

        It yields after each short step, with the recording as it was and any error. The caller may stop there.
        """
        listing = self.listing()
        room = budget - sum(each.size for each in listing if in_budget(each))
        for contents in reversed(listing):
            if room < 0 and in_budget(contents):
                room += contents.size
            elif not contents.reducing:
                continue
            state = "begun"
            try:
                while state == "begun":
                    with nullcontext() if contents.path == own else claim(contents.path):
                        state = reduce_step(contents.path)
                    self.forget(contents.path)
                    if state != "kept":
                        yield contents, None
            except Claimed:
                pass  # The window that writes it reduces it, as that looks at the same budget.
            except (OSError, RecordingError) as error:
                if contents.path.exists():
                    yield contents, error
