"""Our own converter from safetensors to GGUF. It reads one tensor at a time."""

import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from safetensors import safe_open

from engine.jobs import Report
from engine.models.families import Architecture
from engine.models.file_checks import check_space
from engine.models.sampler_defaults import write_sampler_defaults
from engine.models.saved_model import read_config, read_json, weight_files
from engine.models.vocabulary import write_vocabulary
from engine.protocol.errors import EngineError

_FILE_TYPES = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "F32": gguf.LlamaFileType.ALL_F32,
}

_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
_TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")  # GPT-2's Conv1D
_EXACT = ("ffn_gate_inp.weight", "position_embd.weight")  # small, and rounding them costs much


class _Tensor(NamedTuple):
    parts: list[tuple[Any, str]]  # a file and a key; for experts, one for each
    name: str
    shape: tuple[int, ...]
    type: TensorType


def convert(folder: Path, target: Path, name: str, quantization: str, report: Report) -> None:
    config = read_config(folder, name)
    model = Architecture(config)
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[model.architecture])
    writer.add_name(name)
    writer.add_file_type(_FILE_TYPES[quantization])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    write_sampler_defaults(writer, read_json(folder / "generation_config.json"))
    try:
        model.write(writer)
        write_vocabulary(writer, folder, config)
    except KeyError as error:
        raise EngineError(f"Cannot convert {name}: its configuration lacks {error}.") from None

    with ExitStack() as files:
        tensors = _list_tensors(folder, model, TensorType[quantization], files)
        factors = model.rope_factors
        shapes = [gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type) for tensor in tensors]
        check_space(target.parent, sum(map(math.prod, shapes)), f"Converting {name}", "PIE_WORKBENCH_HOME")
        for tensor, shape in zip(tensors, shapes, strict=True):
            writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), math.prod(shape), tensor.type)
        if factors is not None:
            writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done, total = 0, sum(math.prod(tensor.shape) for tensor in tensors)
        for tensor in tensors:
            writer.write_tensor_data(gguf.quantize(_values(tensor, model), tensor.type))
            done += math.prod(tensor.shape)
            report(f"Converting {name}", done, total)
        if factors is not None:
            writer.write_tensor_data(factors)
        writer.close()


def _list_tensors(folder: Path, model: Architecture, wanted: TensorType, files: ExitStack) -> list[_Tensor]:
    names = gguf.get_tensor_name_map(model.architecture, model.config["num_hidden_layers"])
    found: dict[str, dict[int, tuple[Any, str]]] = {}
    for path in weight_files(folder):
        file = files.enter_context(safe_open(path, "pt"))
        for key in file.offset_keys():
            if key.endswith(_BUFFERS):
                continue
            name = names.get_name(_EXPERT.sub("", key), try_suffixes=(".weight", ".bias"))
            if name is None:
                family = model.config["model_type"]
                raise EngineError(f"{path} holds the tensor {key}, which a {family} model does not have.")
            found.setdefault(name, {})[int(expert[1]) if (expert := _EXPERT.search(key)) else -1] = file, key
    tensors = []
    for name, numbered in found.items():
        file, key = (parts := [numbered[number] for number in sorted(numbered)])[0]
        shape = tuple(file.get_slice(key).get_shape())[:: -1 if key.endswith(_TRANSPOSED) else 1]
        whole_blocks = shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0
        exact = len(shape) == 1 or name.endswith(_EXACT)
        kind = TensorType.F32 if exact else wanted if whole_blocks else TensorType.F16
        tensors.append(_Tensor(parts, name, shape if -1 in numbered else (len(parts), *shape), kind))
    return tensors


def _values(tensor: _Tensor, model: Architecture) -> np.ndarray:
    name, parts = tensor.name, [file.get_tensor(key) for file, key in tensor.parts]
    joined = torch.stack(parts) if len(tensor.shape) > parts[0].ndim else parts[0]
    values: np.ndarray = joined.float().numpy()
    if tensor.parts[0][1].endswith(_TRANSPOSED):
        return np.ascontiguousarray(values.T)
    if model.architecture is gguf.MODEL_ARCH.LLAMA and (".attn_q." in name or ".attn_k." in name):
        # Hugging Face rotates the two halves of a head against each other; GGUF's Llama rotates neighbours.
        halves = values.reshape(-1, 2, model.head_size // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    if model.is_gemma:
        values = values + 1 if name.endswith("norm.weight") else values  # Gemma adds that as it runs
        last_of_query = ".attn_q_norm." if model.architecture is gguf.MODEL_ARCH.GEMMA3 else ".attn_q."
        return values * np.float32(model.query_factor) if last_of_query in name else values
    return values
