"""Checks that Qt can start, because Qt aborts if not. start.py uses this, so it has no dependencies."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SUPPLIED_FOLDER = "qt-libraries"  # This folder lies in the virtual environment.


class SystemLibrary(NamedTuple):
    """`small` libraries have no data files, so a copy outside the system's folders works."""

    file: str
    apt: str
    pacman: str
    small: bool = True


# Each library is listed after those that it needs.
_ALWAYS = (
    SystemLibrary("libglib-2.0.so.0", "libglib2.0-0", "glib2", small=False),
    SystemLibrary("libdbus-1.so.3", "libdbus-1-3", "dbus", small=False),
    SystemLibrary("libfontconfig.so.1", "libfontconfig1", "fontconfig", small=False),
    SystemLibrary("libX11.so.6", "libx11-6", "libx11", small=False),
    SystemLibrary("libxkbcommon.so.0", "libxkbcommon0", "libxkbcommon", small=False),
    SystemLibrary("libGLdispatch.so.0", "libglvnd0", "libglvnd"),
    SystemLibrary("libGLX.so.0", "libglx0", "libglvnd"),
    SystemLibrary("libGL.so.1", "libgl1", "libglvnd"),
    SystemLibrary("libEGL.so.1", "libegl1", "libglvnd"),
)
_XCB_VERSIONS = {"randr": 0, "render": 0, "shape": 0, "shm": 0, "sync": 1, "xfixes": 0, "xkb": 1}
_X11 = (
    SystemLibrary("libX11-xcb.so.1", "libx11-xcb1", "libx11"),
    *(
        SystemLibrary(f"libxcb-{name}.so.{version}", f"libxcb-{name}{version}", "libxcb")
        for name, version in _XCB_VERSIONS.items()
    ),
    SystemLibrary("libxcb-util.so.1", "libxcb-util1", "xcb-util"),
    SystemLibrary("libxcb-icccm.so.4", "libxcb-icccm4", "xcb-util-wm"),
    SystemLibrary("libxcb-image.so.0", "libxcb-image0", "xcb-util-image"),
    SystemLibrary("libxcb-keysyms.so.1", "libxcb-keysyms1", "xcb-util-keysyms"),
    SystemLibrary("libxcb-render-util.so.0", "libxcb-render-util0", "xcb-util-renderutil"),
    SystemLibrary("libxcb-cursor.so.0", "libxcb-cursor0", "xcb-util-cursor"),
    SystemLibrary("libxkbcommon-x11.so.0", "libxkbcommon-x11-0", "libxkbcommon-x11"),
)


def _platform() -> str:
    chosen = os.environ.get("QT_QPA_PLATFORM", "").split(";")[0].split(":")[0]
    return chosen or ("wayland" if os.environ.get("WAYLAND_DISPLAY") else "xcb")


def no_display() -> str | None:
    if sys.platform == "linux" and _platform() == "xcb" and not os.environ.get("DISPLAY"):
        return (
            "There is no display to open the window on (DISPLAY and WAYLAND_DISPLAY are not set). "
            "Start it on a desktop, or use the `run` command, which needs none."
        )
    return None


def missing_libraries(supplied: Path, on_screen: bool) -> list[SystemLibrary]:
    """Loads what Qt needs, from the system or else from `supplied`, and returns what neither has."""
    if sys.platform != "linux":
        return []
    # On Wayland too, Qt may fall back to X11.
    x11 = on_screen and os.environ.get("DISPLAY") and _platform() in ("xcb", "wayland")
    return [library for library in (_ALWAYS + _X11 if x11 else _ALWAYS) if not _load(library, supplied)]


def _load(library: SystemLibrary, supplied: Path) -> bool:
    for place in (library.file, str(supplied / library.file)):
        with suppress(OSError):
            ctypes.CDLL(place)  # Once it is loaded, it satisfies Qt's request for that name.
            return True
    return False


def install_command(libraries: list[SystemLibrary], compiler: bool = False, venv: bool = False) -> str:
    """Returns a command that installs these with this system's package manager."""
    if shutil.which("dnf"):
        command, names = "dnf install", [f"'{library.file}()(64bit)'" for library in libraries]
        names += ["gcc-c++", "make"] * compiler
    elif shutil.which("pacman"):
        command, names = "pacman -S --needed", [library.pacman for library in libraries]
        names += ["base-devel"] * compiler
    else:
        command, names = "apt-get install", [library.apt for library in libraries]
        names += ["build-essential"] * compiler + [f"python3.{sys.version_info[1]}-venv"] * venv
    return f"sudo {command} {' '.join(dict.fromkeys(names))}"


def _x_server_answers() -> bool:
    xcb = ctypes.CDLL("libxcb.so.1")
    xcb.xcb_connect.restype = ctypes.c_void_p
    # The connection is left open, because an X server resets itself when its only client leaves.
    return not xcb.xcb_connection_has_error(ctypes.c_void_p(xcb.xcb_connect(None, None)))


def prepare() -> str | None:
    """Returns why Qt cannot start, with the fix, or None if it can. Call this before importing Qt."""
    if problem := no_display():
        return problem
    if missing := missing_libraries(Path(sys.prefix) / SUPPLIED_FOLDER, on_screen=True):
        files = ", ".join(library.file for library in missing)
        return f"Qt needs {files}. To install what is missing:\n  {install_command(missing)}"
    if sys.platform == "linux" and _platform() == "xcb" and not _x_server_answers():
        name = os.environ["DISPLAY"]
        return f"The display {name} does not answer. Check DISPLAY, or use the `run` command."
    return None
