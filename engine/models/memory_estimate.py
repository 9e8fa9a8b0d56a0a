"""Describes a model, and estimates the memory that it will take, from its header alone."""

from pathlib import Path

from engine.memory import free_bytes
from engine.models.cache_shape import cache_shape
from engine.models.default_pool import default_tokens
from engine.models.file_checks import parts_of
from engine.models.header import MOST_LAYERS, GgufHeader, read_header
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelFacts, ModelOptions
from engine.scheduler.work import BATCH_TOKENS

# Fitted to the measurements in docs/models.md.
_LIBRARIES = 225_000_000
_VOCABULARY_ENTRY = 200


def header_and_size(path: Path) -> tuple[GgufHeader, int]:
    """Returns a model's whole header, and the size of all its files. Refuses a model that cannot be loaded."""
    if not (header := read_header(path, whole=True)):
        raise EngineError(f"{path} is truncated or damaged. Download it again.")
    if header.problem:
        raise EngineError(f"{path} is {header.problem}.")
    return header, sum(part.stat().st_size for part in parts_of(path))


def activation_bytes(header: GgufHeader, tokens: int) -> int:
    """Returns the working memory that the activations of a batch take."""
    width = header.number("embedding_length")
    return 4 * tokens * (4 * width + 3 * (header.number("feed_forward_length") or 4 * width))


def facts_from(name: str, header: GgufHeader, size: int, options: ModelOptions, first: bool) -> ModelFacts:
    """`size` is that of all the model's files. A default pool gets the size that it would have on the CPU.

    A header that is not whole lacks the chat template, and may lack the vocabulary's size and the quantization.
    """
    number = header.number
    for key in ("block_count", "embedding_length", "attention.head_count"):
        if not number(key):
            raise EngineError(f"{name} gives no {key}. Its file is damaged, or is no language model.")
    cache, trained = cache_shape(header, options.kv_type), number("context_length")
    pool = options.kv_tokens or default_tokens(trained, cache.total, free_bytes() - size)
    slots = cache.slots(pool)
    tokens, template = (header.values.get(f"tokenizer.{key}") for key in ("ggml.tokens", "chat_template"))
    vocabulary = tokens[0] if isinstance(tokens, tuple) else number("vocab_size")
    return ModelFacts(
        name,
        header.architecture,
        max(min(number("block_count"), MOST_LAYERS) - number("nextn_predict_layers"), 0),
        _quantization(header),
        trained or None,
        template if isinstance(template, str) else None,
        size=size,
        pool=cache.total(pool) - (slots + 1) * cache.state_bytes,
        working=activation_bytes(header, BATCH_TOKENS) + vocabulary * _VOCABULARY_ENTRY,
        libraries=_LIBRARIES * first,
        vocabulary=vocabulary,
        pool_tokens=pool,
        lacks=header.lacks,
        states=slots,
        state_bytes=cache.state_bytes,
    )


def _quantization(header: GgufHeader) -> str | None:
    from gguf import LlamaFileType  # the engine's start does without it

    names = {kind.value: kind.name.split("_", 1)[-1] for kind in LlamaFileType}
    kind = header.values.get("general.file_type")
    return names.get(kind) if isinstance(kind, int) else None
