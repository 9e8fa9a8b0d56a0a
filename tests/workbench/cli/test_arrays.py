"""`run` saves logged and returned arrays as safetensors beside its rows."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from engine.protocol.arrays import ArrayData
from tests.support import cli
from tests.workbench.server.support import Server
from workbench.cli.array_file import ArrayFile

JOB = """
import inferlet
async def main(x: inferlet.Array, k: int = 1):
    inferlet.log(y=x * k, more=[x])
    await inferlet.call("check", k=k)
    return {"last": x + k}
"""
TOOLS = "import os\ndef check(k: int):\n    assert not os.path.exists(f'trap{k}')"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def server(tiny):
    with Server("--model", tiny, "--kv-tokens", 256, "--threads", 1) as server:
        yield server


@pytest.fixture
def run(server, tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text(JOB)
    Path("tools.py").write_text(TOOLS)
    np.save("x.npy", X)
    return lambda *flags: cli(
        "run", "job.py", "--connect", server.url, "--tools", "tools.py", *flags, "--", "--x", "x.npy"
    )


def test_each_row_names_its_tensor_also_after_a_resume_that_replaces_an_older_table(run):
    Path("t.csv").write_text("old")
    Path("t.csv.safetensors").write_text("old")
    flags = "--sweep", "k=2,3", "--output", "t.csv", "--overwrite"
    Path("trap3").touch()
    assert run(*flags).returncode == 1
    assert (Path("t.csv.safetensors").read_text(), len(load_file("t.unfinished.csv.safetensors"))) == (
        "old",
        5,
    )
    Path("trap3").unlink()
    done = run(*flags, "--resume")
    assert "kept" in done.stderr
    assert "Wrote 4 rows to t.csv, and 6 arrays to t.csv.safetensors" in done.stderr
    tensors, rows = (
        load_file("t.csv.safetensors"),
        list(csv.DictReader(Path("t.csv").read_text().splitlines())),
    )
    found = [tensors[row["y"] or row["last"]] for row in rows]
    np.testing.assert_array_equal(found, [X * 2, X + 2, X * 3, X + 3], strict=True)
    np.testing.assert_array_equal(tensors[json.loads(rows[2]["more"])[0]], X)
    assert sorted(path.name for path in Path().glob("t.*")) == ["t.csv", "t.csv.safetensors"]


def test_arrays_are_neither_dropped_nor_overwritten_without_a_word(run):
    assert run().stderr.count("arrays are not saved; --output FILE keeps them") == 1
    Path("t.jsonl.safetensors").write_text("mine")
    assert "t.jsonl.safetensors exists" in run("--output", "t.jsonl").stderr
    assert Path("t.jsonl.safetensors").read_text() == "mine"


def test_the_file_is_whole_after_every_array_however_many_come(tmp_path):
    file, expected = ArrayFile(tmp_path / "a.safetensors"), {}
    for n in range(150):
        array = np.arange(n % 7).astype(["bool", "float32", "int64"][n % 3])
        data = ArrayData(["é"], array.dtype.name, list(array.shape), array.tobytes())
        expected[file.save("row", {"é": ""}, [data])["é"]] = array
        assert len(load_file(file.path)) == n + 1
    file.close()
    with safe_open(file.path, "pt") as saved:
        for name, array in expected.items():
            np.testing.assert_array_equal(saved.get_tensor(name).numpy(), array, strict=True)
