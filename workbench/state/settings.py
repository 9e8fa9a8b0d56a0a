"""What the window remembers between starts, unsaved text included. docs/window.md gives the format."""

import time
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from engine.protocol.home import config_dir, replacing

FORMAT_VERSION = 1

ThemeName = Literal["system", "light", "dark"]


class SavedTab(Struct):
    """A tab shows a file, an example or neither. `text` is there only while it is unsaved."""

    path: str | None = None
    example: str | None = None
    text: str | None = None
    digest: str = ""  # of the file that the edits began from


class Settings(Struct):
    version: int = FORMAT_VERSION
    theme: ThemeName = "system"
    geometry: bytes = b""
    layout: str = "Write"
    docks: dict[str, bytes] = {}  # by layout
    models: list[str] = []  # the last one used comes first
    files: list[str] = []
    tabs: list[SavedTab] = []
    current_tab: int = 0


def _path() -> Path:
    return config_dir() / "window.json"


def load_settings() -> tuple[Settings, str | None]:
    """Returns a note for the user too, if the file was unusable. Such a file is kept under another name."""
    path = _path()
    try:
        settings = msgspec.json.decode(path.read_bytes(), type=Settings)
        if settings.version == FORMAT_VERSION:
            return settings, None
        problem = f"are in format {settings.version}, which this release does not know"
    except (FileNotFoundError, NotADirectoryError):
        return Settings(), None
    except (OSError, ValueError) as error:
        problem = f"could not be read ({error})"
    try:
        path = path.rename(path.with_name(f"window-{time.strftime('%Y%m%d-%H%M%S')}.json"))
    except OSError as error:
        problem += f" and could not be moved aside ({error.strerror})"
    return Settings(), f"Your settings {problem}, so the window starts afresh. The file is {path}."


def encode_settings(settings: Settings) -> bytes:
    return msgspec.json.format(msgspec.json.encode(settings))


def write_settings(data: bytes) -> None:
    _path().parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with replacing(_path()) as draft:
        draft.write_bytes(data)
