import pytest

from tests.support import MODEL, Engine
from workbench.state.session.session import Session


class Watched(Engine):
    def session(self):
        """All that has happened so far."""
        session = Session()
        session.apply(self.events[:])
        return session

    def viewed(self, result):
        assert result.failure is None, result.failure.traceback or result.failure.message
        return next(run for run in self.session().runs if run.id == result.events[0].run)


@pytest.fixture(scope="module")
def watched(quantized_gguf):
    with Watched(MODEL, kv_tokens=2048) as engine:
        yield engine
