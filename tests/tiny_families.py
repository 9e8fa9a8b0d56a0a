"""Tiny random models of the families that llama.cpp's converter converts for us, kept between test runs.

All have 320 tokens, of which 1 begins a text and 2 ends it, and `tiny_models.TEMPLATE`.
"""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import platformdirs
from filelock import FileLock

from engine.models.llama_converter import archive

WINDOW = 9
TEMPERATURE_STEP = 16  # Ministral 3's attention temperature rises after this many positions
SHAPE = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_QWEN = {
    "layer_types": [_LINEAR, _FULL, _LINEAR, _FULL],
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "beta_fast": 32.0, "beta_slow": 1.0}
FAMILIES = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN
    | {"intermediate_size": None, "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING, _FULL] * 3,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "global_head_dim": 64,
        "final_logit_softcapping": 30.0,
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 32,
        "use_double_wide_mlp": True,
    },
    "gpt_oss": {
        "sliding_window": WINDOW,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        # The published models also say `"truncate": False`, which stock llama.cpp ignores.
        "rope_parameters": _YARN | {"factor": 32.0, "original_max_position_embeddings": 128},
    },
    "ministral3": {
        "num_hidden_layers": 2,
        "rope_parameters": _YARN
        | {"factor": 256.0, "original_max_position_embeddings": TEMPERATURE_STEP}
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    },
    "olmo3": {"sliding_window": WINDOW, "head_dim": None},
    "lfm2": {"layer_types": ["conv", _FULL, "conv", _FULL], "head_dim": None, "block_multiple_of": 32},
    "granitemoehybrid": {
        "layer_types": [_LINEAR, _FULL, _LINEAR, _FULL],
        "head_dim": None,
        "intermediate_size": 64,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_d_state": 32,
        "mamba_chunk_size": 16,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
        "logits_scaling": 1.5,
        "position_embedding_type": "nope",
    },
    "nemotron_h": {
        "layers_block_type": [_LINEAR, _FULL, "mlp", _LINEAR, _FULL, "mlp"],
        "num_hidden_layers": None,
        "mamba_num_heads": 4,
        "mamba_head_dim": 64,
        "ssm_state_size": 32,
        "n_groups": 2,
        "chunk_size": 16,
    },
}

_ROOT = Path(__file__).parents[1]
_HOME = platformdirs.user_cache_path("pie-workbench-tests")


@functools.cache
def _cache():
    """The folder's name changes with the recipe, and with the code that converts."""
    models = _ROOT / "engine" / "models"
    recipe = [Path(__file__), Path(__file__).with_name("tiny_models.py"), models / "vocabulary.py"]
    recipe += sorted(models.glob("llama_converter/*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in recipe))
    digest.update(f"{version('transformers')} {version('torch')} {archive.SHA256}".encode())
    return _HOME / "tiny-families" / digest.hexdigest()[:12]


def saved(family):
    """Returns the folder that transformers saved, and its F32 GGUF file. Tests must change neither."""
    cache = _cache()
    if not (path := cache / f"{family}.gguf").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "lock"):
            if not path.exists():  # One process makes them all, because its imports take most of the time.
                command = [sys.executable, "-m", "tests.tiny_families", cache, llama_converter()]
                made = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
                assert path.exists(), made.stderr[-4000:]
    return cache / family, path


def llama_converter():
    """Returns the folder of llama.cpp's converter in the tests' shared home, whatever the current home is."""
    with mock.patch.dict(os.environ, PIE_WORKBENCH_HOME=str(_HOME)):
        return archive.installed(lambda *_: None)


def save(folder, family, tokenizer=None, **changes):
    """Saves a model of one of `FAMILIES`, with some settings changed."""
    from transformers import AutoConfig

    settings = {
        key: value for key, value in (SHAPE | FAMILIES[family] | changes).items() if value is not None
    }
    save_config(folder, AutoConfig.for_model(family, **settings), tokenizer)


def save_config(folder, config, tokenizer=None, auto_class="AutoModelForCausalLM"):
    import torch
    import transformers

    from tests import tiny_models

    usual = {"gemma4": tiny_models.gemma4, "qwen3_": tiny_models.qwen}.get(config.model_type[:6])
    tiny_models.save_tokenizer(folder, tokenizer or (usual or tiny_models.byte_level)())
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config)
    with torch.no_grad():
        for name, values in model.state_dict().items():
            if name.endswith("A_log"):  # A state must fade slowly, or a wrong one would soon be forgotten.
                values.uniform_(-5, -2)
            elif name.endswith("dt_bias"):
                values.uniform_(-2, 0)
            elif "conv" in name and values.ndim == 3:
                values.normal_(0, 0.5)
            elif values.ndim == 1 or name.endswith("bias"):  # or one in the wrong place would change nothing
                values += 0.2 * torch.randn_like(values)
            if config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                values *= 0.2  # Gemma 4 does not scale its attention, which would then see a single token.
    model.save_pretrained(folder)


def _make_all(cache, source):
    from engine.models.llama_converter.job import Converter

    for old in cache.parent.iterdir():
        if old.stat().st_mtime < time.time() - 24 * 3600:
            shutil.rmtree(old, ignore_errors=True)
    converter = Converter(source)
    for family in FAMILIES:
        if not (path := cache / f"{family}.gguf").exists():
            shutil.rmtree(folder := cache / family, ignore_errors=True)
            save(folder, family)
            converter.convert(folder, draft := path.with_suffix(".partial"), family, "F32", lambda *_: None)
            draft.replace(path)


if __name__ == "__main__":
    _make_all(*map(Path, sys.argv[1:]))
