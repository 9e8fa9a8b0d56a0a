"""Reads a GGUF file's header. It stops before the vocabulary, over which `gguf.GGUFReader` takes seconds."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from engine.models.architectures import HYBRIDS, REFUSED, SERVED
from engine.models.ollama import ONLY_OLLAMA
from engine.protocol.features import HYBRID_LACKS, Feature

MOST_LAYERS = 512  # llama.cpp's limit

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_TEXT, _BLOCK = 1 << 20, 1 << 14
_LENGTH = struct.Struct("<Q")
_KIND_OF_VOCABULARY = ("tokenizer.ggml.model", "tokenizer.ggml.pre")
_FEW_TENSORS = 128  # A draft head has fewer than this.
_OLLAMAS_ARCHITECTURES = (
    *("gptoss", "mllama", "qwen25vl", "deepseekocr", "glm4moelite"),
    *("olmo3", "glmocr", "nemotron_h_omni"),
)
# The number of a well-known vocabulary's merges tells it apart, and so tells its pre-tokenizer.
_SPLITTERS = {
    280_147: "llama-bpe",
    151_387: "qwen2",
    253_333: "command-r",
    64_784: "falcon",
    50_000: "gpt-2",
    31_757: "deepseek-coder",
    99_757: "deepseek-llm",
    50_009: "mpt",
    48_891: "refact",
    48_872: "starcoder",
}


class GgufHeader(NamedTuple):
    tensors: int
    values: dict[str, Any]  # A short array of numbers is a list. Any other array is its length, in a tuple.
    has_vision_tensors: bool
    is_draft_head: bool = False  # It has its model's architecture and settings, but none of its layers.

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture", ""))

    def setting(self, key: str) -> Any:
        """Returns the value of one of the architecture's keys, such as "block_count", or None."""
        return self.values.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> int:
        """Returns a positive whole setting, or 0. For a setting that differs by layer, it is the largest."""
        value = self.setting(key)
        values = value if isinstance(value, list) else [value]
        return max([0, *(each for each in values if isinstance(each, int))])

    def per_layer(self, key: str, layers: int) -> list[int]:
        """Returns a setting for each layer. A single value holds for all, and a missing one is 0."""
        if not isinstance(value := self.setting(key), list):
            return [self.number(key)] * layers
        return [max(each, 0) if isinstance(each, int) else 0 for each in [*value, *[0] * layers][:layers]]

    @property
    def is_model(self) -> bool:
        """Returns false for an adapter, a projector, a control vector or an importance matrix."""
        kind = self.values.get("general.type", "model")
        return kind == "model" and self.architecture not in ("", "clip", "controlvector")

    @property
    def ollama_only(self) -> str | None:
        """Returns why llama.cpp cannot load the file, if it is in one of Ollama's own layouts."""
        if self.architecture in _OLLAMAS_ARCHITECTURES:
            return f"its architecture is Ollama's own {self.architecture!r}"
        return "it holds the vision weights too" if self.has_vision_tensors else None

    @property
    def names_no_splitter(self) -> bool:
        """Returns whether a byte-level vocabulary lacks its pre-tokenizer.

        llama.cpp would then split text in a way that no model was trained with.
        """
        splitter = self.values.get("tokenizer.ggml.pre") or "default"
        return self.values.get("tokenizer.ggml.model") == "gpt2" and splitter == "default"

    @property
    def likely_splitter(self) -> str | None:
        merges = self.values.get("tokenizer.ggml.merges")
        return _SPLITTERS.get(merges[0]) if isinstance(merges, tuple) else None

    @property
    def problem(self) -> str | None:
        """Returns why the model cannot be loaded, in words that go on from "it is". Loading checks again."""
        name = self.architecture
        if not self.is_model:
            return "not a language model"
        if self.ollama_only:
            return f"{ONLY_OLLAMA}: {self.ollama_only}"
        if self.is_draft_head:
            return REFUSED["eagle3"]
        if name not in SERVED:
            return REFUSED.get(
                name, f"of the architecture {name!r}, which this release's llama.cpp does not know"
            )
        if self.setting("attention.causal") is False:
            return REFUSED["bert"]
        if self.names_no_splitter and not self.likely_splitter:
            return (
                "a file that does not name its pre-tokenizer, so its tokens would be wrong. "
                "Use a newer GGUF file of this model, or its safetensors"
            )
        return None

    @property
    def lacks(self) -> tuple[Feature, ...]:
        """Returns what the header shows that the model cannot do. Its graph may show more, once it is loaded."""
        return HYBRID_LACKS if self.architecture in HYBRIDS else ()


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._file.read(struct.calcsize(f"<{code}")))[0]

    def text(self) -> str:
        length = self.number("Q")
        if length > _LONGEST_TEXT:
            self._skip(length)
            return ""
        return self._file.read(length).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.number(_NUMBERS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            self._skip_texts(count)
        elif count <= MOST_LAYERS:
            return [self.number(_NUMBERS[kind]) for _ in range(count)]
        else:
            self._skip(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return (count,)

    def tensor_names(self, count: int) -> Iterator[str]:
        for _ in range(count):
            yield self.text()
            self._skip(8 * self.number("I") + 12)  # its shape, type and offset

    def _skip_texts(self, count: int) -> None:
        """Walks through blocks, because a vocabulary has too many texts for a read and a seek each."""
        block, at, length_at = b"", 0, _LENGTH.unpack_from
        for _ in range(count):
            if at + 8 > len(block):
                self._skip(at - len(block))
                block, at = self._file.read(_BLOCK), 0
            at += 8 + length_at(block, at)[0]
        self._skip(at - len(block))

    def _skip(self, length: int) -> None:
        if length > self._size:
            raise ValueError("past the end")
        self._file.seek(length, os.SEEK_CUR)


def read_header(path: Path, whole: bool = False) -> GgufHeader | None:
    """Returns None if the file is unreadable, damaged or no GGUF. `whole` also reads the tokenizer's keys."""
    try:
        with path.open("rb") as file:
            return parse_header(file, os.fstat(file.fileno()).st_size, whole)
    except OSError:
        return None


def parse_header(stream: BinaryIO, size: int, whole: bool = False) -> GgufHeader | None:
    """Reads from the start of a buffered, seekable stream of `size` bytes. Returns None if it is damaged or no GGUF.

    An OSError of the stream is passed on. Without `whole`, the first few kilobytes are usually enough.
    """
    try:
        return _read(_Reader(stream, size), whole) if stream.read(4) == b"GGUF" else None
    except (ValueError, KeyError, struct.error):
        return None


def _read(reader: _Reader, whole: bool) -> GgufHeader | None:
    if reader.number("I") not in (2, 3):
        return None
    tensors, keys = reader.number("Q"), reader.number("Q")
    values: dict[str, Any] = {}
    sees = drafts = False
    for _ in range(keys):
        if not (key := reader.text()):
            return None
        in_vocabulary = key.startswith("tokenizer.") and key not in _KIND_OF_VOCABULARY
        undecided = sees or drafts or GgufHeader(tensors, values, False).names_no_splitter
        if in_vocabulary and "general.architecture" in values and not (undecided or whole):
            break
        values[key] = reader.value()
        sees = sees or (key.endswith(".vision.block_count") and not key.startswith("clip."))
        drafts = drafts or (key.endswith(".nextn_predict_layers") and 0 < tensors < _FEW_TENSORS)
    names = list(reader.tensor_names(tensors)) if sees or drafts else []
    has_vision_tensors = sees and any(name.startswith("v.") for name in names)
    is_head = drafts and not values.get("split.count") and not any(n.startswith("blk.0.") for n in names)
    return GgufHeader(tensors, values, has_vision_tensors, is_head)
