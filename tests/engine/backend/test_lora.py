"""LoRA files against PEFT, and in GGUF against llama.cpp's own use of them."""

import ctypes
import json
import shutil

import llama_cpp.llama_cpp as llama
import numpy as np
import pytest
import torch

from engine.backend.adapters.adapter import Adapter, AdapterSettings, AdapterWeights
from engine.backend.backend import Backend
from engine.backend.native.llama_context import new_context
from engine.models.convert import convert
from engine.protocol import events
from engine.protocol.commands import LoadModel, ReadLogits
from engine.protocol.errors import EngineError
from engine.protocol.examination import Recipe
from engine.protocol.points import Edit
from engine.protocol.values import LoraFile, ModelOptions
from engine.scheduler.work import Batch, LogitRow, Read
from tests import tiny_families, tiny_models
from tests.engine.api.pie.support import FORMER, Guest, assert_tops
from tests.engine.backend.test_adapter_bank import fuse
from tests.engine.backend.test_architectures import FAMILIES, IDS, tolerance_of
from tests.engine.backend.test_paging import assert_close, chunk, forward
from tests.lora_files import DENSE, save_gguf, save_peft
from tests.reference import Reference
from tests.support import Engine, cli

X = [5, 40, 77, 200, 9, 31]


def converted(folder, family):
    make_tokenizer, config = FAMILIES[family]
    tiny_models.save(folder, make_tokenizer(), family, **IDS, **config)
    convert(folder, path := folder / "model.gguf", "tiny", "F32", lambda *_: None)
    return path


def options(*paths, **others):
    return ModelOptions(256, "f32", 1, loras=tuple(LoraFile.at(str(path)) for path in paths), **others)


def adapted(backend, page, name, outputs=None):
    return chunk([page], 0, X, outputs=outputs)._replace(adapter=name and (backend.loras[name], 0))


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    """With the references of the model alone, and with two LoRAs of other ranks and targets."""
    converted(folder := tmp_path_factory.mktemp("llama"), "llama")
    patterns = {"rank_pattern": {"layers.1.self_attn.q_proj": 9}, "alpha_pattern": {"v_proj": 20}}
    return folder, {
        None: Reference(folder),
        "pirate": save_peft(folder, folder / "pirate"),
        "poet": save_peft(
            folder, folder / "poet", 1, target_modules=["q_proj", "v_proj"], use_rslora=True, **patterns
        ),
    }


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3", "gpt2"])
def test_every_linear_layer_of_a_family_takes_a_lora(tmp_path, family):
    path = converted(tmp_path, family)
    expected = save_peft(tmp_path, tmp_path / "own").logits(X)
    backend = Backend(path, options(tmp_path / "own"))
    ours = forward(backend, adapted(backend, 1, "own"), adapted(backend, 2, None))
    assert_close(ours[: len(X)], expected, 2 * tolerance_of(family))
    assert np.abs(ours[len(X) :] - expected).max() > 0.1
    backend.close()


@pytest.mark.parametrize("place", ["row lists", "dense fallback", "fused", "partly on a device"])
def test_rows_with_different_loras_and_a_trained_adapter_share_a_decode(
    llama_folder, place, monkeypatch, request
):
    folder, references = llama_folder
    path, where = folder / "model.gguf", {}
    if place == "fused":
        tiny_models.rewrite(path, path := folder / "fused.gguf", change_tensors=fuse)
    elif place == "dense fallback":
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    elif place == "partly on a device":
        where = {"gpu_layers": 2, "workers": (request.getfixturevalue("device"),)}
    backend = Backend(path, options(folder / "pirate", folder / "poet" / "adapter_config.json", **where))
    trained = Adapter()
    trained.weights = AdapterWeights.initial(backend.geometry, AdapterSettings(2, 3, 1, 1, 0.05), 0)
    perturbed = chunk([9], 0, X, outputs=[5])._replace(adapter=(trained, 7))
    alone = forward(backend, perturbed)

    decodes, decode = [], llama.llama_decode
    monkeypatch.setattr(llama, "llama_decode", lambda *arguments: decodes.append(1) or decode(*arguments))
    rows = [("pirate", [0, 5]), ("poet", []), (None, [3]), ("poet", [2, 5])]
    ours = forward(backend, *(adapted(backend, page, *row) for page, row in enumerate(rows, 1)), perturbed)
    assert len(decodes) == 1
    assert_close(ours, np.concatenate([*(references[name].logits(X)[at] for name, at in rows), alone]))
    backend.close()


