"""Each finding, on a guest that has the fault and on one that has not."""

import time

import pytest

from engine.protocol import events
from engine.protocol.commands import Launch, Publish, Stop
from engine.protocol.debugging import Breakpoints, LineBreakpoint
from tests.support import in_main, program

LONG = "ctx = inferlet.Context()\nctx.fill(' The harbour sent boats to the banks.' * 9)\n"
BUSY = "work = inferlet.Context()\nwork.fill('1, 2,')\nimport time\nend = time.monotonic() + 6.5\n"
TWICE = """
for n in range(2):
    ctx = inferlet.Context()
    ctx.extend(range(100, cut := 100 + n * {}))
    ctx.extend(range(cut, 170))
    await ctx.generate(1)
"""
IDLE = (
    "await ctx.distribution()\n"
    + BUSY
    + "while time.monotonic() < end:\n    await {}.fork().generate(2)\n    await asyncio.sleep(0.2)"
)

CASES = {
    "A prefix computed twice": (
        TWICE.format(35),  # Short fills take another kernel, so the prefix cache misses.
        TWICE.format(0),
    ),
    "Forks awaited one by one": (
        LONG + "for fork in [ctx.fork() for _ in range(3)]:\n    await fork.generate(6, 0)",
        LONG + "await asyncio.gather(*(ctx.fork().generate(6, 0) for _ in range(3)))",
    ),
    "Pages held but long unused": (
        LONG + "ctx.hide(1, 2)\n" + IDLE.format("work"),
        # The engine can evict the idle plain context, and the other one is in use.
        LONG
        + "await (plain := ctx).distribution()\nctx = inferlet.Context()\nctx.extend(range(100, 170))\nctx.hide(1, 2)\n"
        + IDLE.format("ctx"),
    ),
    "An inferlet that never yields": (
        "import time\nend = time.monotonic() + 4\nwhile time.monotonic() < end:\n    sum(range(10000))",
        "import time\nend = time.monotonic() + 2\nwhile time.monotonic() < end:\n    sum(range(10000))\n    await asyncio.sleep(0.001)",
    ),
    "A broadcast that nobody heard": (
        "inferlet.broadcast('news', 'x')",
        "with inferlet.subscribe('news') as news:\n    inferlet.broadcast('news', 'x')\n    await anext(news)",
    ),
}


def titles(run):
    return [each.title for each in run.traffic.findings.found.values() if each.run is run]


@pytest.mark.parametrize("title", CASES)
def test_only_the_guest_with_the_fault_is_reported_and_never_one_that_is_paused(watched, title):
    source = in_main(LONG + "await ctx.distribution()\nreturn")  # its pages and its prefix look like faults
    paused = watched.ask(Launch(program(source), debug=Breakpoints([LineBreakpoint(6)])))
    watched.wait_for(events.RunPaused, paused)
    faulty, sound = (watched.viewed(watched.do(body)) for body in CASES[title])
    watched.ask(Stop(paused))
    held = next(run for run in sound.traffic.runs if run.id == paused)
    assert (titles(faulty), titles(sound), titles(held)) == ([title], [], [])


def test_a_prompt_that_ends_in_a_space_is_reported_unless_it_is_healed(watched):
    def found(body):
        run = watched.viewed(watched.do(f"ctx = inferlet.Context()\n{body}"))
        return [(each.title, each.text) for each in run.traffic.findings.found.values() if each.run is run]

    reported = [("A prompt that ends in a space", "The text before token 3 of context 1 ends in a space.")]
    assert found("ctx.fill('It is ')\nawait ctx.generate(2)") == reported
    assert found("ctx.fill('It is ')\nawait ctx.generate(2, heal=True)") == []
    assert found("ctx.user('It is ')\nawait ctx.generate(choices=['In 1999'])") == []
    assert len(found("ctx.user('Hi')\nctx.assistant('It is ', open=True)\nawait ctx.score('late')")) == 1


def test_runs_that_wait_for_each_other_are_reported_until_one_is_woken(watched):
    def waiting_for(*topics):
        body = "with inferlet.subscribe({!r}) as topic:\n    await anext(topic)\nawait inferlet.receive()"
        runs = [watched.launch(in_main(body.format(topic))) for topic in topics]
        for run in runs:
            watched.wait_for(events.SubscriptionChanged, run, lambda event: event.action == "awaited")
        session = watched.session()
        session.traffic.review(time.time() + 3)
        return session, [session.live[run] for run in runs]

    _, workers = waiting_for("jobs", "jobs")
    assert list(map(titles, workers)) == [[], []]
    for run in workers:
        watched.ask(Stop(run.id))

    session, (one, other) = waiting_for("from the other", "from the one")
    assert titles(one) == titles(other) == ["Runs waiting on each other"]
    seen = len(watched.events)
    watched.ask(Publish("from the other", "go"))
    session.apply(watched.events[seen:])
    assert titles(one) == []
