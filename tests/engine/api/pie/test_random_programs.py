"""Random programs of several runs, against a simple model of serial execution.

The model gives every slot that is ever written a place in one long sequence, and notes which others it saw.
transformers then computes the whole program in one call, under that mask.
"""

import random
from collections import Counter

import numpy as np
import pytest

from engine.protocol import events
from engine.protocol.commands import Stop
from tests import tiny_models
from tests.engine.api.pie.support import CURRENT, Guest, matches, run_lengths
from tests.reference import Reference
from tests.support import Engine
from workbench.state.session.session import Session

PAGES, RUNS, STEPS = 10, 4, 70

# Runs take turns by a broadcast, so the order of submission is known. Nobody waits for a pass meanwhile.
SCRIPT = """
    import time
    turns, queues, results = message.subscribe(f"run {me}"), [model.create_queue() for _ in range(3)], {}
    message.send("ready")
    while True:
        index = int(wait(turns).get())
        _, action, *rest = steps[index]
        if action == "allocate":
            assert allocate(PAGE, len(rest[0])) == rest[0]
        elif action == "deallocate":
            common.deallocate_resources(q, PAGE, *rest)
        elif action == "export":
            common.export_resources(q, PAGE, *rest)
        elif action == "import":
            assert common.import_resources(q, PAGE, rest[1]) == rest[0]
        elif action == "release":
            common.release_exported_resources(q, PAGE, *rest)
        elif action == "pause":
            time.sleep(0.001)
        elif action == "pass":
            queues[rest[0]].set_priority(common.Priority(rest[1]))
            results[index] = ask(queues[rest[0]], *rest[2:])
        if index + 1 < len(steps):
            message.broadcast(f"run {steps[index + 1][0]}", str(index + 1))
        if action == "kill":
            allocate(99, 1)
        elif action == "return":
            return {index: tops(result)[0] for index, result in results.items()}
"""


