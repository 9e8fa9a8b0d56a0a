"""Keeps the names and versions that each user has given to uploaded programs."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import msgspec
from blake3 import blake3
from filelock import FileLock
from msgspec import Struct

from engine.protocol.home import replacing
from workbench.server.auth import is_guest
from workbench.server.limits import MALFORMED, Refused
from workbench.server.users import Identity

FORMAT = 1
MAX_MANIFEST = 64 << 10
_LATEST = "latest"
_NAME = re.compile(r"(?:(\w[\w.-]{0,63})/)?(\w[\w.-]{0,63})", re.ASCII)
_VERSION = re.compile(r"\d+(\.\d+)*(-[\w.-]+)?(\+[\w.-]+)?", re.ASCII)


class Release(NamedTuple):
    """One version of a named program."""

    name: str  # It includes the namespace.
    version: str

    @classmethod
    def parse(cls, text: str) -> "Release":
        """Reads `[namespace/]name[@version]`."""
        name, at, version = text.partition("@")
        return cls(_full_name(name), _checked(version) if at and version != _LATEST else _LATEST)

    @classmethod
    def of_manifest(cls, text: str) -> "Release":
        if len(text.encode()) > MAX_MANIFEST:
            raise Refused(f"A manifest has at most {MAX_MANIFEST >> 10} KiB.")
        try:
            package = msgspec.convert(tomllib.loads(text), _Manifest).package
        except MALFORMED as error:
            raise Refused(
                f"The manifest must be TOML, with a name and a version under [package]: {str(error)[:200]}"
            ) from None
        return cls(_full_name(package.name), _checked(package.version))


class Hashes(Struct):
    program: str
    manifest: str


class _Package(Struct):
    name: str
    version: str


class _Manifest(Struct):
    package: _Package


class _Format(Struct):
    version: int


class _File(_Format):
    owner: str
    names: dict[str, dict[str, Hashes]]  # Each name has its versions.


class Names:
    """One user's names. Their file is read each time, because several servers may share the folder."""

    def __init__(self, folder: Path, who: Identity) -> None:
        # A client without a login has a new account on each connection, so its names go by its label.
        # The prefix keeps it from the names of a listed user, and from those of the machine's owner.
        self._owner = f"label:{who.name}" if is_guest(who.account) else who.account
        self._path = folder / f"{blake3(self._owner.encode()).hexdigest(16)}.json"

    def find(self, release: Release) -> Hashes:
        if not (versions := self._read().get(release.name)):
            raise Missing(
                f"You have uploaded no program named {release.name}, and this server has no registry."
            )
        known = sorted(versions, key=_precedence)
        if found := versions.get(known[-1] if release.version == _LATEST else release.version):
            return found
        raise Missing(f"{release.name} has no version {release.version}. It has {', '.join(known[-20:])}.")

    def give(self, release: Release, hashes: Hashes, most: int) -> None:
        """Replaces what that version stood for."""
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(self._path.parent / "lock"):
            names = self._read()
            names.setdefault(release.name, {})[release.version] = hashes
            if sum(map(len, names.values())) > most:
                raise Refused(f"One user can name {most:,} versions of programs.")
            with replacing(self._path) as draft:
                draft.write_bytes(msgspec.json.encode(_File(FORMAT, self._owner, names)))

    def _read(self) -> dict[str, dict[str, Hashes]]:
        try:
            data = self._path.read_bytes()
            if (found := msgspec.json.decode(data, type=_Format).version) != FORMAT:
                raise Refused(
                    f"The names of your programs are in format {found}, which needs a later release."
                )
            return msgspec.json.decode(data, type=_File).names
        except FileNotFoundError:
            return {}
        except (OSError, *MALFORMED):
            raise Refused(f"The server cannot read {self._path.name}, which names your programs.") from None


class Missing(Refused):
    """The text is no name, or the user has no such program."""


def _full_name(text: str) -> str:
    if not (match := _NAME.fullmatch(text)):
        raise Missing(
            f"{text[:80]!r} is not a program's name. Write namespace/name, each with up to 64 letters, digits and ._-"
        )
    return f"{match[1] or 'std'}/{match[2]}"


def _checked(version: str) -> str:
    if len(version) > 64 or not _VERSION.fullmatch(version):
        raise Missing(f"{version[:80]!r} is not a version such as 1.2.0 or 1.2.0-rc.1.")
    return version


def _precedence(version: str) -> tuple[object, ...]:
    """Orders versions as Semantic Versioning does: 1.0.0-rc.2, 1.0.0-rc.10, 1.0.0, 1.9.0, 1.10.0."""
    numbers, _, prerelease = version.partition("+")[0].partition("-")

    def parts(text: str) -> list[tuple[bool, int | str]]:
        return [(False, int(part)) if part.isdigit() else (True, part) for part in text.split(".")]

    return parts(numbers), not prerelease, parts(prerelease), version
