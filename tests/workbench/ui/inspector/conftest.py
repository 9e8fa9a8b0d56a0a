import pytest

from tests.workbench.ui.conftest import inspecting


@pytest.fixture
def user(on_either_engine):
    return inspecting(on_either_engine)
