"""The models that llama.cpp's converter converts for us, against transformers, and what it is kept from doing."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import closing

import gguf
import llama_cpp
import numpy as np
import psutil
import pytest
import sentencepiece
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.models import fetch_and_convert
from engine.models.llama_converter import archive
from engine.models.sources import Folder
from engine.protocol import events
from engine.protocol.commands import ListModels, LoadModel, SetFolder
from engine.protocol.errors import EngineError
from tests import tiny_families, tiny_models
from tests.support import MODEL, Engine, alive, wait_until
from tests.tiny_families import FAMILIES, SHAPE, save, save_config

TEXT = "the other fox saw 12345 towns,  né 中"
X = np.random.default_rng(0).integers(3, 280, 99).tolist()
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# The imports take most of a conversion's time, so one process converts all the variants.
BATCH = """
import sys
from pathlib import Path
from engine.models.llama_converter.job import Converter
from engine.protocol.errors import EngineError
converter = Converter(Path(sys.argv[1]))
for folder in map(Path, sys.argv[2:]):
    try:
        step = "check"
        converter.check(folder, "it")
        step = "convert"
        converter.convert(folder, folder.with_suffix(".gguf"), "it", "F32", lambda *_: None)
    except EngineError as error:
        folder.with_suffix(".error").write_text(f"{step}: {error}")
"""


def convert(source):
    return fetch_and_convert.prepare(str(source), lambda *_, **__: None)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def plain(family, tokenizer=None, **settings):
    config = {key: value for key, value in (SHAPE | settings).items() if value is not None}
    return lambda folder: save_config(
        folder, AutoConfig.for_model(family, **config), tokenizer and tokenizer()
    )


def wrapped(family, text, vision, tokenizer=None, **settings):
    def make(folder):
        config = AutoConfig.for_model(family, text_config=SHAPE | text, vision_config=vision, **settings)
        save_config(folder, config, tokenizer and tokenizer(), "AutoModelForImageTextToText")

    return make


def with_smollm_tokenizer(folder):
    save(folder, "olmo3", vocab_size=49152, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def with_sentencepiece_model(folder):
    plain("llama")(folder)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny_models.CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            minloglevel=2,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
        )


def with_code(folder, family="nemotron_h"):
    """The converter asks transformers to trust this family's repositories. The code leaves a marker."""
    save(folder, family)
    code = f"""
        open({str(folder.with_suffix(".marker"))!r}, "w").close()
        from transformers import PreTrainedConfig as Config, PreTrainedTokenizerFast as Tokenizer
    """
    (folder / "custom.py").write_text("\n".join(line.strip() for line in code.splitlines()))
    edit(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]})


def only_with_code(folder):
    with_code(folder)
    edit(folder / "config.json", model_type="custom")
    edit(folder / "tokenizer_config.json", tokenizer_class="Tokenizer")
    (folder / "tokenizer.json").rename(folder / "vocab.json")


class Marking:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return open, (self.marker, "w")


def with_an_index_of_pickles(folder):
    save(folder, "olmo3")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Marking(folder.with_suffix(".marker"))))
    index = {"weight_map": dict.fromkeys(load_file(folder / "model.safetensors"), "pytorch_model.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def with_unknown_splitting():
    tokenizer = tiny_models.byte_level()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel()]
    )
    return tokenizer


def quantized(folder, tensors, **settings):
    """Replaces the weights. `NAME.exact` keeps the model with the values that the new ones stand for."""
    shutil.copytree(folder, folder.with_suffix(".exact"))
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=settings)


def in_fp8(folder):
    save(folder, "ministral3")
    exact, packed = load_file(folder / "model.safetensors"), {}
    for name in [name for name in exact if name.endswith("_proj.weight")]:
        packed[name], packed[f"{name}_scale_inv"] = (
            (exact[name] * 64).to(torch.float8_e4m3fn),
            torch.tensor(1 / 64),
        )
        exact[name] = packed[name].float() / 64
    save_file(exact, folder / "model.safetensors")
    quantized(folder, exact | packed, quant_method="fp8", activation_scheme="static", weight_block_size=None)


