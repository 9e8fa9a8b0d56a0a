"""Names what is wrong with a model file before llama.cpp tries it."""

from pathlib import Path

from engine.models.sources import SPLIT_PART
from engine.protocol.errors import EngineError

LFS_POINTER = b"version https://git-lfs"


def checked_gguf(path: Path) -> Path:
    """The file to open for `path`, which for a split model is its first part."""
    parts = [path]
    if match := SPLIT_PART.search(path.name):
        names = (SPLIT_PART.sub(f"-{n + 1:05}-of-{match[2]}", path.name) for n in range(int(match[2])))
        parts = [path.with_name(name) for name in names] or parts
    for part in parts:
        if not part.exists():
            raise EngineError(f"{part} is missing; it is one of this model's {len(parts)} parts.")
        with part.open("rb") as file:
            head = file.read(len(LFS_POINTER))
        if not head.startswith(b"GGUF"):
            raise EngineError(f"{part} {_what_else(part, head)}.")
    return parts[0]


def _what_else(path: Path, head: bytes) -> str:
    if head == LFS_POINTER:
        return "is a Git LFS pointer, not the model; run `git lfs pull` in its folder"
    if not head:
        return "is empty, not a GGUF model"
    if path.suffix.lower() == ".safetensors":
        return "is not a GGUF file; to convert it, give the folder that holds it"
    return "is not a GGUF file"
