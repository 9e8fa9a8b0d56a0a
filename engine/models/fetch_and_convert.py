"""The job that turns a repository or a folder into a GGUF file."""

import asyncio
import sys
from pathlib import Path

from engine.jobs import Report, building, job_main, run_job
from engine.models import choice, download, hf_cache, hub_api, sources
from engine.models.llama_converter import archive
from engine.models.sources import CONVERTIBLE, PEFT_FILES, Folder, GgufFile, Repository
from engine.protocol.errors import EngineError


def prepare(text: str, report: Report) -> Path:
    source = sources.parse_source(text)
    if isinstance(source, GgufFile):
        return source.path
    if isinstance(source, Folder):
        _check_quantization(source)
        return _converted(source, source.path, report)
    if downloaded := choice.downloaded_gguf(source):
        return downloaded
    try:
        files = hub_api.list_files(source, report)
    except EngineError:
        if not (folder := hf_cache.downloaded_weights(source)):
            raise
        _check_quantization(source)
        return _converted(source, folder, report)  # offline, but another quantization needs no download
    if parts := choice.gguf_to_download(source, files, report):
        return download.download(source, parts, report) / parts[0]
    if PEFT_FILES[0] in files and "config.json" not in files:
        raise sources.lora_as_model(source.id)
    weights = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    if not weights:
        raise choice.no_match(source, files)
    _check_quantization(source)

    from engine.models.saved_model import DESCRIPTION_FILES  # imports gguf, as a plain download need not

    # The small files come first, so that a model we cannot convert costs no large download.
    small = [name for name in files if name in DESCRIPTION_FILES]
    if not _is_ours(folder := download.download(source, small, report), text):
        _run_llama_converter(f"Checking {source.name}", [folder, text], report)
    preferred = [name for name in weights if name.startswith("model")]  # some ship their weights twice
    return _converted(source, download.download(source, preferred or weights, report), report)


def _check_quantization(source: Folder | Repository) -> None:
    if source.quantization not in (None, *CONVERTIBLE):
        raise EngineError(
            f"{source.name} cannot be converted to {source.quantization}; "
            f"choose {', '.join(CONVERTIBLE)}, or a repository of GGUF files."
        )


def _converted(source: Folder | Repository, folder: Path, report: Report) -> Path:
    from engine.models.saved_model import weight_files

    target, name, quantization = source.converted, source.name, source.quantization or "Q8_0"
    report(label := f"Converting {name}")
    with building(target) as draft:
        if draft and _is_ours(folder, name):
            from engine.models.convert import convert  # imports torch

            convert(folder, draft, name, quantization, report)
        elif draft:
            weight_files(folder)  # A damaged model is not worth fetching the converter for.
            _run_llama_converter(label, [folder, name, draft, quantization], report)
    return target


def _is_ours(folder: Path, name: str) -> bool:
    """Returns whether our own converter takes the model. Raises EngineError if llama.cpp's would not either."""
    from engine.models.families import FAMILIES, Architecture
    from engine.models.saved_model import read_config
    from engine.models.vocabulary import has_known_vocabulary

    config = read_config(folder, name)
    if str(config.get("model_type")) not in FAMILIES or config.get("quantization_config"):
        return False
    return Architecture(config).has_plain_rope and has_known_vocabulary(folder)


def _run_llama_converter(label: str, arguments: list[object], report: Report) -> None:
    words = [str(word) for word in (archive.installed(report), *arguments)]
    report(label)
    asyncio.run(run_job("engine.models.llama_converter.job", words, report))


if __name__ == "__main__":
    job_main(lambda report: str(prepare(sys.argv[1], report)))
