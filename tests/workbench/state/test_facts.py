"""The folded traffic against what the guests are known to do."""

import json

import pytest

from engine.protocol import events
from engine.protocol.commands import Publish, ReleaseExport, SetPriority, Stop, WriteStore
from engine.protocol.errors import EngineError
from tests.engine.api.pie.support import CURRENT, Guest
from tests.support import in_main
from workbench.state.session.session import Session
from workbench.state.traffic import intervals, messages
from workbench.state.traffic.chrome import chrome_trace

NAME = "SmolLM2-135M-Instruct"


def reasons(watched, first):
    """Every reason that each pass has had, by the number of its tokens."""
    session, found = Session(), {}
    for event in watched.events[:]:
        session.apply([event])
        if event.seq > first:
            for record in session.traffic.scheduling.passes.values():
                found.setdefault(record.size, []).append(session.traffic.scheduling.reason(record))
    return found


def test_a_pass_says_what_it_waits_for(watched):
    first = len(watched.events)
    run = watched.viewed(
        watched.do("""
        urgent, usual, other = inferlet.Queue(priority="high"), inferlet.Queue(), inferlet.Queue(priority="high")
        pages = inferlet.Page.allocate(60)
        results = [urgent.forward([5] * 900, pages), other.forward([6] * 2, pages, 900), usual.forward([7] * 3)]
        await asyncio.sleep(0.05)
        await asyncio.gather(*results, inferlet.Queue(priority="high").forward([8] * 4))
    """)
    )
    long, found = run.passes[0].id, reasons(watched, first)
    assert found[2][0] == f"waits for pass {long}"
    assert f"waits for higher priority: pass {long} of #{run.number}" in found[3]
    assert found[4][0] == "waits for the batch in flight"
    assert [each[-1] for each in found.values()] == ["running"] * 4
    assert [queue.name for queue in run.activity.queues.values()] == [f"queue {n}" for n in (1, 2, 3, 4)]
    assert run.activity.pending == 0


def test_pages_holders_and_sharing_across_forks_and_runs(watched, x):
    exporter = watched.launch(
        in_main(f"""
        ctx = inferlet.Context()
        ctx.extend({x[:37]})
        ctx.export("harbour")
        forks = [ctx.fork() for _ in range(3)]
        for fork in forks:
            fork.append(5)
        await asyncio.gather(*(fork.distribution() for fork in forks))
        await inferlet.receive()
    """)
    )
    watched.wait_for(events.RunWaiting, exporter)
    session = watched.session()
    run, pool = session.live[exporter], session.traffic.pools[NAME]
    held = [page for page in pool.pages.values() if page.holders]
    assert sorted((page.filled, len(page.holders), page.exported) for page in held) == [
        (5, 2, True),
        *[(6, 1, False)] * 3,
        *[(16, 5, True)] * 2,
    ]
    assert {tuple(token.id for token in page.tokens) for page in held if page.filled == 6} == {(*x[32:37], 5)}
    assert (pool.used, run.activity.pages, run.activity.tally.computed, run.activity.tally.saved) == (
        6,
        6,
        40,
        2 * 37,
    )

    watched.ask(Stop(exporter))
    importer = watched.viewed(
        watched.do("ctx = inferlet.Context.from_export('harbour')\nctx.append(6)\nawait ctx.generate(3, 0)")
    )
    assert (
        importer.activity.tally.saved,
        importer.activity.tally.computed,
        importer.activity.tally.picked,
    ) == (37, 3, 3)
    watched.ask(ReleaseExport(NAME, "pages", "harbour"))
    pool = watched.session().traffic.pools[NAME]
    assert (pool.used, pool.exports, [page for page in pool.pages.values() if page.holders]) == (0, {}, [])
    with pytest.raises(EngineError, match="no export of pages is called 'harbour'"):
        watched.ask(ReleaseExport(NAME, "pages", "harbour"))


