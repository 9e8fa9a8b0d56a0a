"""Recordings: what they keep, and files that are cut off or are not ours."""

import asyncio
import base64
import resource
import sqlite3
import subprocess
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from engine.protocol import events
from tests.support import COMMAND, MODEL, SAMPLES, cli, in_main, wait_until
from workbench.recordings import library
from workbench.recordings.format import FORMAT_VERSION, RecordingError, read_contents
from workbench.recordings.playback import Playback
from workbench.recordings.recorder import Recorder
from workbench.recordings.saving import save_runs
from workbench.state.analysis import exports
from workbench.state.session.session import Session
from workbench.state.traffic.chrome import chrome_trace

BUSY = """
import asyncio, inferlet
async def child(text):
    inferlet.broadcast("news", text)
async def main():
    ctx = inferlet.Context()
    ctx.user("Hello")
    with inferlet.subscribe("news") as news, inferlet.span("all"):
        texts = await asyncio.gather(*(ctx.fork().generate(5, regex="[a-z ]+") for _ in range(2)))
        await inferlet.launch(child, text=texts[0])
        inferlet.store["heard"] = await anext(news)
    inferlet.send_blob(b"\\0\\xff")
    inferlet.plot("curve", 1)
    ctx.export("kept")
    print("done")
"""
ENDLESS = in_main(
    "ctx = inferlet.Context()\nctx.fill('1, 2,')\nfor _ in range(ROUNDS):\n    await ctx.fork().generate(20, 0)\nreturn 'finished'"
)


def replayed(path, moment=None):
    playback = Playback(read_contents(path), Session())
    asyncio.run(playback.seek(moment or playback.contents.end, lambda: None))
    return playback


def state(session):
    """All that the views are drawn from."""
    traffic = session.traffic
    pages = {
        number: ([token.id for token in page.tokens], len(page.holders), [each[:2] for each in page.history])
        for pool in traffic.pools.values()
        for number, page in pool.pages.items()
    }
    runs = [
        (
            run.source,
            run.seed,
            run.status,
            exports.as_json(run),
            run.transcript.since(0),
            vars(run.activity.tally),
            list(run.plots.curves),
        )
        for run in session.runs
    ]
    return (
        runs,
        pages,
        chrome_trace(traffic),
        traffic.messages.store,
        dict(session.blobs.kept),
        session.models,
    )


def record(batch, path=None, budget=0):
    problems = []
    recorder = Recorder(problems.append, path, budget)
    recorder.feed(batch)
    recorder.close()
    return [each for each in problems if each]


@pytest.fixture(scope="module")
def lived(watched):
    assert watched.run(BUSY).failure is None
    return watched.events[:]


def test_a_reopened_recording_gives_the_state_of_the_live_run_at_any_moment(lived, tmp_path):
    path = tmp_path / "a.pierec"
    assert record(lived, path) == []
    (live := Session()).apply(lived)
    playback = replayed(path)
    assert state(playback.session) == state(live)
    assert (playback.contents.whole, [run.program for run in playback.contents.runs]) == (
        True,
        ["test.py"] * 2,
    )
    assert list(tmp_path.iterdir()) == [path]

    moment = [event.time for event in lived if isinstance(event, events.TokenChosen)][3]
    asyncio.run(playback.seek(moment, lambda: None))
    (earlier := Session()).apply([event for event in lived if event.time <= moment])
    assert state(playback.session)[:4] == state(earlier)[:4]
    assert (playback.session.runs[0].tree.generated, playback.session.runs[0].controllable) == (4, False)


def test_a_later_recording_starts_with_the_models_exports_and_store_that_stood(watched, lived, home):
    watched.do("pass")
    record(watched.events[:], budget=10**9)
    later, first = library.Library().listing()
    session = replayed(later.path).session
    assert (len(first.runs), len(later.runs)) == (2, 1)
    assert [list(pool.exports) for pool in session.traffic.pools.values()] == [[("pages", ("kept", ""))]]
    assert list(session.traffic.messages.store) == [("heard", "")]


def damage(sql):
    def change(path):
        with closing(sqlite3.connect(path)) as file:
            file.executescript(sql)

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda path: path.write_bytes(b""), "is not a Pie Workbench recording"),
        (lambda path: path.write_text("import os"), "is not a Pie Workbench recording"),
        (damage("PRAGMA application_id = 7"), "is not a Pie Workbench recording"),
        (damage("PRAGMA user_version = 4"), "is in format 4"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "is damaged"),
        (
            damage("DROP TABLE facts; CREATE VIEW facts AS SELECT 1 AS key"),
            "its tables are not a recording's",
        ),
        (damage("UPDATE runs SET started = 'soon'"), "is damaged"),
        (damage("UPDATE batches SET events = substr(events, 1, 300)"), "is damaged"),
        (damage(f"UPDATE batches SET events = x'{zlib.compress(bytes([0x91, 0x01])).hex()}'"), "is damaged"),
    ],
)
def test_a_foreign_newer_or_damaged_file_is_refused_by_name_and_left_alone(lived, tmp_path, change, reason):
    record(lived, path := tmp_path / "a b?#.pierec")
    change(path)
    before = path.read_bytes()
    with pytest.raises(RecordingError, match=reason) as refusal:
        replayed(path)
    assert str(path) in str(refusal.value)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.usefixtures("quantized_gguf")
