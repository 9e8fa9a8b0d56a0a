"""Says where the modules that a program can import are, with the editor's unsaved text in them."""

import re
import shutil
import sys
import sysconfig
from functools import cache
from importlib import resources
from pathlib import Path

from engine.protocol.home import cache_dir

SDK = Path(str(resources.files("inferlets") / "sdk"))


def jedi_cache() -> Path:
    return cache_dir() / "jedi"


@cache
def sdk_exports() -> set[str]:
    """The SDK's `__all__`, from its text, since it cannot be imported here."""
    text = (SDK / "inferlet" / "__init__.py").read_text("utf-8")
    return set(re.findall(r'"(\w+)"', text.partition("\n__all__ = [")[2].partition("]")[0]))


def _import_root(file: Path) -> Path:
    """Returns the folder where imports start, which is above all the packages that hold `file`."""
    if file.parent == SDK.parent:  # The examples' folder is a package only on the host.
        return file.parent
    return next((each for each in file.parents if not (each / "__init__.py").is_file()), file.parent)


def _not_python(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not (name.endswith(".py") or name.isidentifier())]


class Modules:
    """Keeps an empty Python environment in `scratch`, whose packages are copies of the edited modules.

    That puts the user's modules after the standard library, as in the sandbox, and hides the host's packages.
    """

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.environment = scratch / "environment"
        library = "Lib" if sys.platform == "win32" else "lib/python3.14"
        self._copies = self.environment / library / "site-packages"
        self._roots: list[Path] = []
        self._originals: dict[str, Path] = {}  # The key is a file or folder at the top of `_copies`.

    @property
    def folders(self) -> tuple[Path, ...]:
        return self._copies, *self._roots

    def follow(self, path: str, unsaved: dict[str, str]) -> None:
        """Prepares for a question about the file at `path`, or about an untitled one if that is empty."""
        file = Path(path)
        # A file's own folder counts too, because a program may lie beside an `__init__.py`.
        self._roots = list(dict.fromkeys([file.parent, _import_root(file)])) if path else []
        shutil.rmtree(self._copies, ignore_errors=True)
        self._copies.mkdir(parents=True, exist_ok=True)
        (self._copies / "program.pth").write_text("\n".join(map(str, self._roots)), "utf-8")
        self._originals = {}
        for name, text in unsaved.items():
            for root in self._roots:
                if Path(name).is_relative_to(root):
                    self._copy(root, Path(name).relative_to(root), text)

    def original(self, file: Path) -> Path | None:
        """Returns the user's file that `file` is or stands for, or None if it is part of a library."""
        if file.is_relative_to(self._copies):
            inside = file.relative_to(self._copies)
            return self._originals[inside.parts[0]] / inside
        # The libraries themselves may lie under the program's folder, in a virtual environment.
        libraries = SDK, Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
        own = any(map(file.is_relative_to, self._roots)) and not any(map(file.is_relative_to, libraries))
        return file if own else None

    def _copy(self, root: Path, inside: Path, text: str) -> None:
        top = inside.parts[0]
        if not all(map(str.isidentifier, inside.with_suffix("").parts)):
            return
        if top not in self._originals and (root / top / "__init__.py").is_file():
            # The copy of a package hides the original, so it must be whole.
            shutil.copytree(root / top, self._copies / top, symlinks=True, ignore=_not_python)
        copy = self._copies / inside
        if self._originals.setdefault(top, root) == root and copy.parent.resolve().is_relative_to(
            self._copies.resolve()
        ):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)  # It may be a link to the user's file.
            copy.write_text(text, "utf-8")
