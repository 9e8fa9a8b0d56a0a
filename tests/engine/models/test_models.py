"""Finding, downloading, converting and refusing models."""

import json
import shutil

import gguf
import psutil
import pytest
from huggingface_hub import snapshot_download

from engine.backend.backend import Backend
from engine.backend.text.chat import Conversation
from engine.backend.text.dialect import Message
from engine.backend.text.edits import ChatTokens
from engine.models.fetch_and_convert import prepare
from engine.protocol import events
from engine.protocol.commands import ListModels, LoadModel
from engine.protocol.errors import EngineError
from engine.protocol.values import CONVERTED, ModelOptions
from tests import tiny_models
from tests.engine.backend.test_paging import assert_close, chunk, forward
from tests.model_stores import put, stub
from tests.reference import Reference
from tests.support import MODEL, Engine, wait_until

SMALL = ModelOptions(kv_tokens=256)
PARIS = "ctx = inferlet.Context()\nctx.fill('The capital of France is')\nreturn await ctx.generate(1, 0)"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def convert(source):
    return prepare(str(source), lambda *_, **__: None)


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny llama"
    tiny_models.save(folder, tiny_models.byte_level())
    return folder


@pytest.mark.parametrize(
    ("make_tokenizer", "config"),
    [
        (tiny_models.byte_level, {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
        (
            tiny_models.sentencepiece,
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
        ),
    ],
    ids=["llama 3", "llama 2"],
)
def test_a_converted_llama_equals_transformers(tmp_path, empty_home, make_tokenizer, config):
    tokenizer = tiny_models.save(tmp_path / "model", make_tokenizer(), **config)
    backend = Backend(convert(f"{tmp_path / 'model'}:F32"), ModelOptions(kv_tokens=256, kv_type="f32"))
    text = "the other fox saw 12345 towns,  né 中"
    tokens = tokenizer(text).input_ids
    assert backend.chat.fill([], text) == tokens
    assert backend.tokenizer.decode(backend.chat.fill(tokens, "her")) == "her"

    conversation, said, messages = Conversation(), [], []
    for role in ("user", "assistant", "user"):
        conversation, edit = backend.chat.add_messages(
            conversation, ChatTokens(said, bytes(len(said))), Message(role, text)
        )
        said[edit.keep :] = edit.added
        messages.append({"role": role, "content": text})
    assert said == tokenizer.apply_chat_template(messages, return_dict=False)
    assert_close(
        forward(backend, chunk(list(range(16, 0, -1)), 0, said)), Reference(tmp_path / "model").logits(said)
    )
    backend.close()


@pytest.mark.parametrize(("suffix", "quantization"), [("", "Q8_0"), (":f16", "F16"), (":F32", "F32")])
def test_conversion_happens_once_into_a_file_named_for_it(folder, empty_home, suffix, quantization):
    path = convert(f"{folder}{suffix}")
    assert path.is_relative_to(empty_home)
    assert path.name == f"tiny llama-{quantization}.gguf"
    assert {
        tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2
    } == {quantization}
    written = path.stat().st_mtime_ns
    assert convert(f"{folder}{suffix}").stat().st_mtime_ns == written


def test_each_wrong_model_is_named_for_what_it_is(engine, tmp_path, quantized_gguf, folder):
    with quantized_gguf.open("rb") as file:
        head = file.read(8 << 20)
    for name, data in {
        "cut.gguf": head,
        "stub.gguf": head[:5000],
        "empty.gguf": b"",
        "page.gguf": b"<html>",
        "lfs.gguf": b"version https://git-lfs.github.com/spec/v1\n",
        "big-00002-of-00002.gguf": head,
    }.items():
        (tmp_path / name).write_bytes(data)
    stub(tmp_path / "lora.gguf", "llama", "adapter")
    stub(tmp_path / "mmproj.gguf", "clip")
    stub(tmp_path / "novel.gguf", "unheard-of")
    stub(tmp_path / "recurrent.gguf", "mamba", **{"ssm.state_size": 16})
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        put(tmp_path / "peft" / name, "{}")
    shutil.copytree(folder, tmp_path / "clone")
    for weights in (tmp_path / "clone").glob("*.safetensors"):
        shutil.copy(tmp_path / "lfs.gguf", weights)
    shutil.copytree(folder, tmp_path / "bert")
    (tmp_path / "bert" / "config.json").write_text(json.dumps({"model_type": "bert"}))
    for name, reason in {
        "absent.gguf": "Model not found",
        "cut.gguf": "is truncated",
        "stub.gguf": "is truncated or damaged",
        "empty.gguf": "is empty",
        "page.gguf": "is not a GGUF file",
        "lfs.gguf": "Git LFS pointer",
        "big-00002-of-00002.gguf": "big-00001-of-00002.gguf is missing",
        "lora.gguf": "LoRA adapter",
        "peft": "peft is a LoRA adapter, not a model",
        "peft/adapter_config.json": "LoRA adapter",
        "peft/adapter_model.safetensors": "LoRA adapter",
        "mmproj.gguf": "multimodal projector",
        "recurrent.gguf": "is a purely recurrent model",
        "novel.gguf": "'unheard-of', which this release's llama.cpp does not know",
        ".": "has no config.json",
        "bert": "its architecture is 'bert'",
        "bert:Q4_K_M": "choose Q8_0, F16, F32",
    }.items():
        with pytest.raises(EngineError, match=reason):
            engine.ask(LoadModel(str(tmp_path / name), SMALL, replace=True))
    with pytest.raises(EngineError, match="Git LFS pointer"):
        convert(tmp_path / "clone")
    with pytest.raises(EngineError, match=r"needs .* GB"):
        engine.ask(LoadModel(str(quantized_gguf), ModelOptions(1 << 24, "f32"), replace=True))
    assert engine.do(PARIS).text == " Paris"


def test_a_model_loads_from_any_path_and_replacing_it_fails_its_runs(tmp_path, quantized_gguf):
    path = tmp_path / "Загрузки" / "田中 x.GGUF"
    path.parent.mkdir()
    path.symlink_to(quantized_gguf)
    with Engine(path, kv_tokens=256) as engine:
        assert engine.do(PARIS).text == " Paris"
        run = engine.launch(
            "import inferlet\nasync def main():\n    with inferlet.Context(): await inferlet.receive()"
        )
        engine.wait_for(events.RunWaiting, run)
        engine.ask(LoadModel(MODEL, SMALL, replace=True))
        assert engine.finish(run).failure.message == "its model, 田中 x, was unloaded"
        assert engine.do(PARIS).text == " Paris"


def test_a_repository_of_safetensors_is_converted_and_then_needs_no_network(hub, empty_home, folder):
    hub.repositories["someone/tiny"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    with Engine("someone/tiny") as engine:
        steps = [event for event in engine.events if isinstance(event, events.Progress)]
        for verb in ("Downloading", "Converting"):
            assert any(step.label.startswith(verb) and step.done == step.total for step in steps)
        with pytest.raises(EngineError, match="someone/else is neither a local path nor a repository"):
            engine.ask(LoadModel("someone/else"))
        hub.repositories.clear()
        (stored,) = [each for each in engine.ask(ListModels()) if each.place == CONVERTED]
        assert stored.source == "someone/tiny:Q8_0"
        assert engine.ask(LoadModel(stored.source, SMALL, "again")).name == "again"
        assert engine.ask(LoadModel("someone/tiny:F16", SMALL, "finer")).description.endswith("F16")


def test_only_the_wanted_gguf_is_downloaded(hub, empty_home, folder):
    data = convert(folder).read_bytes()
    hub.repositories["someone/ggufs"] = dict.fromkeys(
        ["t-BF16.gguf", "t-f16.gguf", "t-Q8_0.gguf", "mmproj-f16.gguf"], data
    )
    with Engine("someone/ggufs:F16") as engine:
        with pytest.raises(EngineError, match=r"no Q2_K file.*BF16.*Q8_0"):
            engine.ask(LoadModel("someone/ggufs:Q2_K"))
        hub.repositories.clear()
        engine.ask(LoadModel("someone/ggufs:F16", SMALL, "offline"))
    assert hub.downloads == ["t-f16.gguf"]


@pytest.mark.parametrize("verb", ["Downloading", "Converting"])
def test_cancelling_ends_the_work_and_leaves_no_half_model(hub, empty_home, quantized_gguf, verb):
    hub.repositories["someone/slow"] = {"slow.gguf": quantized_gguf.read_bytes()}
    hub.finish_downloads.clear()
    left_overs = ".gguf", ".partial", ".incomplete"
    source = (
        "someone/slow"
        if verb == "Downloading"
        else snapshot_download(MODEL, local_files_only=True, allow_patterns="config.json")
    )
    with Engine() as engine:
        loading = engine.client.request(LoadModel(source, SMALL))
        engine.wait_for(events.Progress, where=lambda step: step.label.startswith(verb) and step.done > 0)
        loading.cancel()
        engine.wait_for(events.JobEnded)
        wait_until(lambda: not psutil.Process(engine.client.pid).children())
        assert not [file for file in empty_home.parent.rglob("*") if file.suffix in left_overs]
        hub.finish_downloads.set()
        assert engine.ask(LoadModel(source, SMALL)).description == "llama 135M, Q8_0"


def test_a_rewind_into_a_message_allows_for_sentencepieces_added_spaces(tmp_path, empty_home):
    tokenizer = tiny_models.save(tmp_path / "model", tiny_models.sentencepiece())
    backend = Backend(convert(tmp_path / "model"), SMALL)
    messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "other"}]
    for cut in (1, 9):  # the end of the turn; most of its header too
        conversation, said = Conversation(), []
        for index, message in enumerate([*messages, messages[0]]):
            if index == 2:
                conversation = conversation.rewound(said, len(said) - cut)
                del said[-cut:]
            conversation, edit = backend.chat.add_messages(
                conversation, ChatTokens(said, bytes(len(said))), Message(*message.values())
            )
            said[edit.keep :] = edit.added
        assert said == tokenizer.apply_chat_template(
            [*messages[: 2 if cut == 1 else 1], messages[0]], return_dict=False
        )
    backend.close()


def test_a_conversion_that_would_not_fit_on_the_disk_is_refused(folder, empty_home, monkeypatch):
    monkeypatch.setattr("engine.models.file_checks.free_space", lambda _: 1000)
    with pytest.raises(EngineError, match="Converting tiny llama needs"):
        convert(folder)
    assert not list(empty_home.rglob("*.gguf*"))


def test_a_model_with_a_shard_missing_is_not_converted(folder, tmp_path, empty_home):
    partial = shutil.copytree(folder, tmp_path / "partial")
    *others, last = sorted(partial.glob("*.safetensors"))
    last.unlink()
    with pytest.raises(
        EngineError, match=f"only {len(others)} of the model's {len(others) + 1} weight files"
    ):
        convert(partial)
    assert not list(empty_home.rglob("*.gguf"))
