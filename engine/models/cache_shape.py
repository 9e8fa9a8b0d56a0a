"""Works out from a header what each layer keeps: keys and values for every token, or a recurrent state."""

from typing import NamedTuple

from engine.models.architectures import HYBRIDS
from engine.models.header import MOST_LAYERS, GgufHeader
from engine.protocol.values import KV_VALUE_BYTES, KvType
from engine.scheduler.work import cells_for, pages_for, states_for

_CELL_STEP = 256  # llama.cpp rounds a pool's cells up to a multiple of this.
_STATE_VALUE_BYTES = 4
_BOTH_IN_EVERY_LAYER = ("falcon-h1", "zaya1")
_ATTEND_AT_INTERVALS = {
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe", "clover_moe", "zonos3"), 4),
    "minimax-01": 8,
}
_GEMMA3N_OWN_LAYERS = 20  # llama.cpp takes no notice of what the file says.


class CacheShape(NamedTuple):
    """Both lists have an entry for every block of the file, in bytes."""

    cells: list[float]  # One token takes this much in the layer.
    states: list[int]  # One recurrent state takes this much in the layer.

    @property
    def state_bytes(self) -> int:
        return sum(self.states)

    def slots(self, tokens: int) -> int:
        """Returns how many recurrent states go with a pool of `tokens`."""
        return states_for(pages_for(tokens), self.state_bytes) if self.state_bytes else 0

    def pool_cells(self, tokens: int) -> int:
        """Returns how many cells llama.cpp allocates. A hybrid model has one more page, for replays."""
        return -(-cells_for(pages_for(tokens) + bool(self.state_bytes)) // _CELL_STEP) * _CELL_STEP

    def by_layer(self, tokens: int) -> list[int]:
        """Returns what llama.cpp allocates in each layer for a pool of `tokens` and its states."""
        cells, rows = self.pool_cells(tokens), self.slots(tokens) + 1  # One more state stays zero.
        return [int(cell * cells) + state * rows for cell, state in zip(self.cells, self.states, strict=True)]

    def total(self, tokens: int) -> int:
        return sum(self.by_layer(tokens))


def cache_shape(header: GgufHeader, kv_type: KvType) -> CacheShape:
    blocks = min(header.number("block_count"), MOST_LAYERS)
    trunk = blocks - header.number("nextn_predict_layers")  # The blocks after these are a draft head.
    heads = header.per_layer("attention.head_count", blocks)
    if header.setting("attention.head_count_kv") is not None:
        heads = header.per_layer("attention.head_count_kv", blocks)
    attends, recurs = _roles(header, heads)
    sizes, state = _head_sizes(header, blocks), _STATE_VALUE_BYTES * _state_values(header)
    own = min(
        trunk, blocks - header.number("attention.shared_kv_layers")
    )  # Later layers read earlier ones' KV.
    if header.architecture == "gemma3n":
        own = _GEMMA3N_OWN_LAYERS
    value_bytes = KV_VALUE_BYTES[kv_type] * (header.number("num_loops") or 1)  # Each loop has its own KV.
    return CacheShape(
        [heads[n] * sizes[n] * value_bytes * (attends[n] and n < own) for n in range(blocks)],
        [state * (recurs[n] and n < trunk) for n in range(blocks)],
    )


def _roles(header: GgufHeader, heads: list[int]) -> tuple[list[bool], list[bool]]:
    """Returns which layers attend, and which are recurrent. `heads` counts each layer's KV heads."""
    name, blocks = header.architecture, len(heads)
    if name not in HYBRIDS or name in _BOTH_IN_EVERY_LAYER:
        return [True] * blocks, [name in HYBRIDS] * blocks
    if name not in _ATTEND_AT_INTERVALS:
        recurs = [not count for count in heads]
    elif header.setting("attention.recurrent_layers") is not None:
        recurs = list(map(bool, header.per_layer("attention.recurrent_layers", blocks)))
    else:
        interval = header.number("full_attention_interval") or _ATTEND_AT_INTERVALS[name]
        recurs = [(layer + 1) % interval != 0 for layer in range(blocks)]
    mixes = [True] * blocks
    if name.startswith("nemotron_h"):  # Its feed-forward networks are layers of their own.
        mixes = [not width for width in header.per_layer("feed_forward_length", blocks)]
    pairs = list(zip(mixes, recurs, strict=True))
    return [mix and not recur for mix, recur in pairs], [mix and recur for mix, recur in pairs]


def _head_size(header: GgufHeader, part: str) -> int:
    first = header.per_layer("attention.head_count", 1)[0]
    return header.number(f"attention.{part}_length") or (first and header.number("embedding_length") // first)


def _head_sizes(header: GgufHeader, blocks: int) -> list[int]:
    """Returns how many numbers one KV head stores for a token, in each layer."""
    # With MLA, the values are a part of the keys.
    parts = ("key",) if header.number("attention.key_length_mla") else ("key", "value")
    full = sum(_head_size(header, part) for part in parts)
    sliding = sum(header.number(f"attention.{part}_length_swa") or _head_size(header, part) for part in parts)
    slides = header.per_layer("attention.sliding_window_pattern", blocks)
    if isinstance(period := header.setting("attention.sliding_window_pattern"), int) and period > 0:
        slides = [(layer + 1) % period for layer in range(blocks)]
    return [sliding if slide else full for slide in slides]


def _state_values(header: GgufHeader) -> int:
    """Returns how many numbers one recurrent layer keeps: its convolution's last inputs, and its memory."""
    number, heads = header.number, header.per_layer("attention.head_count", 1)[0]
    history = max(number("ssm.conv_kernel") - 1, 0)
    if length := number("shortconv.l_cache"):
        return (length - 1) * number("embedding_length")
    if size := number("kda.head_dim"):
        return heads * size * (3 * history + size)
    if header.architecture == "minimax-01":
        return heads * _head_size(header, "key") ** 2
    if header.architecture == "zaya1":
        kv_heads, size = number("attention.head_count_kv"), _head_size(header, "key")
        return 2 * history * (heads + kv_heads) * size + kv_heads * size // 2
    inner, size = number("ssm.inner_size"), number("ssm.state_size")
    return history * (inner + 2 * number("ssm.group_count") * size) + inner * size