def in_mxfp4(folder):
    save(folder, "gpt_oss", num_experts_per_tok=4)  # Rounding must not send a token to another expert.
    exact = load_file(folder / "model.safetensors")
    packed = dict(exact)
    for name in [name for name in exact if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(exact, folder / "model.safetensors")
    quantized(folder, packed, quant_method="mxfp4")


def renamed(architecture):
    def make(folder):
        save(folder, "olmo3")
        edit(folder / "config.json", architectures=[architecture])

    return make


def with_samplers(folder):
    save(folder, "olmo3")
    edit(folder / "generation_config.json", temperature=0.5, top_k=20, top_p="most", min_p=-1)


def with_a_strange_tensor(folder):
    save(folder, "olmo3")
    save_file(load_file(file := folder / "model.safetensors") | {"strange": torch.ones(3)}, file)


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.5] * 16,
    "long_factor": [4.0] * 16,
}
GEMMA3 = {
    "sliding_window": 9,
    "query_pre_attn_scalar": 100,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
NEMOTRON_EXPERTS = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
}
VARIANTS = {
    "yarn": plain("qwen3", tiny_models.qwen, rope_parameters=YARN),
    "longrope": plain(
        "phi3", tiny_models.sentencepiece, rope_parameters=LONG_ROPE, original_max_position_embeddings=1024
    ),
    "gemma 3 with a tower": wrapped(
        "gemma3", GEMMA3, TOWER | {"image_size": 32}, tiny_models.sentencepiece, mm_tokens_per_image=4
    ),
    "qwen 3_5 with a tower": wrapped(
        "qwen3_5",
        FAMILIES["qwen3_5_text"],
        {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 128},
    ),
    "gemma 4 with a tower": wrapped("gemma4", FAMILIES["gemma4_text"], TOWER | {"num_key_value_heads": 2}),
    "ministral with a tower": wrapped(
        "mistral3", FAMILIES["ministral3"] | {"model_type": "ministral3"}, TOWER
    ),
    "gemma 4 with one head size": lambda folder: save(folder, "gemma4_text", global_head_dim=32),
    "gemma 4 without a cap": lambda folder: save(folder, "gemma4_text", final_logit_softcapping=None),
    "ministral with sentencepiece": lambda folder: save(folder, "ministral3", tiny_models.sentencepiece()),
    "granite with rope": lambda folder: save(folder, "granitemoehybrid", position_embedding_type="rope"),
    "nemotron with experts": lambda folder: save(
        folder,
        "nemotron_h",
        layers_block_type=["linear_attention", "moe", "full_attention", "moe"],
        **NEMOTRON_EXPERTS,
    ),
    "fp8": in_fp8,
    "mxfp4": in_mxfp4,
    "a published tokenizer": with_smollm_tokenizer,
}
SQUARE = {"head_dim": None}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_chunk_size": 16}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
LATENT |= SQUARE | EXPERTS | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
MORE_FAMILIES = {
    **{name: plain(name) for name in ("glm4", "seed_oss", "arcee", "hunyuan_v1_dense")},
    **{name: plain(name, **SQUARE) for name in ("cohere", "smollm3", "olmo", "olmo2", "granite", "stablelm")},
    "mixtral": plain("mixtral", tiny_models.sentencepiece, num_local_experts=4),
    "cohere2": plain("cohere2", sliding_window=9, logit_scale=1.0, **SQUARE),
    "gpt_neox": plain("gpt_neox", num_key_value_heads=None, hidden_act="gelu_new", **SQUARE),
    "deepseek_v3": plain("deepseek_v3", first_k_dense_replace=1, **LATENT),
    "glm4_moe_lite": plain("glm4_moe_lite", **LATENT),
    "glm4_moe": plain("glm4_moe", n_routed_experts=4, **EXPERTS),
    "llama4_text": plain("llama4_text", num_local_experts=4, intermediate_size_mlp=160),
    "bamba": plain("bamba", attn_layer_indices=[1, 3], **SQUARE, **MAMBA),
    "falcon_h1": plain("falcon_h1", mamba_d_ssm=256, **MAMBA),
    "jamba": plain("jamba", num_experts=4, attn_layer_period=2, attn_layer_offset=1, **SQUARE),
}
OTHERS = {"a sentencepiece model": with_sentencepiece_model, "code": with_code, "samplers": with_samplers}
REFUSALS = {
    "only code": (only_with_code, "check: .*needs the repository's own code, which is never run"),
    "pickles": (with_an_index_of_pickles, "convert: .*pytorch_model.bin. .* pickles are never opened"),
    "unknown": (renamed("NovelForCausalLM"), "check: .*its architecture is 'NovelForCausalLM'"),
    "recurrent": (renamed("MambaForCausalLM"), "check: it is .*recurrent.* would not load"),
    "splitting": (
        lambda folder: save(folder, "olmo3", with_unknown_splitting()),
        r"check: .*its way of splitting text \(Punctuation \+ ByteLevel\)",
    ),
    "tensor": (with_a_strange_tensor, "convert: .*converter failed .*'strange'"),
}


