"""The tests of this folder share a home and one server."""

import anthropic
import openai
import pytest

from tests import scripted_model
from tests.support import EXACT_MODEL, PATIENCE
from tests.workbench.server.pie.support import fresh_home
from tests.workbench.server.support import Server


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        return fresh_home(tmp_path_factory.mktemp("home"), patch)


@pytest.fixture
def home(shared_home, monkeypatch):
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(shared_home))
    return shared_home


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """The scripted model's file. It has the template "tags"."""
    path = tmp_path_factory.mktemp("scripted") / "scripted.gguf"
    scripted_model.write(path, scripted_model.TEMPLATES["tags"])
    return path


@pytest.fixture(scope="session")
def server(shared_home, scripted, exact_gguf):
    """It has the models "scripted", which is the default, and "smol", which is SmolLM2 at F32."""
    models = "--model", f"scripted={scripted}", "--model", f"smol={EXACT_MODEL}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIE_WORKBENCH_HOME", str(shared_home))
        started = Server(*models, "--kv-tokens", 4096, "--kv-type", "f32", "--threads", 1)
    with started:
        yield started


@pytest.fixture
def root(server):
    return f"http://127.0.0.1:{server.port}"


@pytest.fixture
def client(root):
    with openai.OpenAI(base_url=f"{root}/v1", api_key="unused", max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def claude(root):
    with anthropic.Anthropic(base_url=root, api_key="unused", max_retries=0, timeout=PATIENCE) as client:
        yield client
