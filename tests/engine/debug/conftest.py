import pytest


@pytest.fixture(scope="module", autouse=True)
def _empty_store(engine):
    """Other tests share this engine."""
    yield
    engine.do("inferlet.store.clear()")
