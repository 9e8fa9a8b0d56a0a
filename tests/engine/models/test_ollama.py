"""Ollama's blobs, which Ollama mends as it loads them. Each gives the right result or a clear refusal."""

import sqlite3
import sys
from contextlib import closing

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from engine.backend.text.template import ChatError, ChatTemplate
from engine.models import ollama
from engine.models.convert import convert
from engine.models.header import read_header
from engine.models.ollama_template import to_jinja
from engine.protocol.commands import InspectModel, LoadModel, RenderChat
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions
from tests import tiny_families, tiny_models
from tests.model_stores import in_ollama, move_home, put, stub
from tests.reference import Reference
from tests.support import Engine

LIBRARY = "registry.ollama.ai/library"
OPTIONS = ModelOptions(256, "f32", threads=1, gpu_layers=0)
TEXT = (
    "the other fox saw 12345 towns,  o'the né"  # llama.cpp's default pre-tokenizer splits "o'the" otherwise.
)
CHAT = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
TURN = "[INST] {{ if .System }}<<{{ .System }}>> {{ end }}{{ .Prompt }} [/INST] {{ .Response }}</s>\n"
BY_MESSAGES = "{{- range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(store := tmp_path_factory.mktemp("ollama")))
        yield store


@pytest.fixture(scope="module")
def engine(store):
    with Engine() as engine:
        yield engine


@pytest.fixture
def load(engine, store):
    def load(model, **layers):
        in_ollama(store, f"{LIBRARY}/it/latest", model=model, **{k: v.encode() for k, v in layers.items()})
        return engine.ask(LoadModel("ollama:it", OPTIONS, replace=True))

    return load


@pytest.fixture
def blob(tmp_path):
    def blob(source, changes, change_tensors=lambda _: None):
        """Returns a GGUF file with other metadata. None drops a key."""
        reader = gguf.GGUFReader(source)
        writer = gguf.GGUFWriter(tmp_path / "blob", reader.fields["general.architecture"].contents())
        for key, field in reader.fields.items():
            if not key.startswith(("GGUF.", "general.architecture")) and key not in changes:
                writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
        for key, value in changes.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        change_tensors(tensors := {tensor.name: tensor.data for tensor in reader.tensors})
        for name, data in tensors.items():
            writer.add_tensor(name, data)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return (tmp_path / "blob").read_bytes()

    return blob


def assert_like_transformers(engine, folder):
    tokens, scores = engine.do(f"""
        ctx, other = inferlet.Context(), inferlet.Context()
        ctx.fill({TEXT!r})
        other.extend(ctx.tokens[:1])
        return list(ctx.tokens), list(await other.score(list(ctx.tokens[1:])))
    """).value
    assert tokens == AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    with torch.no_grad():
        expected = Reference(folder).model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    assert scores == pytest.approx(expected[np.arange(len(scores)), tokens[1:]], abs=5e-3)


def test_a_well_known_vocabulary_gets_its_pre_tokenizer_and_another_is_refused(engine, load, blob, tiny):
    merges = gguf.GGUFReader(tiny).fields["tokenizer.ggml.merges"].contents()
    like_llama3 = merges + merges[-1:] * (280_147 - len(merges))
    load(blob(tiny, {"tokenizer.ggml.pre": None, "tokenizer.ggml.merges": like_llama3}))
    assert_like_transformers(engine, tiny.parent)
    with pytest.raises(EngineError, match="does not name its pre-tokenizer"):
        load(blob(tiny, {"tokenizer.ggml.pre": "default"}))
    with pytest.raises(EngineError, match="does not name its pre-tokenizer"):
        engine.ask(InspectModel("ollama:it"))


def test_gemma_3_gets_its_epsilon_its_rope_and_its_template(engine, load, blob, tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    }
    config = {"sliding_window": 9, "query_pre_attn_scalar": 64, "max_position_embeddings": 131_072}
    config |= {"layer_types": list(ropes), "rope_parameters": ropes}
    tiny_models.save(folder := tmp_path / "gemma", tiny_models.gemma4(), "gemma3_text", **config)
    convert(folder, path := folder / "model.gguf", "tiny", "F32", lambda *_: None)
    values = read_header(path, whole=True).values
    lost = [key for key in values if any(word in key for word in (".rope.", "epsilon", "template", "prefix"))]
    load(blob(path, dict.fromkeys(lost) | {"gemma3.rope.local.freq_base": 500.0}), template=BY_MESSAGES)
    assert_like_transformers(engine, folder)
    assert engine.ask(RenderChat("it", CHAT, None)).text == (
        "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n"
    )


def test_ministral_3_gets_its_temperature_under_llama_cpps_name(engine, load, blob):
    folder, path = tiny_families.saved("ministral3")
    changes = {"attention.temperature_scale": None, "rope.scaling_beta": 0.5}
    changes |= {"rope.scaling.yarn_log_multiplier": None, "rope.scaling.mscale_all_dim": 1.0}
    load(blob(path, {f"mistral3.{key}": value for key, value in changes.items()}))
    assert_like_transformers(engine, folder)


