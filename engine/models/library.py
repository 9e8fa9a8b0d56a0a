"""Lists the models on this machine, wherever they are. It copies nothing, and reads only headers."""

import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from engine.models import hf_cache, ollama, search_folders
from engine.models.architectures import REFUSED
from engine.models.choice import downloaded_gguf
from engine.models.file_checks import companion_in, parts_of
from engine.models.gguf_names import models_among, quantization_of
from engine.models.header import read_header
from engine.models.sources import Folder, GgufFile, Repository, converted_dir
from engine.protocol.values import CONVERTED, ModelFolder, StoredModel

_HUGGING_FACE, _LM_STUDIO, _OLLAMA = "Hugging Face", "LM Studio", "Ollama"
_DEEPEST = 6  # levels of folders, should the user add a whole disk


def _tools_folders() -> list[tuple[str, Path]]:
    lm_studio = [(_LM_STUDIO, folder) for folder in search_folders.lm_studio_folders()]
    stores = [(_OLLAMA, folder) for folder in search_folders.ollama_folders()]
    return [(_HUGGING_FACE, hf_cache.root()), *lm_studio, *stores]


def model_folders() -> list[ModelFolder]:
    """Returns the folders of other tools that exist, and all the folders that the user added."""
    folders = [ModelFolder(str(path), place, _unreadable(path)) for place, path in _tools_folders()]
    added = [ModelFolder(str(path), None, _unreadable(path)) for path in search_folders.added_folders()]
    # Unlike `Path.is_dir`, `os.path.isdir` never raises.
    return [folder for folder in folders if os.path.isdir(folder.path)] + added  # noqa: PTH112


def _unreadable(folder: Path) -> str | None:
    try:
        os.scandir(folder).close()
    except OSError as error:
        return error.strerror
    return None


def stored_models() -> list[StoredModel]:
    converted = list(_converted_repositories())
    found = [*converted, *_in_hub_cache({model.source.rsplit(":", 1)[0] for model in converted})]
    seen: set[Path] = set()
    for place, folder in [
        *_tools_folders(),
        *((str(path), path) for path in search_folders.usable_added_folders()),
    ]:
        if place == _HUGGING_FACE:
            seen.add(Path(os.path.realpath(folder)))
            continue
        found += _in_ollama(folder, place)
        if place != _OLLAMA:
            found += _in_folder(folder, place, seen)
    found += _other_conversions(seen)
    unique: dict[str, StoredModel] = {}
    for model in found:
        with suppress(UnicodeEncodeError):  # such a name could not be sent back to load it
            unique.setdefault(model.source.encode().decode(), model)
    return list(unique.values())


def _converted_repositories() -> Iterator[StoredModel]:
    for file in sorted((converted_dir() / "hub").glob("*/*/*-*.gguf")):
        name = f"{file.parts[-2]}:{file.stem.rsplit('-', 1)[1]}"
        with suppress(OSError):
            yield StoredModel(f"{file.parts[-3]}/{name}", file.stat().st_size, name, CONVERTED)


def _other_conversions(listed: set[Path]) -> Iterator[StoredModel]:
    """Yields the conversions of folders that are unlisted or changed. Each is dated, as there can be many."""
    dated = []
    for file in set((converted_dir() / "folders").glob("*/*.gguf")) - listed:
        with suppress(OSError):
            dated.append((file.name, file.stat().st_mtime, file))
    counts = Counter[str]()
    for _, made, file in sorted(dated):
        for model in _gguf(file, "Converted folders"):
            name = f"{model.name}, {time.strftime('%Y-%m-%d %H:%M', time.localtime(made))}"
            counts[name] += 1
            yield replace(model, name=name if counts[name] == 1 else f"{name} #{counts[name]}")


def _in_hub_cache(converted: set[str]) -> Iterator[StoredModel]:
    for folder in sorted(hf_cache.root().glob("models--*--*")):
        with suppress(OSError):
            source = hf_cache.repository_of(folder)
            yield from _ggufs_of(source)
            if source.id not in converted and (weights := hf_cache.downloaded_weights(source)):
                # By its name, the repository would mean its GGUF file.
                text = str(weights) if downloaded_gguf(source) else str(source)
                yield from (replace(model, source=text) for model in _safetensors(weights, _HUGGING_FACE))
            main = hf_cache.snapshots_of_revision(source)
            for snapshot in hf_cache.snapshots(source):
                if snapshot not in main:
                    yield from _safetensors(snapshot, _HUGGING_FACE)


