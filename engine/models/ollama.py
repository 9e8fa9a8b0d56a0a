"""Reads Ollama's store, in which manifests give names to blobs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine.models.search_folders import ollama_folders, usable_added_folders
from engine.protocol.errors import EngineError

PREFIX = "ollama:"
ONLY_OLLAMA = "in a layout that only Ollama can load"

_REGISTRY = "registry.ollama.ai/"


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str
    size: int = 0


class _Manifest(msgspec.Struct):
    layers: list[_Layer]


class OllamaModel(NamedTuple):
    name: str  # as `ollama list` shows it
    blob: Path
    size: int
    problem: str | None


def models_in(store: Path) -> Iterator[OllamaModel]:
    with suppress(OSError):
        for manifest in sorted((store / "manifests").glob("*/*/*/*")):
            with suppress(OSError, ValueError):
                if model := _read(store, manifest):
                    yield model


def _read(store: Path, manifest: Path) -> OllamaModel | None:
    name = f"{'/'.join(manifest.parts[-4:-1])}:{manifest.name}"
    name = name.removeprefix(f"{_REGISTRY}library/").removeprefix(_REGISTRY)
    layers: dict[str, list[_Layer]] = {}
    for layer in msgspec.json.decode(manifest.read_bytes(), type=_Manifest).layers:
        layers.setdefault(layer.media_type.removeprefix("application/vnd.ollama.image."), []).append(layer)
    weights = layers.get("model") or layers.get("tensor")
    if not weights or not re.fullmatch(r"sha256[:-][0-9a-f]{64}", weights[0].digest):
        return None
    blob = store / "blobs" / weights[0].digest.replace(":", "-")
    problem = None
    if "model" not in layers or len(weights) > 1:
        problem = f"{ONLY_OLLAMA}: its weights are spread over several blobs"
    elif "adapter" in layers:
        problem = f"{ONLY_OLLAMA}: it is a base model and an adapter"
    elif not blob.is_file():
        problem = f"incomplete: its weights are gone, and `ollama pull {name}` fetches them"
    return OllamaModel(name, blob, sum(layer.size for layer in weights), problem)


def find(name: str) -> OllamaModel:
    wanted = (name if ":" in name.rsplit("/", 1)[-1] else f"{name}:latest").lower()
    known = [model for store in (*ollama_folders(), *usable_added_folders()) for model in models_in(store)]
    for model in known:
        if model.name.lower() == wanted:
            if model.problem:
                raise EngineError(f"{PREFIX}{model.name} is {model.problem}.")
            return model
    others = ", ".join(model.name for model in known) or "none; OLLAMA_MODELS names its folder"
    raise EngineError(f"Model not found: Ollama has no {wanted}. It has {others}.")
