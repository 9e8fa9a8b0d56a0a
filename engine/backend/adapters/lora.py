"""Reads a LoRA from a PEFT folder or a GGUF file. It refuses any LoRA that we would apply wrongly."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from engine.backend.adapters.adapter import Lora, Matrices, fused, joints_of
from engine.backend.adapters.peft_layout import Base, PeftLayout
from engine.protocol.errors import EngineError
from engine.protocol.values import LoraFile
from engine.scheduler.work import Floats

MAX_RANK = 1024
_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
# These settings of PEFT change what a LoRA computes. Its tensors do not always show that they were used.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "alora_invocation_tokens": "activation by tokens (aLoRA)",
    "layer_replication": "replicated layers",
    "target_parameters": "parameters as targets",
}
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class _Part(NamedTuple):
    module: str  # This is the file's own name for the matrix.
    name: str  # This is GGUF's name for it.
    down: Floats
    up: Floats  # The scale is already multiplied in.


def read_lora(file: LoraFile, base: Base) -> Lora:
    path = Path(file.path)
    try:
        if base.rescaled:
            raise ValueError(
                "the model's file stores its matrices scaled or rotated; use another quantization"
            )
        parts = _from_peft(path, base) if path.is_dir() else _from_gguf(path, base)
        with np.errstate(all="ignore"):
            matrices = _placed(list(parts), base)
    except OSError as error:
        place, reason = error.filename or path, error.strerror or error
        raise EngineError(f"Cannot read the LoRA {place}: {reason}.") from None
    except (ValueError, SafetensorError) as error:
        raise EngineError(f"Cannot use the LoRA {path}: {error}.") from None
    except (LookupError, TypeError, ArithmeticError, re.error) as error:
        raise EngineError(f"Cannot use the LoRA {path}: it is damaged ({error!r}).") from None
    digest = blake3()
    for target, pair in sorted(matrices.items()):
        digest.update(repr(target).encode() + b"".join(each.tobytes() for each in pair))
    return Lora(matrices, int.from_bytes(digest.digest(6)))


def _from_gguf(path: Path, base: Base) -> Iterator[_Part]:
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ValueError(f"it is neither a GGUF file nor a folder with an {_CONFIG}")
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError):
        raise ValueError("it is truncated or damaged") from None

    def value(key: str) -> Any:
        return reader.fields[key].contents() if key in reader.fields else None

    if value("adapter.type") != "lora":
        raise ValueError("it is a model, or another kind of GGUF file")
    if (architecture := value("general.architecture")) != base.architecture:
        raise ValueError(f"it is for a {architecture} model, and this is a {base.architecture} one")
    if value("adapter.alora.invocation_tokens"):
        raise ValueError(f"it uses {_VARIANTS['alora_invocation_tokens']}, which is not supported")
    tensors = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    for module, down, up in _pairs(tensors, ".weight.lora_a", ".weight.lora_b"):
        yield _Part(module, module, down, up * ((value("adapter.lora.alpha") or len(down)) / len(down)))


def _from_peft(folder: Path, base: Base) -> Iterator[_Part]:
    config = _peft_config(folder)
    if not (folder / _TENSORS).exists():
        raise ValueError(f"it has no {_TENSORS}; pickled weights are never opened")
    with safe_open(folder / _TENSORS, "pt") as stored:
        names = stored.keys()
        tensors = {name: stored.get_tensor(name).float().numpy() for name in names}
    layout = PeftLayout(base)
    for key, down, up in _pairs(tensors, ".lora_A.weight", ".lora_B.weight"):
        module, rank = key.removeprefix("base_model.model."), len(down)
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        scale = next(own, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        for name, first, second in layout.convert(module, down, up):
            yield _Part(module, name, first, second * float(scale))


def _peft_config(folder: Path) -> dict[str, Any]:
    if not (folder / _CONFIG).exists():
        raise ValueError(f"it has no {_CONFIG}")
    try:
        config = dict(json.loads((folder / _CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"its {_CONFIG} is damaged: {error}") from None
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its kind is {config.get('peft_type')}, not LORA")
    for key, variant in _VARIANTS.items():
        if config.get(key):
            raise ValueError(f"it uses {variant}, which is not supported")
    if str(start := config.get("init_lora_weights")).lower().startswith(_REWRITES_BASE):
        raise ValueError(f"it was trained on a base that {start} had changed; save it as a plain LoRA")
    return config


def _pairs(tensors: Mapping[str, Floats], down: str, up: str) -> Iterator[tuple[str, Floats, Floats]]:
    modules = [name.removesuffix(down) for name in tensors if name.endswith(down)]
    if odd := sorted(tensors.keys() ^ {module + end for module in modules for end in (down, up)}):
        raise ValueError(f"{odd[0]} is not one of a pair of low-rank matrices")
    if not modules:
        raise ValueError("it holds no matrices")
    for module in modules:
        first, second = tensors[module + down], tensors[module + up]
        if not (first.ndim == second.ndim == 2 and 1 <= len(first) == second.shape[1] <= MAX_RANK):
            raise ValueError(f"{module} is not a product of two matrices of rank 1 to {MAX_RANK}")
        yield module, first, second


def _placed(parts: list[_Part], base: Base) -> Matrices:
    shapes, matrices = base.shapes_with_parts, {}
    for part in parts:
        block = re.fullmatch(r"blk\.(\d+)\.([\w.]+)", part.name)
        if not block or (target := (int(block[1]), block[2])) not in shapes:
            raise ValueError(
                f"it changes {part.module}, which is not among this model's attention, recurrent and dense feed-forward matrices"
            )
        if (own := (part.down.shape[1], len(part.up))) != shapes[target]:
            mismatch = "its {} maps {} values to {}, not {} to {}".format(part.module, *own, *shapes[target])
            raise ValueError(f"it is for another model: {mismatch}")
        if not (np.isfinite(part.down).all() and np.isfinite(part.up).all()):
            raise ValueError(f"{part.module} has values that are not finite")
        factor = base.query_factor if target[1] == "attn_q" else 1
        matrices[target] = part.down.astype(np.float32), factor * part.up.astype(np.float32)
    return fused(matrices, joints_of(base.shapes, base.widths))