def _ggufs_of(source: Repository) -> Iterator[StoredModel]:
    newest: dict[tuple[str, str], Path] = {}
    main = hf_cache.snapshots_of_revision(source)
    for snapshot in hf_cache.snapshots(source):
        for name, *_ in models_among(hf_cache.files_in(snapshot)):
            newest.setdefault((name, "" if snapshot in main else snapshot.name), snapshot / name)
    meaning, revisions = cache(downloaded_gguf), [None, *hf_cache.revisions(source)]
    for (name, _), file in newest.items():
        word = quantization_of(name)
        # Settings are kept under the first name, which has no "UD-" unless it needs one.
        words = [word.removeprefix("UD-"), word] if word else []
        short = [Repository(source.id, each) for each in words]
        others = [Repository(source.id, None, path, each) for path in (name, None) for each in revisions]
        names = [each for each in dict.fromkeys(short + others) if meaning(each) == file]
        first = str(names.pop(0) if names and names[0] in short else file)
        for model in _gguf(file, _HUGGING_FACE):
            yield replace(model, source=first, aliases=tuple(map(str, names)))


def _in_ollama(store: Path, place: str) -> Iterator[StoredModel]:
    for model in ollama.models_in(store):
        entry = StoredModel(ollama.PREFIX + model.name, model.size, model.name, place, model.problem)
        if model.problem:
            yield entry
        else:
            yield from (replace(entry, problem=found.problem) for found in _gguf(model.blob, place))


def _in_folder(folder: Path, place: str, seen: set[Path], depth: int = 0) -> Iterator[StoredModel]:
    """`seen` gains the folders visited, and the conversions that their entries stand for."""
    with suppress(OSError, RuntimeError, ValueError):
        if (real := folder.resolve()) in seen or real.is_relative_to(converted_dir().resolve()):
            return
        seen.add(real)
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if any(entry.name == "config.json" for entry in entries):
            for model in _safetensors(folder, place):
                seen.add(converted := Folder(folder, None).converted)
                yield replace(model, unconverted=not converted.exists())
                for file in sorted(set(converted.parent.glob("*.gguf")) - {converted}):
                    seen.add(file)
                    suffix = ":" + file.stem.rsplit("-", 1)[-1]
                    yield StoredModel(model.source + suffix, file.stat().st_size, model.name + suffix, place)
        for entry in entries:
            with suppress(OSError):
                if entry.name.startswith("."):
                    continue
                if entry.is_dir() and depth < _DEEPEST:
                    yield from _in_folder(Path(entry), place, seen, depth + 1)
                elif entry.name.lower().endswith(".gguf") and entry.is_file():
                    yield from _gguf(Path(entry), place)


def _gguf(file: Path, place: str) -> Iterator[StoredModel]:
    """Yields the file's entry, unless the file is no model or is a later part of one."""
    parts = parts_of(file)
    header = read_header(file) if file == parts[0] else None
    if not header or not header.is_model or companion_in(header) or not (header.tensors or len(parts) > 1):
        return
    with suppress(OSError):
        sizes = [part.stat().st_size for part in parts if part.exists()]
        problem = header.problem
        if not problem and len(sizes) < len(parts):
            problem = f"incomplete: it has {len(sizes)} of its {len(parts)} parts"
        yield StoredModel(str(file), sum(sizes), GgufFile(file).name, place, problem)


def _safetensors(folder: Path, place: str) -> Iterator[StoredModel]:
    """Yields the folder's entry, if it holds a whole language model of a kind that we can convert."""
    from engine.models import saved_model  # It imports gguf, which would slow the start.

    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        weights = list(folder.glob("*.safetensors"))
        if (index := folder / "model.safetensors.index.json").exists():
            weights = [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
        generates = saved_model.generates_text(config) or not config.get("architectures")
        loads = generates and config.get("model_type") not in REFUSED
        if weights and loads and not saved_model.problem_of(saved_model.file_names(folder), config):
            size = sum(file.stat().st_size for file in weights)
            yield StoredModel(str(folder), size, Folder(folder, None).name, place, unconverted=True)
