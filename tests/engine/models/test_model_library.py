"""Listing, pulling and removing models."""

import json
import os
import random
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from huggingface_hub import constants, scan_cache_dir

from engine.models import download as downloads
from engine.models import search_folders
from engine.models.fetch_and_convert import prepare
from engine.models.library import stored_models
from engine.models.removal import remove
from engine.models.sources import Repository, converted_dir
from engine.protocol import events
from engine.protocol.commands import ListModels, LoadModel, PullModel, RemoveModel, SetFolder
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions
from tests import tiny_models
from tests.model_stores import contents, hub_folder, in_hub_cache, in_ollama, put, stub
from tests.support import SAMPLES, Engine, cli, wait_until

LIBRARY = "registry.ollama.ai/library"
CHUNK = 10 << 20  # what huggingface_hub writes at a time


def quiet(*_, **__):
    pass


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_models.save(folder, tiny_models.byte_level())
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def small(tmp_path):
    return stub(tmp_path / "small.gguf").read_bytes()


def test_other_tools_models_are_listed_and_load_in_place(user, hub, weights, small):
    for name, data in weights.items():
        put(user / "mine" / "tiny" / name, data)
    data = prepare(str(user / "mine" / "tiny"), quiet).read_bytes()
    in_hub_cache(user, "a/safe", weights)
    in_hub_cache(user, "a/bert", weights | {"config.json": b'{"model_type": "bert"}'})
    in_hub_cache(user, "a/unfinished", {k: v for k, v in weights.items() if "00001-of" not in k})
    snapshot = in_hub_cache(
        user, "a/ggufs", {"t.Q4_K_M.gguf": data, "plain.gguf": data, "mmproj-F16.gguf": small}
    )
    put(user / ".lmstudio-home-pointer", str(user / "moved"))
    put(user / "moved" / "settings.json", json.dumps({"downloadsFolder": str(user / "disk")}))
    files = [
        put(user / "disk" / "owner" / "repo" / "田中 x.GGUF", data),
        put(user / ".lmstudio" / "models" / "owner" / "repo" / "m.gguf", data),
    ]
    in_ollama(user / "ollama", f"{LIBRARY}/tiny/latest", model=data, template=b"{{ .Prompt }}")
    in_ollama(user / "ollama", "hf.co/a/b/Q8_0", model=data)
    put(user / "ollama" / "manifests" / LIBRARY / "broken" / "latest", "{")
    (user / "mine" / "loop").symlink_to(user / "mine")
    hub.status = 503
    with Engine() as engine:
        engine.ask(SetFolder(str(user / "mine"), True))
        listed = engine.ask(ListModels())
        assert {model.source: model.place for model in listed} == {
            "a/ggufs:Q4_K_M": "Hugging Face",
            str(snapshot / "plain.gguf"): "Hugging Face",
            "a/safe": "Hugging Face",
            **dict.fromkeys(map(str, files), "LM Studio"),
            "ollama:tiny:latest": "Ollama",
            "ollama:hf.co/a/b:Q8_0": "Ollama",
            str(user / "mine" / "tiny"): str(user / "mine"),
        }
        assert [model.source for model in listed if model.unconverted] == ["a/safe"]
        prepare("a/safe", quiet)  # here, since a job would import torch again
        before = contents(user)
        for source in [*(model.source for model in listed), "ollama:TINY"]:
            info = engine.ask(LoadModel(source, ModelOptions(kv_tokens=64), replace=True))
            assert info.description.startswith("llama")
        assert info.name == "tiny"
        for source, reason in {
            str(files[0]): "did not store",
            str(snapshot / "plain.gguf"): "did not store",
            "a/ggufs": "did not store",
            "ollama:tiny": "ollama rm tiny",
            "a/absent": "is not stored",
        }.items():
            with pytest.raises(EngineError, match=reason):
                engine.ask(RemoveModel(source))
        assert contents(user) == before
        for source in ("a/safe", str(user / "mine" / "tiny")):
            assert engine.ask(RemoveModel(source)).left
    assert {path.name for path in before.keys() - contents(user).keys()} == {
        "safe-Q8_0.gguf",
        "tiny-Q8_0.gguf",
    }


