import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from workbench import Engine


@pytest.fixture(scope="package")
def recorded(tiny, tmp_path_factory):
    """An engine with a tiny model, and the file that it records to."""
    path = tmp_path_factory.mktemp("notebook") / "all.pierec"
    with Engine(tiny, kv_tokens=4096, threads=1, record=path) as engine:
        yield engine, path


@pytest.fixture
def cell(recorded, tmp_path, monkeypatch):
    """Executes a cell in a fresh IPython shell that has `engine`, and returns the cell's value."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.user_ns["engine"] = recorded[0]

    def execute(text):
        result = shell.run_cell(text, store_history=True)
        result.raise_error()
        return result.result

    execute.shell = shell
    yield execute
    shell.cleanup()
    InteractiveShell.clear_instance()
