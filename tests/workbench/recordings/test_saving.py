"""A saved run holds what it did and got, and nothing else of other runs."""

import re
import sqlite3
import zlib
from contextlib import closing

import numpy as np
import pytest

from engine.protocol import events
from engine.protocol.commands import ReadLogits, SendMessage, WriteStore
from engine.protocol.values import Program
from tests.support import in_main
from tests.workbench.state.test_recordings import record, replayed
from workbench.recordings import format, saving
from workbench.recordings.format import RecordingError, read_batches, read_contents
from workbench.state.analysis import exports
from workbench.state.analysis.recipes import RecipeBuilder
from workbench.state.provenance import Provenance
from workbench.state.traffic.chrome import chrome_trace

PREFIX = "a shared prefix, " * 6
PRIVATE = f"""
ctx = inferlet.Context()
ctx.fill({PREFIX!r})
ctx.fill("ZZZZ")
await ctx.distribution()
ctx.export("SECRET export")
ctx.rewind(4)
ctx.export("prefix")
inferlet.store["SECRET key"] = "SECRET value"
inferlet.store["wanted"] = "a wanted value"
inferlet.broadcast("news", "SECRET early")
await inferlet.receive()
inferlet.broadcast("SECRET topic", "SECRET elsewhere")
inferlet.broadcast("news", "a heard message")
for i in range(70):
    inferlet.broadcast("flood", "SECRET overflow" if i >= 64 else "wave")
inferlet.broadcast("news", "go")
print("SECRET output")
inferlet.log(SECRET=1)
await ctx.generate(20, regex="Z{{30}}")
await inferlet.receive()
inferlet.broadcast("news", "SECRET late")
"""
CHOSEN = """
import inferlet
async def child():
    inferlet.log(by="child")
async def main():
    with inferlet.subscribe("news") as news, inferlet.subscribe("flood"):
        inferlet.send("ready")
        heard = [await anext(news), await anext(news)]
    ctx = inferlet.Context.from_export("prefix")
    ctx.fill("and")
    await ctx.generate(20, regex="[a-z]{30}")
    await inferlet.launch(child)
    return inferlet.store["wanted"] + ", " + heard[0]
"""


def all_bytes(path):
    with closing(sqlite3.connect(path)) as file:
        batches = [zlib.decompress(data) for (data,) in file.execute("SELECT events FROM batches")]
    return b"".join([path.read_bytes(), *batches])


@pytest.fixture(scope="module")
def shared(small, tmp_path_factory):
    """A recording in which a private run overlaps the chosen one, and the chosen run's id."""
    small.ask(WriteStore("SECRET before", "SECRET"))
    private = small.launch(Program("SECRET.py", in_main(PRIVATE).encode()))
    small.wait_for(events.RunWaiting, private)
    chosen = small.launch(CHOSEN)
    small.wait_for(events.MessageSent, chosen)
    small.ask(SendMessage(private, "SECRET message"))
    assert small.finish(chosen).failure is None
    small.ask(SendMessage(private, "SECRET"))
    assert small.finish(private).failure is None
    record(small.events[:], path := tmp_path_factory.mktemp("shared") / "all.pierec")
    for run, name in ((private, "SECRET name"), (chosen, "mine")):
        format.mark(path, run, name, False)
        format.annotate(path, run, Provenance(notes=f"{name} notes").encode())
    return path, chosen


@pytest.fixture
def saved(shared, tmp_path):
    path, chosen = shared
    saving.save_runs({path: [chosen]}, saved := tmp_path / "saved.pierec")
    assert list(tmp_path.iterdir()) == [saved]
    return saved


def test_nothing_of_another_run_is_left_in_the_bytes_of_a_saved_run(shared, saved):
    assert b"SECRET" in all_bytes(shared[0])
    assert b"SECRET" not in all_bytes(saved)
    private = replayed(shared[0]).session.runs[0]
    (z,) = {token.id for token in private.tree.branches[0].tokens if token.piece == b"Z"}
    kept = [event for batch in read_batches(saved) for event in batch]
    assert not any(z in event.tokens for event in kept if isinstance(event, events.PassSubmitted))
    assert {event.run for event in kept} == {None, shared[1], shared[1] + 1}


def test_a_saved_run_has_all_that_it_did_and_got(shared, saved):
    (_, original, _), session = replayed(shared[0]).session.runs, replayed(saved).session
    run, child = session.runs
    assert (run.name, run.provenance.notes, run.value) == (
        "mine",
        "mine notes",
        "a wanted value, a heard message",
    )
    assert (child.parent, [row.values for row in run.results.rows]) == (run, [{"by": "child"}])
    assert exports.as_json(run) == exports.as_json(original)
    assert run.tape.record(run, None) == original.tape.record(original, None)
    heard = [each.text for each in session.traffic.messages.log if each.kind == "topic"]
    assert heard == ["a heard message", *["wave"] * 64, "go"]
    assert read_contents(saved).whole


def test_a_token_after_an_imported_context_can_still_be_computed_again(small, saved):
    token = replayed(saved).session.runs[0].tree.latest
    builder = RecipeBuilder.of_prediction(token.branch.pieces.model.name, token)
    logits = np.frombuffer(small.ask(ReadLogits(builder.recipe, builder.input)), np.float32)
    assert logits[token.id] - np.logaddexp.reduce(logits) == pytest.approx(token.choice.logprob, abs=1e-4)
    assert PREFIX.encode() in b"".join(each.piece for each in builder.tokens(token.branch.tokens))


def test_a_child_is_saved_without_its_parent(shared, tmp_path):
    path, chosen = shared
    saving.save_runs({path: [chosen + 1]}, saved := tmp_path / "saved.pierec")
    assert [row.values for run in replayed(saved).session.runs for row in run.results.rows] == [
        {"by": "child"}
    ]
    assert b"a heard message" not in all_bytes(saved)


def test_the_trace_of_a_run_has_nothing_of_other_runs(shared):
    session = replayed(shared[0]).session
    assert b"SECRET" in chrome_trace(session.traffic)
    trace = chrome_trace(session.traffic, session.runs[1:])
    assert (b"SECRET" in trace, b'"Z"' in trace, b"a heard message" in trace) == (False, False, True)


def test_a_whole_recording_is_listed_and_is_saved_only_as_it_was_listed(shared, tmp_path):
    contents, copy = read_contents(shared[0]), tmp_path / "whole #1.pierec"
    assert [re.sub(r"^[-\d :]+· ", "", line) for line in saving.inventory(contents)] == [
        "SECRET.py · named SECRET name · notes: SECRET name notes · first message: SECRET message",
        "test.py · named mine · notes: mine notes · launched 1 run",
        "Stored value SECRET before",
    ]
    with pytest.raises(RecordingError, match="Another run has joined"):
        saving.save_whole(contents._replace(runs=contents.runs[:1]), copy)
    with pytest.raises(RecordingError, match="is the recording that is being saved"):
        saving.save_runs({contents.path: [shared[1]]}, contents.path)
    assert list(tmp_path.iterdir()) == []
    saving.save_whole(contents, copy)
    assert list(read_batches(copy)) == list(read_batches(contents.path))
    assert read_contents(copy).runs == contents.runs
