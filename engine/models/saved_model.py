"""Reads a folder as transformers saves it, and tells whether the model in it can be converted."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from engine.models.families import FAMILIES, Architecture, Config
from engine.models.file_checks import LFS_POINTER
from engine.protocol.errors import EngineError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
DESCRIPTION_FILES = (
    *("config.json", "generation_config.json", "hf_quant_config.json", "model.safetensors.index.json"),
    *(*_VOCABULARY_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("tokenizer_config.json", "chat_template.json", *TEMPLATE_FILES.values()),
)

_GENERATES = re.compile("CausalLM|LMHeadModel|ConditionalGeneration|Chat")
_QUANTIZATION_METHODS = ("bitnet", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")


def cannot_convert(name: str, problem: str) -> EngineError:
    return EngineError(f"Cannot convert {name}: {problem}. Use a GGUF file of this model.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise EngineError(f"{path} is damaged: {error}") from None


def text_config(config: Config) -> Config:
    """Returns the settings of the language model, which a multimodal model keeps a level down."""
    inner = config.get("text_config") or config.get("llm_config")
    return inner if isinstance(inner, dict) else config


def generates_text(config: Config) -> bool:
    named = _GENERATES.search(str([config.get("architectures"), text_config(config).get("architectures")]))
    return bool(named) and not config.get("is_encoder_decoder")


def problem_of(files: Collection[str], config: Config) -> str | None:
    """Returns why neither converter takes the model, as far as can be told without llama.cpp's."""
    kind, text = str(config.get("model_type", "unknown")), text_config(config)
    quantized = config.get("quantization_config") or config.get("quantization")  # the second is MLX's
    method = quantized.get("quant_method") if isinstance(quantized, dict) else None
    if kind not in FAMILIES and not generates_text(config):
        return f"its architecture is {kind!r}, and it is not saved as a causal language model"
    if quantized and method not in _QUANTIZATION_METHODS:
        return f"its weights are already quantized, with {method or 'a method that has no name'}"
    if str(text.get("model_type")) in FAMILIES and (unusual := Architecture(text).problem):
        return unusual
    if kind == "exaone4" and config.get("sliding_window") and config.get("num_hidden_layers") != 64:
        return "llama.cpp gives EXAONE 4 its sliding window only if it has 64 layers"
    if text.get("model_type") == "gemma3n_text" and text.get("final_logit_softcapping", 30) != 30:
        return "llama.cpp always caps Gemma 3n's logits at 30"
    if not any(name in files for name in _VOCABULARY_FILES):
        return "it has no tokenizer.json"
    return None


def file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.exists()}


def read_config(folder: Path, name: str) -> Config:
    """Returns the model's configuration. Raises EngineError if it shows that the model cannot be converted."""
    config = read_json(folder / "config.json")
    if problem := problem_of(file_names(folder), config):
        raise cannot_convert(name, problem)
    return config


def weight_files(folder: Path) -> list[Path]:
    """Returns the model's safetensors files. Raises EngineError if one is missing or damaged."""
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not paths:
        raise EngineError(
            f"{folder} holds no .safetensors weights. Pickled weights are never opened, as they can run code."
        )
    if (shard := re.search(r"-of-(\d+)$", paths[0].stem)) and len(paths) < int(shard[1]):
        raise EngineError(f"{folder} holds only {len(paths)} of the model's {int(shard[1])} weight files.")
    for path in paths:
        _check_weights(path)
    return paths


def _check_weights(path: Path) -> None:
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise EngineError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder.") from None
        raise EngineError(f"{path} is damaged or incomplete: {error}") from None
