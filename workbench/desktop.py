"""Adds the application to the desktop's menu, as freedesktop.org specifies, or removes it."""

import re
import sys
from importlib import resources
from pathlib import Path

import platformdirs

from engine.protocol.errors import EngineError
from engine.protocol.home import replacing

NAME = "pie-workbench"


def entry_path() -> Path:
    return platformdirs.user_data_path() / "applications" / f"{NAME}.desktop"


def _icon_path() -> Path:
    return platformdirs.user_data_path() / "icons" / "hicolor" / "scalable" / "apps" / f"{NAME}.svg"


def _quoted(word: str) -> str:
    """Quotes an argument of `Exec`. It is escaped once as an argument, and again as a value."""
    argument = re.sub(r'["`$\\]', r"\\\g<0>", word)
    return '"' + argument.replace("\\", "\\\\").replace("\n", "\\n").replace("%", "%%") + '"'


def add() -> Path:
    """Writes the icon, and an entry that starts this installation. Returns the entry's path."""
    if sys.platform != "linux":
        raise EngineError("A desktop entry can be made only on Linux.")
    lines = [
        "[Desktop Entry]",
        "Type=Application",
        "Name=Pie Workbench",
        "Comment=Program LLM inference, and see inside it",
        f"Exec={_quoted(sys.executable)} -P -m workbench %F",
        f"Icon={NAME}",
        "Terminal=false",
        "Categories=Development;IDE;",
        f"StartupWMClass={NAME}",
    ]
    icon = (resources.files("assets") / "icon.svg").read_bytes()
    for path, data in ((_icon_path(), icon), (entry_path(), "\n".join([*lines, ""]).encode())):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(data)
        except OSError as error:
            raise EngineError(f"Cannot write {path}: {error.strerror}.") from None
    return entry_path()


def remove() -> Path:
    for path in (entry_path(), _icon_path()):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise EngineError(f"Cannot remove {path}: {error.strerror}.") from None
    return entry_path()
