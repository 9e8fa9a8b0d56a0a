import llama_cpp.llama_cpp as llama
import pytest

from tests.engine.backend.constraints import Words


@pytest.fixture(scope="session")
def words(tiny):
    yield (loaded := Words(tiny))
    llama.llama_model_free(loaded.handle)
