"""Where settings, caches and data live, and how they are written."""

import glob
import itertools
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import platformdirs

_APP = "pie-workbench"
_KEPT_LOGS = 20
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5)
_log_numbers = itertools.count(1)


def _folder(name: str, usual: Path) -> Path:
    home = os.environ.get("PIE_WORKBENCH_HOME")
    return Path(home).expanduser().absolute() / name if home else usual


def cache_dir() -> Path:
    return _folder("cache", platformdirs.user_cache_path(_APP, appauthor=False))


def config_dir() -> Path:
    return _folder("config", platformdirs.user_config_path(_APP, appauthor=False))


def data_dir() -> Path:
    return _folder("data", platformdirs.user_data_path(_APP, appauthor=False))


def logs_dir() -> Path:
    return data_dir() / "logs"


def new_log(suffix: str = "") -> Path:
    """Creates an empty log file, and deletes the oldest logs that have the same suffix."""
    logs_dir().mkdir(parents=True, exist_ok=True, mode=0o700)
    path = logs_dir() / f"{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}-{next(_log_numbers)}{suffix}.log"
    path.touch()
    for old in sorted(logs_dir().glob(f"*[0-9]{suffix}.log"))[:-_KEPT_LOGS]:
        with suppress(OSError):
            old.unlink()
    return path


def names_beside(path: Path, label: str) -> Iterator[Path]:
    """Yields `NAME.label.EXT`, then `NAME.label-2.EXT`, and so on."""
    for number in itertools.count(1):
        yield path.with_name(f"{path.stem}.{label}{f'-{number}' * (number > 1)}{path.suffix}")


def in_use(error: OSError) -> bool:
    """Whether Windows refused to replace or delete a file because it is open or mapped."""
    return getattr(error, "winerror", None) in (5, 32)  # access denied; sharing violation


def _replace(draft: Path, path: Path) -> Path:
    for pause in _RETRY_SECONDS:  # a reader or a virus scanner soon lets go
        try:
            return draft.replace(path)
        except OSError as error:
            if not in_use(error):
                raise
        time.sleep(pause)
    return draft.replace(path)


def _own_draft(path: Path) -> Path:
    """Returns a draft's path for this process, and deletes the file's drafts whose writers were killed."""
    # The name is shortened, because it may already be as long as the system allows.
    stem = f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}"
    with suppress(OSError, ValueError):
        for left in path.parent.glob(f"{glob.escape(stem)}.*.partial"):
            import psutil

            if not psutil.pid_exists(int(left.name.split(".")[-2])):
                left.unlink()
    return path.with_name(f"{stem}.{os.getpid()}.partial")


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield a draft to write. It becomes `path` in one step, so no reader sees half a file."""
    draft = draft or _own_draft(path)
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        _replace(draft, path)
    finally:
        with suppress(OSError):  # Otherwise a read-only disk's error here would hide the first error.
            draft.unlink()
