"""Describes a model, and estimates the memory that it will take, from its header alone."""

from pathlib import Path

from engine.memory import free_bytes
from engine.models import hf_cache
from engine.models.cache_shape import cache_shape
from engine.models.default_pool import default_tokens
from engine.models.file_checks import checked_gguf, parts_of
from engine.models.header import GgufHeader, read_header
from engine.models.sources import Repository, parse_source, ready_file
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelFacts, ModelOptions
from engine.scheduler.work import BATCH_TOKENS

# Fitted to the measurements in docs/models.md.
_LIBRARIES = 225_000_000
_VOCABULARY_ENTRY = 200


def inspect(text: str, options: ModelOptions, first: bool) -> ModelFacts:
    """`first` says that the engine has yet to import what every model needs."""
    try:
        source = parse_source(text)
        path = ready_file(source)
        if not path and isinstance(source, Repository):
            path = hf_cache.downloaded_gguf(source)
        if not path:
            raise EngineError(f"{text} has no GGUF file yet. Pull it first.")
        return facts_from(source.name, *header_and_size(checked_gguf(path)), options, first)
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"Cannot read {text}: {error}") from None


def header_and_size(path: Path) -> tuple[GgufHeader, int]:
    """Returns a model's whole header, and the size of all its files."""
    if not (header := read_header(path, whole=True)):
        raise EngineError(f"{path} is truncated or damaged. Download it again.")
    return header, sum(part.stat().st_size for part in parts_of(path))


def facts_from(name: str, header: GgufHeader, size: int, options: ModelOptions, first: bool) -> ModelFacts:
    """`size` is that of all the model's files. A default pool gets the size that it would have on the CPU.

    A header that is not whole lacks the chat template, and may lack the vocabulary's size and the quantization.
    """
    number = header.number
    for key in ("block_count", "embedding_length", "attention.head_count"):
        if not number(key):
            raise EngineError(f"{name} gives no {key}, so its memory cannot be estimated.")
    cache, width, trained = (
        cache_shape(header, options.kv_type),
        number("embedding_length"),
        number("context_length"),
    )
    short_rope = number("rope.scaling.original_context_length") * header.has_long_rope
    pool = options.kv_tokens or default_tokens(trained, short_rope, cache.total, free_bytes() - size)
    slots = cache.slots(pool)
    tokens, template = (header.values.get(f"tokenizer.{key}") for key in ("ggml.tokens", "chat_template"))
    vocabulary = tokens[0] if isinstance(tokens, tuple) else number("vocab_size")
    activations = 4 * BATCH_TOKENS * (4 * width + 3 * (number("feed_forward_length") or 4 * width))
    return ModelFacts(
        name,
        header.architecture,
        number("block_count") - number("nextn_predict_layers"),
        _quantization(header),
        trained or None,
        template if isinstance(template, str) else None,
        size=size,
        pool=cache.total(pool) - (slots + 1) * cache.state_bytes,
        working=activations + vocabulary * _VOCABULARY_ENTRY,
        libraries=_LIBRARIES * first,
        vocabulary=vocabulary,
        pool_tokens=pool,
        short_rope=short_rope,
        lacks=header.lacks,
        states=slots,
        state_bytes=cache.state_bytes,
    )


def _quantization(header: GgufHeader) -> str | None:
    from gguf import LlamaFileType  # the engine's start does without it

    names = {kind.value: kind.name.split("_", 1)[-1] for kind in LlamaFileType}
    kind = header.values.get("general.file_type")
    return names.get(kind) if isinstance(kind, int) else None
