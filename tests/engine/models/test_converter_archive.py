"""Fetching llama.cpp's converter, with real pip and an index of the test's own."""

import hashlib
import io
import os
import socket
import tarfile
from importlib.metadata import version

import psutil
import pytest

from bootstrap import llama
from engine.models.llama_converter import archive
from engine.protocol import events
from engine.protocol.commands import LoadModel
from engine.protocol.errors import EngineError
from tests import tiny_families
from tests.support import Engine, alive, wait_until

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import os, pathlib
pathlib.Path(os.environ["MARKER"]).touch()
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    (record := pathlib.Path(folder, "llama_cpp_python-VERSION.dist-info")).mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\\nName: llama_cpp_python\\nVersion: VERSION\\n")
    return record.name
""".replace("VERSION", archive.VERSION)


def install():
    return archive.installed(lambda *_: None)


def left_overs():
    return [path.name for path in archive.converter_folder().parent.iterdir() if path.suffix != ".lock"]


@pytest.fixture(scope="module")
def model():
    return tiny_families.saved("olmo3")[0]


@pytest.fixture
def index(tmp_path, monkeypatch):
    """pip sees only this folder. The home is empty."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    (folder := tmp_path / "index" / archive.PACKAGE).mkdir(parents=True)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", folder.parent.as_uri())
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MARKER", str(tmp_path / "marker"))
    (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{archive.FILE_NAME}">source</a>')
    files = {"pyproject.toml": PYPROJECT, "backend.py": BACKEND}
    files |= {"vendor/llama.cpp/conversion/base.py": "converter", "vendor/llama.cpp/src/llama.cpp": "other"}
    with tarfile.open(folder / archive.FILE_NAME, "w:gz") as packed:
        for name, text in files.items():
            member = tarfile.TarInfo(f"llama_cpp_python-{archive.VERSION}/{name}")
            member.size = len(text)
            packed.addfile(member, io.BytesIO(text.encode()))
    return folder


def test_the_converter_is_that_of_the_installed_llama_cpp():
    assert version(archive.PACKAGE) == archive.VERSION
    assert f"{archive.PACKAGE}=={archive.VERSION}" == llama.REQUIREMENT


def test_the_archive_comes_from_the_users_index_once(index, monkeypatch):
    file = index / archive.FILE_NAME
    monkeypatch.setattr(archive, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    folder = install()
    assert [path.read_text() for path in folder.rglob("*") if path.is_file()] == ["converter"]
    assert left_overs() == [folder.name]
    file.unlink()
    assert install() == folder


def test_an_archive_with_another_hash_is_neither_run_nor_kept(index, tmp_path):
    with pytest.raises(EngineError, match="that pip found is not the published archive"):
        install()
    assert not (tmp_path / "marker").exists()
    assert left_overs() == []


def test_offline_the_user_is_told_where_to_put_the_archive_and_it_is_checked_too(index, monkeypatch):
    monkeypatch.setenv("PIP_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/")
        with pytest.raises(EngineError, match="Check the network") as raised:
            install()
        place = archive.converter_folder().parent
        assert f"put that file into {place}," in str(raised.value)
        assert left_overs() == []

        file = (index / archive.FILE_NAME).rename(place / archive.FILE_NAME)
        with pytest.raises(EngineError, match=r"not the published archive.*Delete it"):
            install()
        monkeypatch.setattr(archive, "SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
        assert (install() / "conversion" / "base.py").exists()


def test_cancelling_the_fetch_ends_pip_and_leaves_nothing(model, index, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/")
        with Engine() as engine:
            loading = engine.client.request(LoadModel(str(model)))
            engine.wait_for(events.Progress, where=lambda step: "llama.cpp's converter" in step.label)
            with silent.accept()[0]:
                processes = psutil.Process(engine.client.pid).children(recursive=True)
                assert any("pip" in process.cmdline() for process in processes)
                loading.cancel()
                engine.wait_for(events.JobEnded)
                wait_until(lambda: not any(map(alive, processes)))
    assert left_overs() == []
