"""Each family, converted from a tiny model with random weights, against transformers."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from llama_cpp import Llama
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from engine.backend.backend import Backend
from engine.backend.native import devices, ggml
from engine.backend.native.weights import Weights
from engine.models.convert import convert, read_config
from engine.models.fetch_and_convert import prepare
from engine.models.file_checks import checked_gguf
from engine.protocol.errors import EngineError
from engine.protocol.points import Edit
from engine.protocol.values import ModelOptions
from engine.scheduler.work import EMBEDDED, Read, Vector
from tests import tiny_families, tiny_models
from tests.engine.backend.test_paging import assert_close, assert_close_in_half_precision, chunk, forward
from tests.inferlets.sdk.test_chat import converse
from tests.reference import Reference

WINDOW = 9
SQUARE = {"hidden_size": 256, "head_dim": None}  # for the families whose heads share out the hidden state
GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 100, "num_hidden_layers": 3}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "llama": (tiny_models.byte_level, SQUARE),
    "mistral": (tiny_models.sentencepiece, {"sliding_window": WINDOW}),
    "qwen2": (tiny_models.qwen, SQUARE),
    "qwen3": (tiny_models.qwen, {"tie_word_embeddings": True}),
    "qwen3_moe": (
        tiny_models.qwen,
        {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
    ),
    "gemma2": (tiny_models.sentencepiece, GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3_text": (
        tiny_models.sentencepiece,
        GEMMA | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]},
    ),
    "phi3": (tiny_models.sentencepiece, SQUARE | {"sliding_window": WINDOW}),
    "gpt2": (tiny_models.byte_level, SQUARE | {"intermediate_size": None, "num_key_value_heads": None}),
}
TEXT = "the other fox saw 12345 towns,  né 中"
X = np.random.default_rng(0).integers(3, 280, 99).tolist()


ON_A_GPU = [pytest.param(place, marks=pytest.mark.gpu) for place in ("gpu, f16", "gpu, f16, dense fallback")]


def tolerance_of(family):
    """On the CPU, ggml looks GELU up in a table of half-precision numbers."""
    return 5e-3 if family.startswith(("gemma", "gpt2")) else 1e-3


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    family, folder = request.param, tmp_path_factory.mktemp("family")
    make_tokenizer, config = FAMILIES[family]
    tokenizer = tiny_models.save(folder, make_tokenizer(), family, **IDS, **config)
    convert(folder, path := folder / "model.gguf", "tiny", "F32", lambda *_: None)
    return path, Reference(folder), tokenizer, tolerance_of(family)


@pytest.fixture(
    params=[
        "row lists",
        "dense fallback",
        "device",
        "partly on a device",
        pytest.param("device, f16", marks=pytest.mark.slow),
        *ON_A_GPU,
    ]
)
def backend(request, model, monkeypatch):
    yield from placed(request, model[0], monkeypatch)


def placed(request, path, monkeypatch):
    """Yields a backend in the place that the request's parameter names."""
    place = request.param
    layers = 2 if "partly" in place else None if place.startswith(("device", "gpu")) else 0
    if "gpu" in place and not devices.find():
        pytest.skip("there is no GPU, or llama.cpp was built without it")
    if "dense fallback" in place:
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    workers = (request.getfixturevalue("device"),) if "device" in place else ()
    backend = Backend(
        path, ModelOptions(1024, "f16" if "f16" in place else "f32", 1, layers, workers=workers)
    )
    on_host = {
        bool(ggml._is_host(ggml.tensor_at(each).buffer)) for each in backend._decoder._graph.pool_tensors
    }
    last_has_kv = not path.stem.startswith(("gemma4", "nemotron"))
    assert on_host == {0: {True}, 2: {True, not last_has_kv}, None: {False}}[layers]
    yield backend
    backend.close()
    vars(backend).clear()  # its tokenizer holds the weights, and pytest holds it


def matcher(backend, tolerance):
    """Returns the check of logits that suits the backend's pool."""
    return (
        assert_close_in_half_precision
        if backend.options.kv_type == "f16"
        else partial(assert_close, tolerance=tolerance)
    )


def assert_all_rows_but_one(assert_match, ours, expected):
    """Two of token 17's experts are 0.002 apart in the router, so a GPU's rounding may pick the other one."""
    worst = np.abs(ours - expected).max(1).argmax() if len(ours) > 17 else []
    assert_match(np.delete(ours, worst, 0), np.delete(expected, worst, 0))