class Serial:
    """Makes up a valid program, and works out what it must give."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.steps, self.tokens, self.positions, self.seen = [], [], [], []
        self.last_input = {}  # by step
        self.exports = {}
        self.pointers = {run: {} for run in range(RUNS)}  # of the live runs, to pages, which are lists
        self.owned = {run: set() for run in range(RUNS)}
        actions = [
            self.allocate,
            self.deallocate,
            self.export,
            self.import_,
            self.release,
            self.pause,
            self.kill,
        ]
        while len(self.steps) < STEPS:
            (action,) = self.random.choices([self.forward, *actions], [14, 6, 4, 3, 4, 2, 1, 0.7])
            action(self.random.choice(list(self.pointers)))
        self.steps += [(run, "return") for run in self.pointers]

    def held(self):
        lists = [*(table.values() for table in self.pointers.values()), *self.exports.values()]
        return len({id(page) for pages in lists for page in pages})

    def bind(self, run, pages):
        pointers = [number for number in range(999) if number not in self.pointers[run]][: len(pages)]
        self.pointers[run].update(zip(pointers, pages, strict=True))
        return pointers

    def some(self, population):
        return self.random.sample(sorted(population), min(len(population), self.random.randint(1, 3)))

    def allocate(self, run):
        if self.held() + (count := self.random.randint(1, 3)) <= PAGES:
            pointers = self.bind(run, [[None] * 16 for _ in range(count)])
            self.owned[run].update(pointers)
            self.steps.append((run, "allocate", pointers))

    def deallocate(self, run):
        pointers = self.some(self.pointers[run])
        for pointer in pointers:
            del self.pointers[run][pointer]
        self.owned[run] -= set(pointers)
        self.steps.append((run, "deallocate", pointers))

    def export(self, run):
        if pointers := self.some(self.owned[run]):
            self.exports[name := f"export {len(self.steps)}"] = [
                self.pointers[run][each] for each in pointers
            ]
            self.owned[run] -= set(pointers)
            self.steps.append((run, "export", pointers, name))

    def import_(self, run):
        for name in self.some(self.exports)[:1]:
            self.steps.append((run, "import", self.bind(run, self.exports[name]), name))

    def release(self, run):
        for name in self.some(self.exports)[:1]:
            del self.exports[name]
            self.steps.append((run, "release", name))

    def pause(self, run):
        self.steps.append((run, "pause"))

    def kill(self, run):
        if len(self.pointers) > 1:
            del self.pointers[run]
            self.steps.append((run, "kill"))

    def forward(self, run):
        table, pick = self.pointers[run], self.random
        pointers = self.some({id(page): pointer for pointer, page in table.items()}.values())
        if not pointers:
            return
        end = 16 * len(pointers) - pick.randrange(16)
        start = end - min(end, pick.choice([1, 1, 3, 12, 40]))
        visible = np.tri(end, dtype=bool)
        if masked := pick.random() < 0.3:
            visible[:, pick.randrange(end) :: 2] = False
            visible |= np.eye(end, dtype=bool)
        slots = [(table[pointers[slot // 16]], slot % 16) for slot in range(end)]
        first = len(self.tokens)
        for slot in range(start, end):
            page, offset = slots[slot]
            page[offset] = len(self.tokens)
            contents = [
                page[offset] for (page, offset), sees in zip(slots, visible[slot], strict=True) if sees
            ]
            self.seen.append([place for place in contents if place is not None])
            self.tokens.append(pick.randrange(3, 300))
            self.positions.append(slot)
        self.last_input[len(self.steps)] = len(self.tokens) - 1
        mask = run_lengths(visible, start) if masked else None
        self.steps.append(
            (
                run,
                "pass",
                pick.randrange(3),
                pick.randrange(3),
                self.tokens[first:],
                pointers,
                start,
                None,
                mask,
            )
        )

    def logits(self, reference):
        visible = np.zeros((len(self.tokens),) * 2, bool)
        for row, seen in zip(visible, self.seen, strict=True):
            row[seen] = True
        return reference.logits(self.tokens, self.positions, visible)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_models.save(folder, tiny_models.byte_level())
    with Engine(f"{folder}:F32", kv_tokens=16 * PAGES, kv_type="f32") as engine:
        yield Guest(engine, CURRENT), Reference(folder)


@pytest.mark.parametrize("seed", range(40))
def test_any_program_gives_what_serial_execution_would_and_leaks_nothing(tiny, seed):
    (pie, reference), serial, first_event = tiny, Serial(seed), len(tiny[0].engine.events)
    runs = [pie.launch(SCRIPT, me=me, steps=serial.steps) for me in range(RUNS)]
    try:
        for run in runs:
            pie.engine.wait_for(events.MessageSent, run)
        pie(f'message.broadcast("run {serial.steps[0][0]}", "0")')
        results = {int(step): top for me in serial.pointers for step, top in pie.value_of(runs[me]).items()}
    finally:
        for run in runs:
            pie.engine.ask(Stop(run))
        left = pie(
            """
            left = dict(common.get_all_exported_resources(q, PAGE))
            for name in left:
                common.release_exported_resources(q, PAGE, name)
            allocate(PAGE, pages)
            return left
            """,
            pages=PAGES,
        )
    logits = serial.logits(reference)
    assert results.keys() == {step for step in serial.last_input if serial.steps[step][0] in serial.pointers}
    assert [step for step, top in results.items() if not matches(top, logits[serial.last_input[step]])] == []
    assert left == {name: len(pages) for name, pages in serial.exports.items()}
    assert pie.engine.pages_used == 0

    session = Session()  # whatever the passes, the window's contexts end with the tokens that they took in
    for event in pie.engine.events[first_event:]:
        session.apply([event])
        if isinstance(event, events.PassSubmitted):
            branch = session.live[event.run].find_pass(event.pass_id).branch
            assert event.tokens[-1] in [branch.at(position).id for position in range(branch.length)]


def test_the_programs_do_a_bit_of_everything():
    counts = Counter(step[1] for seed in range(40) for step in Serial(seed).steps)
    assert (
        min(counts[action] for action in ("pass", "export", "import", "release", "deallocate", "kill")) > 30
    )
