"""Translates the Hugging Face configuration of each family that our own converter takes into GGUF metadata."""

import math
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import MODEL_ARCH

Config = dict[str, Any]

_GELU = ("gelu_pytorch_tanh", "gelu_new")


class Family(NamedTuple):
    architecture: MODEL_ARCH
    activations: tuple[str, ...] = ("silu",)
    rope_types: tuple[str, ...] = ("default", "linear")
    requires: Config = {}  # noqa: RUF012  # settings that llama.cpp's graph has built in
    further_rope_types: tuple[str, ...] = ("yarn",)  # These need llama.cpp's converter.


_NO_WINDOW = {"use_sliding_window": False}
_EXPERTS_IN_EVERY_LAYER = {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
_CAUSAL_UNCAPPED = {"use_bidirectional_attention": False, "attn_logit_softcapping": None}
_USUAL_SCALING = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
FAMILIES = {
    "llama": Family(MODEL_ARCH.LLAMA, rope_types=("default", "linear", "llama3")),
    "mistral": Family(MODEL_ARCH.LLAMA),
    "qwen2": Family(MODEL_ARCH.QWEN2, requires=_NO_WINDOW),
    "qwen3": Family(MODEL_ARCH.QWEN3, requires=_NO_WINDOW),
    "qwen3_moe": Family(MODEL_ARCH.QWEN3MOE, requires=_NO_WINDOW | _EXPERTS_IN_EVERY_LAYER),
    "gemma2": Family(MODEL_ARCH.GEMMA2, _GELU, further_rope_types=()),
    "gemma3_text": Family(MODEL_ARCH.GEMMA3, _GELU, requires=_CAUSAL_UNCAPPED),
    "phi3": Family(MODEL_ARCH.PHI3, rope_types=("default",), further_rope_types=("longrope", "su")),
    "gpt2": Family(MODEL_ARCH.GPT2, _GELU, requires=_USUAL_SCALING),
}
_GPT2_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
}
_GEMMA_27B_LAYERS = {MODEL_ARCH.GEMMA2: 46, MODEL_ARCH.GEMMA3: 62}


class Architecture:
    """One model's configuration. Its methods raise KeyError for a setting that is missing."""

    def __init__(self, config: Config) -> None:
        self.config = config | {new: config[old] for old, new in _GPT2_NAMES.items() if old in config}
        self.family = FAMILIES[config["model_type"]]
        self.architecture = self.family.architecture
        self.is_gemma = self.architecture in _GEMMA_27B_LAYERS

    @property
    def problem(self) -> str | None:
        """Returns why llama.cpp would compute this model wrongly, or None if it would not."""
        config, family = self.config, self.family
        activation = config.get("hidden_activation") or config.get("hidden_act") or family.activations[0]
        if activation not in family.activations:
            return f"its activation is {activation!r}, not {family.activations[0]!r}"
        if (scaling := self._rope()["rope_type"]) not in family.rope_types + family.further_rope_types:
            return f"its rope scaling is {scaling!r}"
        if self.is_gemma and "sliding_attention" not in config.get("layer_types", ["sliding_attention"]):
            return "none of its layers has a sliding window"
        capped = all(config.get(f"{part}_logit_softcapping") for part in ("attn", "final"))
        if self.architecture is MODEL_ARCH.GEMMA2 and not capped:
            return "it does not cap its logits"
        wrong = (key for key, value in family.requires.items() if config.get(key) not in (None, value))
        return next((f"its {key} is {config[key]!r}" for key in wrong), None)

    @property
    def has_plain_rope(self) -> bool:
        """Returns whether `write` knows the model's rope scaling."""
        return self._rope()["rope_type"] in self.family.rope_types

    @property
    def head_size(self) -> int:
        config = self.config
        return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])

    @property
    def query_factor(self) -> float:
        """Returns the factor that corrects llama.cpp's guess at Gemma's attention scale."""
        config, guess = self.config, self.head_size
        if config["num_hidden_layers"] == _GEMMA_27B_LAYERS[self.architecture]:
            guess = config["hidden_size"] // config["num_attention_heads"]
        return math.sqrt(guess / config.get("query_pre_attn_scalar", 256))

    @property
    def rope_factors(self) -> np.ndarray | None:
        """Llama 3 slows long wavelengths by `factor`, keeps short ones and blends those between."""
        rope, size = self._rope(), self.head_size
        if rope["rope_type"] != "llama3":
            return None
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
        return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)

    def write(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_head_count(config["num_attention_heads"])
        if self.architecture is MODEL_ARCH.GPT2:
            writer.add_feed_forward_length(config.get("n_inner") or 4 * config["hidden_size"])
            writer.add_layer_norm_eps(config["layer_norm_epsilon"])
            return
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        self._write_rope(writer)
        if config.get("sliding_window") and "use_sliding_window" not in self.family.requires:
            writer.add_sliding_window(config["sliding_window"])
        if self.is_gemma:
            self._write_gemma(writer)
        if self.architecture is MODEL_ARCH.QWEN3MOE:
            writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
            writer.add_expert_used_count(config["num_experts_per_tok"])
            writer.add_expert_feed_forward_length(config["moe_intermediate_size"])

    def _rope(self, layers: str = "full_attention") -> Config:
        """Returns the RoPE settings, from the layout of either transformers 4 or transformers 5."""
        config = self.config
        given = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope: Config = given.get(layers) or given
        defaults = {"rope_theta": config.get("rope_theta", 10000), "rope_type": rope.get("type", "default")}
        return defaults | rope

    def _write_rope(self, writer: gguf.GGUFWriter) -> None:
        rope = self._rope()
        share = rope.get("partial_rotary_factor") or self.config.get("partial_rotary_factor") or 1
        writer.add_rope_dimension_count(int(self.head_size * share))
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        if self.architecture is MODEL_ARCH.PHI3:
            writer.add_rope_scaling_orig_ctx_len(self.config["max_position_embeddings"])

    def _write_gemma(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        if kinds := config.get("layer_types"):
            writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in kinds])
        elif period := config.get("sliding_window_pattern"):
            writer.add_sliding_window_pattern(period)
        local = config.get("rope_local_base_freq") or self._rope("sliding_attention")["rope_theta"]
        writer.add_float32(f"{writer.arch}.rope.freq_base_swa", local)
        if self.architecture is MODEL_ARCH.GEMMA2:
            writer.add_string("workbench.query_factor", repr(self.query_factor))  # a LoRA needs it too
            writer.add_attn_logit_softcapping(config["attn_logit_softcapping"])
            writer.add_final_logit_softcapping(config["final_logit_softcapping"])
        elif cap := config.get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(cap)
