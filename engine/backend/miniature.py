"""Writes a Llama model of 1 MB with random weights, for checking an installation without a download.

Its matrices have the quantized types that most GGUF files use. A second file holds the same values as F32.
"""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.jobs import building

_VERSION = 1
FIXED_TOKENS = 3 + 256  # Every vocabulary begins with three special tokens, and one for each byte.
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
# Any bytes make a valid block, except for its f16 scales. For each type, this gives the offset of the scales
# in a block, and values for them that give the weights a mean near 0 and a deviation near 0.04.
_SCALES = {"Q8_0": (0, [5e-4]), "Q4_0": (0, [9e-3]), "Q4_K": (0, [1.6e-4, 1.2e-3]), "Q6_K": (208, [3e-5])}
TYPES = tuple(_SCALES)


class Shape(NamedTuple):
    width: int
    heads: int
    layers: int
    context: int


_SHAPE = Shape(width=256, heads=4, layers=2, context=512)


def miniature(folder: Path, quantized: bool = True) -> Path:
    """Writes the file into `folder`, unless it is there already."""
    path = folder / f"miniature-{_VERSION}{'' if quantized else '-f32'}.gguf"
    if not path.exists():
        with building(path) as draft:
            if draft:
                _write(draft, quantized)
    return path


def _write(path: Path, quantized: bool) -> None:
    import gguf  # Most loads find the file already written, and need not pay for this import.

    random, types = np.random.default_rng(0), itertools.cycle(TYPES)

    def matrix(_: str, rows: int) -> tuple[np.ndarray, str]:
        kind = gguf.GGMLQuantizationType[next(types)]
        (values, size), (offset, scales) = gguf.GGML_QUANT_SIZES[kind], _SCALES[kind.name]
        data = random.integers(0, 256, (rows * _SHAPE.width // values, size), np.uint8)
        data[:, offset : offset + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
        data = data.reshape(rows, -1)
        return (data, kind.name) if quantized else (gguf.dequantize(data, kind), "F32")

    file_type = "MOSTLY_Q4_K_M" if quantized else "ALL_F32"
    write_llama(path, _SHAPE, "▁,.abcdefghijklmnopqrstuvwxyz", file_type, matrix)


def write_llama(
    path: Path,
    shape: Shape,
    words: Iterable[str],
    file_type: str,
    matrix: Callable[[str, int], tuple[np.ndarray, str]],
) -> None:
    """Writes a model whose vocabulary has `FIXED_TOKENS` and then the `words`.

    `matrix` gets a tensor's name and its number of rows. It returns the data, and the name of their type.
    """
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
    tokens |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    tokens |= dict.fromkeys(words, gguf.TokenType.NORMAL)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    blocks = [f"blk.{layer}." for layer in range(shape.layers)]
    for name in ["output_norm", *(block + norm for block in blocks for norm in ("attn_norm", "ffn_norm"))]:
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))
    rows = {"token_embd": len(tokens), "output": len(tokens)}
    rows |= {block + name: shape.width for block in blocks for name in _MATRICES}
    for name, count in rows.items():
        data, kind = matrix(name, count)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
