import llama_cpp.llama_cpp as llama
import pytest

from tests import mock_device
from tests.engine.backend.constraints import Words


@pytest.fixture(scope="session")
def words(tiny):
    yield (loaded := Words(tiny))
    llama.llama_model_free(loaded.handle)


@pytest.fixture(scope="module")
def metered():
    with mock_device.metered_worker() as found:
        yield found
