"""Order, priority and barriers."""

from engine.protocol import events
from tests.engine.api.pie.support import assert_tops


def order_of_batches(pie, result):
    """For each batch, the passes in it, numbered from 0 as they were submitted."""
    numbers = {event.pass_id: index for index, event in enumerate(result.of(events.PassSubmitted))}
    return [[numbers[pass_id] for pass_id, _ in batch] for batch in pie.engine.batches(result)]


def test_three_priorities_and_a_pass_keeps_the_one_it_was_created_with(pie, x):
    result = pie.run(
        """
        blocker = ask(model.create_queue(), x[:256])
        steps = []
        for level in common.Priority:
            queue = model.create_queue()
            queue.set_priority(level)
            steps.append(build(queue, x[:256]))
            forward.output_tokens(steps[-1], [0], 0)
            queue.set_priority(common.Priority.NORMAL)
        for result in [step.execute() for step in steps]:
            wait(result)
        """,
        x=x,
    )
    assert [event.priority for event in result.of(events.PassSubmitted)[1:]] == ["low", "normal", "high"]
    assert [batch for batch in order_of_batches(pie, result) if batch != [0]] == [[3], [2], [1]]


def test_an_urgent_pass_sees_earlier_writes_and_hurries_them_and_an_earlier_one_sees_no_later(
    pie, reference, x
):
    result = pie.run(
        """
        slow, usual, urgent = (model.create_queue() for _ in range(3))
        slow.set_priority(common.Priority.LOW)
        urgent.set_priority(common.Priority.HIGH)
        pages, own = allocate(PAGE, 2), allocate(PAGE, 2)
        steps = [
            build(slow, x[:32], pages),
            build(slow, x[32:42], pages + own[:1], 32),
            build(urgent, x[100:116], pages, 16),  # overwrites what the last one reads
            build(urgent, x[42:52], pages + own[1:], 32),
            build(usual, x[:250]),
        ]
        for step in steps:
            forward.output_distributions(step, [9], 1, None)
        return [tops(result)[0] for result in [step.execute() for step in steps]]
        """,
        x=x,
    )
    expected = [reference.logits(tokens)[-1] for tokens in (x[:42], x[:16] + x[100:116] + x[42:52])]
    assert_tops(result.value[1:4:2], expected)
    batches = order_of_batches(pie, result)
    assert [batch[0] for batch in batches[:4]] == [0, 1, 2, 3]


def test_synchronize_waits_for_its_own_queue_alone(pie, x):
    assert pie(
        """
        idle = model.create_queue()
        result = ask(q, x[:600])
        barrier = q.synchronize()
        before = barrier.get(), wait(idle.synchronize()).get(), result.pollable().ready()
        return before, wait(barrier).get(), result.pollable().ready(), barrier.get()
        """,
        x=x,
    ) == [[None, True, False], True, True, True]


def test_a_barrier_wakes_its_guest_after_a_pass_without_outputs(pie):
    assert pie("build(q, [1, 2]).execute()\nreturn wait(q.synchronize()).get()") is True


def test_independent_passes_share_a_batch_even_on_one_queue_and_one_poll_awaits_them(pie, x):
    result = pie.run(
        """
        blocker = ask(model.create_queue(), x[:200])
        results = [ask(q, x[n : n + 3]) for n in range(8)]
        return poll.poll([result.pollable() for result in results])
        """,
        x=x,
    )
    assert result.value == list(range(8))
    assert list(range(1, 9)) in order_of_batches(pie, result)


def test_work_that_nobody_could_see_ends_with_its_run(pie, x):
    result = pie.run("build(q, (x * 9)[:3000], allocate(PAGE, 200)).execute()", x=x)
    pie("tops(ask(q, [1]))")
    assert len(pie.engine.batches(result)) <= 1
    assert pie.engine.pages_used == 0