def test_what_is_no_model_is_left_out_and_what_cannot_load_says_why(user, tmp_path, small):
    folder, store = user / ".cache" / "lm-studio" / "models", user / "ollama"
    stub(folder / "eyes.gguf", "clip")
    stub(folder / "tune.gguf", kind="adapter")
    stub(folder / "embed.gguf", "nomic-bert")
    stub(folder / "hybrid.gguf", "jamba", **{"ssm.state_size": 16})
    stub(folder / "text.gguf", "gemma3", **{"vision.block_count": 27})
    put(folder / "cut.gguf", small[:40])
    put(folder / "page.gguf", "<html>")
    for name in ("big-00001-of-00002", "big-00002-of-00002", "half-00001-of-00002"):
        put(folder / f"{name}.gguf", small)
    both = stub(tmp_path / "both.gguf", "gemma3", tensor="v.blk.0.weight", **{"vision.block_count": 27})
    in_ollama(store, f"{LIBRARY}/gemma3/4b", model=both.read_bytes())
    in_ollama(store, f"{LIBRARY}/gpt-oss/20b", model=stub(tmp_path / "oss.gguf", "gptoss").read_bytes())
    in_ollama(store, f"{LIBRARY}/tuned/latest", model=small, adapter=b"GGUF")
    in_ollama(store, f"{LIBRARY}/spread/latest", tensor=b"1")
    in_ollama(store, f"{LIBRARY}/remote/cloud")
    only_ollama = ["gemma3:4b", "gpt-oss:20b", "tuned:latest", "spread:latest"]
    with Engine() as engine:
        listed = {model.name: model for model in engine.ask(ListModels())}
        assert {name: model.problem and model.problem.split(":")[0] for name, model in listed.items()} == {
            "big": None,
            "text": None,
            "half": "incomplete",
            "embed": "an encoder model, which has no KV cache to page",
            "hybrid": None,
            **dict.fromkeys(only_ollama, "in a layout that only Ollama can load"),
        }
        assert listed["big"].size == 2 * len(small)
        for name in only_ollama:
            with pytest.raises(EngineError, match="only Ollama can load"):
                engine.ask(LoadModel(f"ollama:{name}"))
        with pytest.raises(EngineError, match=r"Ollama has no other:latest. It has gemma3:4b"):
            engine.ask(LoadModel("ollama:other"))


def test_safetensors_of_another_branch_are_listed_by_their_folder(user, weights):
    snapshot = in_hub_cache(user, "a/b", weights)
    (refs := hub_folder(user, "a/b") / "refs").joinpath("main").rename(refs / "step1000")
    assert [model.source for model in stored_models()] == [str(snapshot)]


def test_old_conversions_of_one_folder_are_told_apart(user, small):
    for key, day in {"c": 1, "b": 2, "a": 2}.items():
        made = datetime(2025, 3, day, 9, 30).timestamp()
        os.utime(put(converted_dir() / "folders" / key / "tuned-Q8_0.gguf", small), (made, made))
    assert [model.name for model in stored_models()] == [
        "tuned-Q8_0, 2025-03-01 09:30",
        "tuned-Q8_0, 2025-03-02 09:30",
        "tuned-Q8_0, 2025-03-02 09:30 #2",
    ]


