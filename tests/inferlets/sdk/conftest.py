import textwrap

import pytest


@pytest.fixture
def do(engine):
    """Runs a body of `main` with the given constants, and returns its value."""

    def do(body, seed=0, **constants):
        lines = [f"{name} = {value!r}" for name, value in constants.items()]
        return engine.do("\n".join([*lines, textwrap.dedent(body)]), seed).value

    return do
