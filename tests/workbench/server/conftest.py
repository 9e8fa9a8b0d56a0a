import pytest


@pytest.fixture(autouse=True)
def _own_users_and_programs(home):
    pass
