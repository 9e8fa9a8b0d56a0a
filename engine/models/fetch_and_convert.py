"""The job that turns a repository or a folder into a GGUF file."""

import sys
from pathlib import Path

from engine.jobs import Report, building, job_main
from engine.models import download, hf_cache, sources
from engine.models.sources import CONVERTIBLE, PEFT_FILES, Folder, GgufFile, Repository
from engine.protocol.errors import EngineError


def prepare(text: str, report: Report) -> Path:
    source = sources.parse_source(text)
    if isinstance(source, GgufFile):
        return source.path
    if isinstance(source, Folder):
        _check_quantization(source)
        return _converted(source, source.path, report)
    if downloaded := hf_cache.downloaded_gguf(source):
        return downloaded
    try:
        files = download.list_files(source, report)
    except EngineError:
        if not (folder := hf_cache.downloaded_weights(source)):
            raise
        _check_quantization(source)
        return _converted(source, folder, report)  # offline, but another quantization needs no download
    if parts := hf_cache.gguf_parts(source, files):
        return download.download(source, parts, report) / parts[0]
    if PEFT_FILES[0] in files and "config.json" not in files:
        raise sources.lora_as_model(source.id)
    weights = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    if not weights:
        raise download.no_match(source, files)
    _check_quantization(source)

    from engine.models.convert import DESCRIPTION_FILES, read_config

    # The small files come first, so that a model we cannot convert costs no large download.
    small = [name for name in files if name in DESCRIPTION_FILES]
    read_config(download.download(source, small, report), text)
    preferred = [name for name in weights if name.startswith("model")]  # some ship their weights twice
    return _converted(source, download.download(source, preferred or weights, report), report)


def _check_quantization(source: Folder | Repository) -> None:
    if source.quantization not in (None, *CONVERTIBLE):
        raise EngineError(
            f"{source.name} cannot be converted to {source.quantization}; "
            f"choose {', '.join(CONVERTIBLE)}, or a repository of GGUF files."
        )


def _converted(source: Folder | Repository, folder: Path, report: Report) -> Path:
    report(f"Converting {source.name}")
    from engine.models.convert import convert  # imports torch, which a plain download does not need

    target = source.converted
    with building(target) as draft:
        if draft:
            convert(folder, draft, source.name, source.quantization or "Q8_0", report)
    return target


if __name__ == "__main__":
    job_main(lambda report: str(prepare(sys.argv[1], report)))
