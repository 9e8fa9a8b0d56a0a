"""Downloads from Hugging Face, into its usual cache."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from engine.jobs import Report
from engine.models.sources import SPLIT_PART, Repository
from engine.protocol.errors import EngineError


@contextmanager
def _explained(source: Repository) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise EngineError(
            f"{source.id} is gated. Accept its terms on huggingface.co and set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise EngineError(
            f"Model not found: {source.id} is neither a local path nor a repository on Hugging Face. "
            "A private one needs HF_TOKEN."
        ) from None
    except errors.HfHubHTTPError as error:
        raise EngineError(
            f"Hugging Face refused {source.id} (HTTP {error.response.status_code}). Check the name."
        ) from None
    except Exception as error:  # which errors a lost network raises depends on the hub's HTTP library
        raise EngineError(f"Could not fetch {source.id} from Hugging Face: {error}") from None


def list_files(source: Repository, report: Report) -> list[str]:
    report(f"Looking up {source.id}")
    with _explained(source):
        return sorted(file.rfilename for file in HfApi().model_info(source.id).siblings or ())


def _models_among(files: Iterable[str]) -> list[str]:
    return sorted(name for name in files if name.lower().endswith(".gguf") and "mmproj" not in name.lower())


def gguf_parts(source: Repository, files: Iterable[str]) -> list[str]:
    """The files of the quantization asked for. With none asked for: Q8_0, Q4_K_M or the only model."""
    models: dict[str, list[str]] = {}
    for name in _models_among(files):
        models.setdefault(SPLIT_PART.sub("", name), []).append(name)
    for quantization in [source.quantization] if source.quantization else ["Q8_0", "Q4_K_M"]:
        for name, parts in models.items():
            if re.search(rf"(^|[-._/]){quantization}[-./]", name, re.IGNORECASE):
                return parts
    return next(iter(models.values())) if len(models) == 1 and not source.quantization else []


def no_match(source: Repository, files: list[str]) -> EngineError:
    if models := _models_among(files):
        wanted = source.quantization or "Q8_0 or Q4_K_M"
        return EngineError(
            f"{source.id} has no {wanted} file. Name one of these with :QUANT: {', '.join(models)}"
        )
    return EngineError(f"{source.id} holds neither GGUF nor safetensors weights.")


def _snapshots(source: Repository) -> list[Path]:
    root = Path(constants.HF_HUB_CACHE) / f"models--{source.id.replace('/', '--')}" / "snapshots"
    return sorted(root.glob("*"), key=lambda folder: -folder.stat().st_mtime)


def downloaded_weights(source: Repository) -> Path | None:
    return next((folder for folder in _snapshots(source) if any(folder.glob("*.safetensors"))), None)


def downloaded_gguf(source: Repository) -> Path | None:
    """A whole model that an earlier download left, so that it loads without a network."""
    for snapshot in _snapshots(source):
        parts = gguf_parts(source, (str(file.relative_to(snapshot)) for file in snapshot.rglob("*")))
        split = SPLIT_PART.search(parts[0]) if parts else None
        if len(parts) == (int(split[2]) if split else 1):
            return snapshot / parts[0]
    return None


def download(source: Repository, names: list[str], report: Report) -> Path:
    """Fetch files and return the folder that holds them."""
    folder = Path()
    for number, name in enumerate(names, 1):
        count = f" ({number} of {len(names)})" if len(names) > 1 else ""
        with _explained(source):
            path = hf_hub_download(
                source.id, name, tqdm_class=_bar(f"Downloading {source.name}{count}", report)
            )
        folder = Path(path).parents[name.count("/")]
    return folder


def _bar(label: str, report: Report) -> type[tqdm]:
    furthest = 0  # Xet keeps two bars for a file: bytes received and bytes written

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]
            self._size = int(self.total) if self.total else None

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            furthest = max(furthest, int(self.n))
            report(label, min(furthest, self._size or furthest), self._size, in_bytes=True)

    return Bar