def test_ollamas_usual_folder_is_searched_without_its_variable(user, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    assert search_folders.ollama_folders()[0] == user / ".ollama" / "models"


def test_the_command_line_pulls_lists_and_removes(user, hub, small):
    hub.repositories["a/b"] = {"b-Q8_0.gguf": small}
    mine = put(user / "mine" / "m.gguf", small)
    assert cli("models", "add-folder", "mine", cwd=user).returncode == 0
    pulled = cli("models", "pull", "a/b")
    assert (pulled.returncode, pulled.stdout.endswith("b-Q8_0.gguf\n")) == (0, True), pulled.stderr
    rows = cli("models", "list").stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["MODEL", "a/b:Q8_0", str(mine)]
    assert cli("models", "remove", "a/b:Q8_0").returncode == 0
    assert not hub_folder(user, "a/b").exists()
    refused = cli("models", "remove", mine)
    assert (refused.returncode, "did not store" in refused.stderr, mine.exists()) == (2, True, True)


def test_listing_imports_no_torch(user, weights):
    in_hub_cache(user, "a/safe", weights)
    code = (
        "import sys, workbench.cli.models, engine.service, engine.models.library as library;"
        "print(library.stored_models()[0].source, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "a/safe False\n"


def test_added_folders_are_kept_and_an_unusable_file_is_not_overwritten(user):
    file = user / "pie" / "config" / "model-folders.json"
    for text in (str(user), f"{user}/pie/.."):
        search_folders.add_folder(text)
    assert json.loads(file.read_text()) == {"version": 1, "folders": [str(user)]}
    with pytest.raises(EngineError, match="is not a folder"):
        search_folders.add_folder(str(file))
    with pytest.raises(EngineError, match="not one of the added folders"):
        search_folders.drop_folder(str(file.parent))
    search_folders.drop_folder(str(user))
    assert search_folders.added_folders() == []
    for content, reason in {"{": "could not be read", '{"version": 2}': "format 2"}.items():
        file.write_text(content)
        with pytest.raises(EngineError, match=reason):
            search_folders.add_folder(str(user))
        assert (file.read_text(), search_folders.usable_added_folders()) == (content, [])


def test_a_cancelled_download_goes_on_where_it_stopped(user, hub):
    data = b"GGUF" + random.Random(0).randbytes(25 << 20)
    hub.repositories["a/b"] = {"b.gguf": data}
    hub.finish_downloads.clear()
    with Engine() as engine:
        pulling = engine.client.request(PullModel("a/b"))
        wait_until(lambda: [file for file in user.rglob("*.resume") if file.stat().st_size == 2 * CHUNK])
        with pytest.raises(EngineError, match="is being downloaded"):
            engine.ask(RemoveModel("a/b"))
        pulling.cancel()
        engine.wait_for(events.JobEnded)
        assert engine.ask(ListModels()) == []
    assert prepare("a/b", quiet).read_bytes() == data
    assert hub.offsets == [0, 2 * CHUNK]
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert (cache.size_on_disk, cache.warnings) == (len(data), [])


@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_a_download_outlives_a_lost_connection(user, hub, ignore_ranges):
    data = random.Random(0).randbytes(CHUNK + 1000)
    hub.repositories["a/b"] = {"b.gguf": data}
    hub.drop_at, hub.ignore_ranges = CHUNK + 10, ignore_ranges
    assert prepare("a/b", quiet).read_bytes() == data
    assert hub.offsets == [0, 0 if ignore_ranges else CHUNK]


def test_each_fault_of_a_download_has_its_own_message(user, hub, small, monkeypatch):
    def fails(reason, source="a/b"):
        with pytest.raises(EngineError, match=reason):
            prepare(source, quiet)

    hub.repositories["a/b"] = {"b-Q8_0.gguf": small, "b-F16.gguf": small + b"1"}
    fails("a/c is neither a local path nor a repository", "a/c")
    hub.repositories["a/peft"] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"1"}
    fails("a/peft is a LoRA adapter", "a/peft")
    hub.repositories["a/data"] = {"README.md": b"1"}
    fails("neither GGUF nor safetensors", "a/data")
    hub.gated["a/b"] = "good"
    fails("a/b is gated. Accept its terms .* set HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", "bad")
    fails("your token has no access")
    monkeypatch.setenv("HF_TOKEN", "good")
    hub.claimed_size = 10**15
    fails(r"needs 1,000,000.0 GB, but .* free")
    assert hub.downloads == []
    hub.claimed_size, hub.damage = None, True
    fails("arrived damaged")
    hub.damage, hub.status = False, 503
    fails(r"just now \(HTTP 503\)")
    hub.status = None
    path = prepare("a/b", quiet)
    hub.stop()
    fails("Could not reach Hugging Face", "a/b:F16")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fails("HF_HUB_OFFLINE", "a/b:F16")
    assert (prepare("a/b", quiet), path.read_bytes()) == (path, small)


@pytest.mark.parametrize("links", [True, False], ids=["links", "no links"])
def test_remove_deletes_only_what_we_downloaded(user, hub, small, monkeypatch, links):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not links)
    names = ["b-Q2_K.gguf", "b-Q4_0.gguf", "b-F16.gguf", *(f"Q8_0/b-0000{n}-of-00002.gguf" for n in (1, 2))]
    files = hub.repositories["a/b"] = {name: small + name.encode() for name in names}
    in_hub_cache(user, "a/b", {names[0]: files[names[0]]})
    theirs = contents(hub_folder(user, "a/b"))
    snapshot = downloads.download(Repository("a/b", None), names, quiet)
    assert hub.downloads == names[1:]
    assert remove("a/b:q8_0").freed == sum(len(files[name]) for name in names[3:])
    assert remove(str(snapshot / names[2])).freed == len(files[names[2]])
    assert sorted(file.name for file in snapshot.rglob("*.gguf")) == names[:2]
    assert remove("a/b").left == str(hub_folder(user, "a/b"))
    assert contents(hub_folder(user, "a/b")) == theirs


def test_a_file_that_another_tool_fetched_anew_is_no_longer_ours(user, hub, small):
    files = hub.repositories["a/b"] = {"b.gguf": small}
    prepare("a/b", quiet)
    shutil.rmtree(hub_folder(user, "a/b"))
    snapshot = in_hub_cache(user, "a/b", files)
    with pytest.raises(EngineError, match="did not store"):
        remove("a/b")
    assert (snapshot / "b.gguf").read_bytes() == small


def test_downloaded_weights_go_with_their_last_conversion(user, hub, weights):
    hub.repositories["a/b"] = weights
    converted = [prepare(source, quiet) for source in ("a/b", "a/b:F16")]
    remove("a/b:F16")
    assert [path.exists() for path in (*converted, hub_folder(user, "a/b"))] == [True, False, True]
    remove("a/b:Q8_0")
    assert [path.exists() for path in (*converted, hub_folder(user, "a/b"))] == [False] * 3


def test_the_samples_of_a_receipt_and_of_added_folders_still_open(user):
    samples = SAMPLES
    put(user / "pie" / "config" / "model-folders.json", (samples / "model-folders-v1.json").read_bytes())
    assert search_folders.added_folders() == [Path("/models"), Path("/media/Загрузки")]

    blob = (in_hub_cache(user, "a/b", {"b.gguf": b"GGUF"}) / "b.gguf").resolve()
    os.utime(blob, ns=(0, 1_700_000_000 * 10**9))
    receipt = (samples / "receipt-v1.json").read_text().replace("/blob", blob.as_posix())
    put(user / "pie" / "data" / "downloads" / "models--a--b" / "0123456789abcdef.json", receipt)
    assert (remove("a/b").freed, blob.exists()) == (4, False)
