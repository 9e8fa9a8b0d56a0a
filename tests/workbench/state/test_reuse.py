"""The window's account of prefix reuse and eviction, against what the engine and the guests are known to do."""

import json
import time

import pytest

from engine.protocol import events
from engine.protocol.commands import ForgetPrefixes, SendMessage
from tests.support import in_main
from tests.workbench.state.conftest import Watched
from tests.workbench.state.test_findings import titles
from tests.workbench.state.test_recordings import record, replayed
from workbench.recordings import saving
from workbench.recordings.format import read_batches
from workbench.state.session.session import Session
from workbench.state.tokens.reuse import account_of
from workbench.state.traffic.chrome import chrome_trace

X = list(range(40, 140))
SWARM = """
base = inferlet.Context()
base.extend(range(40, 110))
await asyncio.gather(*(base.fork().generate(90, allowed=range(40, 140)) for _ in range(5)))
"""


def prompt(*fills):
    lines = ["ctx = inferlet.Context()", *(f"ctx.extend({each})" for each in fills)]
    return "\n".join([*lines, "await ctx.distribution()\n"])


@pytest.fixture(scope="module")
def engine(tiny):
    with Watched(tiny, kv_tokens=256, threads=1) as engine:
        engine.reuses = True
        yield engine


@pytest.fixture
def small(engine):
    """An engine with 16 pages, none of them cached."""
    engine.ask(ForgetPrefixes())
    return engine


def test_a_hit_is_saved_and_never_pending_and_a_miss_is_explained_at_its_token(small):
    first = small.viewed(small.do(prompt(X)))
    assert account_of(first.tree.branches[0]) == "Context 1 reused nothing. The prefix cache was empty."
    run = small.viewed(small.do(prompt([*X[:70], 5, *X[71:]])))
    (branch,), tally = run.tree.branches, run.activity.tally
    assert [token.position for token in branch.tokens if token.reused] == list(range(64))
    assert [(token.position, token.miss) for token in branch.tokens if token.miss] == [(70, "token")]
    assert "at position 70 departs from the nearest cached prompt" in account_of(branch)
    assert (tally.saved, tally.computed, run.activity.pending, titles(run)) == (64, 36, 0, [])
    assert not run.traffic.scheduling.passes
    page = run.traffic.pools["tiny"].pages[run.passes[0].pages[1]]
    assert [token.id for token in page.tokens] == X[16:32]
    assert [each.what for each in page.history][-2:] == ["reused", "left to the prefix cache"]
    entries = json.loads(chrome_trace(run.traffic, [run]))["traceEvents"]
    passes = [(each["ph"], each["args"]["tokens"]) for each in entries if each["name"].startswith("pass ")]
    assert sorted(passes) == [("X", 36), ("i", 64)]

    split = small.viewed(small.do(prompt(X[:40], X[40:80])))
    assert "at position 0 is in the nearest cached prompt too" in account_of(split.tree.branches[0])


@pytest.mark.parametrize(
    "bodies",
    [
        [prompt(X), prompt(X), prompt(X[:70] + X[:30])],
        [prompt([5] * 100), prompt([6] * 100), prompt([7] * 100), "inferlet.Page.allocate(6)"],
        [prompt(X) + "ctx.rewind(30)\nctx.append(5)\nawait ctx.distribution()"],
        [prompt(X) + "ctx.hide(20, 40)\nctx.compact()"],
        [SWARM],
    ],
    ids=["hits", "handed out", "overwritten", "compacted", "evicted"],
)
def test_the_window_knows_the_very_pages_that_the_engine_has_cached(small, bodies):
    for body in bodies:
        pool = small.viewed(small.do(body)).traffic.pools["tiny"]
    seen = len(small.events)
    small.ask(ForgetPrefixes())
    (forgotten,) = (each for each in small.events[seen:] if isinstance(each, events.PrefixesForgotten))
    assert (pool.cached, pool.spare) == (set(forgotten.pages), len(forgotten.pages))
    assert small.session().traffic.pools["tiny"].spare == 0


