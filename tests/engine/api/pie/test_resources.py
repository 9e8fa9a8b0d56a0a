"""Pointers, exports, and what happens when a pool runs short."""

import pytest

from engine.protocol import events
from engine.protocol.commands import Stop
from tests.support import in_main


@pytest.mark.parametrize("kind", range(3), ids=["pages", "embeddings", "adapters"])
def test_pointers_are_the_smallest_free_numbers_on_any_queue(pie, kind):
    holder = pie.paused("allocate(kind, 5)", kind=kind)
    assert pie(
        """
        first = allocate(kind, 4)
        common.deallocate_resources(model.create_queue(), kind, [2, 0])
        return first, allocate(kind, 3), allocate((kind + 1) % 3, 1), allocate(kind, 0)
        """,
        kind=kind,
    ) == [[0, 1, 2, 3], [0, 2, 4], [0], []]
    pie.resume(holder)


def test_an_export_outlives_its_run_and_its_pointers_and_is_freed_with_its_last_holder(small):
    small('pages = allocate(PAGE, 3)\ncommon.export_resources(q, PAGE, pages[:2], "kept")')
    assert small.engine.pages_used == 2
    importer = small.paused(
        """
        first, second = (common.import_resources(q, PAGE, "kept") for _ in range(2))
        common.deallocate_resources(q, PAGE, first + second[:1])
        listed = [common.get_all_exported_resources(q, kind) for kind in range(3)]
        """,
        "return first, second, listed",
    )
    assert small.engine.pages_used == 2
    small('common.release_exported_resources(q, PAGE, "kept")')
    assert small.engine.pages_used == 1
    assert small.resume(importer) == [[0, 1], [2, 3], [[["kept", 2]], [], []]]
    assert small.engine.pages_used == 0


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ("allocate(3, 1)", "allocate-resources: there is no resource type 3"),
        ("allocate(PAGE, 2**32 - 1)", "4294967295 more pages are needed, but only 4 of 6 are free"),
        ("allocate(PAGE, 5)", "5 more pages are needed, but only 4 of 6 are free"),
        ("allocate(ADAPTER, 49)", "49 more are needed, but only 48 of 48 are free"),
        ("common.deallocate_resources(q, PAGE, [9])", "deallocate-resources: 9 names none of the pages"),
        ("common.deallocate_resources(q, PAGE, [0, 0])", "listed twice"),
        ('common.export_resources(q, PAGE, [1], "a")', "already called 'a'"),
        ('common.export_resources(q, PAGE, [1, 0], "b")', "pointer 0 is imported or already exported"),
        (
            'common.export_resources(q, PAGE, common.import_resources(q, PAGE, "a"), "b")',
            "pointer 2 is imported",
        ),
        ('common.export_resources(q, PAGE, [1], "b" * 1025)', "the limit is 1,024"),
        ('common.import_resources(q, EMBEDDING, "a")', "no export of embeddings is called 'a'"),
        ('common.release_exported_resources(q, PAGE, "b")', "no export of pages is called 'b'"),
    ],
)
def test_a_wrong_call_traps_and_changes_nothing(small, mistake, reason):
    assert reason in small.failure(f'common.export_resources(q, PAGE, allocate(PAGE, 2)[:1], "a")\n{mistake}')
    listing = small(
        'listing = common.get_all_exported_resources(q, PAGE)\ncommon.release_exported_resources(q, PAGE, "a")\nreturn listing'
    )
    assert (listing, small.engine.pages_used) == ([["a", 1]], 0)


def waits(guest, run):
    return guest.engine.wait_for(events.RunBlocked, run, lambda event: event.blocked)


def test_a_request_that_could_fit_waits_and_says_so(small):
    holder = small.paused("allocate(PAGE, 4)")
    asker = small.launch("return allocate(PAGE, 5)")
    assert waits(small, asker).on == "pages"
    assert "it needs 5, and 2 of 6 are free" in small.engine.wait_for(events.Notice, asker).text
    assert small("return allocate(PAGE, 2)") == [0, 1]
    small.resume(holder)
    assert small.value_of(asker) == [0, 1, 2, 3, 4]


