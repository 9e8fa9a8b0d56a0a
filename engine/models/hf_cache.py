"""Finds models in Hugging Face's cache, and picks a model's files from a repository. It needs no network."""

import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants

from engine.models.sources import SPLIT_PART, Repository


def root() -> Path:
    return Path(constants.HF_HUB_CACHE).absolute()


def folder_of(source: Repository) -> Path:
    return root() / f"models--{source.id.replace('/', '--')}"


def snapshots(source: Repository) -> list[Path]:
    """Returns the repository's snapshot folders, the newest first."""
    return sorted((folder_of(source) / "snapshots").glob("*"), key=lambda folder: -folder.stat().st_mtime)


def repository_of(folder: Path) -> Repository:
    return Repository(folder.name.removeprefix("models--").replace("--", "/"), None)


def models_among(files: Iterable[str]) -> list[str]:
    return sorted(name for name in files if name.lower().endswith(".gguf") and "mmproj" not in name.lower())


def gguf_parts(source: Repository, files: Iterable[str]) -> list[str]:
    """Returns the files of the requested quantization. The default is Q8_0, Q4_K_M or the only model."""
    models: dict[str, list[str]] = {}
    for name in models_among(files):
        models.setdefault(SPLIT_PART.sub("", name), []).append(name)
    for quantization in [source.quantization] if source.quantization else ["Q8_0", "Q4_K_M"]:
        for name, parts in models.items():
            if re.search(rf"(^|[-._/]){quantization}[-./]", name, re.IGNORECASE):
                return parts
    return next(iter(models.values())) if len(models) == 1 and not source.quantization else []


def files_in(snapshot: Path) -> list[str]:
    return sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())


def downloaded_weights(source: Repository) -> Path | None:
    return next((folder for folder in snapshots(source) if any(folder.glob("*.safetensors"))), None)


def downloaded_gguf(source: Repository) -> Path | None:
    """Returns a whole model that an earlier download left, so that it loads without a network."""
    for snapshot in snapshots(source):
        parts = gguf_parts(source, files_in(snapshot))
        split = SPLIT_PART.search(parts[0]) if parts else None
        if len(parts) == (int(split[2]) if split else 1):
            return snapshot / parts[0]
    return None
