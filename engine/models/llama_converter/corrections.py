"""Bridges the gaps between what transformers saves and what llama.cpp's converter expects.

That converter is written for the repositories of the models' makers. `model` is an instance of its `TextModel`.
"""

from typing import Any

import gguf

from engine.models.families import FAMILIES, Architecture, Config
from engine.models.sampler_defaults import write_sampler_defaults
from engine.models.saved_model import cannot_convert, text_config
from engine.models.vocabulary import has_known_vocabulary, write_named_tokens, write_vocabulary

_GRANITE_LAYERS = {"full_attention": "attention", "linear_attention": "mamba"}
_NEMOTRON_LAYERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}


def corrected_config(config: Config) -> Config:
    """Spells the settings as the converter reads them. It changes `config` and returns it."""
    text = text_config(config)
    rotated = (text.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
    match text.get("model_type"):
        case "gpt_neox" | "cohere2":
            text.setdefault("rotary_pct", rotated)
        case "bamba":
            text.setdefault(
                "attn_rotary_emb", int(rotated * text["hidden_size"] / text["num_attention_heads"])
            )
        case "deepseek_v3" | "glm4_moe_lite":
            text.setdefault("scoring_func", "sigmoid")
            text.setdefault("first_k_dense_replace", (text.get("mlp_layer_types") or []).count("dense"))
        case "gemma4_text" if not text.get("global_head_dim"):
            # transformers saves the global layers' head size only if it differs from the other layers'.
            sizes = [layer.get("head_dim") for layer in (text.get("per_layer_config") or {}).values()]
            text["global_head_dim"] = next(filter(None, sizes), text["head_dim"])
        case "granitemoehybrid" if kinds := text.get("layer_types"):
            text["layer_types"] = [_GRANITE_LAYERS.get(kind, kind) for kind in kinds]
        case "nemotron_h" if kinds := text.get("layers_block_type"):
            text["hybrid_override_pattern"] = "".join(_NEMOTRON_LAYERS[kind] for kind in kinds)
            if "moe" not in kinds:  # transformers saves these for a dense model too.
                for key in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
                    text.pop(key, None)
    return config


def correct_tensors(model: Any) -> None:
    """Call this before the converter reads the tensors."""
    if model.hparams.get("model_type") == "gemma3_text":
        factor, add = Architecture(model.hparams).query_factor, model.gguf_writer.add_tensor
        model.gguf_writer.add_tensor = lambda name, data, **options: add(
            name, data * factor if ".attn_q_norm." in name else data, **options
        )
    if model.hparams.get("model_type") == "bamba":
        _pair_only_the_rotated_rows(model)


def _pair_only_the_rotated_rows(model: Any) -> None:
    """llama.cpp rotates neighbours. The converter would pair the halves of a head, though only a part rotates."""
    config, modify = model.hparams, model.modify_tensors
    size, rotated = config["hidden_size"] // config["num_attention_heads"], config["attn_rotary_emb"]
    order = [*(row // 2 + row % 2 * rotated // 2 for row in range(rotated)), *range(rotated, size)]

    def modified(values: Any, name: str, layer: int | None) -> Any:
        if ".q_proj." in name or ".k_proj." in name:
            values = values.reshape(-1, size, *values.shape[1:])[:, order].reshape(values.shape)
        return modify(values, name, layer)

    model.undo_permute, model.modify_tensors = False, modified


def correct_settings(model: Any) -> None:
    """Adds the settings that llama.cpp reads, but which its converter leaves at the makers' values."""
    writer, config = model.gguf_writer, model.hparams
    write_sampler_defaults(writer, gguf.Metadata.load_generation_config(model.dir_model))
    if writer.arch == "llama" and config.get("sliding_window"):
        writer.add_sliding_window(config["sliding_window"])
    if writer.arch in ("gemma3", "gpt-oss") and (kinds := config.get("layer_types")):
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in kinds])
    if writer.arch in ("gemma4", "muse-glimmer") and not config.get("final_logit_softcapping"):
        writer.add_final_logit_softcapping(0.0)  # Without the key, llama.cpp caps the logits at 30.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        writer.add_bool("workbench.truncates_yarn", rope.get("truncate", True))
    if config.get("model_type") == "granitemoehybrid":  # For this family, the key turns RoPE on.
        writer.add_rope_scaling_finetuned(config.get("position_embedding_type") == "rope")


def correct_vocabulary(model: Any, name: str) -> None:
    """Lets our writer of vocabularies stand in for the converter's, where that one fails or is wrong.

    The converter knows a pre-tokenizer only by the tokens that it gives for one text, so it refuses a
    retrained vocabulary. Without a `tokenizer.model`, it writes SentencePiece without the order of merges.
    """
    folder, writer, theirs = model.dir_model, model.gguf_writer, model.set_vocab

    def ours() -> None:
        embeddings = writer.tensors[0].get("token_embd.weight")
        size = embeddings.shape[0] if embeddings else model.hparams["vocab_size"]
        write_vocabulary(writer, folder, model.hparams | {"vocab_size": size})

    def sentencepiece_without_a_model() -> None:
        raise FileNotFoundError("tokenizer.model")

    def either() -> None:
        if model.hparams.get("model_type") in FAMILIES and has_known_vocabulary(folder):
            return ours()
        before = dict(writer.kv_data[0])
        try:
            theirs()
            return write_named_tokens(writer, folder)
        except Exception as error:
            failure = error
        if (folder / "tokenizer.json").exists():
            writer.kv_data[0] = before
            return ours()
        if "trust_remote_code" in str(failure):
            raise cannot_convert(name, "its tokenizer needs the repository's own code, which is never run")
        raise cannot_convert(name, f"its tokenizer could not be read ({type(failure).__name__}: {failure})")

    model.set_vocab, model._set_vocab_llama_hf = either, sentencepiece_without_a_model