def test_the_command_line_records_in_under_4_kb_a_token_and_replaces_only_a_recording(tmp_path):
    (program := tmp_path / "a.py").write_text(ENDLESS.replace("ROUNDS", "5"))
    path = tmp_path / "a.pierec"
    refused = cli("run", program, "--model", MODEL, "--record", program)
    assert (refused.returncode, "is not a recording" in refused.stderr) == (2, True)
    assert cli("run", program, "--model", MODEL, "--seed", 7, "--record", path).returncode == 0
    session = replayed(path).session
    (run,), (model,) = session.runs, session.models.values()
    assert (run.source, run.seed, run.tree.generated, model.source, len(model.digest)) == (
        program.read_text(),
        7,
        100,
        MODEL,
        64,
    )
    assert path.stat().st_size < 4000 * 100


@pytest.mark.usefixtures("quantized_gguf")
def test_a_kill_leaves_a_recording_that_opens_up_to_its_last_whole_batch(tmp_path):
    (program := tmp_path / "a.py").write_text(ENDLESS.replace("ROUNDS", "10**6"))
    path = tmp_path / "a.pierec"
    with subprocess.Popen(
        [*COMMAND, "run", program, "--model", MODEL, "--record", path], stderr=subprocess.DEVNULL
    ) as process:
        wait_until(lambda: path.exists() and path.stat().st_size > 80_000)
        process.kill()
    playback = replayed(path)
    assert (playback.contents.whole, playback.session.runs[0].status) == (False, "running")
    assert playback.session.runs[0].tree.generated > 20


def test_a_batch_that_was_half_written_is_taken_back(lived, tmp_path):
    record(lived, path := tmp_path / "a.pierec")
    whole, twin = state(replayed(path).session), tmp_path / "b.pierec"
    with closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA cache_size = 1")
        file.execute("UPDATE batches SET events = zeroblob(500000)")
        for suffix in ("", "-journal"):  # as a kill would leave them
            Path(f"{twin}{suffix}").write_bytes(Path(f"{path}{suffix}").read_bytes())
    assert twin.stat().st_size > 400_000
    assert state(replayed(twin).session) == whole


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="a limit on file size stands in for the disk")
@pytest.mark.usefixtures("quantized_gguf")
def test_the_run_survives_a_full_disk_and_what_fitted_opens(tmp_path):
    (program := tmp_path / "a.py").write_text(ENDLESS.replace("ROUNDS", "15"))
    with subprocess.Popen(
        [*COMMAND, "run", program, "--model", MODEL, "--record", path := tmp_path / "a.pierec"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        wait_until(path.exists)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        output, errors = process.communicate()
    assert (process.returncode, output) == (0, "finished\n")
    assert f"The recording {path} has been cut off" in errors
    playback = replayed(path)
    assert not playback.contents.whole
    assert 0 < playback.session.runs[0].tree.generated < 300


def sample_session(folder, version):
    sample = SAMPLES / f"recording-v{version}.b64"
    (path := folder / "old.pierec").write_bytes(zlib.decompress(base64.b64decode(sample.read_text())))
    return replayed(path).session


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_runs_of_every_format_are_saved_in_the_newest_with_all_their_tokens(tmp_path, version):
    old = sample_session(tmp_path, version).runs
    save_runs({tmp_path / "old.pierec": [run.id for run in old]}, new := tmp_path / "new.pierec")
    for path, expected in ((tmp_path / "old.pierec", version), (new, FORMAT_VERSION)):
        with closing(sqlite3.connect(path)) as file:
            assert file.execute("PRAGMA user_version").fetchone() == (expected,)
    assert list(map(exports.as_json, replayed(new).session.runs)) == list(map(exports.as_json, old))


def test_a_recording_of_format_3_still_opens(tmp_path):
    (run,) = sample_session(tmp_path, 3).runs
    tokens = run.tree.branches[0].tokens
    patched = [
        (token.position, each.patch.point, each.patch.layer) for token in tokens for each in token.patches
    ]
    assert (run.status, patched) == ("finished", [(1, "z", 1)])
    assert [token for token in tokens if token.vector] == [tokens[-2]]


def test_a_recording_of_format_2_still_opens(tmp_path):
    original, branch = sample_session(tmp_path, 2).runs
    assert [(run.status, run.value, run.tree.generated) for run in (original, branch)] == [
        ("finished", "2", 2)
    ] * 2
    told = " ".join(entry.text for entry in original.transcript.since(0))
    assert all(
        words in told
        for words in ("<Context of 2 tokens", "ran 'n = 2'", "was forced", "changed to 'edited'")
    )


def test_a_recording_of_format_1_still_opens(tmp_path):
    session = sample_session(tmp_path, 1)
    main, child = session.runs
    assert (main.status, main.tree.generated, main.name, child.entry) == ("finished", 10, "sample", "child")
    assert [message.kind for message in session.traffic.messages.log] == ["topic", "blob"]
    assert all(len(token.distribution.ids) == 32 for token in main.tree.branches[1].tokens if token.choice)
