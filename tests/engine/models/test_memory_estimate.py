"""The estimate of a model's pool and states, against what llama.cpp reports that it has allocated."""

import ctypes
import io
import re
from contextlib import contextmanager

import llama_cpp.llama_cpp as llama
import pytest

from engine.backend.native import weights
from engine.backend.native.decoder import Decoder
from engine.models.architectures import REFUSED, SERVED
from engine.models.cache_shape import cache_shape
from engine.models.header import GgufHeader, parse_header, read_header
from engine.models.memory_estimate import facts_from, header_and_size
from engine.models.ollama import ChatLayers
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions
from engine.runtime.serving import loading
from engine.runtime.serving.fitting import Needs, Room, fit
from engine.runtime.serving.placement import place
from engine.runtime.serving.safe_mode import SafeMode
from tests import tiny_families, tiny_models
from tests.model_stores import stub

MIB, GB = 1 << 20, 10**9
HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "lfm2", "granitemoehybrid", "nemotron_h")
# Qwen3.5-4B has 24 recurrent layers, 8 that attend, and a draft head.
QWEN = {"block_count": 33, "nextn_predict_layers": 1, "full_attention_interval": 4, "context_length": 262_144}
QWEN |= {"embedding_length": 2560, "attention.head_count": 16, "attention.head_count_kv": 4}
QWEN |= {"attention.key_length": 256, "attention.value_length": 256, "ssm.conv_kernel": 4}
QWEN |= {"ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.group_count": 16}
QWEN_TOKEN, QWEN_STATE = 8 * 4 * 512 * 2, 24 * 4 * (3 * 8192 + 32 * 128 * 128)


def header_of(architecture, settings):
    values = {f"{architecture}.{key}": value for key, value in settings.items()}
    return GgufHeader(1, values | {"general.architecture": architecture}, False)


@contextmanager
def allocations():
    """Yields the bytes of the caches that llama.cpp allocates meanwhile: "KV" for keys and values, "RS" for states."""
    sizes = {"KV": 0, "RS": 0}

    @llama.llama_log_callback
    def log(_level, text, _data):
        if found := re.search(rb"(KV|RS) buffer size = +([\d.]+) MiB", text):
            sizes[found[1].decode()] += float(found[2]) * MIB

    llama.llama_log_set(log, ctypes.c_void_p())
    try:
        yield sizes
    finally:
        llama.llama_log_set(weights._log, ctypes.c_void_p())


