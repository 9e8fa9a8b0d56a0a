"""Looking back, and going on from the past."""

import textwrap

import msgspec
import pytest

from engine.protocol import commands, events
from engine.protocol.debugging import MAX_TAPE, Moment
from engine.protocol.errors import EngineError, NoReplay
from engine.protocol.values import Program
from tests.engine.api.pie.support import CURRENT, FORMER, Guest, arguments
from tests.engine.debug.support import Live, Past, record_of
from tests.support import Engine, in_main

pytestmark = pytest.mark.debugger

UNRULY = """
    import asyncio, os, random, time, inferlet
    async def main():
        ctx, seen = inferlet.Context(), {str(n) for n in range(9)}
        ctx.fill("Once upon")
        for round in range(2):
            number = random.random(), os.urandom(4), next(iter(seen))
            clocks = time.time(), time.monotonic(), asyncio.get_running_loop().time()
            mail = await inferlet.receive()
            await asyncio.sleep(0.01)
            text = await ctx.generate(max_tokens=2)
            inferlet.send(mail + text)
        return text
"""
OPENING = "ctx = inferlet.Context()\nctx.fill('Once upon')\n"
OUTWARD = (events.MessageSent, events.BlobSent, events.Broadcast, events.StoreChanged)


@pytest.fixture(scope="module")
def bare():
    """An engine without a model."""
    with Engine() as engine:
        yield engine


def last_moment(result):
    return result.of(events.TokenChosen)[-1].moment


def test_stepping_back_shows_the_locals_that_stepping_forward_did(engine, bare):
    run = Live.launch(engine, UNRULY, 3).paused()
    for text in ("one", "two"):
        engine.ask(commands.SendMessage(run.number, text))
    seen = [(run.halt.line, run.locals())]
    while run.halt.line != 12:
        seen.append((run.step("over").line, run.locals()))
    assert len(seen) == 18
    past = Past(bare, record_of(engine, run.number), run.halt.moment)
    for expected in reversed(seen[:-1]):
        past = past.back()
        assert (past.halt.line, past.locals()) == expected
    assert [(past.step("over").line, past.locals()) for _ in seen[1:]] == seen[1:]
    assert (past.step("over").reason, past.halt.line) == ("end", 12)
    with pytest.raises(EngineError, match="record ends"):
        past.step("over")
    run.stop()


def test_any_token_of_a_plain_run_can_be_visited_without_a_model(engine, bare):
    result = engine.do(
        OPENING
        + "chunks = []\nasync for chunk in ctx.stream(5, 0):\n    chunks.append(chunk)\n    print(chunk, end='')"
    )
    chosen, record = result.of(events.TokenChosen), record_of(engine, result.events[0].run)
    past = Past(bare, record, chosen[3].moment)
    assert (past.halt.subject, past.halt.line) == (chosen[3].moment, 6)
    assert past.locals()["chunks"] == repr([each.text for each in chosen[:3]])
    assert past.visit.output == "".join(each.text for each in chosen[:3])
    assert past.execute("chunks.clear()").value is None
    assert past.execute("chunks = []").needs_present
    assert past.evaluate("len(chunks)").text == "3"
    assert past.step("token").subject == chosen[4].moment
    assert past.back("token").halt.subject == chosen[3].moment
    assert (past.step().reason, past.visit.output) == ("end", result.output)
    assert past.back().halt.line == 6
    prompt = Past(bare, record, result.of(events.TokensAdded)[0].moment, points=[8])
    assert (prompt.halt.line, prompt.step().line, prompt.step("pass").subject) == (
        4,
        8,
        result.of(events.PassSubmitted)[1].moment,
    )
    assert not [event for event in bare.events if event.run]


def test_a_stopped_run_is_shown_where_it_stood(engine):
    for body, line in (
        ("n = 1\nprint()\nawait inferlet.receive()", 5),
        ("n = 1\nprint()\nwhile True: pass", 5),
    ):
        run = Live(engine, engine.launch(in_main(body)))
        engine.wait_for(events.Output, run.number)
        run.stop()
        past = Past(engine, run.number)
        assert (past.halt.reason, past.halt.line, past.locals()) == ("end", line, {"n": "1"})