def test_a_component_shows_its_pages_its_queue_and_the_topic_that_it_waits_for(watched, x):
    script = """
        pages = allocate(PAGE, 3)
        tops(ask(q, x[:20], pages))
        tops(ask(q, x[:3]))
        wait(message.subscribe("wake")).get()
        tops(ask(q, x[20:21], pages, 20))
    """
    number = Guest(watched, CURRENT).launch(script, x=x[:21])
    watched.wait_for(events.SubscriptionChanged, number, lambda event: event.action == "awaited")
    session = watched.session()
    run, pool = session.live[number], session.traffic.pools[NAME]
    assert list(run.activity.waits) == ["the topic 'wake'"]
    assert sorted(page.filled for page in pool.pages.values() if page.owner is run) == [0, 4, 16]
    (queue,) = run.activity.queues.values()
    watched.ask(SetPriority(number, queue.id, "low"))
    watched.ask(Publish("wake", ""))
    run = watched.viewed(watched.finish(number))
    assert [(each.priority, len(each.pages)) for each in run.passes] == [
        ("normal", 2),
        ("normal", 1),
        ("low", 2),
    ]
    assert run.passes[0].pages == run.passes[2].pages


def test_a_flood_keeps_its_counts_and_only_so_much_of_the_rest(watched, monkeypatch):
    monkeypatch.setattr(intervals, "KEPT", 16)
    before = watched.session().traffic.messages.counts
    run = watched.viewed(
        watched.do("""
        full = inferlet.subscribe("flood")
        for n in range(8000):
            inferlet.broadcast("flood", "x" * 2000)
            with inferlet.span("step"):
                inferlet.store[str(n % 3)] = str(n)
    """)
    )
    seen = run.traffic.messages
    assert (seen.counts - before, seen.topics["flood", ""].sent) == ({"topic": 8000, "dropped": 8000}, 8000)
    assert len(seen.log) == messages.KEPT_MESSAGES < seen.logged
    assert max(len(each.text) for each in seen.log) <= 1001
    assert len(run.activity.spans.items) <= 16
    assert len(run.activity.spans.items) + run.activity.spans.forgotten == 8000
    assert seen.store["1", ""] == ("7999", 4)
    with pytest.raises(EngineError, match="the key has 2,000 characters"):
        watched.ask(WriteStore("k" * 2000, ""))


def test_the_chrome_trace_has_each_pass_span_and_message(watched):
    first = len(watched.events)
    watched.do("""
        ctx = inferlet.Context()
        ctx.fill("Once upon a")
        with inferlet.span('"quoted" <b>'):
            inferlet.send(await ctx.generate(3, 0))
    """)
    (session := Session()).apply(watched.events[first:])
    entries = json.loads(chrome_trace(session.traffic))["traceEvents"]
    batches = [event for event in watched.events[first:] if isinstance(event, events.BatchRan)]
    passes = [each for each in entries if each["name"].startswith("pass ")]
    assert [each["args"]["tokens"] for each in passes] == [3, 1, 1]
    assert [each["dur"] for each in passes] == pytest.approx([1e6 * each.seconds for each in batches], abs=2)
    begin, end = (each["ts"] for each in entries if each["name"] == '"quoted" <b>')
    assert 0 < begin < passes[0]["ts"] < passes[-1]["ts"] < end
    assert [(each["ph"], each["pid"]) for each in entries if each.get("cat") == "message"] == [
        ("s", 1),
        ("f", 0),
    ]


def test_a_run_that_waits_for_pages_says_so_and_its_pause_is_kept(watched):
    holder = watched.launch(in_main("pages = inferlet.Page.allocate(100)\nawait inferlet.receive()"))
    watched.wait_for(events.RunWaiting, holder)
    asker = watched.launch(in_main("inferlet.Page.allocate(100)"))
    began = watched.wait_for(events.RunBlocked, asker)
    assert list(watched.session().live[asker].activity.waits) == ["free pages"]
    watched.ask(Stop(holder))
    ((start, _, what),) = watched.viewed(watched.finish(asker)).activity.page_waits
    assert (start, what) == (began.time, "free pages")