def test_gemma_4s_vocabulary_is_not_taken_for_sentencepiece(engine, load, blob):
    folder, path = tiny_families.saved("gemma4_text")
    load(blob(path, {"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_space_prefix": None}))
    assert_like_transformers(engine, folder)


def test_the_template_layer_serves_a_file_that_has_no_template(engine, load, blob, tiny):
    def prompt(chat=CHAT):
        return engine.ask(RenderChat("it", chat, None)).text

    bare = blob(tiny, {"tokenizer.chat_template": None})
    load(bare, template=TURN, system="Be kind.")
    assert prompt() == "<s>[INST] <<Be brief.>> Hi [/INST] Hello</s>\n[INST] Why? [/INST] "
    assert prompt(CHAT[1:2]) == "<s>[INST] <<Be kind.>> Hi [/INST] "
    assert "[INST]" in engine.ask(InspectModel("ollama:it")).chat_template
    for template, reason in {
        BY_MESSAGES: "cannot be translated",
        "{{ .Prompt }}": "no chat template",
    }.items():
        load(bare, template=template)
        with pytest.raises(EngineError, match=reason):
            prompt()
    load(tiny.read_bytes(), template=TURN)
    assert prompt(CHAT[1:2]) == "<s>[user] Hi</s>"


@pytest.mark.parametrize(
    ("source", "roles", "expected"),
    [
        ("{{ .System }}\nQ: {{ .Prompt }}\nA:", "suau", "0\nQ: 1\nA:2\nQ: 3\nA:"),  # The answer is appended.
        ("<{{ .Prompt }}>{{ .Response }}.", "uuaa", "<0\n\n1>2\n\n3.<>"),
        (" {{- if .System }} {{ .System -}} \n{{- else -}} none{{ end }}|{{.Prompt}}", "usu", "none|0 1|2"),
        ("{{ if .Prompt }}{{ .Prompt }}={{ .Response }};{{ else }}?{{ end }}!", "uau", "0=1;!2="),
        ("{{ if .Suffix }}fill{{ else if and .System .Prompt }}both{{ end }}{{/* no */}}", "su", "both"),
        ('{% x %} {# "é\\n" #}\r\n  OPEN {{ .Prompt }}', "u", '{% x %} {# "é\\n" #}\r\n  OPEN 0'),
    ],
)
def test_a_template_of_turns_is_rendered_as_ollama_renders_it(source, roles, expected):
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [{"role": names[role], "content": str(n)} for n, role in enumerate(roles)]
    template = ChatTemplate(to_jinja(source, ""))
    assert template.render(messages, True, {}) == expected
    with pytest.raises(ChatError, match="no place for a message of the role tool"):
        template.render([{"role": "tool", "content": ""}], True, {})


@pytest.mark.parametrize(
    "source", [BY_MESSAGES, "{{ if .System }}", "{{ .Prompt", "{{ .Prompt | len }}", "{{ end }}", "{{}}"]
)
def test_any_other_template_is_not_translated(source):
    assert to_jinja(source, "") is None


def test_a_layout_of_ollamas_own_is_refused(load, blob, tmp_path):
    for name in ("olmo3", "glmocr", "nemotron_h_omni"):
        with pytest.raises(
            EngineError, match=f"only Ollama can load: its architecture is Ollama's own '{name}'"
        ):
            load(stub(tmp_path / "own.gguf", name).read_bytes())

    def rename(tensors):
        tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")

    with pytest.raises(EngineError, match=r"token_embd_norm.* only Ollama can load. Use a GGUF file"):
        load(blob(tiny_families.saved("lfm2")[1], {}, rename))


def test_the_folder_that_ollamas_app_has_chosen_is_searched(monkeypatch, tmp_path):
    home = move_home(monkeypatch, tmp_path)
    apps = {"win32": "AppData/Local/Ollama", "darwin": "Library/Application Support/Ollama"}
    settings = put(home / apps.get(sys.platform, ".ollama") / "db.sqlite", "no database")
    in_ollama(home / "disk #2", f"{LIBRARY}/moved/latest", model=b"GGUF")
    in_ollama(home / "ollama", f"{LIBRARY}/usual/latest", model=b"GGUF")
    with pytest.raises(EngineError, match="It has usual:latest"):
        ollama.find("moved")
    settings.unlink()
    with closing(sqlite3.connect(settings)) as database, database:
        database.execute("CREATE TABLE settings (id INTEGER, models TEXT)")
        database.execute("INSERT INTO settings VALUES (1, ?)", [str(home / "disk #2")])
    assert [ollama.find(name).blob.parents[1].name for name in ("moved", "usual")] == ["disk #2", "ollama"]
