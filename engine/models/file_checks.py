"""Checks a model file before it is loaded, and the disk space before one is written."""

import re
import shutil
from pathlib import Path

from engine.models import ollama
from engine.models.architectures import REFUSED
from engine.models.header import GgufHeader, read_header
from engine.models.sources import SPLIT_PART, lora_as_model
from engine.protocol.errors import EngineError
from engine.protocol.values import spelled_size

LFS_POINTER = b"version https://git-lfs"


def parts_of(path: Path) -> list[Path]:
    """Returns all the files of the model that `path` is, or is a part of."""
    if not (match := SPLIT_PART.search(path.name)):
        return [path]
    names = (SPLIT_PART.sub(f"-{n + 1:05}-of-{match[2]}", path.name) for n in range(int(match[2])))
    return [path.with_name(name) for name in names] or [path]


def free_space(folder: Path) -> int:
    """Returns the free bytes on the folder's disk. The folder need not exist yet."""
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def check_space(folder: Path, needed: int, purpose: str, variable: str) -> None:
    if needed > (free := free_space(folder)):
        raise EngineError(
            f"{purpose} needs {spelled_size(needed)}, but {folder} has {spelled_size(free)} free. "
            f"Make room, or move it to another disk with {variable}."
        )


def checked_gguf(path: Path) -> Path:
    """Checks the model's files, and returns the one to open. For a split model, that is its first part."""
    if pieces := pieces_to_join(path.name):
        raise EngineError(f"{path} {pieces}.")
    parts = parts_of(path)
    for part in parts:
        if not part.exists():
            raise EngineError(f"{part} is missing; it is one of this model's {len(parts)} parts.")
        with part.open("rb") as file:
            head = file.read(len(LFS_POINTER))
        if not head.startswith(b"GGUF"):
            raise EngineError(f"{part} {_what_else(part, head)}.")
    # The keys of a split model come after the vocabulary. They matter only if its name does not show it.
    if header := read_header(parts[0], whole=len(parts) == 1):
        _check_split(path, header, len(parts))
        check_kind(path, header)
    return parts[0]


def pieces_to_join(name: str) -> str | None:
    """Returns advice for a piece of a file that was cut at any byte, which is not how GGUF splits a model."""
    if re.search(r"\.gguf[.-](part\d+of\d+|split-[a-z])$", name, re.IGNORECASE):
        return (
            "is one piece of a GGUF file. Download all its pieces, join them with `cat`, and give that file"
        )
    return None


def _check_split(path: Path, header: GgufHeader, named: int) -> None:
    count = header.values.get("split.count")
    if isinstance(count, int) and count > named == 1:
        raise EngineError(
            f"{path} begins as one of a model's {count} parts, so it was renamed, or the parts were joined with "
            f"`cat`. Give the parts as they were, from NAME-00001-of-{count:05}.gguf on: they load without joining."
        )


def companion_in(header: GgufHeader) -> str | None:
    """Returns what a file is, if its header shows that it only goes with a model."""
    if header.architecture == "clip":
        return "a multimodal projector (mmproj)"
    if header.values.get("general.type") == "imatrix":
        return "an importance matrix"
    return "a draft head" if header.problem == REFUSED["eagle3"] else None


def check_kind(path: Path | str, header: GgufHeader) -> None:
    if header.values.get("general.type") == "adapter":
        raise lora_as_model(path)
    if kind := companion_in(header):
        raise EngineError(f"{path} is {kind}, not a language model.")
    if header.ollama_only:
        raise EngineError(f"{path} is {header.problem}. {ollama.ADVICE}")
    if header.problem:
        raise EngineError(f"{path} is {header.problem}.")


def _what_else(path: Path, head: bytes) -> str:
    if head == LFS_POINTER:
        return "is a Git LFS pointer, not the model; run `git lfs pull` in its folder"
    if not head:
        return "is empty, not a GGUF model"
    if path.suffix.lower() == ".safetensors":
        return "is not a GGUF file; to convert it, give the folder that holds it"
    return "is not a GGUF file"
