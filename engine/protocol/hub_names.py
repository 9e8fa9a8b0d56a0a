"""Reads the name of a model on Hugging Face from what people type or paste."""

import os
import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qs, quote, unquote, urlsplit

from engine.protocol.errors import EngineError

QUANTIZATION = r"\w[\w.+-]*"

_ID = r"\w[\w.-]*/\w[\w.-]*"
_NAME = re.compile(rf"({_ID})(?:@([\w.%+-]+))?(?::(.+))?", re.ASCII)
_HOSTS = ("huggingface.co", "hf.co")
_ADDRESS = re.compile(r"(https?|hf)://|(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_OTHER_PAGES = ("datasets", "spaces", "collections", "papers", "docs", "blog", "buckets")
# These come after a repository's name in the address of a file or a folder. A revision may have slashes.
_ROUTE = re.compile(r"(blob|resolve|raw|tree)/(refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+)/?(.*)")


@dataclass(frozen=True)
class HubName:
    id: str  # owner/repo
    quantization: str | None = None  # in capitals
    path: str | None = None  # of a GGUF file, or of a folder, which ends with a slash
    revision: str | None = None  # None is the main branch.

    @property
    def base(self) -> str:
        """The repository and its revision."""
        return self.id + (f"@{quote(self.revision, safe='')}" if self.revision else "")

    @property
    def names_file(self) -> bool:
        return bool(self.path and not self.path.endswith("/"))

    def __str__(self) -> str:
        """Returns the usual spelling, which `parse` reads back."""
        host = "hf.co/" * self.id.lower().endswith(".gguf")  # Otherwise it would read as a file's path.
        return host + ":".join(filter(None, [self.base, self.path or self.quantization]))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Returns None for a text that is no such name. Raises EngineError for the address of anything else."""
        text = text.strip()
        address = is_address(text)
        match = _NAME.fullmatch(_name_at(text) if address else text)
        if match and (address or not match[1].lower().endswith(".gguf")):
            revision, tag = match[2] and unquote(match[2]), match[3] or ""
            revision = None if revision == "main" else revision
            if ".." not in f"{revision}/{tag}".split("/") and not f"{revision}".startswith("/"):
                if ".gguf" in tag.lower() or tag.endswith("/"):
                    return cls(match[1], None, tag, revision)
                if not tag or re.fullmatch(QUANTIZATION, tag, re.ASCII):
                    return cls(match[1], tag.upper() or None, None, revision)
        if address:
            raise EngineError(f"{text} is not the address of a model, such as https://hf.co/owner/repo.")
        return None


def is_address(text: str) -> bool:
    return bool(_ADDRESS.match(text.strip()))


def spelled_name(text: str) -> str | None:
    """Returns the usual spelling, or None if the text cannot name a model on Hugging Face."""
    try:
        return str(name) if (name := HubName.parse(text)) else None
    except EngineError:
        return None


def usual_name(text: str) -> str:
    """Returns the usual spelling of a model's address. Any other text may be a path, and stays as it is."""
    return (is_address(text) and spelled_name(text)) or text


def _name_at(address: str) -> str:
    """Returns the address as owner/repo[@REVISION][:TAG], or "" if it leads to no model."""
    try:
        url = urlsplit(address if "://" in address else f"https://{address}")
        mirror = urlsplit(os.environ.get("HF_ENDPOINT", ""))
    except ValueError:
        return ""
    if url.scheme == "hf":
        path = (url.netloc + url.path).removeprefix("models/")
    elif url.netloc.lower().removeprefix("www.") in _HOSTS:
        path = url.path
    elif url.netloc == mirror.netloc:
        path = url.path.removeprefix(mirror.path)
    else:
        raise EngineError(f"{address} is not on Hugging Face. Download the model, and give its path.")
    owner, _, path = path.strip("/").partition("/")
    repository, _, rest = path.partition("/")
    if owner in _OTHER_PAGES:
        return ""
    if ":" in repository:
        return f"{owner}/{unquote(path)}"
    if route := _ROUTE.fullmatch(rest):
        repository, rest = f"{repository}@{quote(unquote(route[2]), safe='')}", route[3]
    place = parse_qs(url.query).get("show_file_info", [unquote(rest)])[0]
    if (
        ".gguf" not in place.lower()
    ):  # Any other file stands for its folder, and any other page for the whole.
        folder = place if route and route[1] == "tree" else place.rpartition("/")[0]
        place = f"{folder}/" if route and folder else ""
    return f"{owner}/{repository}" + (place and f":{place}")