def test_forks_masks_and_windows(model, backend):
    _, reference, tokenizer, tolerance = model
    assert_match = matcher(backend, tolerance)
    if backend.options.kv_type == "f16" and reference.model.config.model_type == "qwen3_moe":
        assert_match = partial(assert_all_rows_but_one, assert_match)
    assert backend.chat.fill([], TEXT) == tokenizer(TEXT).input_ids
    with torch.no_grad():  # with the model's own masks
        plain = reference.model(torch.tensor([X[:37]])).logits[0].numpy()
    assert_match(forward(backend, chunk([60, 21, 40], 0, X[:37])), plain)

    backend.copy(40 * 16, 33 * 16, 5)
    left, right = X[40:43], X[50:51]
    forks = forward(backend, chunk([60, 21, 40], 37, left), chunk([60, 21, 33], 37, right))
    assert_match(forks, np.concatenate([reference.logits(X[:37] + tail)[37:] for tail in (left, right)]))

    tokens, visible = X[:37] + right + X[60:64], np.tri(42, dtype=bool)
    visible[38:, 2:12] = visible[38:, 35] = visible[40, 39] = False
    positions = [*range(38), 38, 39, 39, 45]
    masked = forward(backend, chunk([60, 21, 33], 38, tokens[38:], positions[38:], visible[38:]))
    assert_match(masked, reference.logits(tokens, positions, visible)[38:])


@pytest.fixture(scope="module", params=tiny_families.FAMILIES)
def family(request):
    """A family that llama.cpp's converter converts."""
    folder, path = tiny_families.saved(request.param)
    return path, Reference(folder), tolerance_of(request.param)


@pytest.fixture(
    params=[
        "row lists",
        "dense fallback",
        pytest.param("device", marks=pytest.mark.slow),
        pytest.param("partly on a device", marks=pytest.mark.slow),
        pytest.param("device, f16", marks=pytest.mark.slow),
        *ON_A_GPU,
    ]
)
def family_backend(request, family, monkeypatch):
    yield from placed(request, family[0], monkeypatch)


def test_forks_batches_and_rewinds_past_the_window(family, family_backend):
    (_, reference, tolerance), backend = family, family_backend
    pages = [[60, 21, 40, 7, own, own + 1] for own in (33, 2, 50)]
    texts = [X[:70], X[:70], X[:70]]
    found = []  # Each entry has a text, some of its indices, and the logits after those.

    def append(parts):
        chunks = [chunk(pages[fork], len(texts[fork]), tokens) for fork, tokens in parts.items()]
        rows = np.split(forward(backend, *chunks), np.cumsum([len(each.tokens) for each in chunks])[:-1])
        for (fork, tokens), own in zip(parts.items(), rows, strict=True):
            texts[fork] = texts[fork] + tokens
            found.append((texts[fork], slice(-len(tokens), None), own))

    forward(backend, chunk(pages[0], 0, X[:5], outputs=[]))
    found.append((X[:70], [8, 45, 69], forward(backend, chunk(pages[0], 5, X[5:70], outputs=[3, 40, 64]))))
    backend.move([(33 * 16, own[4] * 16, 6) for own in pages[1:]])
    for step in range(3):
        append({(fork + step) % 3: [X[70 + 3 * step + fork]] for fork in range(3)})
    append({0: X[80:89], 1: X[90:91], 2: X[92:96]})
    texts[0], texts[2] = texts[0][:-7], texts[2][:67]
    append({0: X[:1], 2: X[1:2]})
    for text, indices, rows in found:
        matcher(backend, tolerance)(rows, reference.logits(text)[indices])


def test_the_views_of_layers_and_attention(family):
    path, reference, tolerance = family
    backend, text = Backend(path, ModelOptions(256, "f32", 1, 0)), X[:21]
    assert not {"layers", "attention"} & set(backend.lacks)
    vectors = {layer: np.linspace(-1, layer, 128, dtype=np.float32) for layer in (0, backend.layers - 1)}
    edits = tuple(Edit("resid_post", layer, each.tobytes(), adds=True) for layer, each in vectors.items())
    with reference.steered(vectors, slice(10, None)):
        outputs, attention = reference.layer_outputs(text), reference.attention(text)

    forward(backend, chunk([5], 0, text[:10], outputs=[]))
    read = Read("resid_post", range(backend.layers), [14], (128,))
    forward(backend, chunk([5, 3], 10, text[10:20], outputs=[4])._replace(edits=edits, reads=(read,)))
    assert_close(read.values[:, 0], outputs[:, 14], tolerance * np.abs(outputs).max())
    assert_close(backend.head(outputs[:, 14]), reference.head(outputs[:, 14]), tolerance)

    last = chunk([5, 3], 20, text[20:])._replace(edits=edits)
    weights = backend._decoder.attend(last, backend._space.prepare([last], [None]))
    assert_close(weights, attention[:, :, -1], tolerance)
    assert backend.attention_layers == reference.attention_layers
    lens = backend._decoder.lens(last, backend._space.prepare([last], [None]))
    assert_close(lens, reference.head(outputs[:, -1]), tolerance)
    backend.close()


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "ministral3", "olmo3"], indirect=True)
def test_masks_and_free_positions(family):
    path, reference, tolerance = family
    backend = Backend(path, ModelOptions(256, "f32", 1, 0))
    positions, visible = [*range(20), 21, 21, 255, 256, 257, 600], np.tri(26, dtype=bool)
    visible[20:, 2:14] = visible[21, 20] = False
    rows = forward(backend, chunk([7, 2], 0, X[:26], positions, visible, outputs=range(19, 26)))
    assert_close(rows, reference.logits(X[:26], positions, visible)[19:], tolerance)
    backend.close()


