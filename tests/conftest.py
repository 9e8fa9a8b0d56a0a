import os
import signal

import platformdirs
import pytest
from hypothesis import settings

from engine.models.fetch_and_convert import prepare
from engine.models.sources import parse_source, ready_file
from tests import mock_device
from tests.local_hub import LocalHub
from tests.support import EXACT_MODEL, MODEL, Engine
from workbench import display

# Converted models and the runner are kept between test runs, apart from the user's own.
SHARED_HOME = platformdirs.user_cache_path("pie-workbench-tests")
os.environ["PIE_WORKBENCH_HOME"] = str(SHARED_HOME)

# A shell's background job ignores Ctrl+C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("deep", settings.get_profile("seeded"), max_examples=5000)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure():
    """Loads the libraries that start.py supplied, before pytest-qt imports Qt."""
    os.environ["QT_QPA_PLATFORM"] = "offscreen"
    if problem := display.prepare():
        raise pytest.UsageError(problem)


def _fetched(source):
    return ready_file(parse_source(source)) or prepare(source, lambda *_, **__: None)


@pytest.fixture(scope="session")
def exact_gguf():
    return _fetched(EXACT_MODEL)


@pytest.fixture(scope="session")
def quantized_gguf():
    return _fetched(MODEL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model of four layers, in a folder that transformers can read too."""
    from engine.models.convert import convert
    from tests import tiny_models

    folder = tmp_path_factory.mktemp("tiny")
    tiny_models.save(folder, tiny_models.byte_level(), num_hidden_layers=4)
    convert(folder, path := folder / "tiny.gguf", "tiny", "F32", lambda *_: None)
    return path


@pytest.fixture(scope="session")
def reference():
    from tests.reference import Reference

    return Reference(MODEL)


@pytest.fixture(scope="session")
def x(reference):
    """Some hundred tokens of text."""
    return reference.encode(
        " ".join(
            f"In {1900 + n} the harbour of Saint-Malo sent {n * 7} boats to the banks." for n in range(40)
        )
    )


@pytest.fixture(scope="session")
def engine(exact_gguf):
    """F32 weights and pool, so that results can be compared with transformers."""
    with Engine(EXACT_MODEL, kv_type="f32", kv_tokens=4096) as engine:
        yield engine


@pytest.fixture(scope="session")
def device():
    """The address of a worker, whose memory is not the host's. It serves one process at a time."""
    with mock_device.worker() as address:
        yield address


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Fresh settings, with the shared cache."""
    home = tmp_path / "home"
    home.mkdir()
    (SHARED_HOME / "cache").mkdir(parents=True, exist_ok=True)
    (home / "cache").symlink_to(SHARED_HOME / "cache")
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(home))
    return home


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Engines started from now on download from this server, into an empty cache."""
    hub = LocalHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    yield hub
    hub.stop()
