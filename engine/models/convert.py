"""Llama-family safetensors to GGUF, a tensor at a time."""

import json
import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from safetensors import SafetensorError, safe_open

from engine.jobs import Report
from engine.models.files import LFS_POINTER
from engine.models.vocabulary import write_vocabulary
from engine.protocol.errors import EngineError

DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)

_FILE_TYPES = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "F32": gguf.LlamaFileType.ALL_F32,
}


class _Tensor(NamedTuple):
    file: Any
    key: str
    name: str
    shape: tuple[int, ...]
    type: TensorType


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise EngineError(f"{path} is damaged: {error}") from None


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """The model's configuration, if it is one that we can convert."""
    config = _read_json(folder / "config.json")
    kind = config.get("model_type", "unknown")
    if kind != "llama":
        problem = f"its architecture is {kind!r}, and only the Llama family converts"
    elif config.get("quantization_config"):
        problem = "its weights are already quantized"
    elif config.get("hidden_act", "silu") != "silu":
        problem = f"its activation is {config['hidden_act']!r}, not 'silu'"
    elif (scaling := _rope(config)["rope_type"]) not in ("default", "linear", "llama3"):
        problem = f"its rope scaling is {scaling!r}"
    elif not (folder / "tokenizer.json").exists():
        problem = "it has no tokenizer.json"
    else:
        return config
    raise EngineError(f"Cannot convert {name}: {problem}. Use a GGUF file of this model.")


def convert(folder: Path, target: Path, name: str, quantization: str, report: Report) -> None:
    config = read_config(folder, name)
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(name)
    writer.add_file_type(_FILE_TYPES[quantization])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    try:
        _write_shape(writer, config)
        settings = _read_json(folder / "tokenizer_config.json")
        if (template := folder / "chat_template.jinja").exists():
            settings["chat_template"] = template.read_text(encoding="utf-8")
        generation = _read_json(folder / "generation_config.json")
        write_vocabulary(writer, _read_json(folder / "tokenizer.json"), settings, config | generation)
    except KeyError as error:
        raise EngineError(f"Cannot convert {name}: its configuration lacks {error}.") from None

    with ExitStack() as files:
        tensors = _list_tensors(folder, config, TensorType[quantization], files)
        factors = _rope_factors(config)
        for tensor in tensors:
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type)
            writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), math.prod(shape), tensor.type)
        if factors is not None:
            writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done, total = 0, sum(math.prod(tensor.shape) for tensor in tensors)
        for tensor in tensors:
            writer.write_tensor_data(gguf.quantize(_values(tensor, config), tensor.type))
            done += math.prod(tensor.shape)
            report(f"Converting {name}", done, total)
        if factors is not None:
            writer.write_tensor_data(factors)
        writer.close()


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Rope settings, from the layout of either transformers 4 or 5."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000), "rope_type": rope.get("type", "default"), **rope}


def _write_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    rope = _rope(config)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def _rope_factors(config: dict[str, Any]) -> np.ndarray | None:
    """Llama 3 slows long wavelengths by `factor`, keeps short ones and blends those between."""
    rope = _rope(config)
    if rope["rope_type"] != "llama3":
        return None
    size = _head_size(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)


def _list_tensors(
    folder: Path, config: dict[str, Any], wanted: TensorType, files: ExitStack
) -> list[_Tensor]:
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not paths:
        raise EngineError(f"{folder} holds no .safetensors weights.")
    if (shard := re.search(r"-of-(\d+)$", paths[0].stem)) and len(paths) < int(shard[1]):
        raise EngineError(f"{folder} holds only {len(paths)} of the model's {int(shard[1])} weight files.")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = []
    for path in paths:
        file = files.enter_context(_open_weights(path))
        for key in file.offset_keys():
            if key.endswith("rotary_emb.inv_freq"):
                continue
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise EngineError(f"{path} holds the tensor {key}, which a Llama model does not have.")
            shape = tuple(file.get_slice(key).get_shape())
            whole_blocks = shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0
            kind = TensorType.F32 if len(shape) == 1 else wanted if whole_blocks else TensorType.F16
            tensors.append(_Tensor(file, key, name, shape, kind))
    return tensors


def _open_weights(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise EngineError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder.") from None
        raise EngineError(f"{path} is damaged or incomplete: {error}") from None


def _values(tensor: _Tensor, config: dict[str, Any]) -> np.ndarray:
    values: np.ndarray = tensor.file.get_tensor(tensor.key).to(torch.float32).numpy()
    if ".attn_q." in tensor.name or ".attn_k." in tensor.name:
        # Hugging Face rotates the two halves of a head against each other; GGUF rotates neighbours.
        halves = values.reshape(-1, 2, _head_size(config) // 2, *values.shape[1:])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    return values