def converted_together(root, makers):
    for name, make in makers.items():
        make(root / name)
    command = [sys.executable, "-P", "-c", BATCH, tiny_families.llama_converter()]
    subprocess.run([*command, *(root / name for name in makers)], check=True, stdin=subprocess.DEVNULL)
    return root


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    refused = {name: make for name, (make, _) in REFUSALS.items()}
    return converted_together(tmp_path_factory.mktemp("variants"), VARIANTS | OTHERS | refused)


@pytest.fixture(scope="module")
def more_families(tmp_path_factory):
    return converted_together(tmp_path_factory.mktemp("families"), MORE_FAMILIES)


@pytest.fixture
def new_home(tmp_path, monkeypatch):
    """It has nothing but the converter."""
    shared = tiny_families.llama_converter()
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(tmp_path / "home"))
    archive.converter_folder().parent.mkdir(parents=True)
    archive.converter_folder().symlink_to(shared)
    return tmp_path / "home"


def stock(path):
    """Returns llama.cpp's logits for `X`, and its tokens for `TEXT`."""
    options = {"n_ctx": 128, "n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0, "verbose": False}
    with closing(llama_cpp.Llama(str(path), logits_all=True, **options)) as model:
        model.eval(X)
        return model.scores[: len(X)].copy(), model.tokenize(TEXT.encode())


def difference(folder, path):
    """Returns the largest difference in logits. Asserts that the tokens are the same."""
    folder = exact if (exact := folder.with_suffix(".exact")).exists() else folder
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )
    with torch.no_grad():
        expected = model(torch.tensor([X]), use_cache=False).logits[0].numpy()
    logits, tokens = stock(path)
    expected = expected[:, : logits.shape[1]]  # Gemma 3 loses the rows that pad its vocabulary.
    assert tokens == AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(TEXT).input_ids
    largest = np.abs(logits - expected).max()
    print(f"{folder.stem}: {largest:.1e} of a range of {np.ptp(expected):.1f}")  # for docs/models.md
    return largest


def tolerance_of(name):
    """On the CPU, ggml looks GELU up in half precision, and rounds what it multiplies by MXFP4 to 8 bits."""
    return 1e-2 if name.startswith(("gemma", "gpt_neox")) else 0.15 if name == "mxfp4" else 1e-3


def test_only_sensible_sampler_defaults_reach_the_file(batch):
    fields = gguf.GGUFReader(batch / "samplers.gguf").fields
    found = {name: field.contents() for name, field in fields.items() if name.startswith("general.sampling.")}
    assert found == {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_family_equals_transformers(family):
    folder, path = tiny_families.saved(family)
    assert difference(folder, path) < tolerance_of(family)
    assert gguf.GGUFReader(path).fields["tokenizer.chat_template"].contents() == tiny_models.TEMPLATE


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_that_transformers_saved_converts_as_it_is(batch, name):
    assert not (error := batch / f"{name}.error").exists(), error.read_text()
    assert not fetch_and_convert._is_ours(batch / name, name)
    assert difference(batch / name, batch / f"{name}.gguf") < tolerance_of(name)


@pytest.mark.slow
@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_a_rarer_family_equals_transformers(more_families, family):
    assert not (error := more_families / f"{family}.error").exists(), error.read_text()
    assert difference(more_families / family, more_families / f"{family}.gguf") < tolerance_of(family)


def test_a_vocabulary_may_be_a_sentencepiece_model_alone(batch):
    folder = batch / "a sentencepiece model"
    assert not fetch_and_convert._is_ours(folder, "it")
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(
        TEXT, add_bos=True
    )
    assert stock(folder.with_suffix(".gguf"))[1] == expected


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_says_why_and_needs_no_weights_where_it_can(batch, name):
    assert re.match(REFUSALS[name][1], (batch / f"{name}.error").read_text())
    assert not (batch / f"{name}.gguf").exists()


def test_a_repositorys_code_never_runs_and_its_pickles_stay_shut(batch):
    assert (batch / "code.gguf").exists()
    assert not list(batch.glob("*.marker"))

    # The traps do work, for whoever trusts them.
    pickle.loads((batch / "pickles" / "pytorch_model.bin").read_bytes()).close()
    exec((batch / "code" / "custom.py").read_text(), {})
    for name in ("pickles", "code"):
        (batch / f"{name}.marker").unlink()


@pytest.mark.parametrize("family", ["llama", "olmo3"])
def test_a_folder_with_only_pickled_weights_is_refused(tmp_path, new_home, family):
    plain(family)(folder := tmp_path / "model")
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Marking(tmp_path / "marker")))
    with pytest.raises(EngineError, match="Pickled weights are never opened"):
        convert(folder)
    assert not (tmp_path / "marker").exists()


