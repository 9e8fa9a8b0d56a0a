"""Renames and reorders a PEFT LoRA's matrices as llama.cpp's converter does with the model's own."""

from collections.abc import Iterator
from typing import NamedTuple

import gguf
import numpy as np

from engine.backend.adapters.adapter import Shapes, joints_of, paired
from engine.scheduler.work import Floats

# We know how the matrices of these models' recurrent layers are converted.
_KNOWN_HYBRIDS = ("qwen35", "lfm2", "granitehybrid", "nemotron_h")
# The converter pairs the rows of these models' Q and K. With a rope that rotates neighbours, others may need that too.
_PAIRED = "llama mistral3 smollm3 granite granitemoe granitehybrid olmo minicpm internlm2 deepseek deci arcee arctic baichuan xverse"
_CONVERT_IT = "convert it with llama.cpp's convert_lora_to_gguf.py"


class Base(NamedTuple):
    """The model that a LoRA has to fit."""

    architecture: str
    shapes: Shapes
    widths: tuple[int, ...]  # of Q, K and V
    heads: int
    paired_head: int | None
    query_factor: float
    rescaled: bool = False  # Its products are scaled or rotated, so a LoRA cannot simply add to them.

    @property
    def shapes_with_parts(self) -> Shapes:
        parts = {
            (layer, name): (self.shapes[layer, joint][0], outputs)
            for (layer, joint), own in joints_of(self.shapes, self.widths).items()
            for name, outputs in own.items()
        }
        return {**self.shapes, **parts}


class PeftLayout:
    def __init__(self, base: Base) -> None:
        self._base = base._replace(shapes=base.shapes_with_parts)
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == base.architecture)
        self._names = gguf.get_tensor_name_map(architecture, max(base.shapes, default=(0, ""))[0] + 1)

    def convert(self, module: str, down: Floats, up: Floats) -> Iterator[tuple[str, Floats, Floats]]:
        """Yields GGUF's name and matrices for each product that the module becomes. An unknown name is empty."""
        base, module = self._base, module.replace("language_model.", "", 1)
        if base.architecture.startswith("granite") and ".shared_mlp." in module:
            yield from self._granite_feed_forward(module, down, up)
            return
        spellings = module, module.removeprefix("transformer."), module.replace("model.", "backbone.", 1)
        name = next(filter(None, map(self._names.get_name, spellings)), "")
        layer, kind = (int(name.split(".")[1]), name.split(".")[2]) if name.startswith("blk.") else (-1, "")
        if kind in ("attn_q", "attn_k") and (layer, "attn_q") in base.shapes:
            head = base.paired_head
            if head and base.architecture not in _PAIRED.split():
                raise ValueError(
                    f"we do not know how {base.architecture} orders the rows of {module}; {_CONVERT_IT}"
                )
            if base.architecture.startswith("nemotron_h"):  # It has no rope, and is paired all the same.
                head = base.shapes[layer, "attn_q"][1] // base.heads
            up = paired(up, head) if head and not len(up) % head else up
        of_delta_net = kind in ("attn_qkv", "attn_gate") and (layer, "ssm_out") in base.shapes
        if of_delta_net or kind.startswith(("ssm_", "shortconv")):
            if not base.architecture.startswith(_KNOWN_HYBRIDS):
                raise ValueError(f"it changes the recurrent {module}; {_CONVERT_IT}")
            if base.architecture.startswith("qwen35") and base.shapes.get((layer, kind)) == (
                down.shape[1],
                len(up),
            ):
                down, up = self._interleave_value_heads(layer, kind, down, up)
        yield name, down, up

    def _granite_feed_forward(
        self, module: str, down: Floats, up: Floats
    ) -> Iterator[tuple[str, Floats, Floats]]:
        """Granite computes its gate and up products in one."""
        layer = int(module.split(".")[-3])
        name = f"blk.{layer}.ffn_{{}}" + "_shexp" * ((layer, "ffn_down_shexp") in self._base.shapes)
        if module.endswith("output_linear"):
            yield name.format("down"), down, up
        else:
            yield name.format("gate"), down, up[: len(up) // 2]
            yield name.format("up"), down, up[len(up) // 2 :]

    def _interleave_value_heads(
        self, layer: int, kind: str, down: Floats, up: Floats
    ) -> tuple[Floats, Floats]:
        """Qwen 3.5 keeps the value heads of one key head together. ggml takes one of each key head in turn."""
        shapes = self._base.shapes
        values, heads = shapes[layer, "attn_gate"][1], shapes[layer, "ssm_beta"][1]
        first = shapes[layer, "attn_qkv"][1] - values  # The queries and the keys come first.
        key_heads = first // 2 // (values // heads)

        def order(size: int) -> np.ndarray:
            return np.arange(size).reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).ravel()

        if kind == "ssm_out":
            return down[:, order(values)], up
        if kind == "attn_qkv":
            return down, np.vstack([up[:first], up[first:][order(values)]])
        return down, up[order(len(up))]
