"""A run that has left the list must not be kept alive by the traffic that it took part in."""

import gc
import weakref

from engine.protocol import events
from tests.support import Engine, in_main
from workbench.state.session import session as sessions

BUSY = in_main("""
    ctx = inferlet.Context()
    ctx.fill("The harbour sent boats to the banks. " * 2)
    inferlet.broadcast("news", "to nobody")
    inferlet.send("hello")
    await ctx.generate(6, 0, allowed=[5])
""")


def test_a_run_that_leaves_the_list_is_freed_though_a_kept_one_shared_its_batches(tiny, monkeypatch):
    monkeypatch.setattr(sessions, "KEPT_RUNS", 10)
    with Engine(tiny, kv_tokens=2048, threads=1) as engine:
        for _ in range(7):
            for run in [engine.launch(BUSY) for _ in range(6)]:
                assert engine.finish(run).failure is None
    session, seen = sessions.Session(), []
    for event in engine.events:
        session.apply([event])
        if isinstance(event, events.RunStarted):
            seen.append(weakref.ref(session.runs[-1]))
            session.runs[-1].pinned = len(seen) == 3
    gc.collect()

    assert [run().number for run in seen if run()] == [3, *range(34, 43)]
    traffic = session.traffic
    assert {each.sender for each in traffic.messages.log} == set(session.runs)
    assert {each.run for each in traffic.findings.found.values()} == set(session.runs)
    ran = [len(event.passes) for event in engine.events if isinstance(event, events.BatchRan)]
    assert [batch.size for batch in traffic.scheduling.batches["tiny"].items] == ran
    assert max(ran) > 1