@pytest.mark.parametrize("family", ["qwen3_5_text"], indirect=True)
def test_a_vector_gets_a_texts_positions_under_m_rope(family):
    path, reference, tolerance = family
    backend = Backend(path, ModelOptions(256, "f32", 1, 0))
    vectors = [Vector(row) for row in reference.model.get_input_embeddings().weight.detach().numpy()[X[9:14]]]
    forward(backend, chunk([3], 0, X[:9]))
    rows = forward(backend, chunk([3], 9, [EMBEDDED] * 5)._replace(vectors=vectors))
    assert_close(rows, reference.logits(X[:14])[9:], tolerance)
    backend.close()


def test_attention_and_a_quantized_pool(model):
    path, reference, _, tolerance = model
    for kv_type in ("f32", "q8_0"):
        backend = Backend(path, ModelOptions(kv_tokens=256, kv_type=kv_type, threads=1, gpu_layers=0))
        forward(backend, chunk([1, 2], 0, X[:20], outputs=[]))
        last = chunk([1, 2], 20, X[20:21])
        if kv_type == "f32":
            weights = backend._decoder.attend(last, None)
            assert_close(weights, reference.attention(X[:21])[:, :, -1], tolerance)
        else:
            expected = reference.logits(X[:21])[20:]
            # The rounding can send a token to another expert.
            share = 0.15 if "moe" in reference.model.config.model_type else 0.03
            assert_close(forward(backend, last), expected, share * np.ptp(expected))
        backend.close()


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "qwen2", "use_sliding_window": True}, "its use_sliding_window is True"),
        ({"model_type": "qwen3_moe", "norm_topk_prob": False}, "its norm_topk_prob is False"),
        ({"model_type": "qwen3", "rope_scaling": {"type": "dynamic"}}, "its rope scaling is 'dynamic'"),
        ({"model_type": "llama", "rope_scaling": {"type": "longrope"}}, "its rope scaling is 'longrope'"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "its activation is 'relu'"),
    ],
)
def test_a_variant_that_would_run_wrongly_is_not_converted(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match=reason):
        read_config(tmp_path, "it")


@pytest.mark.parametrize("model", ["llama"], indirect=True)
def test_a_split_file_loads_from_its_second_part(model, tmp_path):
    tiny_models.rewrite(model[0], tmp_path / "split.gguf", split_max_tensors=8)
    _, second, _ = sorted(tmp_path.glob("*.gguf"))
    backend = Backend(checked_gguf(second), ModelOptions(256, "f32", 1, 0))
    assert_close(forward(backend, chunk([1], 0, X[:9])), model[1].logits(X[:9]))
    backend.close()


def stock_logits(path, tokens, first=0):
    """Returns llama.cpp's own logits after each token. The first token has the position `first`."""
    stock = Llama(str(path), n_ctx=256, n_threads=1, logits_all=True, flash_attn=True, verbose=False)
    stock._batch.set_batch(tokens, first, True)
    stock._ctx.decode(stock._batch)
    return np.ctypeslib.as_array(stock._ctx.get_logits(), (len(tokens), stock.n_vocab())).copy()


LLAMA4 = {"expert_count": 1, "expert_used_count": 1, "expert_feed_forward_length": 160}


@pytest.mark.parametrize(
    ("architecture", "settings", "first"),
    [
        ("refact", {}, 0),
        ("llama4", LLAMA4 | {"interleave_moe_layer_step": 9}, 8192 - 23),
    ],
    ids=["ALiBi", "chunked attention"],
)
def test_other_kinds_of_position_work_as_in_llama_cpp(tiny, tmp_path, architecture, settings, first):
    tiny_models.rewrite(tiny, path := tmp_path / "other.gguf", architecture, settings)
    backend = Backend(path, ModelOptions(256, "f16", 1, 0))
    parts = [(0, 20), *((low, low + 1) for low in range(20, 26)), (26, 30)]
    rows = [
        forward(backend, chunk([9, 2], low, X[low:high], range(first + low, first + high)))
        for low, high in parts
    ]
    assert_close(np.concatenate(rows), stock_logits(path, X[:30], first), 2e-2)
    backend.close()


