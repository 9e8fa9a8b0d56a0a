"""Checks all that pip cannot install, at once and before the long compile."""

from __future__ import annotations

import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from bootstrap.shell import output_of, say
from workbench import display

_OLDEST_MACOS = 14
_FILE_SYSTEM_KEY = r"SYSTEM\CurrentControlSet\Control\FileSystem"


def _mac_refusal() -> str | None:
    if platform.machine() != "arm64":
        if (output_of(["sysctl", "-n", "sysctl.proc_translated"]) or "").strip() == "1":
            return (
                "This Python is built for Intel and runs under Rosetta, and torch has no wheel for that. "
                "Install a Python for Apple silicon (arm64), and start with that."
            )
        return "Intel Macs are not supported: torch and cryptography have no wheels for them at our versions."
    version = platform.mac_ver()[0]
    if version and int(version.split(".")[0]) < _OLDEST_MACOS:
        return (
            f"macOS {_OLDEST_MACOS} or newer is needed, and this is {version}: "
            "torch and PySide6 have no wheels for it at our versions."
        )
    return None


def _has_long_paths() -> bool:
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _FILE_SYSTEM_KEY) as key:
            return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
        return False
    return True


def refusal(needs_compiler: bool) -> str | None:
    """Why installing cannot work on this system, whatever packages it gets."""
    if sys.platform == "darwin":
        return _mac_refusal()
    if needs_compiler and not _has_long_paths():
        return (
            "llama.cpp's source has paths of more than 260 characters, and Windows has long paths turned off. "
            "Run this as an administrator, and then start again from a new terminal:\n"
            f"  reg add HKLM\\{_FILE_SYSTEM_KEY} /v LongPathsEnabled /t REG_DWORD /d 1 /f"
        )
    return None


def _has_compiler() -> bool:
    if sys.platform == "win32":
        roots = [Path(os.environ.get(name, "")) for name in ("PROGRAMFILES", "PROGRAMFILES(X86)")]
        tools = "Microsoft Visual Studio/*/*/VC/Tools/MSVC"  # Visual Studio may be there without C++
        return bool(shutil.which("cl")) or any(any(root.glob(tools)) for root in roots)
    if sys.platform == "darwin":
        return output_of(["xcode-select", "-p"]) is not None
    chosen = os.environ.get("CXX", "").split()[:1]
    return any(map(shutil.which, chosen or ["c++", "g++", "clang++"]))


def _supply(libraries: list[display.SystemLibrary], folder: Path) -> None:
    """Unpack Debian's packages into `folder`, which needs no root."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        return
    packages = [library.apt for library in libraries]
    say(f"Fetching {len(packages)} of the system's libraries for Qt, into .venv.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if output_of(["apt-get", "download", *packages], name) is None:
            # The system's package lists are missing or stale, so use lists of our own.
            (scratch / "lists" / "partial").mkdir(parents=True)
            private = [
                "apt-get",
                "-o",
                f"Dir::State::Lists={scratch / 'lists'}",
                "-o",
                f"Dir::Cache={scratch}",
            ]
            output_of([*private, "update"])
            output_of([*private, "download", *packages], name)
        for package in scratch.glob("*.deb"):
            output_of(["dpkg-deb", "-x", package, scratch / "root"])
        folder.mkdir(parents=True, exist_ok=True)
        for library in libraries:
            for file in (scratch / "root").rglob(library.file):
                shutil.copyfile(file, draft := folder / f"{library.file}.partial")
                draft.replace(folder / library.file)


def supply_libraries(venv: Path, on_screen: bool) -> list[display.SystemLibrary]:
    """Fetches those of Qt's libraries that it can, and returns those that are still missing."""
    folder = venv / display.SUPPLIED_FOLDER
    if small := [library for library in display.missing_libraries(folder, on_screen) if library.small]:
        _supply(small, folder)
    return display.missing_libraries(folder, on_screen)


def problems(
    venv: Path, needs_venv: bool, needs_compiler: bool, needs_qt: bool, on_screen: bool
) -> list[str]:
    """A line for each problem, then the one command that installs what is missing."""
    found = []
    if needs_venv and (sys.version_info < (3, 11) or sys.version_info[:3] == (3, 14, 0)):
        found.append(f"Python 3.11 or newer is needed (but not 3.14.0); this is {platform.python_version()}.")
    no_venv = needs_venv and importlib.util.find_spec("ensurepip") is None
    no_compiler = needs_compiler and not _has_compiler()
    libraries = supply_libraries(venv, on_screen) if needs_qt else []
    if on_screen and (problem := display.no_display()):
        found.append(problem)
    if no_venv:
        found.append("This Python cannot make virtual environments: it lacks ensurepip.")
    if no_compiler:
        found.append("llama.cpp needs a C++ compiler, and none was found.")
    if libraries:
        found.append(f"Qt needs {', '.join(library.file for library in libraries)}.")
    if no_venv or no_compiler or libraries:
        elsewhere = {
            "darwin": "xcode-select --install",
            "win32": "winget install Microsoft.VisualStudio.2022.BuildTools --override "
            '"--passive --wait --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"',
        }
        command = elsewhere.get(sys.platform) or display.install_command(libraries, no_compiler, no_venv)
        found.append(f"To install what is missing:\n  {command}")
    return found
