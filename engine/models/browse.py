"""The job that searches Hugging Face, or lists a repository's models. It downloads no weights."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import huggingface_hub as hf
import msgspec

from engine.jobs import job_main
from engine.models import choice, hub_api
from engine.models.file_checks import check_kind, companion_in
from engine.models.fit import fit_of, least_facts
from engine.models.gguf_names import candidates, is_whole, models_among, short_name
from engine.models.header import GgufHeader
from engine.models.sources import CONVERTIBLE, PEFT_FILES, Repository, lora_as_model
from engine.protocol.errors import EngineError
from engine.protocol.hub_names import is_address
from engine.protocol.hub_values import HubListing, HubModel, HubRepository

_RESULTS = 100
_LONGEST_CONFIG = 1 << 24
_WRITES_TEXT = (None, "text-generation", "image-text-to-text", "any-to-any")
_WEIGHT_BYTES = {"Q8_0": 34 / 32, "F16": 2, "F32": 4}


def search(text: str) -> list[HubRepository]:
    """A repository's name or address finds only that one. Any other text is searched for."""
    missing = None
    if source := Repository.parse(text):
        try:
            return [_entry(hub_api.describe(Repository(source.id)))]
        except EngineError as error:
            if is_address(text):
                raise
            missing = error  # It may be the start of a name.
    found = [
        _entry(info)
        for info in hub_api.search(source.id if source else text.strip(), _RESULTS)
        if info.pipeline_tag in _WRITES_TEXT and {"gguf", "safetensors"}.intersection(info.tags or ())
    ]
    if missing and not found:
        raise missing
    return [each for each in found if Repository.parse(each.id) or each.id.lower().endswith(".gguf")]


def _entry(info: hf.ModelInfo) -> HubRepository:
    return HubRepository(info.id, info.downloads or 0, "gguf" in (info.tags or ()), bool(info.gated))


def list_models(text: str) -> HubListing:
    if not (source := Repository.parse(text)):
        raise EngineError(f"{text} is not the name or the address of a repository on Hugging Face.")
    sizes = hub_api.sizes_in(source, info := hub_api.describe(source))
    headers: dict[str, GgufHeader | None] = {}
    convertible = "config.json" in sizes and bool(_weights_size(sizes))
    problem = obstacle = meant = None
    try:
        firsts = [parts[0] for parts in models_among(sizes) if is_whole(parts)]
        with ThreadPoolExecutor(hub_api.AT_ONCE) as pool:
            read = pool.map(lambda name: hub_api.read_header(source, name, sizes[name]), firsts)
            headers = dict(zip(firsts, read, strict=True))
        obstacle = _obstacle(source, sizes) if convertible else None
    except EngineError as error:
        problem = str(error)
    models = sorted(_ggufs(source, sizes, headers), key=lambda model: model.size)
    if convertible:
        models += _conversions(source, sizes, info.safetensors.total if info.safetensors else 0, obstacle)
    if not models:
        raise lora_as_model(source.id) if PEFT_FILES[0] in sizes else choice.no_match(source, sizes)
    try:
        meant = _meant(source, sizes, headers, models)
    except EngineError as error:
        if source.quantization or source.path:
            named = [parts[0] for parts in candidates(source, sizes)]
            meant = next((model.source for model in models if model.file in named[:1]), None)
            problem = problem if meant else str(error)
    return HubListing(str(replace(source, quantization=None, path=None)), models, meant, problem)


def _ggufs(
    source: Repository, sizes: dict[str, int], headers: dict[str, GgufHeader | None]
) -> list[HubModel]:
    listed, models = [], models_among(sizes)
    for parts in models:
        header, size, problem = headers.get(file := parts[0]), sum(sizes[part] for part in parts), None
        if header and companion_in(header):
            continue
        if not is_whole(parts):
            problem = "Some of its parts are missing."
        elif file in headers and not header:
            problem = "It is damaged, or is not a GGUF file."
        elif header:
            try:
                check_kind("It", header)
            except EngineError as error:
                problem = str(error)
        facts = None if problem else least_facts(source.name, header, size)
        memory = facts.memory if facts else size
        exact, name = str(replace(source, quantization=None, path=file)), short_name(parts, models)
        listed.append(HubModel(exact, name, file, size, memory, fit_of(memory), facts, problem))
    return listed


def _weights_size(sizes: dict[str, int]) -> int:
    weights = {
        name: size for name, size in sizes.items() if name.endswith(".safetensors") and "/" not in name
    }
    return sum(size for name, size in weights.items() if name.startswith("model")) or sum(weights.values())


def _obstacle(source: Repository, sizes: dict[str, int]) -> str | None:
    """Returns why the safetensors cannot be converted, as far as their config shows."""
    from engine.models.saved_model import problem_of  # imports gguf, as a search need not

    text = hub_api.read_bytes(source, "config.json", 0, _LONGEST_CONFIG)
    try:
        problem = problem_of(sizes, dict(json.loads(text)))
    except (ValueError, TypeError, KeyError, AttributeError):
        problem = "its config.json is damaged"
    return problem and f"It cannot be converted: {problem}."


def _conversions(
    source: Repository, sizes: dict[str, int], count: int, problem: str | None
) -> list[HubModel]:
    """`count` is the number of weights, or 0 if the hub does not tell it."""
    listed, size = [], _weights_size(sizes)
    for name in CONVERTIBLE:
        exact = replace(source, quantization=name, path=None)
        if not candidates(exact, sizes):  # Otherwise that name means the GGUF file.
            memory = int((count or size / 2) * _WEIGHT_BYTES[name])
            listed.append(HubModel(str(exact), name, None, size, memory, fit_of(memory), None, problem))
    return listed


def _meant(
    source: Repository, sizes: dict[str, int], headers: dict[str, GgufHeader | None], models: list[HubModel]
) -> str:
    parts = choice.choose(source, sizes, headers.get, lambda *_, **__: None)
    for model in models:
        if model.file == parts[0] if parts else not model.file and source.quantization in (None, model.name):
            return model.source
    raise choice.no_match(source, sizes)


if __name__ == "__main__":
    _work = search if sys.argv[1] == "search" else list_models
    job_main(lambda _: msgspec.json.encode(_work(sys.argv[2])).decode())
