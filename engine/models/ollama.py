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
ADVICE = "Use a GGUF file of this model from Hugging Face."

_REGISTRY = "registry.ollama.ai/"
_NO_TEMPLATE = "{{ .Prompt }}"  # Ollama gives this to a model that cannot chat.


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str
    size: int = 0


class _Manifest(msgspec.Struct):
    layers: list[_Layer]


class ChatLayers(NamedTuple):
    """What a model's Modelfile says of chats."""

    template: str = ""  # It is in Go's template language.
    system: str = ""


class OllamaModel(NamedTuple):
    name: str  # as `ollama list` shows it
    blob: Path
    size: int
    problem: str | None
    blobs: dict[str, Path]  # by the kind of layer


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
    blobs = {
        kind: store / "blobs" / first.digest.replace(":", "-")
        for kind, (first, *_) in layers.items()
        if re.fullmatch(r"sha256[:-][0-9a-f]{64}", first.digest)
    }
    if (kind := "model" if "model" in layers else "tensor") not in blobs:
        return None
    weights, blob = layers[kind], blobs[kind]
    problem = None
    if kind != "model" or len(weights) > 1:
        problem = f"{ONLY_OLLAMA}: its weights are spread over several blobs"
    elif "adapter" in layers:
        problem = f"{ONLY_OLLAMA}: it is a base model and an adapter"
    elif not blob.is_file():
        problem = f"incomplete: its weights are gone, and `ollama pull {name}` fetches them"
    return OllamaModel(name, blob, sum(layer.size for layer in weights), problem, blobs)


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


def is_named(text: str) -> bool:
    """Returns whether the text by which a user names a model is one of Ollama's names."""
    return text.startswith(PREFIX) and not Path(text).exists()


def chat_layers(text: str) -> ChatLayers:
    """Returns empty layers for a model that is not Ollama's."""
    if not is_named(text):
        return ChatLayers()
    model = find(text.removeprefix(PREFIX))
    try:
        template, system = (
            model.blobs[kind].read_bytes().decode() if kind in model.blobs else ""
            for kind in ChatLayers._fields
        )
    except (OSError, ValueError) as error:
        raise EngineError(f"{text} is incomplete ({error}). `ollama pull {model.name}` mends it.") from None
    return ChatLayers("" if template.strip() == _NO_TEMPLATE else template, system)
