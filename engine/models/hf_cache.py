"""Finds the files of a repository in Hugging Face's cache. It needs no network."""

from pathlib import Path

from huggingface_hub import constants

from engine.models.sources import Repository


def root() -> Path:
    return Path(constants.HF_HUB_CACHE).absolute()


def folder_of(source: Repository) -> Path:
    return root() / f"models--{source.id.replace('/', '--')}"


def snapshots(source: Repository) -> list[Path]:
    """Returns the repository's snapshot folders, the newest first."""
    return sorted((folder_of(source) / "snapshots").glob("*"), key=lambda folder: -folder.stat().st_mtime)


def _commits(source: Repository) -> dict[str, str]:
    refs = folder_of(source) / "refs"
    return {name: (refs / name).read_text("utf-8", "replace").strip() for name in files_in(refs)}


def revisions(source: Repository) -> list[str]:
    """Returns the branches, tags and commits that have been downloaded from, other than the main branch."""
    return [name for name in _commits(source) if name != "main"] + [each.name for each in snapshots(source)]


def snapshots_of_revision(source: Repository) -> list[Path]:
    """The main branch has every snapshot but those that belong only to another branch or to a tag."""
    commits = _commits(source)
    if source.revision:
        commit = commits.get(source.revision, source.revision)
        return [folder for folder in snapshots(source) if folder.name == commit]
    others = set(commits.values()) - {commits.get("main")}
    found = [folder for folder in snapshots(source) if folder.name not in others]
    return sorted(found, key=lambda folder: folder.name != commits.get("main"))


def repository_of(folder: Path) -> Repository:
    return Repository(folder.name.removeprefix("models--").replace("--", "/"))


def files_in(snapshot: Path) -> list[str]:
    return sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())


def downloaded_weights(source: Repository) -> Path | None:
    folders = [] if source.path else snapshots_of_revision(source)
    return next((folder for folder in folders if any(folder.glob("*.safetensors"))), None)
