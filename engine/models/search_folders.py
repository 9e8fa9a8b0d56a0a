"""Lists the folders that are searched for models: those of other tools, and those that the user added."""

import json
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock

from engine.protocol.errors import EngineError
from engine.protocol.home import config_dir, replacing

FORMAT_VERSION = 1

# Where Ollama keeps models as a service: its install script, distributions' packages, and the snap.
_OLLAMA_SERVICES = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)


class _Added(msgspec.Struct):
    version: int
    folders: list[str] = []


def lm_studio_folders() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        if moved := (Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig").strip():
            homes.insert(0, Path(json.loads(moved) if moved.startswith('"') else moved))
    folders = []
    for home in homes:
        with suppress(OSError, ValueError, KeyError, TypeError, RuntimeError):
            chosen = json.loads((home / "settings.json").read_bytes())["downloadsFolder"]
            folders.append(Path(chosen).expanduser())
        folders.append(home / "models")
    return [folder for folder in dict.fromkeys(folders) if folder.is_absolute()]


def ollama_folders() -> list[Path]:
    services = _OLLAMA_SERVICES if sys.platform == "linux" else ()
    folders = [Path.home() / ".ollama" / "models", *map(Path, services)]
    if chosen := os.environ.get("OLLAMA_MODELS"):
        folders = [Path(chosen).expanduser().absolute()]
    return list(dict.fromkeys([*_ollama_app_folder(), *folders]))


def _ollama_app_folder() -> list[Path]:
    """Returns the folder that the user has chosen in the settings of Ollama's app, if any."""
    app = {
        "win32": Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local") / "Ollama",
        "darwin": Path.home() / "Library" / "Application Support" / "Ollama",
    }.get(sys.platform, Path.home() / ".ollama")
    with suppress(sqlite3.Error, ValueError, TypeError):
        address = f"{(app / 'db.sqlite').as_uri()}?mode=ro"
        with closing(sqlite3.connect(address, timeout=1, uri=True)) as database:
            chosen = Path(database.execute("SELECT models FROM settings").fetchone()[0])
        return [chosen] if chosen.is_absolute() else []
    return []


def _file() -> Path:
    return config_dir() / "model-folders.json"


def added_folders() -> list[Path]:
    try:
        added = msgspec.json.decode(_file().read_bytes(), type=_Added)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError) as error:
        raise EngineError(f"{_file()} could not be read ({error}). Mend it or delete it.") from None
    if added.version != FORMAT_VERSION:
        raise EngineError(
            f"{_file()} is in format {added.version}, which this release does not know. Upgrade, or delete it."
        )
    return [Path(folder) for folder in added.folders]


def usable_added_folders() -> list[Path]:
    """Returns no folders if their file is unusable, so that the other models still show."""
    try:
        return added_folders()
    except EngineError:
        return []


@contextmanager
def _editing() -> Iterator[list[Path]]:
    try:
        _file().parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(_file().with_suffix(".lock")):
            folders = added_folders()
            yield folders
            data = msgspec.json.encode(_Added(FORMAT_VERSION, [str(folder) for folder in folders]))
            with replacing(_file()) as draft:
                draft.write_bytes(msgspec.json.format(data))
    except OSError as error:
        raise EngineError(f"Cannot write {_file()}: {error.strerror}.") from None


def _absolute(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111  (drops "..", keeps links)


def add_folder(text: str) -> str:
    folder = _absolute(text)
    if not (text and os.path.isdir(folder)):  # noqa: PTH112  (it never raises)
        raise EngineError(f"{text!r} is not a folder.")
    with _editing() as folders:
        if folder not in folders:
            folders.append(folder)
    return str(folder)


def drop_folder(text: str) -> str:
    folder = _absolute(text)
    with _editing() as folders:
        if folder not in folders:
            others = ", ".join(map(str, folders)) or "there are none"
            raise EngineError(f"{folder} is not one of the added folders ({others}).")
        folders.remove(folder)
    return str(folder)
