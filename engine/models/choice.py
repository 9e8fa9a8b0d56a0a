"""Chooses the GGUF files that a repository's name stands for, in the cache or on Hugging Face."""

from collections.abc import Callable
from pathlib import Path

from engine.jobs import Report
from engine.models import hf_cache
from engine.models.file_checks import check_kind, companion_in, pieces_to_join
from engine.models.fit import fit_of, least_facts
from engine.models.gguf_names import candidates, companion, is_whole, models_among, short_name
from engine.models.header import GgufHeader, read_header
from engine.models.sources import Repository
from engine.protocol.errors import EngineError
from engine.protocol.values import spelled_size


def _too_large(source: Repository, header: GgufHeader | None, size: int) -> bool:
    """Returns whether to pass a model over. One that the user has named never is."""
    if source.quantization or source.names_file:
        return False
    facts = least_facts(source.name, header, size)
    return fit_of(facts.memory if facts else size) == "no"


def downloaded_gguf(source: Repository) -> Path | None:
    """Returns a whole model that an earlier download left, so that it loads without a network."""
    found = []
    for snapshot in hf_cache.snapshots_of_revision(source):
        for parts in filter(is_whole, candidates(source, hf_cache.files_in(snapshot))):
            header = read_header(file := snapshot / parts[0])
            if not (header and companion_in(header)):
                found.append((file, header, sum((snapshot / part).stat().st_size for part in parts)))
    if len(found) > 1:
        found = [model for model in found if not _too_large(source, *model[1:])] or found
    return found[0][0] if found else None


def gguf_to_download(source: Repository, sizes: dict[str, int], report: Report) -> list[str]:
    """Returns a model's parts, or none if there is no such GGUF file. Refuses one that would not load."""
    from engine.models import hub_api  # The engine's start does without its HTTP library.

    return choose(source, sizes, lambda name: hub_api.read_header(source, name, sizes[name]), report)


def choose(
    source: Repository, sizes: dict[str, int], header_of: Callable[[str], GgufHeader | None], report: Report
) -> list[str]:
    models, refusal = models_among(sizes), None
    passed_over: list[str] = []
    for parts in candidates(source, sizes):
        title = f"{parts[0]} of {source.id}"
        if not is_whole(parts):
            refusal = EngineError(f"{title} is a part of a model whose other parts are not all there.")
            continue
        header = header_of(parts[0])
        if header and (kind := companion_in(header)):
            if source.names_file:
                raise _no_model(source, parts[0], kind)
            rest = {name: size for name, size in sizes.items() if name not in parts}
            chosen = choose(source, rest, header_of, report)
            if chosen or any(name.endswith(".safetensors") for name in rest):
                return chosen
            raise no_match(source, rest)
        if header:
            check_kind(title, header)
        if not _too_large(source, header, sum(map(sizes.__getitem__, parts))):
            if passed_over:
                report(f"Passing over {' and '.join(passed_over)}, which cannot fit the memory")
            return parts
        passed_over.append(short_name(parts, models))
    if passed_over:
        raise EngineError(
            f"{' and '.join(passed_over)} of {source.id} cannot fit this machine's memory. {_offer(source, sizes)}"
        )
    if refusal or source.path:
        raise refusal or no_match(source, sizes)
    return []


def _no_model(source: Repository, name: str, kind: str) -> EngineError:
    return EngineError(
        f"{name} is {kind}, not a language model. Name the repository, {source.base}, instead."
    )


def _offer(source: Repository, sizes: dict[str, int]) -> str:
    models = models_among(sizes)
    by_size = sorted((sum(map(sizes.__getitem__, parts)), short_name(parts, models)) for parts in models)
    names = ", ".join(f"{name} ({spelled_size(size)})" for size, name in by_size)
    return f"Name one of these as {source.base}:QUANT: {names}"


def no_match(source: Repository, sizes: dict[str, int]) -> EngineError:
    path = source.path or ""
    if path in sizes and (kind := companion(path)):
        return _no_model(source, path, kind)
    if pieces := pieces_to_join(path):
        return EngineError(f"{path} of {source.id} {pieces}.")
    if not models_among(sizes):
        return EngineError(
            f"{source.id} holds {'no GGUF model' if path else 'neither GGUF nor safetensors weights'}."
        )
    wanted = f"{source.quantization or 'Q8_0 or Q4_K_M'} file"
    if path:
        wanted = f"{wanted} in {path}" if path.endswith("/") else f"file {path}"
    return EngineError(f"{source.id} has no {wanted}. {_offer(source, sizes)}")