def test_an_eviction_is_found_with_the_holders_of_its_time_and_is_not_blamed_on_the_program(small):
    idle = small.launch(in_main(prompt([5] * 200) + "await inferlet.receive()\nawait ctx.generate(2)"))
    small.wait_for(events.RunWaiting, idle)
    small.do("inferlet.Page.allocate(16)")
    small.ask(SendMessage(idle, "go"))
    run = small.viewed(small.finish(idle))
    assert titles(run) == ["A short pool: evictions"]
    ((when, _, eviction),) = run.activity.evictions
    assert (eviction.name, run.traffic.pools["tiny"].holdings.at(when)) == ("context 1", [(run, 13)])
    assert (run.activity.tally.again, {each.id for each in run.activity.recomputing.items}) == (
        200,
        {run.passes[1].id},
    )
    names = [each["name"] for each in json.loads(chrome_trace(run.traffic, [run]))["traceEvents"]]
    assert {"evicted", f"pass {run.passes[1].id} (computes again)"} <= set(names)


def test_a_run_whose_tasks_take_turns_for_pages_is_running_and_one_that_gets_none_is_waiting(small):
    swarm, session, seen = small.do(SWARM).events[0].run, Session(), set()
    for event in small.events[:]:
        session.apply([event])
        if (run := session.live.get(swarm)) and run.activity.waits and run.activity.pending:
            seen.add(run.status)
    assert seen == {"running"}
    assert all(title.startswith("A short pool") for title in titles(session.runs[-1]))

    holder = small.launch(in_main("pages = inferlet.Page.allocate(12)\nawait inferlet.receive()"))
    small.wait_for(events.RunWaiting, holder)
    asker = small.launch(in_main(prompt(X)))
    small.wait_for(events.RunBlocked, asker)
    (session := small.session()).traffic.review(time.time() + 3)
    assert (session.live[asker].status, titles(session.live[asker])) == (
        "waiting",
        ["A short pool: a long wait"],
    )
    small.ask(SendMessage(holder, "go"))
    assert small.finish(asker).failure is None


def test_a_run_that_fails_for_lack_of_pages_and_dropped_messages_are_found(small):
    small.do(prompt([5] * 300))
    assert titles(small.session().runs[-1]) == ["A short pool: a failed run"]
    small.do("raise inferlet.OutOfResources('of something else')")
    assert titles(small.session().runs[-1]) == []
    flood = (
        "with inferlet.subscribe('news'):\n    for n in range(67):\n        inferlet.broadcast('news', 'x')"
    )
    run = small.viewed(small.do(flood))
    assert [(each.count, each.text) for each in run.traffic.findings.found.values() if each.run is run] == [
        (3, "Dropped 3 messages on the topic 'news': the run's subscription is full."),
        (64, "Dropped 64 messages on the topic 'news': never read."),
    ]


def test_a_saved_run_has_its_hit_and_nothing_of_the_run_that_filled_the_cache(small, tmp_path):
    small.do(prompt([*X[:64], *[7] * 40]))
    chosen = small.launch(in_main(prompt(X) + "await inferlet.receive()"))
    small.wait_for(events.RunWaiting, chosen)
    small.ask(ForgetPrefixes())
    small.ask(SendMessage(chosen, "go"))
    own = {page for each in small.finish(chosen).of(events.PassSubmitted) for page in each.reusable}
    record(small.events[:], whole := tmp_path / "whole.pierec")
    saving.save_runs({whole: [chosen]}, saved := tmp_path / "saved.pierec")
    kept = [event for batch in read_batches(saved) for event in batch]
    assert [set(each.pages) for each in kept if isinstance(each, events.PrefixesForgotten)] == [own]
    assert [each.tokens for each in kept if isinstance(each, events.PassSubmitted)] == [X[:64], X[64:]]
    (run,) = replayed(saved).session.runs
    assert (run.tree.branches[0].reused, run.traffic.pools["tiny"].spare) == (64, 0)
