import pytest

from engine.models.convert import convert
from tests import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model of four layers, in a folder that transformers can read too."""
    folder = tmp_path_factory.mktemp("served")
    tiny_models.save(folder, tiny_models.byte_level(), num_hidden_layers=4)
    convert(folder, path := folder / "tiny.gguf", "tiny", "F32", lambda *_: None)
    return path


@pytest.fixture(autouse=True)
def _own_users_and_programs(home):
    pass
