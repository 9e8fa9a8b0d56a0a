"""`Recording`, `Engine(record=...)`, and a run's coloured tokens in a notebook."""

import base64
import json
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from html.parser import HTMLParser

import numpy as np
import pytest

import inferlet
from tests.support import SAMPLES
from workbench import Engine, EngineError, Recording, RecordingError, RunFailed

HOSTILE = '$a$ "</p><script>a()</script>" <!-- &amp;'


async def write(prompt: str, n: int = 3):
    ctx = inferlet.Context()
    ctx.fill(prompt)
    for _ in range(n):
        ctx.append((await ctx.distribution()).ids[0])
    print("done")
    inferlet.log(ids=list(ctx.tokens))
    return 6 // n


class Shown(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.tips, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.tips += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


def sample(folder, version):
    path = folder / f"{version}.pierec"
    path.write_bytes(zlib.decompress(base64.b64decode((SAMPLES / f"recording-v{version}.b64").read_text())))
    return path


def test_recordings_of_every_format_open_without_a_model_torch_or_qt(tmp_path):
    code = """if True:
        import json, sys, workbench
        runs = [run for path in sys.argv[1:] for run in workbench.Recording(path).runs]
        facts = [[run.status, run.value, bool(run.parent), run.tokens, run._repr_html_()] for run in runs]
        print(json.dumps([facts, list(sys.modules)]))
    """
    command = [sys.executable, "-P", "-c", code, sample(tmp_path, 1), sample(tmp_path, 2)]
    (main, child, original, branch), modules = json.loads(subprocess.check_output(command))
    assert not {"torch", "llama_cpp", "PySide6", "wasmtime"} & set(modules)
    assert (main[0], child[2]) == ("finished", True)
    assert original[:3] == branch[:3] == ["finished", "2", False]  # This file does not say that it is JSON.
    assert sum(token["kind"] == "generated" for token in main[3]) == 10
    fields = json.loads((SAMPLES / "export-v2.json").read_text())["tokens"][0].keys()
    assert all(token.keys() >= fields for token in main[3] + original[3])
    assert len(Shown(original[4]).tips) == len(original[3]) > 0


def test_a_recording_of_format_3_has_its_arrays_and_its_given_vector(tmp_path):
    (run,) = Recording(sample(tmp_path, 3)).runs
    assert (run.program, run.arguments, run.seed) == ("sample.py", ["--rows", '[{"text": "abc"}]'], 1)
    np.testing.assert_array_equal(run.rows[0]["grid"], np.float32([[0.5, 1], [2, 4]]), strict=True)
    np.testing.assert_array_equal(run.value["counts"], np.int64([1, 2, 3]), strict=True)
    assert [token["id"] for token in run.tokens] == run.rows[0]["ids"]
    assert run.tokens[-2]["text"] == "‹embedding›"


def test_a_recorded_run_reads_back_as_it_ran_while_the_engine_is_still_open(recorded):
    engine, path = recorded
    run = engine.run(write, prompt="Hello", seed=7)
    back = Recording(path).runs[-1]
    names = "program", "arguments", "seed", "status", "value", "rows", "output", "tokens"
    assert [getattr(back, name) for name in names] == [getattr(run, name) for name in names]
    assert (back.program, back.arguments, back.seed, back.value) == ("write.py", ["--prompt=Hello"], 7, 2)
    assert [token["id"] for token in back.tokens] == run.rows[0]["ids"]
    assert [token["rank"] for token in back.tokens[-3:]] == [1, 1, 1]


def test_a_recorded_sweep_keeps_its_settings_and_its_failure(recorded):
    engine, path = recorded
    with pytest.raises(RunFailed) as caught:
        engine.run(write, prompt="a", sweep={"n": [1, 0]})
    sweep, (good, bad) = caught.value.run, Recording(path).runs[-2:]
    assert (good.rows + bad.rows, good.setting, bad.status) == (sweep.rows, {"n": 1}, "failed")
    assert "ZeroDivisionError" in str(bad.error)
    assert [token["n"] for token in sweep.tokens] == [1] * len(good.tokens) + [0] * len(bad.tokens)


def test_launched_runs_are_listed_with_their_own_rows_and_tokens(recorded):
    async def boss():
        inferlet.log(by="boss")
        return await inferlet.launch(write, prompt="a")

    run = recorded[0].run(boss)
    parent, child = Recording(recorded[1]).runs[-2:]
    assert (parent.rows + child.rows, child.parent, parent.tokens) == (run.rows, parent, [])
    assert [token["id"] for token in run.children[0].tokens] == child.rows[0]["ids"]
    assert len(Shown(run._repr_html_()).tips) == len(child.tokens)


def test_a_notebook_shows_a_run_as_coloured_text_that_stays_text_and_stays_small(recorded, cell):
    run = recorded[0].run(write, prompt=HOSTILE)
    shown = Shown(cell.shell.display_formatter.format(run)[0]["text/html"])
    assert shown.tags <= {"div", "style", "p", "span", "i", "br", "wbr"}
    assert HOSTILE.replace(" ", "·") in shown.text
    assert (len(shown.tips), "rank 1" in shown.tips[-1]) == (len(run.tokens), True)

    long = recorded[0].run(
        "def main():\n import inferlet\n inferlet.Context().fill('<' + 'a b ' * 1500 + '>')"
    )
    shown = Shown(long._repr_html_())
    assert (len(shown.tips), shown.tips[-1][0]) == (2000, ">")
    assert f"{len(long.tokens) - 2000:,} more tokens" in shown.text


def test_an_older_recording_is_replaced_only_when_every_run_has_finished(tiny, tmp_path):
    older = (path := sample(tmp_path, 2)).read_bytes()
    with Engine(tiny, kv_tokens=256, threads=1, record=path) as engine:
        with pytest.raises(EngineError, match="Another job"):
            Engine(tiny, record=path)
        first = engine.run(write, prompt="a")
        next(iter(engine.start("async def main():\n import asyncio\n print(1)\n await asyncio.sleep(999)")))
        engine.last_run.tokens  # noqa: B018, which waits for the file
        assert [run.status for run in Recording(path).runs] == ["finished", "unfinished"]
    assert (tmp_path / "2.earlier.pierec").read_bytes() == older
    read = Recording(path)
    with Engine(tiny, kv_tokens=256, threads=1, record=path) as engine:
        engine.run("def main(): return 1")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["2.earlier.pierec", "2.pierec"]
    assert [run.value for run in Recording(path).runs] == [1]
    assert [token["id"] for token in read.runs[0].tokens] == first.rows[0]["ids"]


def test_a_file_that_is_no_whole_recording_gets_a_clear_error(tmp_path):
    whole = (path := sample(tmp_path, 2)).read_bytes()
    with closing(sqlite3.connect(path)) as file, file:
        file.execute("UPDATE batches SET events = substr(events, 1, 50)")
    for data, message in (
        (path.read_bytes(), "is damaged"),
        (whole[: len(whole) // 2], "is damaged"),
        (whole[:60] + (99).to_bytes(4) + whole[64:], "is in format 99"),
        (b"a,b\n", "is not a Pie Workbench recording"),
    ):
        path.write_bytes(data)
        with pytest.raises(RecordingError, match=message):
            Recording(path)
    with pytest.raises(RecordingError, match="Cannot read"):
        Recording(tmp_path / "absent.pierec")
