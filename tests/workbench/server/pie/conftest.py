"""The tests of a module share a home and a server. They may be coroutines."""

import asyncio
import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from benchmarks.components import python_component
from tests.conftest import SHARED_HOME
from tests.engine.api.pie.support import CURRENT, GUESTS
from tests.support import PATIENCE
from tests.workbench.server.pie.support import fresh_home


def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    asyncio.run(asyncio.wait_for(test(**arguments), 2 * PATIENCE))
    return True


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield fresh_home(tmp_path_factory.mktemp("home"), patch)


@pytest.fixture(scope="session")
def component():
    """A guest of Pie's 0.2 world, which runs its first argument."""
    return python_component(GUESTS, *CURRENT).read_bytes()


@pytest.fixture(scope="session")
def old_client():
    """Runs the body of a coroutine with `client`, of release 0.1.0, whose dependencies conflict with ours."""
    if sys.version_info >= (3, 14):
        pytest.skip("the blake3 that it pins has no wheel for this Python")
    folder = SHARED_HOME / f"pie-client-0.1.0-{sys.implementation.cache_tag}"
    SHARED_HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=SHARED_HOME) as drafts:
        if not folder.exists():
            draft = Path(drafts, "packages")
            command = [sys.executable, "-m", "pip", "install", "--target", draft, "pie-client==0.1.0"]
            subprocess.run(command, check=True, env={**os.environ, "PIP_CONSTRAINT": ""})
            draft.rename(folder)

    def run(url, script, *arguments):
        command = [sys.executable, "-I", "-S", Path(__file__).with_name("old_client.py"), folder, url, script]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()[-1]

    return run
