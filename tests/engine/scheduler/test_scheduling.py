"""Pages and batches without a model: a slot simply stores its token."""

import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.backend.decode_steps import Steps
from engine.backend.layout import Window
from engine.resources.page_table import PageTable
from engine.resources.pages import PagePool
from engine.resources.pool import Exhausted
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.work import LEVELS, PAGE_SIZE, Chunk, Pass, Task, pages_for

PAGES = 40


class Machine:
    def __init__(self):
        self.pool = PagePool(PAGES)
        self.scheduler = Scheduler()
        self.memory = np.zeros((PAGES + 1, PAGE_SIZE), int)
        self.expected = {}
        self._queues = {}
        self._numbers = itertools.count(1)

    def extend(self, table, tokens, count):
        start, number = table.length, next(self._numbers)
        growth = table.grow(count)
        queue = self._queues.setdefault(table, len(self._queues))
        if growth and growth.copy:
            source, target, slots = growth.copy
            touched = {"reads": [source // PAGE_SIZE], "writes": [target // PAGE_SIZE]}
            copy = partial(self.copy, source, target, slots)
            self.scheduler.submit(Task(copy, quick=True, owner=1, queue=queue, **touched))
        new = [next(self._numbers) for _ in range(count)]
        tokens += new
        self.expected[number] = tokens[:]
        chunk = Chunk(table.pages, start, np.array(new), np.arange(start, start + count))
        self.pool.note_write(table.pages, start, chunk.tokens, chunk.positions, number)
        self.scheduler.submit(Pass(number, chunk, [], owner=1, queue=queue))

    def copy(self, source, target, count):
        cells = self.memory.reshape(-1)
        cells[target : target + count] = cells[source : source + count]

    def step(self):
        """Like the model: copies, then every write, then every read."""
        batch = self.scheduler.next_batch()
        for task in batch.tasks:
            task.compute()
        for chunk in batch.chunks:
            for slot, token in enumerate(chunk.tokens, chunk.start):
                self.memory[chunk.pages[slot // PAGE_SIZE], slot % PAGE_SIZE] = token
        for work, chunk in zip(batch.passes, batch.chunks, strict=True):
            end = chunk.start + len(chunk.tokens)
            assert self.memory[chunk.pages].ravel()[:end].tolist() == self.expected[work.id][:end]
        return [len(chunk.tokens) for chunk in batch.chunks]


ACTIONS = st.tuples(
    st.sampled_from(["extend", "extend", "fork", "rewind", "close", "step"]),
    st.integers(0, 9),
    st.sampled_from([1, 1, 2, 15, 16, 17, 70, 300]),
)


@given(st.lists(ACTIONS, min_size=20, max_size=80))
def test_any_program_reads_what_serial_execution_would_and_leaks_nothing(actions):
    machine = Machine()
    contexts = []
    for action, index, count in actions:
        contexts = contexts or [(PageTable(machine.pool), [])]
        table, tokens = context = contexts[index % len(contexts)]
        if action == "extend":
            used = machine.pool.used
            try:
                machine.extend(table, tokens, count)
            except Exhausted:
                assert (machine.pool.used, table.length) == (used, len(tokens))
        elif action == "fork":
            contexts.append((PageTable(machine.pool), tokens[:]))
            contexts[-1][0].share(table.pages, table.length)
        elif action == "rewind":
            del tokens[-count:]
            table.truncate(len(tokens))
        elif action == "close":
            table.truncate(0)
            contexts.remove(context)
        else:
            machine.step()
        assert machine.pool.used == len({page for table, _ in contexts for page in table.pages.tolist()})
    while not machine.scheduler.idle:
        machine.step()
    for table, tokens in contexts:
        assert machine.pool.slots(table.pages, len(tokens))["token"].tolist() == tokens
        table.truncate(0)
    assert machine.pool.used == 0


def test_a_long_prefill_and_decodes_take_turns():
    machine = Machine()
    decoder, decoded = PageTable(machine.pool), []
    machine.extend(PageTable(machine.pool), [], 400)
    sizes = []
    for _ in range(3):
        machine.extend(decoder, decoded, 1)
        sizes += [machine.step(), machine.step()]
    assert sizes == [[64], [1], [64], [1], [64], [1]]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    machine = Machine()
    machine.extend(PageTable(machine.pool), [], 600)
    machine.extend(PageTable(machine.pool), [], 20)
    assert [machine.step(), machine.step()] == [[256], [20, 236]]


def test_steps_that_have_run_ahead_are_void_only_if_waiting_work_writes_what_they_read():
    scheduler, adapter = Scheduler(), object()
    step = Chunk(np.array([3, 4]), 20, np.array([7]), np.array([20]), adapter=(adapter, 0))
    scheduler.submit(Task(print, owner=2, queue=2, reads=[4, adapter], writes=[5]))
    assert not scheduler.will_change([step])
    scheduler.submit(Task(print, owner=2, queue=2, writes=[adapter]))
    assert scheduler.will_change([step])
    assert not scheduler.will_change([plain := step._replace(adapter=None)])
    scheduler.submit(Pass(1, Chunk(np.array([3]), 2, np.array([7]), np.array([2])), [], owner=2, queue=3))
    assert scheduler.will_change([plain])


def test_an_exhausted_pool_gives_the_numbers():
    pool = PagePool(4)
    pool.allocate(3)
    with pytest.raises(Exhausted, match="2 more pages are needed, but only 1 of 4 are free"):
        pool.allocate(2)


def test_low_priority_prefills_get_a_third_of_the_time_beside_urgent_decodes():
    machine = Machine()
    machine.extend(PageTable(machine.pool), [], 500)
    machine.scheduler.set_priority(0, LEVELS["low"])
    decoder, decoded, seconds = PageTable(machine.pool), [], {1: 0, 16: 0}
    for _ in range(60):
        machine.extend(decoder, decoded, 1)
        size = None
        while size != 1:
            (size,) = machine.step()
            seconds[size] += (took := 1 if size == 1 else 5)
            machine.scheduler.note_batch(took, False)
    assert seconds == {1: 60, 16: 30}


STEPS = st.tuples(
    st.sampled_from(["step"] * 6 + ["rewind", "hide", "jump", "swap", "join"]), st.integers(1, 70)
)


@given(st.lists(STEPS, min_size=10, max_size=60), st.sampled_from([None, Window(5), Window(5, chunked=True)]))
def test_a_patched_step_shows_each_token_what_it_may_see_and_reports_what_changed(actions, window):
    positions, free = np.zeros(1 << 16, np.int32), itertools.count(1)
    steps, device = Steps(window, positions), None
    contexts = [{"pages": [], "positions": [], "hidden": ()}]
    for action, count in actions:
        first = contexts[0]
        if action == "rewind":
            del first["positions"][-count:]
            first["pages"], first["hidden"] = first["pages"][: pages_for(len(first["positions"]))], ()
        elif action == "hide" and len(first["positions"]) > 2:
            first["hidden"] = ((0, 1 + count % (len(first["positions"]) - 1)),)
        elif action == "swap":
            contexts.reverse()
        elif action == "join" and len(contexts) < 3:
            contexts.append({"pages": [], "positions": [], "hidden": ()})
        for _ in range(count % 7 + 1):
            chunks = []
            for own in contexts:
                start = len(own["positions"])
                own["pages"] += [next(free)] * (start % PAGE_SIZE == 0)
                own["positions"].append(
                    count if action == "jump" else own["positions"][-1] + 1 if start else 0
                )
                inputs = np.array([7], np.int32), np.array(own["positions"][-1:], np.int32)
                chunks.append(Chunk(np.array(own["pages"], np.int32), start, *inputs, hidden=own["hidden"]))
            layout = steps.lay_out(chunks, 64)
            arrays = np.array([layout.rows, layout.near_mask if window else layout.mask])
            if device is None or device.shape != arrays.shape:
                device = arrays
            for low, high in layout.changed:
                device[:, low:high] = arrays[:, low:high]
            for own, rows, mask in zip(contexts, *device.reshape(2, len(contexts), -1), strict=True):
                assert rows[mask == 0].tolist() == [
                    own["pages"][slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE
                    for slot, position in enumerate(own["positions"])
                    if not any(low <= slot < high for low, high in own["hidden"])
                    and not (window and own["positions"][-1] - position >= 5)
                    and not (window and window.chunked and position // 5 < own["positions"][-1] // 5)
                ]
