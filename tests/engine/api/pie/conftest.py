import pytest

from tests.engine.api.pie.support import CURRENT, FORMER, Guest
from tests.support import MODEL, Engine


@pytest.fixture(scope="session")
def pie(engine):
    return Guest(engine, CURRENT)


@pytest.fixture(scope="session")
def old(engine):
    return Guest(engine, FORMER)


@pytest.fixture(scope="session")
def small(quantized_gguf):
    """A 0.2 guest on an engine with six pages."""
    with Engine(MODEL, kv_tokens=96) as engine:
        yield Guest(engine, CURRENT)
