"""Parses the text by which a user names a model, and finds its GGUF file. It imports nothing heavy."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from engine.models import ollama
from engine.protocol.errors import EngineError
from engine.protocol.home import cache_dir
from engine.protocol.hub_names import QUANTIZATION, HubName

CONVERTIBLE = ("Q8_0", "F16", "F32")
SPLIT_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")

_QUANTIZED = re.compile(rf"(.+):({QUANTIZATION})", re.ASCII)


def converted_dir() -> Path:
    return cache_dir() / "models" / "v1"  # a new number makes everyone convert again


@dataclass(frozen=True)
class GgufFile:
    path: Path
    title: str | None = None  # where the file's name says nothing

    @property
    def name(self) -> str:
        return self.title or SPLIT_PART.sub("", self.path.name).rsplit(".", 1)[0]


@dataclass(frozen=True)
class Folder:
    path: Path
    quantization: str | None

    @property
    def name(self) -> str:
        in_hub_cache = self.path.parent.name == "snapshots"  # then it is named after a commit
        return self.path.parents[1].name.split("--")[-1] if in_hub_cache else self.path.name

    @property
    def converted(self) -> Path:
        """The name changes with the folder's files, so that edited weights are converted again."""
        files = sorted(file for file in self.path.iterdir() if file.is_file())
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        key = hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]
        return converted_dir() / "folders" / key / f"{self.name}-{self.quantization or 'Q8_0'}.gguf"


class Repository(HubName):
    @property
    def name(self) -> str:
        return self.id.split("/")[1]

    @property
    def converted(self) -> Path:
        return converted_dir() / "hub" / self.base / f"{self.name}-{self.quantization or 'Q8_0'}.gguf"


Source = GgufFile | Folder | Repository


def lora_as_model(name: object) -> EngineError:
    return EngineError(
        f"{name} is a LoRA adapter, not a model. Load the model that it was trained on, with this as a LoRA file."
    )


def parse_source(text: str) -> Source:
    if ollama.is_named(text):
        model = ollama.find(text.removeprefix(ollama.PREFIX))
        return GgufFile(model.blob, model.name.rsplit("/", 1)[-1].removesuffix(":latest").replace(":", "-"))
    base, quantization = text, None
    if not _exists(text) and (match := _QUANTIZED.fullmatch(text)):
        base, quantization = match[1], match[2].upper()
    if not _exists(base) and (repository := Repository.parse(text)):
        return repository
    path = Path(base).expanduser().absolute()
    if base and path.is_dir():
        if not (path / "config.json").exists():
            if (path / PEFT_FILES[0]).exists():
                raise lora_as_model(base)
            raise EngineError(f"{base} is not a Hugging Face model folder: it has no config.json.")
        return Folder(path, quantization)
    if path.is_file():
        if path.name in PEFT_FILES:
            raise lora_as_model(base)
        if quantization:
            raise EngineError(f"{base} is a file and cannot be quantized again; leave out :{quantization}.")
        return GgufFile(path)
    raise EngineError(
        f"Model not found: {text}. Give a GGUF file, a Hugging Face folder, owner/repo[:QUANT] or its URL."
    )


def _exists(text: str) -> bool:
    # Unlike `Path.exists`, this does not raise for a URL that is too long for a file's name.
    return os.path.exists(Path(text).expanduser())  # noqa: PTH110


def ready_file(source: Source) -> Path | None:
    """Returns the model's GGUF file, or None if that needs a download or a conversion first."""
    if isinstance(source, GgufFile):
        return source.path
    if isinstance(source, Repository) and source.path:
        return None
    converted = source.converted
    return converted if converted.exists() else None
