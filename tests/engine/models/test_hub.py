"""Naming, choosing and browsing the models on Hugging Face."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from engine.models import browse, fit
from engine.models.fetch_and_convert import prepare
from engine.models.file_checks import checked_gguf
from engine.models.library import stored_models
from engine.models.removal import remove
from engine.models.sources import Folder, parse_source
from engine.protocol.errors import EngineError
from tests.model_stores import header_bytes, in_hub_cache, put, stub
from tests.support import cli
from workbench.state.workspace.model_options import model_key

GB = 10**9
PAGE = "https://huggingface.co/a/b"


def fetched(source, steps=None):
    path = prepare(source, lambda label, *_, **__: steps is not None and steps.append(label))
    return path.as_posix().split("/snapshots/")[1].split("/", 1)[1]


@pytest.fixture
def model(tmp_path):
    return header_bytes(tmp_path)


@pytest.fixture
def laptop(monkeypatch):
    """It has 16 GB, of which 8 are free, and no GPU."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * GB, available=8 * GB))
    for module in ("engine.memory", "engine.models.fit"):
        monkeypatch.setattr(f"{module}.group_limits", lambda: ())
    monkeypatch.setattr(fit, "_gpu_bytes", lambda: 0)


def test_what_people_paste_names_a_repository_a_quantization_or_a_file(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/hub")
    for pasted, name in {
        "a/b:ud-q4_k_xl": "a/b:UD-Q4_K_XL",
        "a/b:IQ4_XS-3.5bpw": "a/b:IQ4_XS-3.5BPW",
        "hf.co/a/b": "a/b",
        " hf.co/a/b:Q4_K_M\n": "a/b:Q4_K_M",
        "HTTPS://www.HuggingFace.co/a/b/": "a/b",
        "https://mirror.example/hub/a/b": "a/b",
        f"{PAGE}?local-app=llama.cpp#use": "a/b",
        f"{PAGE}?x={'y' * 300}": "a/b",
        f"{PAGE}/discussions/3": "a/b",
        f"{PAGE}/tree/main": "a/b",
        f"{PAGE}/blob/main/config.json": "a/b",
        f"{PAGE}/tree/main/UD-Q4_K_XL": "a/b:UD-Q4_K_XL/",
        f"{PAGE}/blob/main/b-Q4_0.gguf": "a/b:b-Q4_0.gguf",
        f"{PAGE}/resolve/main/big/my%20b.gguf?download=true": "a/b:big/my b.gguf",
        f"{PAGE}?show_file_info=big%2Fb.gguf": "a/b:big/b.gguf",
        f"{PAGE}/blob/v1.0/b.gguf": "a/b@v1.0:b.gguf",
        f"{PAGE}/resolve/refs%2Fpr%2F7/b.gguf": "a/b@refs%2Fpr%2F7:b.gguf",
        f"{PAGE}/tree/refs/pr/7": "a/b@refs%2Fpr%2F7",
        "hf://a/b/big/b.gguf": "a/b:big/b.gguf",
        "hf://models/a/b@dev": "a/b@dev",
        "https://hf.co/a/b.gguf": "hf.co/a/b.gguf",
    }.items():
        assert str(source := parse_source(pasted)) == name
        assert parse_source(name) == source
    assert model_key(f"{PAGE}/blob/main/b.gguf?download=true") == "a/b:b.gguf"
    for pasted, reason in {
        "https://hf.co/a": "not the address of a model",
        "https://hf.co/datasets/a/b": "not the address of a model",
        f"{PAGE}/blob/main/../../b.gguf": "not the address of a model",
        "https://[": "not the address of a model",
        "https://example.org/a/b.gguf": "is not on Hugging Face",
        "a/b.gguf": "Model not found",
    }.items():
        with pytest.raises(EngineError, match=reason):
            parse_source(pasted)


def test_a_local_folder_comes_before_a_repository_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = put(tmp_path / "hf.co" / "a" / "b" / "config.json", "{}").parent
    assert parse_source("hf.co/a/b:f16") == Folder(folder, "F16")


def test_each_name_fetches_its_own_files_and_then_needs_no_network(user, hub, model):
    split = [f"BF16/b-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]
    names = ["a-UD-Q4_K_M.gguf", "b-Q4_K_M.gguf", "b-UD-Q4_K_XL.gguf", "b-F16.gguf", "my b.gguf", *split]
    hub.repositories["a/b"] = {name: model + name.encode() for name in names}
    hub.repositories["a/b@dev"] = {"b-F16.gguf": model + b"dev", "b-Q8_0.gguf": model}
    wanted = {
        "hf.co/a/b:q4_k_m": "b-Q4_K_M.gguf",
        "a/b:ud-q4_k_xl": "b-UD-Q4_K_XL.gguf",
        "a/b:Q4_K_XL": "b-UD-Q4_K_XL.gguf",
        f"{PAGE}/tree/dev": "b-Q8_0.gguf",
        "a/b": "b-Q4_K_M.gguf",
        f"{PAGE}/blob/dev/b-F16.gguf": "b-F16.gguf",
        "a/b:f16": "b-F16.gguf",
        f"{PAGE}/resolve/main/my%20b.gguf?download=true": "my b.gguf",
        f"{PAGE}/blob/main/{split[1]}": split[0],
        f"{PAGE}/tree/main/BF16": split[0],
    }
    assert {source: fetched(source) for source in wanted} == wanted
    assert hub.downloads == [names[1], names[2], "b-Q8_0.gguf", names[3], names[3], names[4], *split]
    for source, reason in {
        "a/b:Q2_K": r"has no Q2_K file. Name one of these.* UD-Q4_K_XL \(1 kB\)",
        f"{PAGE}/blob/main/gone.gguf": "has no file gone.gguf",
        f"{PAGE}/blob/main/b.gguf.part1of2": "join them with `cat`",
        f"{PAGE}/tree/gone": "has no branch, tag or commit 'gone'",
    }.items():
        with pytest.raises(EngineError, match=reason):
            fetched(source)
    hub.status = 503
    assert {source: fetched(source) for source in wanted} == wanted

    listed = {each.source: each for each in stored_models()}
    assert len(listed) == 7
    assert (
        "a/b:UD-Q4_K_XL" in listed["a/b:Q4_K_XL"].aliases
    )  # Earlier releases kept settings under the second.
    assert "a/b" in listed["a/b:Q4_K_M"].aliases
    assert remove(f"{PAGE}/blob/dev/b-F16.gguf").freed == len(model) + 3
    assert prepare("a/b:F16", print).read_bytes().endswith(b"b-F16.gguf")
    assert remove(f"{PAGE}/blob/main/{split[1]}").freed == 2 * (len(model) + len(split[0]))
    assert len(stored_models()) == 5


def test_a_draft_head_an_imatrix_or_a_projector_is_never_the_model(user, hub, model, tmp_path):
    head = header_bytes(tmp_path, "qwen35", tensor="blk.4.nextn.enorm.weight", nextn_predict_layers=1)
    by_name = [f"{kind}-b-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "mmproj")]
    by_header = {
        "MTP/b-Q8_0-MTP.gguf": head,
        "b-assistant-Q8_0.gguf": header_bytes(tmp_path, "gemma4-assistant"),
        "b-Q8_0-stats.gguf": header_bytes(tmp_path, kind="imatrix"),
        "b-vision-Q8_0.gguf": header_bytes(tmp_path, "clip"),
    }
    others = dict.fromkeys([*by_name, "imatrix_b.gguf", "b.imatrix.gguf"], model) | by_header
    whole = "b-MTP-imatrix-Q4_K_M.gguf"
    hub.repositories["a/b"] = others | {whole: header_bytes(tmp_path, "qwen35", nextn_predict_layers=1)}
    in_hub_cache(user, "a/b", others)
    assert stored_models() == []
    assert fetched("a/b") == whole
    assert [each.file for each in browse.list_models("a/b").models] == [whole]
    for name, kind in {
        "mtp-b-Q8_0.gguf": "a draft head",
        "MTP/b-Q8_0-MTP.gguf": "a draft head",
        "imatrix_b.gguf": "an importance matrix",
        "b-vision-Q8_0.gguf": "a multimodal projector",
    }.items():
        with pytest.raises(EngineError, match=f"{name} is {kind}.*Name the repository"):
            fetched(f"{PAGE}/blob/main/{name}")
    with pytest.raises(EngineError, match="is a draft head, not a language model"):
        checked_gguf(put(tmp_path / "head.gguf", head))
    hub.repositories["a/heads"] = others
    with pytest.raises(EngineError, match="holds neither GGUF nor safetensors"):
        fetched("a/heads")
    hub.repositories["a/heads"] = others | {"b-Q6_K.gguf": model}
    assert fetched("a/heads") == "b-Q6_K.gguf"
    assert hub.downloads == [whole, "b-Q6_K.gguf"]


def test_without_a_name_a_quantization_that_cannot_fit_is_passed_over(user, hub, model, laptop, monkeypatch):
    for repository in ("a/small", "a/large", "a/huge", "a/gpu"):
        hub.repositories[repository] = {f"b-{kind}.gguf": model for kind in ("Q8_0", "Q4_K_M", "Q2_K")}
    hub.sizes = {"b-Q8_0.gguf": 12 * GB, "b-Q4_K_M.gguf": 7 * GB, "b-Q2_K.gguf": 4 * GB}
    assert fetched("a/small") == "b-Q8_0.gguf"
    hub.sizes["b-Q8_0.gguf"] = 15 * GB
    assert fetched("a/large", steps := []) == "b-Q4_K_M.gguf"
    assert "Passing over Q8_0, which cannot fit the memory" in steps
    hub.sizes["b-Q4_K_M.gguf"] = 14 * GB
    with pytest.raises(EngineError, match=r"Q8_0 and Q4_K_M of a/huge cannot fit .* Q2_K \(4.0 GB\)"):
        fetched("a/huge")
    assert fetched("a/huge:Q8_0") == "b-Q8_0.gguf"
    monkeypatch.setattr(fit, "_gpu_bytes", lambda: 8 * GB)
    assert fetched("a/gpu") == "b-Q8_0.gguf"


def test_a_downloaded_quantization_that_cannot_fit_is_passed_over_too(user, hub, model, tmp_path, laptop):
    wide = header_bytes(tmp_path, embedding_length=1 << 20)  # 4,096 tokens take 69 GB.
    in_hub_cache(user, "a/b", {"b-Q8_0.gguf": wide, "b-Q4_K_M.gguf": model})
    assert fetched("a/b") == "b-Q4_K_M.gguf"


def test_a_listing_judges_each_model_by_the_start_of_its_file(user, hub, model, tmp_path, laptop):
    long = stub(tmp_path / "long.gguf", block_count=4, **{f"key{n}": n for n in range(6000)}).read_bytes()
    hub.repositories["a/b"] = {
        "b-Q2_K.gguf": model + bytes(8 << 20),
        "b-Q4_K_M.gguf": header_bytes(tmp_path, "qwen35"),
        "b-Q6_K.gguf": long,
        **{f"Q8_0/b-0000{n}-of-00002.gguf": model for n in (1, 2)},
        "half-00001-of-00002.gguf": model,
        "mamba.gguf": header_bytes(tmp_path, "mamba"),
        "novel.gguf": header_bytes(tmp_path, "unheard-of"),
        "page.gguf": b"<html>",
        "empty.gguf": b"",
        "\x1b[2Jb.gguf": model,
    }
    hub.sizes = {f"Q8_0/b-0000{n}-of-00002.gguf": 9 * GB for n in (1, 2)} | {"b-Q4_K_M.gguf": 10 * GB}
    for hub.ignore_ranges in (False, True):
        listing = browse.list_models("hf.co/a/b")
        models = {each.name: each for each in listing.models}
        assert {name: each.problem or each.fit for name, each in models.items()} == {
            "Q2_K": "yes",
            "Q4_K_M": "tight",
            "Q6_K": "yes",
            "Q8_0": "no",
            "half-00001-of-00002.gguf": "Some of its parts are missing.",
            "mamba.gguf": "It is a purely recurrent model, which has no KV cache to page.",
            "novel.gguf": "It is of the architecture 'unheard-of', which this release's llama.cpp does not know.",
            **dict.fromkeys(["page.gguf", "empty.gguf"], "It is damaged, or is not a GGUF file."),
        }
        assert hub.ignore_ranges or hub.peeked < 1 << 20
    assert (listing.meant, models["Q8_0"].size) == ("a/b:b-Q4_K_M.gguf", 18 * GB)
    assert [models[name].facts.lacks for name in ("Q2_K", "Q4_K_M")] == [
        (),
        ("masks", "positions", "splicing"),
    ]
    assert browse.list_models("a/b:mamba.gguf").meant == "a/b:mamba.gguf"
    assert "has no Q3_K file" in browse.list_models("a/b:q3_k").problem
    with pytest.raises(EngineError, match=r"mamba.gguf of a/b is a purely recurrent model"):
        fetched("a/b:mamba.gguf")
    assert hub.downloads == []


def test_a_vocabulary_is_read_before_the_download_only_if_it_names_no_pre_tokenizer(user, hub, tmp_path):
    def listed(splitter):
        writer = gguf.GGUFWriter(path := tmp_path / "b.gguf", "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_list([f"token {n}" for n in range(10_000)])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        hub.repositories["a/b"] = {"b.gguf": path.read_bytes()}
        return browse.list_models("a/b").models[0]

    named = listed("qwen2")
    assert (named.problem, hub.peeked < named.size / 2) == (None, True)
    assert "does not name its pre-tokenizer" in listed("default").problem


def test_safetensors_are_judged_by_their_config(user, hub, laptop):
    def listed(**config):
        files = {
            "config.json": json.dumps(config).encode(),
            "tokenizer.json": b"{}",
            "model.safetensors": b"1",
        }
        hub.repositories["a/b"] = files
        return browse.list_models("a/b")

    hub.sizes["model.safetensors"] = 10 * GB
    hub.cards["a/b"] = {"safetensors": {"parameters": {"BF16": 5 * GB}, "total": 5 * GB}}
    listing = listed(model_type="olmo3", architectures=["Olmo3ForCausalLM"])
    assert [(each.source, each.size, each.verdict) for each in listing.models] == [
        ("a/b:Q8_0", 10 * GB, "fits"),
        ("a/b:F16", 10 * GB, "tight"),
        ("a/b:F32", 10 * GB, "too large"),
    ]
    assert listing.meant == "a/b:Q8_0"
    hub.lists_sizes, hub.claimed_size = False, 3 * GB
    assert browse.list_models("a/b").models[0].size == 3 * GB
    assert "cannot be converted: its architecture is 'bert'" in listed(model_type="bert").models[0].problem
    assert hub.downloads == []


def test_a_search_finds_language_models_and_says_what_went_wrong(user, hub, model, monkeypatch):
    def found(text):
        return [(each.id, each.kind) for each in browse.search(text)]

    hub.repositories = {
        "a/fox": {"model.safetensors": b"1"},
        "a/fox-4B-GGUF": {"fox-Q8_0.gguf": model},
        "a/fox-onnx": {"model.onnx": b"1"},
        "a/fox-voice": {"model.safetensors": b"1"},
    }
    hub.cards = {"a/fox-4B-GGUF": {"downloads": 9}, "a/fox-voice": {"pipeline_tag": "text-to-speech"}}
    hub.gated["a/fox-4B-GGUF"] = "good"
    both = [("a/fox-4B-GGUF", "GGUF, gated"), ("a/fox", "safetensors")]
    assert found("Fox") == found("a/fo") == both
    assert (found("fox 4b"), found("hf.co/a/fox:F16"), found("wolf")) == (both[:1], both[1:], [])

    listing = browse.list_models("a/fox-4B-GGUF")
    assert "is gated. Accept its terms" in listing.problem
    assert [(each.size, each.facts) for each in listing.models] == [(len(model), None)]
    monkeypatch.setenv("HF_TOKEN", "good")
    assert browse.list_models("a/fox-4B-GGUF").models[0].facts.architecture == "llama"

    def fails(reason, text="fox"):
        with pytest.raises(EngineError, match=reason):
            browse.search(text)

    fails("a/wolf is neither a local path nor a repository", "a/wolf")
    hub.status = 429
    fails(r"cannot serve a search just now \(HTTP 429\)")
    hub.stop()
    fails("Could not reach Hugging Face for a search")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fails("HF_HUB_OFFLINE forbids a search")


def test_the_command_line_searches_lists_files_and_pulls_a_url(user, hub, model, tmp_path):
    # Their listing is longer than the usual limit for a line from a job.
    many = {f"{'b' * 1000}{n}.gguf": model for n in range(30)}
    hub.repositories["a/fox"] = many | {
        "b-Q8_0.gguf": model,
        "b-Q4_K_M.gguf": header_bytes(tmp_path, "qwen35"),
    }
    hub.sizes["b-Q8_0.gguf"] = 10**15
    assert cli("models", "search", "a", "fox").stdout.splitlines()[1].split() == ["a/fox", "0", "GGUF"]
    rows = {row.split()[0]: row for row in cli("models", "files", "hf.co/a/fox").stdout.splitlines()}
    assert "too large" in rows["a/fox:Q8_0"]
    assert "means this one. It cannot hide tokens" in rows["a/fox:Q4_K_M"]
    assert cli("models", "pull", f"{hub.url}/a/fox/tree/main").stdout.endswith("b-Q4_K_M.gguf\n")


def test_parts_that_were_joined_or_cut_with_cat_are_named_for_what_they_are(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "b.gguf", "llama", split_max_tensors=1)
    writer.add_token_list(["a", "b"])
    for name in ("first", "second"):
        writer.add_tensor(name, np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    parts = sorted(tmp_path.glob("b-*.gguf"))
    assert checked_gguf(parts[1]) == parts[0]
    joined = put(tmp_path / "b.gguf", b"".join(part.read_bytes() for part in parts))
    with pytest.raises(EngineError, match=r"joined with `cat`. .*NAME-00001-of-00002.gguf"):
        checked_gguf(joined)
    with pytest.raises(EngineError, match="join them with `cat`"):
        checked_gguf(joined.rename(tmp_path / "b.gguf.part1of2"))