def test_the_attention_view_has_alibis_slopes(tiny, tmp_path):
    def without_queries(tensors):
        tensors["blk.0.attn_q.weight"] = 0 * tensors["blk.0.attn_q.weight"]

    tiny_models.rewrite(tiny, path := tmp_path / "alibi.gguf", "refact", None, without_queries)
    backend, weights = (
        Backend(path, ModelOptions(256, "f32", 1, 0)),
        Read("pattern", [0], [20], (4,), keys=21),
    )
    forward(backend, chunk([4, 2], 0, X[:20]))
    forward(backend, chunk([4, 2], 20, X[20:21])._replace(reads=(weights,)))
    biases = build_alibi_tensor(torch.ones(1, 21), 4, torch.float32)
    assert_close(weights.values[0, :, 0], biases[:, 0].softmax(1).numpy(), 1e-5)
    backend.close()


@pytest.mark.slow
def test_gpt2_with_its_own_weights_and_tokenizer():
    name = "openai-community/gpt2"
    reference = Reference(name)
    backend = Backend(prepare(f"{name}:F32", lambda *_, **__: None), ModelOptions(256, "f32"))
    text = "It's 1984:  the café's\tclock   struck 13 — 거북이!\n\nWhy?"
    tokens = reference.encode(text)
    assert backend.chat.fill([], text) == tokens
    ours = torch.log_softmax(torch.from_numpy(forward(backend, chunk([9, 2, 5], 0, tokens))), 1).numpy()
    assert_close(ours, reference.logprobs(tokens), 2e-2)
    with pytest.raises(ValueError, match="0 to 1023"):
        backend.check_position(1024)
    backend.close()


@pytest.mark.parametrize("model", ["gemma2"], indirect=True)
def test_a_pool_that_a_gpu_cannot_gather_from_is_read_as_a_window(model, monkeypatch):
    monkeypatch.setattr(Weights, "on_own_gpu", property(lambda _: True, lambda *_: None), raising=False)
    backend = Backend(model[0], ModelOptions(1024, "f32", 1, 0))
    assert not backend._decoder._graph.has_row_lists
    assert_close(forward(backend, chunk([60, 21, 40], 0, X[:37])), model[1].logits(X[:37]), model[3])
    backend.close()


def test_phi3s_special_tokens_swallow_the_whitespace_after_them_as_in_llama_cpp(tmp_path):
    (vocabulary := tiny_models.sentencepiece()).add_special_tokens(["<|endoftext|>"])
    tiny_models.save(tmp_path, vocabulary)
    convert(tmp_path, path := tmp_path / "a.gguf", "phi-3", "F32", lambda *_: None)
    template = "{% for m in messages %}</s>\n{{ m.content }}</s>\n{% endfor %}"
    turns = [("user", " the other"), ("assistant", "her\n"), ("user", "fox")]
    text = "".join(f"</s>\n{content}</s>\n" for _, content in turns)
    expected = Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode(), special=True)
    backend = Backend(path, ModelOptions(256, "f32", 1, 0, template))
    assert converse(backend.chat, turns) == backend.chat.fill([], text) == expected
    assert backend.tokenizer.decode(expected).count("\n") == 1
    backend.close()


def test_qwens_vocabulary_composes_accents_as_its_own_tokenizer_does(tmp_path):
    tiny_models.save(tmp_path, vocabulary := tiny_models.qwen(), "qwen2", **IDS, **SQUARE)
    convert(tmp_path, path := tmp_path / "a.gguf", "qwen", "F32", lambda *_: None)
    template = "{% for m in messages %}</s>{{ m.content }}</s>{% endfor %}"
    turns = [("user", "ne\u0301 \u1100\u1161"), ("assistant", "\u0338e\u0301"), ("user", "fox")]
    text = "".join(f"</s>{content}</s>" for _, content in turns)
    backend = Backend(path, ModelOptions(256, "f32", 1, 0, template))
    expected = vocabulary.encode(text, add_special_tokens=False).ids
    assert converse(backend.chat, turns)[-len(expected) :] == backend.tokenizer.encode(text) == expected
    assert "né 가" in backend.tokenizer.decode(expected)
    backend.close()


def test_gpt_oss_does_not_truncate_yarns_ramp_unless_its_file_says_so(tmp_path):
    folder, path = tiny_families.saved("gpt_oss")
    shutil.copytree(folder, published := tmp_path / "published")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["truncate"] = False
    (published / "config.json").write_text(json.dumps(config))
    expected = Reference(published).logits(X)
    assert np.abs(expected - Reference(folder).logits(X)).max() > 5e-3
    data = path.read_bytes().replace(b"workbench.truncates_yarn", b"elsewhere.something_else")
    (tmp_path / "a.gguf").write_bytes(data)
    backend = Backend(tmp_path / "a.gguf", ModelOptions(256, "f32", 1, 0))
    assert_close(forward(backend, chunk(list(range(1, 8)), 0, X)), expected)
    backend.close()
