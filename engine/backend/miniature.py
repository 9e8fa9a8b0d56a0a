"""Writes a Llama model of 1 MB with random weights, for checking an installation without a download.

Its matrices have the quantized types that most GGUF files use. A second file holds the same values as F32.
"""

from pathlib import Path

import numpy as np

from engine.jobs import building

_VERSION = 1
_WIDTH, _HEADS, _LAYERS, _VOCABULARY = 256, 4, 2, 288
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
# Any bytes make a valid block, except for its f16 scales. For each type, this gives the offset of the scales
# in a block, and values for them that give the weights a mean near 0 and a deviation near 0.04.
_SCALES = {"Q8_0": (0, [5e-4]), "Q4_0": (0, [9e-3]), "Q4_K": (0, [1.6e-4, 1.2e-3]), "Q6_K": (208, [3e-5])}
TYPES = tuple(_SCALES)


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

    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M if quantized else gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(512)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
    tokens |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    tokens |= dict.fromkeys("▁,.abcdefghijklmnopqrstuvwxyz", gguf.TokenType.NORMAL)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    blocks = [f"blk.{layer}." for layer in range(_LAYERS)]
    for name in ["output_norm", *(block + norm for block in blocks for norm in ("attn_norm", "ffn_norm"))]:
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    rows = {"token_embd": _VOCABULARY, "output": _VOCABULARY}
    rows |= {block + matrix: _WIDTH for block in blocks for matrix in _MATRICES}
    for index, (name, count) in enumerate(rows.items()):
        kind = gguf.GGMLQuantizationType[TYPES[index % len(TYPES)]]
        (values, size), (offset, scales) = gguf.GGML_QUANT_SIZES[kind], _SCALES[kind.name]
        data = random.integers(0, 256, (count * _WIDTH // values, size), np.uint8)
        data[:, offset : offset + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
        data = data.reshape(count, -1)
        if quantized:
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        else:
            writer.add_tensor(f"{name}.weight", gguf.dequantize(data, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
