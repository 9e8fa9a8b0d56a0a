"""Past the budget, recordings lose their token detail and nothing else."""

import json
import os
import resource
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from engine.protocol import events
from tests.support import in_main, wait_until
from tests.workbench.state.test_recordings import replayed
from workbench.recordings import format, library, reduction
from workbench.recordings.claims import claim
from workbench.recordings.format import read_batches, read_contents
from workbench.recordings.recorder import Recorder

JOB = in_main("""
    ctx = inferlet.Context()
    ctx.fill("a")
    for i in range(4):
        await ctx.generate(50, regex="[a-z]{999}")
        inferlet.log(i=i)
        print("line", i)
    return "the value"
""")
WORK = [{"i": 0}, {"i": 1}, {"i": 2}, {"i": 3}], "line 0\nline 1\nline 2\nline 3\n", "the value", JOB, 7
REDUCE = """
import os, sys, zlib
from pathlib import Path
from workbench.recordings import reduction
reduction._STEP_BYTES, left, compress = 20_000, int(sys.argv[2]), zlib.compress
def dying(*arguments):
    global left
    if not (left := left - 1):
        os._exit(9)
    return compress(*arguments)
zlib.compress = dying
while reduction.reduce_step(Path(sys.argv[1])) == "begun":
    pass
"""


@pytest.fixture(scope="module")
def job(small):
    assert small.run(JOB, seed=7).failure is None
    return small.events[:]


def afresh(job):
    late = time.time() - job[0].time
    return [replace(event, time=event.time + late) for event in job]


def feed(recorder, batch):
    """Writes many batches."""
    for start in range(0, len(batch), 50):
        recorder.feed(batch[start : start + 50])
        recorder.call(lambda: None).result()


def shelve(job, count):
    """Returns the paths of new recordings in the library, the oldest first."""
    recorder = Recorder(lambda _: None, budget=10**9)
    for _ in range(count):
        feed(recorder, afresh(job))
    recorder.close()
    return list(recorder.paths.values())


def work_in(path):
    (run,) = replayed(path).session.runs
    output = "".join(
        each.text for batch in read_batches(path) for each in batch if type(each) is events.Output
    )
    return [row.values for row in run.results.rows], output, run.value, run.source, run.seed


def tokens_in(path):
    return sum(isinstance(event, events.TokenChosen) for batch in read_batches(path) for event in batch)


def reduce(budget):
    return list(library.Library().reduce(budget, None))


def test_the_oldest_become_summaries_but_not_a_named_or_pinned_one_and_none_is_deleted(job, home):
    paths = shelve(job, 5)
    size, run = paths[0].stat().st_size, read_contents(paths[0]).runs[0].run
    format.mark(paths[0], run, "baseline", False)
    format.mark(paths[1], run, "", True)
    (foreign := library.folder() / "foreign.pierec").write_text("mine")
    reduce(int(2.5 * size))
    assert [tokens_in(path) for path in paths] == [200, 200, 0, 200, 200]
    reduce(1)
    assert [read_contents(path).level for path in paths] == ["full"] * 2 + ["summary"] * 3
    assert [work_in(path) for path in paths] == [WORK] * 5
    assert paths[4].stat().st_size < size / 3
    assert read_contents(paths[4]).events == sum(map(len, read_batches(paths[4])))
    assert (set(library.folder().iterdir()), foreign.read_text()) == ({*paths, foreign}, "mine")


def test_a_long_job_goes_on_as_a_summary_and_the_next_run_keeps_its_tokens(job, home):
    (earlier,), news, reduced = shelve(job, 1), [], []
    size = earlier.stat().st_size
    recorder = Recorder(news.append, budget=size // 2, on_reduced=reduced.append)
    *start, end = afresh(job[: 1 + [type(event) for event in job].index(events.RunEnded)])
    feed(recorder, start[:-30])
    (long,) = recorder.paths.values()
    wait_until(lambda: len(reduced) == 2)
    feed(recorder, [*start[-30:], end])
    recorder.set_budget(2 * size)
    feed(recorder, afresh(job))
    wait_until(lambda: not read_contents(long).reducing)
    recorder.close()
    assert ([each.path for each in reduced], any(news)) == ([earlier, long], False)
    paths = [earlier, *recorder.paths.values()]
    assert [(work_in(path), read_contents(path).whole) for path in paths] == [(WORK, True)] * 3
    assert [tokens_in(path) for path in paths] == [0, 0, 200]
    assert read_contents(long).events == sum(map(len, read_batches(long)))


def test_a_recording_that_another_process_writes_is_left_to_that_process(job, home):
    older, newer = shelve(job, 2)
    before = older.read_bytes()
    script = f"from workbench.recordings import library\nlist(library.Library().reduce({len(before) * 3 // 2}, None))"
    with claim(older):
        subprocess.run([sys.executable, "-c", script], check=True)
    assert (older.read_bytes(), tokens_in(newer)) == (before, 200)


def test_a_name_that_is_given_at_the_last_moment_still_keeps_the_tokens(job, home):
    older, newer = shelve(job, 2)
    steps = library.Library().reduce(1, None)
    assert next(steps)[0].path == older
    format.mark(newer, read_contents(newer).runs[0].run, "late", False)
    assert (list(steps), tokens_in(newer)) == ([], 200)


def test_a_reduction_that_is_killed_loses_nothing_and_is_finished_later(job, home):
    (path,) = shelve(job, 1)
    size = path.stat().st_size
    for batches in (2, 9):
        assert subprocess.run([sys.executable, "-c", REDUCE, path, str(batches)]).returncode == 9
        assert work_in(path) == WORK
    assert 0 < tokens_in(path) < 200
    assert replayed(path).session.runs[0].tree.branches == []
    reduce(10**9)
    assert (work_in(path), tokens_in(path), path.stat().st_size < size / 3) == (WORK, 0, True)


@pytest.mark.skipif(os.name != "posix", reason="a limit on file size stands in for the disk")
def test_a_reduction_on_a_full_disk_is_reported_and_loses_nothing(job, home):
    (path,) = shelve(job, 1)
    script = (
        "import json\nfrom workbench.recordings import library\n"
        "print(json.dumps([str(error) for _, error in library.Library().reduce(1, None)]))"
    )
    done = subprocess.run(
        [sys.executable, "-B", "-c", script],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
    )
    (error,) = json.loads(done.stdout)
    assert f"Cannot use {path}" in error
    assert (work_in(path), tokens_in(path)) == (WORK, 200)
    assert (reduction.reduce_step(path), work_in(path)) == ("done", WORK)