def test_a_repository_is_checked_downloaded_and_converted_with_progress(hub, new_home, tmp_path):
    with_code(folder := tmp_path / "model")
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.repositories["someone/new"] = files | {"pytorch_model.bin": b"1"}
    with Engine() as engine:
        assert engine.ask(LoadModel("someone/new")).description.endswith("Q8_0")
        steps = [event for event in engine.events if isinstance(event, events.Progress)]
    assert any(step.label == "Converting new" and step.done == step.total for step in steps)
    assert sorted(hub.downloads) == sorted(set(files) - {"custom.py"})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized, with awq"),
        (
            {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True},
            "not saved as a causal",
        ),
        ({"text_config": {"model_type": "llama", "hidden_act": "gelu"}}, "its activation is 'gelu'"),
        ({"model_type": "exaone4"}, "its sliding window only if it has 64 layers"),
        pytest.param(
            {"architectures": ["NovelForCausalLM"]}, "llama.cpp does not know", marks=pytest.mark.slow
        ),
    ],
)
def test_what_cannot_be_converted_costs_no_large_download(hub, new_home, changes, reason):
    files = {file.name: file.read_bytes() for file in tiny_families.saved("olmo3")[0].iterdir()}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | changes).encode()
    hub.repositories["someone/new"] = files
    with Engine() as engine, pytest.raises(EngineError, match=reason):
        engine.ask(LoadModel("someone/new"))
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


def test_a_folder_of_another_family_is_listed(new_home, tmp_path):
    folder = shutil.copytree(tiny_families.saved("lfm2")[0], tmp_path / "mine" / "lfm")
    recurrent = shutil.copytree(folder, folder.with_name("mamba"))
    (recurrent / "config.json").write_text('{"model_type": "mamba", "architectures": ["MambaForCausalLM"]}')
    (exact := Folder(folder, "F32").converted).parent.mkdir(parents=True)
    shutil.copy(tiny_families.saved("lfm2")[1], exact)
    with Engine() as engine:
        engine.ask(SetFolder(str(folder.parent), True))
        listed = [each for each in engine.ask(ListModels()) if each.source.startswith(str(tmp_path))]
    assert {each.source: each.unconverted for each in listed} == {str(folder): True, f"{folder}:F32": False}


@pytest.mark.slow
def test_cancelling_ends_the_converter_and_leaves_no_half_model(new_home, tmp_path):
    folder = shutil.copytree(
        snapshot_download(MODEL, local_files_only=True, allow_patterns="config.json"), tmp_path / "m"
    )
    edit(folder / "config.json", rope_scaling=YARN)
    with Engine() as engine:
        loading = engine.client.request(LoadModel(str(folder)))
        engine.wait_for(events.Progress, where=lambda step: step.label == "Converting m" and step.done > 0)
        processes = psutil.Process(engine.client.pid).children(recursive=True)
        assert any("engine.models.llama_converter.job" in process.cmdline() for process in processes)
        loading.cancel()
        engine.wait_for(events.JobEnded)
        wait_until(lambda: not any(map(alive, processes)))
        assert not [file for file in new_home.rglob("*") if file.suffix in (".gguf", ".partial")]
        assert engine.ask(LoadModel(str(folder))).description == "llama 135M, Q8_0"
