"""Deletes a model's conversions and downloads, and nothing that another tool or the user put there."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import Timeout

from engine.models import hf_cache, ollama, receipts
from engine.models.file_checks import parts_of
from engine.models.gguf_names import candidates
from engine.models.sources import Folder, Repository, converted_dir, parse_source
from engine.protocol.errors import EngineError
from engine.protocol.home import in_use
from engine.protocol.values import Removal


def remove(text: str) -> Removal:
    if text.startswith(ollama.PREFIX):
        raise EngineError(f"{text} is Ollama's; `ollama rm {text.removeprefix(ollama.PREFIX)}` deletes it.")
    try:
        source = parse_source(text)
        if isinstance(source, Repository):
            removal = _repository(source)
        elif isinstance(source, Folder):
            removal = Removal(_delete(_conversions(source)), str(source.path))
        else:
            removal = _file(source.path)
    except Timeout:
        raise EngineError(f"{text} is being downloaded. Stop that first.") from None
    except (OSError, RuntimeError, ValueError) as error:
        mapped = isinstance(error, OSError) and in_use(error)
        raise EngineError(f"Cannot remove {text}: {'unload it first.' if mapped else error}") from None
    if removal.freed is not None:
        return removal
    if removal.left:
        raise EngineError(f"Pie Workbench did not store {removal.left}, so it does not delete it.")
    raise EngineError(f"{text} is not stored. `pie-workbench models list` shows what is.")


def _conversions(source: Folder | Repository) -> list[Path]:
    """Returns the model's converted files, and the drafts that a killed conversion has left."""
    wanted = source.converted
    files = [file for file in wanted.parent.glob("*") if file.suffix in (".gguf", ".partial")]
    return [file for file in files if not source.quantization or file.stem == wanted.stem]


def _delete(files: list[Path]) -> int | None:
    """Returns the bytes freed, or None if there was nothing to delete."""
    freed = sum(file.lstat().st_size for file in files if not file.is_symlink())
    for file in files:
        file.unlink()
    return freed if files else None


def _file(path: Path) -> Removal:
    if path.resolve().is_relative_to(converted_dir().resolve()) and not path.is_symlink():
        return Removal(_delete([path]), None)
    if path.is_relative_to(hf_cache.root()):
        folder, *rest = path.relative_to(hf_cache.root()).parts
        names = {"/".join([*rest[2:-1], part.name]) for part in parts_of(path)}
        source = Repository(hf_cache.repository_of(Path(folder)).id, path="/".join(rest[2:]))
        if not any(map(path.is_relative_to, _covered(source))):
            source = Repository(source.id, revision="".join(rest[1:2]))
        if (freed := _delete_downloads(source, names)) is not None:
            return Removal(freed, None)
    return Removal(None, str(path))


def _repository(source: Repository) -> Removal:
    present = {name for snapshot in _covered(source) for name in hf_cache.files_in(snapshot)}
    names = present | {receipt.name for receipt in receipts.kept(source)}
    conversions = [] if source.path else _conversions(source)
    if source.quantization or source.path:
        others = set(_conversions(Repository(source.id, revision=source.revision))) - set(conversions)
        # The safetensors go with the last conversion that was made from them.
        weights = {name for name in names if not name.lower().endswith(".gguf")}
        parts = next(iter(candidates(source, names)), [])
        names = set(parts) | (weights if conversions and not others else set())
    amounts = [size for size in (_delete_downloads(source, names), _delete(conversions)) if size is not None]
    left = any(names.intersection(hf_cache.files_in(snapshot)) for snapshot in _covered(source))
    return Removal(sum(amounts) if amounts else None, str(hf_cache.folder_of(source)) if left else None)


def _covered(source: Repository) -> list[Path]:
    """A repository's name alone covers all its revisions."""
    whole = source == Repository(source.id)
    return hf_cache.snapshots(source) if whole else hf_cache.snapshots_of_revision(source)


def _delete_downloads(source: Repository, names: set[str]) -> int | None:
    links = [
        snapshot / name for snapshot in hf_cache.snapshots(source) for name in hf_cache.files_in(snapshot)
    ]
    unwanted = {snapshot / name for snapshot in _covered(source) for name in names}
    doomed: list[Path] = []
    settled = []
    with ExitStack() as locks:
        kept = list(receipts.kept(source))
        for receipt in kept:
            file = Path(receipt.file)
            users = [link for link in links if link.resolve() == file.resolve()]
            if receipt.holds:
                doomed += [link for link in users if link in unwanted]
            if unwanted.issuperset(users) and (users or receipt.name in names):
                settled.append(receipt)
                doomed += [file] * receipt.holds + [receipt.partial] * receipt.partial.exists()
        for etag in {receipt.etag for receipt in settled}:
            locks.enter_context(receipts.lock(source, etag).acquire(blocking=False))
        freed = _delete(list(dict.fromkeys(doomed)))
        for receipt in settled:
            receipts.discard(source, receipt)
    if freed is not None:
        _prune(hf_cache.folder_of(source))
    return freed


def _prune(folder: Path) -> None:
    """Deletes a repository with only references left, which Hugging Face's tools would take as damaged."""
    held = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    if all(path.relative_to(folder).parts[0] in ("refs", ".no_exist") for path in held):
        with suppress(OSError):
            shutil.rmtree(folder)
