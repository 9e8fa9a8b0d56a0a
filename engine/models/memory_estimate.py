"""Describes a model, and estimates the memory that it will take, from its header alone."""

from pathlib import Path

from engine.memory import free_bytes
from engine.models import hf_cache
from engine.models.default_pool import default_tokens
from engine.models.file_checks import checked_gguf, parts_of
from engine.models.header import GgufHeader, read_header
from engine.models.sources import Repository, parse_source, ready_file
from engine.protocol.errors import EngineError
from engine.protocol.values import KV_VALUE_BYTES, ModelFacts, ModelOptions
from engine.scheduler.work import BATCH_TOKENS, cells_for, pages_for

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
        return facts_of(source.name, checked_gguf(path), options, first)
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"Cannot read {text}: {error}") from None


def facts_of(name: str, path: Path, options: ModelOptions, first: bool) -> ModelFacts:
    """A default pool gets the size that it would have on the CPU."""
    if not (header := read_header(path, whole=True)):
        raise EngineError(f"{path} is truncated or damaged. Download it again.")

    def number(key: str) -> int:
        value = header.values.get(f"{header.architecture}.{key}")
        return value if isinstance(value, int) and value > 0 else 0

    for key in ("block_count", "embedding_length", "attention.head_count"):
        if not number(key):
            raise EngineError(f"{path} gives no single {key}, so its memory cannot be estimated.")
    layers, width, heads = number("block_count"), number("embedding_length"), number("attention.head_count")
    head = sum(number(f"attention.{part}_length") or max(width // heads, 1) for part in ("key", "value"))
    token_bytes = (
        layers * (number("attention.head_count_kv") or heads) * head * KV_VALUE_BYTES[options.kv_type]
    )
    size, trained = sum(part.stat().st_size for part in parts_of(path)), number("context_length")
    short_rope = number("rope.scaling.original_context_length") * header.has_long_rope
    pool = options.kv_tokens or default_tokens(trained, short_rope, token_bytes, free_bytes() - size)
    tokens, template = (header.values.get(f"tokenizer.{key}") for key in ("ggml.tokens", "chat_template"))
    vocabulary = tokens[0] if isinstance(tokens, tuple) else 0
    activations = 4 * BATCH_TOKENS * (4 * width + 3 * (number("feed_forward_length") or 4 * width))
    return ModelFacts(
        name,
        header.architecture,
        layers,
        _quantization(header),
        trained or None,
        template if isinstance(template, str) else None,
        size=size,
        pool=int(cells_for(pages_for(pool)) * token_bytes),
        working=activations + vocabulary * _VOCABULARY_ENTRY,
        libraries=_LIBRARIES * first,
        vocabulary=vocabulary,
        pool_tokens=pool,
        short_rope=short_rope,
    )


def _quantization(header: GgufHeader) -> str | None:
    from gguf import LlamaFileType  # the engine's start does without it

    names = {kind.value: kind.name.split("_", 1)[-1] for kind in LlamaFileType}
    return names.get(header.values.get("general.file_type", -1))