def test_going_on_from_a_line_with_a_changed_variable(engine):
    body = (
        OPENING + "first = await ctx.generate(3)\nn = 1\nreturn [first, len((await ctx.generate(n, 0)).ids)]"
    )
    original = engine.do(body)
    past = Past(engine, original.events[0].run, back="line")
    assert past.halt.line == 7
    branch = Live.branch(engine, original.events[0].run, past.halt.moment)
    assert branch.locals() == past.locals()
    branch.execute("n = 2")
    assert branch.finish().value == [original.value[0], 2]


def test_a_branch_repeats_no_outward_effect_and_needs_no_mail_again(engine):
    body = """
        mail, news = await inferlet.receive(), inferlet.subscribe("echo")
        inferlet.send(mail)
        inferlet.send_blob(b"blob")
        inferlet.broadcast("echo", "heard")
        inferlet.store["count"] = str(int(inferlet.store.get("count", 0)) + 1)
        ctx = inferlet.Context()
        ctx.fill(mail + await anext(news) + await inferlet.launch("def main(): return '!'"))
        ctx.export("mine")
        twin = inferlet.Context.from_export("mine")
        await twin.generate(2, 0)
        listed = "mine" in inferlet.exports()
        inferlet.release("mine")
        inferlet.send("live")
        return [twin.tokens, listed, inferlet.store["count"]]
    """
    number = engine.launch(in_main(body))
    engine.ask(commands.SendMessage(number, "Hello"))
    original, first = engine.finish(number), len(engine.events)
    assert Past(engine, number).visit.value == original.text
    branch = Live.branch(engine, number, last_moment(original))
    assert "mine" not in engine.do("return inferlet.exports()").value
    assert branch.finish().value == original.value
    later = engine.events[first:]
    assert [event.text for event in later if isinstance(event, OUTWARD)] == ["live"]
    assert not [event for event in later if isinstance(event, events.RunStarted) and event.parent]
    assert not [name for name in engine.do("return inferlet.exports()").value if "mine" in name]


def test_a_branch_keeps_cancelled_and_concurrent_generations_as_they_were(engine):
    body = """
        slow, quick = ctx.fork(), ctx.fork()
        task = asyncio.create_task(slow.generate(30))
        await quick.generate(4)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.gather(slow.generate(3, 0), quick.generate(3, 0))
        return [slow.tokens, quick.tokens]
    """
    original = engine.do(OPENING + textwrap.dedent(body))
    for chosen in original.of(events.TokenChosen)[-4::3]:
        assert Live.branch(engine, chosen.run, chosen.moment).finish().value == original.value


@pytest.mark.parametrize(
    ("make", "use", "spoil", "cause"),
    [
        (
            OPENING + "ctx.export('x')",
            "ctx = inferlet.Context.from_export('x')",
            "inferlet.release('x')",
            "no export of pages is called 'x'",
        ),
        (
            OPENING + "ctx.export('x')",
            "ctx = inferlet.Context.from_export('x')",
            OPENING + "ctx.append(5)\nctx.export('x')",
            "export 'x' has changed",
        ),
        (
            "inferlet.export('a', [inferlet.Adapter(rank=1, population=2)])",
            OPENING + "ctx.use_adapter(a := inferlet.Adapter.from_export('a'))\na.update([1, 0], [1, 2])",
            "pass",
            "export 'a' has changed",
        ),
        (
            "await inferlet.Adapter(rank=1).save('c')",
            OPENING + "ctx.use_adapter(inferlet.Adapter.load('c'))",
            "await inferlet.Adapter(rank=2).save('c')",
            "checkpoint 'c' has changed",
        ),
    ],
    ids=["released", "replaced", "adapter", "checkpoint"],
)
def test_a_branch_that_needs_what_is_gone_says_so_and_the_past_still_shows(engine, make, use, spoil, cause):
    assert engine.do(make).failure is None
    original = engine.do(use + "\nreturn await ctx.generate(2, 0)")
    assert engine.do(spoil).failure is None
    with pytest.raises(EngineError, match=cause):
        Live.branch(engine, original.events[0].run, last_moment(original))
    assert Past(engine, original.events[0].run).visit.value == original.text
    engine.do(
        "for kind in ('pages', 'adapters'):\n    [inferlet.release(name, kind) for name in inferlet.exports(kind) if name in 'xa']"
    )