def test_a_deep_model_loads_and_takes_what_its_graph_has_room_for(tmp_path):
    layers = 80
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tmp_path / "model"
    tiny_models.save(
        folder, tiny_models.byte_level(), num_hidden_layers=layers, initializer_range=0.02, **shape
    )
    convert(folder, path := tmp_path / "model.gguf", "tiny", "F32", lambda *_: None)
    expected = save_peft(folder, tmp_path / "own", size=0.02).logits(X[:1])
    backend = Backend(path, options(tmp_path / "own"))
    edits = tuple(Edit("resid_post", layer, bytes(4), adds=True) for layer in range(layers))
    edits += tuple(Edit("z", layer, bytes(4), positions=(1,)) for layer in range(layers))
    reads = Read("resid_post", range(layers), [0], (64,)), Read("pattern", range(layers), [0], (1,), keys=2)
    plain = chunk([1], 0, X[:2], outputs=[0])._replace(edits=edits, reads=reads)
    assert_close(forward(backend, plain), Reference(folder).logits(X[:1]))
    lora = backend.loras["own"], 0
    assert_close(forward(backend, chunk([1], 0, X[:1])._replace(adapter=lora)), expected)
    outcome = backend.run(Batch(chunks=[plain._replace(adapter=lora)], rows=[[LogitRow(0)]]))
    assert "no room" in str(outcome.errors[0])
    backend.close()


@pytest.mark.parametrize("alpha", [None, 10])
def test_a_gguf_lora_equals_llama_cpps_own_use_of_it(llama_folder, tmp_path, alpha):
    random, tensors = np.random.default_rng(0), {}
    for name, inputs, outputs in [
        ("0.attn_k", 256, 128),
        ("0.attn_output", 256, 256),
        ("1.ffn_down", 160, 256),
    ]:
        tensors[f"blk.{name}.weight.lora_a"] = random.normal(0, 0.1, (4, inputs)).astype(np.float32)
        tensors[f"blk.{name}.weight.lora_b"] = random.normal(0, 0.1, (outputs, 4)).astype(np.float16)
    file = save_gguf(tmp_path / "Стиль.GGUF", tensors, alpha)
    backend = Backend(llama_folder[0] / "model.gguf", options(file))
    ours, plain = forward(backend, adapted(backend, 1, "Стиль", [5]), adapted(backend, 2, None, [5]))

    stock = new_context(backend._weights, 256, "f32", 1)
    lora = llama.llama_adapter_lora_init(backend._weights.handle, bytes(file))
    llama.llama_set_adapters_lora(
        stock, (llama.llama_adapter_lora_p_ctypes * 1)(lora), 1, (ctypes.c_float * 1)(1)
    )
    tokens = (llama.llama_token * len(X))(*X)
    assert llama.llama_decode(stock, llama.llama_batch_get_one(tokens, len(X))) == 0
    expected = np.ctypeslib.as_array(llama.llama_get_logits_ith(stock, -1), ours.shape).copy()
    llama.llama_free(stock)
    assert_close(ours, expected, 2e-2)  # its attention, and its product with the F16 matrix, round to halves
    assert np.abs(plain - expected).max() > 0.5
    backend.close()


def test_what_would_be_applied_wrongly_is_refused_with_the_cause(llama_folder, tmp_path):
    folder = llama_folder[0]

    def refusal(*paths):
        with pytest.raises(EngineError) as error:
            Backend(folder / "model.gguf", options(*paths))
        return str(error.value)

    def altered(**changes):
        copy = shutil.copytree(folder / "pirate", tmp_path / "copy", dirs_exist_ok=True)
        config = copy / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return copy

    def pair(name="blk.0.attn_q", inputs=256, value=0.0, **others):
        down, up = np.full((2, inputs), value, np.float32), np.zeros((256, 2), np.float32)
        return save_gguf(
            tmp_path / "a.gguf", {f"{name}.weight.lora_a": down, f"{name}.weight.lora_b": up}, **others
        )

    assert "DoRA" in refusal(altered(use_dora=True))
    assert "its kind is IA3" in refusal(altered(peft_type="IA3"))
    assert "a base that pissa had changed" in refusal(altered(init_lora_weights="pissa"))
    assert "damaged" in refusal(altered(lora_alpha=None))
    (altered() / "adapter_model.safetensors").rename(tmp_path / "copy" / "adapter_model.bin")
    assert "pickled weights are never opened" in refusal(tmp_path / "copy")
    save_peft(folder, tmp_path / "head", target_modules=["q_proj"], modules_to_save=["lm_head"])
    assert "lm_head.weight is not one of a pair" in refusal(tmp_path / "head")
    assert "it changes output, which is not among" in refusal(pair("output"))
    assert "it changes blk.7.attn_q" in refusal(pair("blk.7.attn_q"))
    assert "maps 64 values to 256, not 256 to 256" in refusal(pair(inputs=64))
    assert "not finite" in refusal(pair(value=np.inf))
    assert "for a qwen2 model" in refusal(pair(architecture="qwen2"))
    (tmp_path / "cut.gguf").write_bytes(pair().read_bytes()[:-900])
    assert "truncated" in refusal(tmp_path / "cut.gguf")
    assert "it is a model" in refusal(folder / "model.gguf")
    assert "it has no adapter_config.json" in refusal(folder)
    assert "No such file" in refusal(tmp_path / "gone.gguf")
    assert "Two LoRAs are called pirate" in refusal(folder / "pirate", folder / "pirate")


