"""Records which files in Hugging Face's cache we put there, so that we never delete another tool's."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock

from engine.models import hf_cache
from engine.models.sources import Repository
from engine.protocol.home import data_dir, replacing

FORMAT_VERSION = 1


class Receipt(msgspec.Struct):
    """The record of one download. Each has its own file, so a damaged one affects only that download."""

    version: int
    name: str  # in the repository
    etag: str
    file: str  # where its bytes are, or will be
    modified: int | None = None  # in nanoseconds, once it is whole

    @property
    def partial(self) -> Path:
        return Path(f"{self.file}.resume")

    @property
    def holds(self) -> bool:
        """False once the file has gone, or another tool has fetched it anew."""
        try:
            return Path(self.file).lstat().st_mtime_ns == self.modified
        except OSError:
            return False


def _folder(source: Repository) -> Path:
    return data_dir() / "downloads" / hf_cache.folder_of(source).name


def _path(source: Repository, receipt: Receipt) -> Path:
    return _folder(source) / f"{hashlib.sha256(receipt.file.encode()).hexdigest()[:16]}.json"


def lock(source: Repository, etag: str) -> BaseFileLock:
    """Returns the lock that huggingface_hub also takes for this file."""
    folder = hf_cache.root() / ".locks" / hf_cache.folder_of(source).name
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / f"{etag}.lock")


def keep(source: Repository, receipt: Receipt) -> None:
    _folder(source).mkdir(parents=True, exist_ok=True)
    with replacing(_path(source, receipt)) as draft:
        draft.write_bytes(msgspec.json.encode(receipt))


def discard(source: Repository, receipt: Receipt) -> None:
    _path(source, receipt).unlink(missing_ok=True)
    with suppress(OSError):
        _folder(source).rmdir()


def kept(source: Repository) -> Iterator[Receipt]:
    for path in sorted(_folder(source).glob("*.json")):
        with suppress(OSError, ValueError):
            receipt = msgspec.json.decode(path.read_bytes(), type=Receipt)
            inside = Path(receipt.file).is_relative_to(hf_cache.folder_of(source))
            if receipt.version == FORMAT_VERSION and inside:
                yield receipt
