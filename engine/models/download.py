"""Downloads from Hugging Face, into its usual cache.

huggingface_hub restarts an interrupted file from its first byte. So we fetch the bytes into a file that
survives an interruption, and leave the cache's links and references to the library.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from engine.jobs import Report
from engine.models import hf_cache, receipts
from engine.models.file_checks import check_space
from engine.models.gguf_names import quantization_of
from engine.models.hub_api import explained, url_of
from engine.models.receipts import Receipt
from engine.models.sources import Repository
from engine.protocol.errors import EngineError


class _Missing(NamedTuple):
    receipt: Receipt
    size: int
    link: Path

    @property
    def fetched(self) -> int:
        partial = self.receipt.partial
        return partial.stat().st_size if partial.exists() else 0


def download(source: Repository, names: list[str], report: Report) -> Path:
    """Fetches the named files, and returns the folder that holds them."""
    folder = Path()
    with explained(source):
        missing = {name: file for name in names if (file := _look_up(source, name))}
        needed = sum(file.size - file.fetched for file in missing.values())
        check_space(hf_cache.root(), needed, f"Downloading {source.id}", "HF_HOME")
        for number, name in enumerate(names, 1):
            count = f" ({number} of {len(names)})" if len(names) > 1 else ""
            title = ":".join(filter(None, [source.name, quantization_of(name)]))
            bar = _bar(f"Downloading {title}{count}", report)
            # Only Xet, the hub's own transfer protocol, serves the very largest files, and it cannot resume.
            if name in missing and 0 < missing[name].size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                _fetch(source, missing[name], bar)
            path = hf.hf_hub_download(source.id, name, revision=source.revision, tqdm_class=bar)
            folder = Path(path).parents[name.count("/")]
    return folder


def _look_up(source: Repository, name: str) -> _Missing | None:
    """Returns what to fetch. Returns None if the file is cached, or if the library must judge the answer."""
    found = hf.get_hf_file_metadata(url_of(source, name), retry_on_errors=False)
    etag, commit = found.etag or "", found.commit_hash or ""
    if not all(re.fullmatch(r"[\w-]+", key) for key in (etag, commit)) or found.size is None:
        return None
    folder = hf_cache.folder_of(source)
    blob, link = folder / "blobs" / etag, folder / "snapshots" / commit / name
    if blob.exists() or link.exists() or ".." in link.parts or not link.is_relative_to(folder):
        return None
    file = blob if are_symlinks_supported(hf_cache.root()) else link
    return _Missing(Receipt(receipts.FORMAT_VERSION, name, etag, str(file)), found.size, link)


def _fetch(source: Repository, missing: _Missing, bar: type[tqdm]) -> None:
    receipt, file = missing.receipt, Path(missing.receipt.file)
    with receipts.lock(source, receipt.etag):
        if file.exists():  # Another process fetched it first.
            return
        for folder in (file.parent, missing.link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        receipts.keep(source, receipt)
        if missing.fetched > missing.size:
            receipt.partial.unlink()
        receipt.partial.touch()
        with receipt.partial.open("rb+") as partial:
            http_get(
                url_of(source, receipt.name),
                partial,
                resume_size=partial.seek(0, 2),
                headers=build_hf_headers(),
                expected_size=missing.size,
                tqdm_class=bar,
            )
            partial.seek(0)
            os.fsync(partial.fileno())
            is_hash = len(receipt.etag) == 64  # Only a large file's ETag is its SHA-256.
            damaged = is_hash and hashlib.file_digest(partial, "sha256").hexdigest() != receipt.etag
        if damaged:
            receipt.partial.unlink()
            raise EngineError(f"{receipt.name} of {source.id} arrived damaged, and was deleted. Try again.")
        receipt.modified = receipt.partial.stat().st_mtime_ns
        receipts.keep(source, receipt)
        receipt.partial.replace(file)


def _bar(label: str, report: Report) -> type[tqdm]:
    furthest = 0  # Xet keeps two bars for a file, for bytes received and bytes written. We show the further.

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]
            self._size = int(self.total) if self.total else None

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            furthest = max(furthest, int(self.n))
            report(label, min(furthest, self._size or furthest), self._size, in_bytes=True)

    return Bar