def test_a_branch_names_the_model_that_it_lacks(engine, bare):
    result = engine.do(OPENING + "await ctx.generate(1)")
    with pytest.raises(EngineError, match="needs its model, SmolLM2"):
        bare.ask(commands.StartWhatIf(record_of(engine, result.events[0].run), Moment(last_moment(result))))


def test_a_replay_that_strays_stops_and_says_so(engine):
    """The debugger's own objects move the program's."""
    result = engine.do(
        "print([id(bytes(size)) for size in range(9, 900, 9)])\n" + OPENING + "await ctx.generate(1)"
    )
    with pytest.raises(NoReplay, match="left its record"):
        Past(engine, result.events[0].run, last_moment(result))
    with pytest.raises(NoReplay, match="left its record"):
        Live.branch(engine, result.events[0].run, last_moment(result))


def test_another_build_of_the_sandbox_replays_a_tape(tiny, tmp_path, monkeypatch):
    """Each build has a hash seed of its own."""
    ordered = "print(*{f'word {n}' for n in range(20)})\n"
    body = (
        OPENING
        + """
print(await ctx.fork().generate(3, stop=["a", "b"], logit_bias={5: 1}), await ctx.generate(2, choices=["x", "y"]))
inferlet.log(top=(await (2 * await ctx.logits()).top(2)).ids, score=await ctx.score("abc"))
"""
    )
    with Engine(tiny, threads=1) as first:
        plain, dependent = first.do(body), first.do(ordered + body)
        records = [record_of(first, each.events[0].run) for each in (plain, dependent)]
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(tmp_path))
    with Engine(tiny, threads=1) as second:
        visit = Past(second, records[0]).visit
        assert (visit.halt.reason, visit.output) == ("end", plain.output)
        assert second.ask(commands.StartWhatIf(records[0], Moment(last_moment(plain))))
        with pytest.raises(NoReplay, match="left its record"):
            Past(second, records[1])


def test_a_damaged_foreign_or_cut_tape_is_refused_where_it_fails(engine):
    result = engine.do(
        f"inferlet.store['big'] = 'x' * (1 << 20)\nfor _ in range({(MAX_TAPE >> 20) + 1}): inferlet.store['big']\ndel inferlet.store['big']\n"
        + OPENING
        + "return await ctx.generate(1)"
    )
    record = record_of(engine, result.events[0].run)
    assert result.failure is None
    assert result.of(events.Taped)[-1].cut
    assert Past(engine, record).halt.reason == "end"
    entries = msgspec.msgpack.decode(record.tape[0])
    entries[0][-1] = "another"
    for tape, moment, cause in (
        (record.tape, last_moment(result), "does not reach"),
        ([record.tape[0][:-1]], None, "damaged"),
        ([], None, "no tape"),
        ([msgspec.msgpack.encode(entries)], None, "another release"),
    ):
        with pytest.raises(NoReplay, match=cause):
            Past(engine, msgspec.structs.replace(record, tape=tape), moment)


@pytest.mark.parametrize("kind", [CURRENT, FORMER], ids=["0.2", "0.1.1"])
def test_a_component_is_visited_and_branched_with_its_clock_and_mail(engine, bare, kind):
    guest = Guest(engine, kind)
    script = {
        CURRENT: "mail = wait(message.receive()).get()\nstep = lambda: tops(ask(q, [5, 6]))[0][0][0]",
        FORMER: "mail = wait(core.receive()).get()\nallocate.allocate_kv_pages(q, [1])\n"
        "step = lambda: wait(forward_text.forward_text(q, 2, [1], [5, 6], [0, 1], [], [1])).get()[0][0][0]",
    }[
        kind
    ] + "\nimport time\nstart = time.time()\ntime.sleep(0.01)\nprint(mail, start, step(), step(), flush=True)"
    number = engine.launch(Program("guest.wasm", b"", guest.info.digest), *arguments(script))
    engine.ask(commands.SendMessage(number, "Hello"))
    original = engine.finish(number)
    assert original.failure is None
    first, second = original.of(events.DistributionRead)
    past = Past(bare, record_of(engine, number), first.moment)
    assert past.step("token").subject == second.moment
    assert "'Hello'" in [call.result for call in past.ask(commands.ReadCalls)]
    assert (past.step().reason, past.visit.output) == ("end", original.output)
    assert Live.branch(engine, number, second.moment).finish(force=77).output.split() == [
        *original.output.split()[:3],
        "77",
    ]