def test_pages_come_back_only_after_the_commands_that_use_them(small, x):
    result = small.run(
        """
        pages = allocate(PAGE, 6)
        result = ask(q, x[:96], pages)
        common.deallocate_resources(q, PAGE, pages)
        allocate(PAGE, 1)
        return result.pollable().ready()
        """,
        x=x,
    )
    assert result.value is True


def test_passes_without_pages_take_turns_in_a_small_pool(small, x):
    first, *others = small("return [tops(result) for result in [ask(q, x[:50]) for _ in range(3)]]", x=x)
    assert others == [first, first]
    assert small.engine.pages_used == 0


def test_when_nothing_can_progress_the_youngest_holder_fails_with_the_numbers(small):
    older, younger = (small.paused("allocate(PAGE, 3)", "return allocate(PAGE, 2)") for _ in range(2))
    newcomer, idle = small.launch("return allocate(PAGE, 1)"), small.paused("")
    waits(small, newcomer)
    for run in (younger, older):
        small.wake(run)
    failure = small.engine.finish(younger).failure
    assert failure.kind == "limit"
    assert "2 more pages are needed, but only 0 of 6 are free" in failure.message
    assert (small.value_of(older), small.value_of(newcomer), small.resume(idle)) == ([3, 4], [0], None)


def test_a_holder_that_nobody_can_wake_gives_way_but_only_if_that_helps(small):
    small('common.export_resources(q, PAGE, allocate(PAGE, 2), "kept")')
    sleeper = small.launch('allocate(PAGE, 3)\nmessage.send("held")\nwait(message.subscribe("never"))')
    small.engine.wait_for(events.MessageSent, sleeper)
    assert "5 more pages are needed" in small.failure("allocate(PAGE, 5)")
    assert small.engine.pages_used == 5
    assert small('allocate(PAGE, 4)\ncommon.release_exported_resources(q, PAGE, "kept")') is None
    assert "with 3 pages, was the youngest holder" in small.engine.finish(sleeper).failure.message


def test_stopping_a_waiting_run_leaves_nothing_behind(small):
    holder, asker = small.paused("allocate(PAGE, 6)"), small.launch("allocate(PAGE, 6)")
    waits(small, asker)
    small.engine.ask(Stop(asker))
    small.resume(holder)
    assert small("return len(allocate(PAGE, 6))") == 6


@pytest.mark.parametrize("call", ["await ctx.generate(2, 0)", "await ctx.fork().generate(2, 0)"])
def test_the_sdk_waits_for_pages_too(small, call):
    holder = small.paused("allocate(PAGE, 6)")
    run = small.engine.launch(
        in_main(f"ctx = inferlet.Context()\nctx.fill('The capital of France is')\nreturn {call}")
    )
    waits(small, run)
    small.resume(holder)
    assert small.engine.finish(run).text == " Paris."


def test_an_sdk_task_waits_for_its_siblings_and_can_be_cancelled(small):
    holder = small.paused("allocate(PAGE, 2)")
    assert small.engine.do("""
        async def count(tokens):
            with inferlet.Context() as ctx:
                ctx.fill(" a" * tokens)
                return len((await ctx.generate(3, 0)).ids)
        counts = await asyncio.gather(count(50), count(50), count(50))
        try:
            await asyncio.wait_for(count(90), 0.2)
        except TimeoutError:
            return counts
    """).value == [3, 3, 3]
    small.resume(holder)


def test_requests_that_each_need_most_of_the_pool_are_served_in_turn(small):
    assert (
        small.engine.do("""
        async def one():
            with inferlet.Context() as ctx:
                ctx.fill(" a" * 60)
                return len((await ctx.distribution()).ids)
        return await asyncio.gather(one(), one(), one(), one())
    """).value
        == [32] * 4
    )


def test_a_request_waits_for_a_run_that_may_yet_release_its_export(small):
    exporter = small.paused(
        'common.export_resources(q, PAGE, allocate(PAGE, 4), "cache")',
        'common.release_exported_resources(q, PAGE, "cache")',
    )
    asker = small.launch("return allocate(PAGE, 4)")
    waits(small, asker)
    small("import time\ntime.sleep(0.2)")
    small.resume(exporter)
    assert small.value_of(asker) == [0, 1, 2, 3]
