"""Asks Hugging Face for repositories, their files and the start of a file, and explains each failure."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from engine.jobs import Report
from engine.models import hf_cache
from engine.models.header import GgufHeader, parse_header
from engine.models.sources import Repository
from engine.protocol.errors import EngineError

AT_ONCE = 8  # So many requests are under way at a time.

_FIRST_BYTES = 1 << 16
_LONGEST_HEADER = 1 << 26
_FIELDS = ["downloads", "gated", "pipeline_tag", "tags"]


@contextmanager
def explained(source: Repository | None) -> Iterator[None]:
    """`source` is None for a search."""
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # The errors of a lost network depend on the hub's HTTP library.
        raise EngineError(_explanation(source, error) if source else _failure("a search", error)) from None


def _explanation(source: Repository, error: Exception) -> str:
    match error:
        case errors.GatedRepoError():
            page = f"{constants.ENDPOINT}/{source.id}"
            if hf.get_token():
                return f"{source.id} is gated, and your token has no access to it. Ask for access at {page}."
            return f"{source.id} is gated. Accept its terms at {page} and set HF_TOKEN."
        case errors.RepositoryNotFoundError():
            missing = f"{source.id} is neither a local path nor a repository on Hugging Face."
            if hf.get_token():
                return f"Model not found: {missing} If it is private, your token has no access."
            return f"Model not found: {missing} A private one needs HF_TOKEN."
        case errors.RevisionNotFoundError():
            return f"{source.id} has no branch, tag or commit {source.revision!r}."
        case errors.OfflineModeIsEnabled():
            return f"{source.id} has not been downloaded, and HF_HUB_OFFLINE forbids it."
        case errors.HFValidationError():
            return f"Model not found: {source.id} is neither a local path nor a valid name of a repository."
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return f"Cannot store {source.id} in {error.filename or hf_cache.root()}: {error.strerror}."
    return _failure(source.id, error)


def _failure(subject: str, error: Exception) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"HF_HUB_OFFLINE forbids {subject} on Hugging Face."
    if not isinstance(error, errors.HfHubHTTPError):
        return f"Could not reach Hugging Face for {subject} ({error}). Check the network and try again."
    status = error.response.status_code
    if status == 429 or status >= 500:
        return f"Hugging Face cannot serve {subject} just now (HTTP {status}). Try again later."
    if status == 402:
        return f"Hugging Face refused {subject}: the account has used up its download allowance."
    advice = "Check HF_TOKEN." if status in (401, 403) else "Check the name."
    return f"Hugging Face refused {subject} (HTTP {status}). {advice}"


def url_of(source: Repository, name: str) -> str:
    return hf.hf_hub_url(source.id, name, revision=source.revision)


def search(words: str, limit: int) -> list[hf.ModelInfo]:
    """Returns the repositories whose names have the words, the most downloaded first."""
    # `HfApi.list_models` has no timeout, and goes on trying for half a minute without a network.
    with explained(None):
        response = hf.get_session().get(
            f"{constants.ENDPOINT}/api/models",
            params={"search": words, "sort": "downloads", "limit": limit, "expand": _FIELDS},
            headers=build_hf_headers(),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        hf_raise_for_status(response)
        return [hf.ModelInfo(**found) for found in response.json()]  # type: ignore[no-untyped-call]


def describe(source: Repository) -> hf.ModelInfo:
    with explained(source):
        return hf.HfApi().model_info(
            source.id, revision=source.revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )


def sizes_in(source: Repository, info: hf.ModelInfo) -> dict[str, int]:
    """Returns each file's size by its name. It leaves out a name that could not be printed."""

    def size_of(name: str) -> int:
        if (size := listed[name]) is None and name.lower().endswith((".gguf", ".safetensors")):
            size = hf.get_hf_file_metadata(
                url_of(source, name), retry_on_errors=False
            ).size  # Mirrors list none.
        return size or 0

    listed = {file.rfilename: file.size for file in info.siblings or () if file.rfilename.isprintable()}
    with explained(source), ThreadPoolExecutor(AT_ONCE) as pool:
        return dict(zip(sorted(listed), pool.map(size_of, sorted(listed)), strict=True))


def list_files(source: Repository, report: Report) -> dict[str, int]:
    report(f"Looking up {source.id}")
    return sizes_in(source, describe(source))


def read_bytes(source: Repository, name: str, start: int, end: int) -> bytes:
    """Returns a file's bytes from `start` up to `end`, or as many as it has."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    url, timeout, data = url_of(source, name), constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
    with (
        explained(source),
        hf.get_session().stream("GET", url, headers=headers, timeout=timeout) as response,
    ):
        if response.status_code == 416:  # The range starts after the file's end.
            return b""
        hf_raise_for_status(response)
        first = start if response.status_code == 206 else 0  # A mirror may send the whole file.
        for chunk in response.iter_bytes():
            data += chunk
            if first + len(data) >= end:
                break
    return bytes(data[start - first : end - first])


class _RemoteFile(io.BytesIO):
    """Fetches more of a file whenever a read goes beyond what it has."""

    def __init__(self, source: Repository, name: str, size: int) -> None:
        super().__init__()
        self._source, self._name, self._end, self._asked = source, name, min(size, _LONGEST_HEADER), 0

    def read(self, size: Any = -1) -> bytes:
        place = self.tell()
        if self._asked < min(place + size, self._end):
            start, self._asked = self._asked, min(max(4 * (place + size), _FIRST_BYTES), self._end)
            self.seek(start)
            self.write(read_bytes(self._source, self._name, start, self._asked))
            self.seek(place)
        return super().read(size)


def read_header(source: Repository, name: str, size: int) -> GgufHeader | None:
    """Returns a file's header, up to its vocabulary. Returns None if the file is damaged or no GGUF."""
    return parse_header(_RemoteFile(source, name, size), size)
