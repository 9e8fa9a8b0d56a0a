import pytest

from tests.support import Engine


@pytest.fixture(scope="module")
def small(tiny):
    with Engine(tiny, kv_tokens=2048, kv_type="f32", threads=1) as engine:
        yield engine