def check(path, kv_type="f16"):
    facts = facts_from("it", *header_and_size(path), ModelOptions(8192, kv_type), False)
    loaded = weights.Weights(path, 0)
    with allocations() as sizes:
        decoder = Decoder(loaded, 8192 // 16, kv_type, 1, facts.state_bytes)
    slots, state_bytes = decoder.states.slots if decoder.states else 0, decoder.state_bytes
    decoder.close()
    assert {"KV": facts.pool, "RS": facts.state_memory} == pytest.approx(sizes, abs=0.011 * MIB)
    assert (facts.states, facts.state_bytes, facts.layers) == (slots, state_bytes, loaded.layers)
    return facts


@pytest.mark.parametrize("family", tiny_families.FAMILIES)
def test_the_estimate_is_what_llama_cpp_allocates(family):
    facts = check(tiny_families.saved(family)[1])
    assert facts.lacks == (("masks", "positions", "splicing") if family in HYBRIDS else ())


def test_layers_with_different_head_counts_in_a_quantized_pool(tmp_path):
    settings = {"attention.head_count_kv": [2, 1] * 3}
    source = tiny_families.saved("gemma4_text")[1]

    def halve_full_layers(tensors):
        for name in tensors:
            if re.fullmatch(r"blk\.[135]\.attn_[kv]\.weight", name):
                tensors[name] = tensors[name][:64]

    tiny_models.rewrite(source, tmp_path / "a.gguf", "gemma4", settings, halve_full_layers)
    check(tmp_path / "a.gguf", "q8_0")


def test_a_draft_head_has_no_cache(tmp_path):
    settings = {"block_count": 5, "nextn_predict_layers": 1}
    settings["attention.recurrent_layers"] = [True, False, True, False, False]
    tiny_models.rewrite(tiny_families.saved("qwen3_5_text")[1], tmp_path / "a.gguf", "qwen35", settings)
    assert check(tmp_path / "a.gguf").layers == 4


def test_latent_attention_stores_only_keys():
    # DeepSeek-V2-Lite keeps 512 latent numbers and 64 rotary ones for a token, in each of its 27 layers.
    settings = {"block_count": 27, "attention.head_count": 16, "attention.head_count_kv": 1}
    settings |= {"attention.key_length": 576, "attention.value_length": 512, "attention.key_length_mla": 192}
    assert sum(cache_shape(header_of("deepseek2", settings), "f16").cells) == 27 * 576 * 2


def test_a_hybrids_states_count_towards_its_default_pool(monkeypatch):
    monkeypatch.setattr("engine.models.memory_estimate.free_bytes", lambda: 24 * GB)
    facts = facts_from("it", header_of("qwen35", QWEN), 4 * GB, ModelOptions(), False)
    assert (facts.layers, facts.state_bytes) == (32, QWEN_STATE)
    # A quarter of 20 GB would hold 151,552 tokens. Each also brings 64 KiB of states, so it holds a third of that.
    assert (facts.pool_tokens, facts.states) == (49_152, 61)
    assert facts.memory - facts.working == 4 * GB + (49_152 + 256) * QWEN_TOKEN + 62 * QWEN_STATE


def test_a_load_keeps_as_many_states_as_the_estimate_says(monkeypatch):
    monkeypatch.setattr("engine.scheduler.work._STATE_BUDGET", 40_000)
    monkeypatch.setattr("engine.scheduler.work._STATE_BUDGET_PER_PAGE", 0)
    path, options = tiny_families.saved("lfm2")[1], ModelOptions(8192, threads=1, gpu_layers=0)
    backend = loading._open("it", path, ChatLayers(), options, SafeMode(), False, lambda _: True)
    backend.close()
    # Two layers keep two inputs of 128 numbers each, which makes 2,048 bytes a state.
    assert backend.states == facts_from("it", *header_and_size(path), options, False).states == 19


def test_a_device_holds_the_states_and_the_keys_of_its_own_layers():
    needs = Needs([0] * 34, cache_shape(header_of("qwen35", QWEN), "f16"), 0, 0)
    # The last five layers are the output, the draft head, one that attends and two recurrent ones.
    assert needs.on([Room("gpu", GB)], 5, 4096) == [4352 * QWEN_TOKEN // 8 + 17 * 2 * QWEN_STATE // 24]
    # 16,384 tokens come with 41 states, and take 2.7 GB. Half as many come with 33, and take 2.0 GB.
    options, warning = fit("it", needs, [Room("gpu", 5 * GB // 2)], ModelOptions())
    assert (options.kv_tokens, options.gpu_layers) == (8192, None)
    assert "needs 3.0 GB on gpu" in warning


def test_a_pool_that_is_larger_than_the_machine_is_refused(tmp_path):
    path = stub(tmp_path / "a.gguf", "qwen35", tensor="blk.0.weight", **QWEN)
    with pytest.raises(EngineError, match=r"needs 1,1\d\d\.\d GB, and this machine has .* Lower --kv-tokens"):
        place("it", path, ModelOptions(1 << 24, "f32", gpu_layers=0), ChatLayers())


def test_a_header_is_read_from_the_start_of_a_stream():
    path = tiny_families.saved("lfm2")[1]
    data = path.read_bytes()
    header = parse_header(io.BytesIO(data[:4096]), len(data))
    assert (header.problem, header.setting("attention.head_count_kv")) == (None, [0, 2, 0, 2])
    assert parse_header(io.BytesIO(data), len(data), whole=True) == read_header(path, whole=True)
    assert parse_header(io.BytesIO(data[:4096]), len(data), whole=True) is None


def test_llama_cpp_knows_every_architecture_that_we_list(tmp_path):
    def is_known(name):
        with pytest.raises(EngineError) as refusal:
            weights.Weights(stub(tmp_path / "a.gguf", name), 0)
        return "unknown model architecture" not in str(refusal.value)

    assert [name for name in (*SERVED, *REFUSED, "unheard-of") if not is_known(name)] == ["unheard-of"]
