"""Runs scripts in guests that were built from Pie's WIT alone."""

import json
import textwrap
from pathlib import Path

import numpy as np

from benchmarks.components import WIT, python_component
from engine.protocol import events
from engine.protocol.commands import Describe, SendMessage
from engine.protocol.values import Program
from workbench.client.programs import read_program

GUESTS = Path(__file__).parent / "guests"
CURRENT, FORMER = ("current", WIT / "pie-0.2", "exec"), ("former", WIT / "pie-0.1.1", "inferlet")


def arguments(script, **names):
    return textwrap.dedent(script).strip(), json.dumps(names)


class Guest:
    def __init__(self, engine, kind, folder=GUESTS):
        self.engine = engine
        self.path = python_component(folder, *kind)
        self.info = engine.ask(Describe(read_program(self.path))).component

    def launch(self, script, seed=0, **names):
        program = Program(self.path.name, b"", self.info.digest)
        return self.engine.launch(program, *arguments(script, **names), seed=seed)

    def run(self, script, **names):
        return self.engine.finish(self.launch(script, **names))

    def value_of(self, run):
        result = self.engine.finish(run)
        return json.loads(result.text or result.of(events.MessageSent)[-1].text)

    def __call__(self, script, **names):
        return self.value_of(self.launch(script, **names))

    def failure(self, script, **names):
        failure = self.run(script, **names).failure
        assert failure, "the run was expected to fail"
        return failure.message

    def paused(self, before, after="return None", **names):
        """A run that has done `before`, and waits for `resume`."""
        pause = f"wait({'message' if self.info.world == '0.2' else 'core'}.receive()).get()"
        run = self.launch("\n".join(map(textwrap.dedent, [before, pause, after])), **names)
        self.engine.wait_for(events.RunWaiting, run)
        return run

    def wake(self, run):
        self.engine.ask(SendMessage(run, "go"))

    def resume(self, run):
        self.wake(run)
        return self.value_of(run)


def softmax(logits, temperature=1):
    weights = np.exp((logits.astype(float) - logits.max(-1, keepdims=True)) / temperature)
    return weights / weights.sum(-1, keepdims=True)


def matches(top, logits, tolerance=2e-3):
    """Whether (ids, probabilities) are the likeliest tokens of these logits, and have their probabilities."""
    (ids, probs), expected = top, softmax(logits)
    best = np.sort(expected)[::-1][: len(ids)]
    return len(set(ids)) == len(ids) > 0 and all(
        np.allclose(probs, each, tolerance, 1e-9) for each in (expected[ids], best)
    )


def assert_tops(tops, logits):
    assert len(tops) == len(logits)
    assert [index for index, top in enumerate(tops) if not matches(top, logits[index])] == []


def run_lengths(visible, start):
    """Rows `start` on of a square mask, as runs that begin with a visible one."""
    rows = []
    for index in range(start, len(visible)):
        flags = [True, *visible[index, : index + 1]]
        changes = [at for at in range(index + 1) if flags[at] != flags[at + 1]]
        rows.append(np.diff([0, *changes, index + 1]).tolist())
    return rows
