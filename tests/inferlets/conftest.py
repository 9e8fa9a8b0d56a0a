import pytest

from tests import scripted_model
from tests.support import Hosting


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    """An engine with the scripted model under each of its templates. The first is `tags`."""
    scripted_model.write(path := tmp_path_factory.mktemp("scripted") / "scripted.gguf")
    with Hosting() as engine:
        scripted_model.load(engine, path)
        yield engine
