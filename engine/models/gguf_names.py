"""Tells from their names which of a repository's files are models, and which of those the user means."""

import re
from collections.abc import Iterable

from engine.models.sources import SPLIT_PART, Repository

DEFAULT_QUANTIZATIONS = ("Q8_0", "Q4_K_M")

_QUANTIZATION = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|[A-Z]+FP4)\w*)(?=[-./])", re.IGNORECASE
)
# Inside a name, "MTP" marks a whole model that includes its draft head.
_DRAFT_HEAD = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark)[-_.][^/]*$", re.IGNORECASE)


def quantization_of(name: str) -> str | None:
    """Returns the last quantization in a file's path, in capitals."""
    return next((word.upper() for word in reversed(_QUANTIZATION.findall(name))), None)


def companion(name: str) -> str | None:
    """Returns what a file is, if its name shows that it only goes with a model."""
    file = name.rsplit("/", 1)[-1].lower()
    if "mmproj" in name.lower():
        return "a multimodal projector (mmproj)"
    # With a quantization, the word only says how a model was made.
    if file.startswith("imatrix") or ("imatrix" in file and not quantization_of(name)):
        return "an importance matrix"
    return "a draft head" if _DRAFT_HEAD.search(name) else None


def models_among(files: Iterable[str]) -> list[list[str]]:
    """Returns the parts of each model. Most models have only one."""
    models: dict[str, list[str]] = {}
    for name in sorted(files):
        if name.lower().endswith(".gguf") and not companion(name):
            models.setdefault(SPLIT_PART.sub(r"-of-\2", name), []).append(name)
    return list(models.values())


def is_whole(parts: list[str]) -> bool:
    split = SPLIT_PART.search(parts[0])
    return len(parts) == (int(split[2]) if split else 1)


def candidates(source: Repository, files: Iterable[str]) -> list[list[str]]:
    """Returns the models that `source` may mean, the best first."""
    models = models_among(files)
    if source.path and source.names_file:
        wanted = SPLIT_PART.sub("", source.path)
        named = [parts for parts in models if SPLIT_PART.sub("", parts[0]).lower() == wanted.lower()]
        return [parts for parts in named if source.path in parts] or named
    models = [parts for parts in models if parts[0].startswith(source.path or "")]
    if source.quantization:
        return _with_word(source.quantization, models)
    usual = [parts for word in DEFAULT_QUANTIZATIONS for parts in _with_word(word, models)]
    return usual or (models if len(models) == 1 else [])


def _with_word(word: str, models: list[list[str]]) -> list[list[str]]:
    """A model whose own quantization is the word comes first, so `Q4_K_M` prefers that to `UD-Q4_K_M`."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(word)}[-./]", re.IGNORECASE)
    found = [parts for parts in models if pattern.search(parts[0])]
    return sorted(found, key=lambda parts: (quantization_of(parts[0]) != word, "mtp" in parts[0].lower()))


def short_name(parts: list[str], models: list[list[str]]) -> str:
    """Returns what names one of `models` after a colon: its quantization if that is enough, or its file."""
    word = quantization_of(parts[0])
    return word if word and [quantization_of(each[0]) for each in models].count(word) == 1 else parts[0]