@pytest.fixture(scope="module")
def served(llama_folder):
    folder = llama_folder[0]
    with Engine() as engine:
        engine.info = engine.ask(
            LoadModel(str(folder / "model.gguf"), options(folder / "pirate", folder / "poet"))
        )
        yield engine


def test_contexts_and_passes_pick_a_lora_by_name_and_can_be_computed_again(served, llama_folder):
    result = served.do(
        f"""
        names, contexts = inferlet.model().adapters, [inferlet.Context() for _ in range(3)]
        for ctx, name in zip(contexts, [*names, None]):
            ctx.use_adapter(name)
            for token in {X}:
                ctx.append(token)
        tops = await asyncio.gather(*(ctx.distribution() for ctx in contexts))
        (raw,) = (await inferlet.Queue().forward({X}, distributions=[-1], adapter="poet")).distributions
        return names, [(each.ids, each.probs) for each in [*tops, raw]]
        """
    )
    names, tops = result.value
    expected = [llama_folder[1][name].logits(X)[-1] for name in ("pirate", "poet", None, "poet")]
    assert names == ["pirate", "poet"]
    assert_tops(tops, expected)
    assert max(map(len, served.batches(result))) > 1  # all three, unless the guest was pre-empted

    adapter = result.of(events.PassSubmitted)[0].adapter
    recipe = Recipe(served.info.name, X, list(range(len(X))), adapters=[(0, adapter)])
    assert_close(np.frombuffer(served.ask(ReadLogits(recipe, 5)), np.float32), expected[0])

    for call, reason in [
        ("'bard'", "no LoRA called 'bard'; it has pirate, poet"),
        ("'poet', 3", "takes no seed"),
    ]:
        assert reason in served.do(f"inferlet.Context().use_adapter({call})").failure.message


def test_the_former_world_lists_loras_and_runs_with_them(served, llama_folder):
    old = Guest(served, FORMER)
    result = old.run(
        """
        allocate.allocate_kv_pages(q, [0])
        allocate.allocate_embeds(q, list(range(7)))
        input_text.embed_text(q, list(range(6)), x, list(range(6)))
        names, tops = forward.get_all_adapters(q), []
        for name in names:
            forward.forward_with_adapter(q, name, 6, [0], list(range(6)), [6])
            tops += wait(output_text.get_next_token_distribution(q, [6])).get()
        return names, tops
        """,
        x=X,
    )
    names, tops = old.value_of(result.events[0].run)
    assert_tops(tops, [llama_folder[1][name].logits(X)[-1] for name in names])
    assert names == ["pirate", "poet"]
    assert "no LoRA called 'bard'; it has pirate, poet" in old.failure(
        """
        allocate.allocate_kv_pages(q, [0]), allocate.allocate_embeds(q, [0])
        input_text.embed_text(q, [0], [5], [0])
        forward.forward_with_adapter(q, "bard", 1, [0], [0], [])
        """
    )


def test_a_lora_on_the_command_line_belongs_to_the_model_before_it(llama_folder, tmp_path):
    folder, program = llama_folder[0], tmp_path / "names.py"
    program.write_text("import inferlet\nasync def main(): return [inferlet.model(n).adapters for n in 'ab']")
    model = folder / "model.gguf"
    flags = ["--lora", folder / "poet", "--model", f"a={model}", "--model", f"b={model}"]
    done = cli("run", program, *flags, "--lora", f"arr={folder / 'pirate'}")
    assert json.loads(done.stdout) == [["poet"], ["arr"]]


@pytest.mark.parametrize("family", tiny_families.FAMILIES)
def test_the_newer_families_take_a_lora_on_their_attention_and_recurrent_layers(tmp_path, family):
    folder, path = tiny_families.saved(family)
    with torch.no_grad():
        model = save_peft(folder, tmp_path / "own", size=0.05, target_modules=DENSE).model
        expected = model(torch.tensor([X])).logits[0].numpy()
    backend = Backend(path, options(tmp_path / "own"))
    ours = forward(backend, adapted(backend, 1, "own"), adapted(backend, 2, None))
    assert_close(ours[: len(X)], expected, 0.02)
    assert np.abs(ours[len(X) :] - expected).max() > 0.2
    backend.close()


def test_a_model_whose_products_are_scaled_takes_no_lora(llama_folder, tmp_path):
    def add_scale(tensors):
        tensors["blk.0.attn_q.scale"] = np.array([2], np.float32)

    tiny_models.rewrite(llama_folder[0] / "model.gguf", tmp_path / "a.gguf", change_tensors=add_scale)
    with pytest.raises(EngineError, match="scaled or rotated"):
        Backend(tmp_path / "a.gguf", options(llama_folder[0] / "pirate"))


def test_a_peft_folder_is_refused_where_the_order_of_q_and_k_is_unknown(llama_folder, tmp_path):
    tiny_models.rewrite(llama_folder[0] / "model.gguf", tmp_path / "a.gguf", "ernie4_5")
    with pytest.raises(EngineError, match=r"orders the rows of .*convert_lora_to_gguf"):
        Backend(tmp_path / "a.gguf", options(llama_folder[0] / "pirate"))
