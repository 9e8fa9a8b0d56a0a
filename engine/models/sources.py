"""What the user means by a model, and where its GGUF file is. Imports nothing heavy."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from engine.protocol.errors import EngineError
from engine.protocol.home import cache_dir
from engine.protocol.values import StoredModel

CONVERTIBLE = ("Q8_0", "F16", "F32")
SPLIT_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_QUANTIZATION = re.compile(r"(.+):(\w+)", re.ASCII)


def _converted_dir() -> Path:
    return cache_dir() / "models" / "v1"  # a new number makes everyone convert again


@dataclass(frozen=True)
class GgufFile:
    path: Path

    @property
    def name(self) -> str:
        return SPLIT_PART.sub("", self.path.name).rsplit(".", 1)[0]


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
        return _converted_dir() / "folders" / key / f"{self.name}-{self.quantization or 'Q8_0'}.gguf"


@dataclass(frozen=True)
class Repository:
    id: str
    quantization: str | None

    @property
    def name(self) -> str:
        return self.id.split("/")[1]

    @property
    def converted(self) -> Path:
        return _converted_dir() / "hub" / self.id / f"{self.name}-{self.quantization or 'Q8_0'}.gguf"


Source = GgufFile | Folder | Repository


def parse_source(text: str) -> Source:
    base, quantization = text, None
    if not Path(text).expanduser().exists() and (match := _QUANTIZATION.fullmatch(text)):
        base, quantization = match[1], match[2].upper()
    path = Path(base).expanduser().absolute()
    if base and path.is_dir():
        if not (path / "config.json").exists():
            raise EngineError(f"{base} is not a Hugging Face model folder: it has no config.json.")
        return Folder(path, quantization)
    if path.is_file():
        if quantization:
            raise EngineError(f"{base} is a file and cannot be quantized again; leave out :{quantization}.")
        return GgufFile(path)
    if _REPOSITORY.fullmatch(base) and not base.lower().endswith(".gguf"):
        return Repository(base, quantization)
    raise EngineError(
        f"Model not found: {text}. Give a GGUF file, a Hugging Face folder or owner/repo[:QUANT]."
    )


def ready_file(source: Source) -> Path | None:
    """The GGUF file, if it takes no download or conversion."""
    if isinstance(source, GgufFile):
        return source.path
    converted = source.converted
    return converted if converted.exists() else None


def stored_models() -> list[StoredModel]:
    return [
        StoredModel(f"{file.parts[-3]}/{file.parts[-2]}:{file.stem.rsplit('-', 1)[1]}", file.stat().st_size)
        for file in sorted((_converted_dir() / "hub").glob("*/*/*-*.gguf"))
    ]
