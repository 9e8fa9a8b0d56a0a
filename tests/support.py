"""Drives a real engine process from tests."""

import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from engine.protocol import events
from engine.protocol.client import EngineClient
from engine.protocol.commands import ForgetPrefixes, Launch, LoadModel
from engine.protocol.values import ModelOptions, Program
from workbench.client.environment import answer_calls

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXACT_MODEL = f"{MODEL}:F32"
PATIENCE = int(os.environ.get("PATIENCE", 180))
COMMAND = [sys.executable, "-P", "-m", "workbench"]
# Its 300 rows come with 75 MB of other events.
NOISY = """
import asyncio, inferlet
async def main(rows: int = 300):
    print("ready")
    await asyncio.sleep(1)
    ctx = inferlet.Context()
    for i in range(rows):
        for _ in range(60):
            inferlet.broadcast("noise", "x" * 4096)
        if i % 100 == 0:
            ctx.fill("a")
            await ctx.distribution()
        inferlet.log(i=i)
"""


def program(source):
    return Program("test.py", textwrap.dedent(source).lstrip("\n").encode())


def in_main(body):
    """A program whose first line of `body` is line 3."""
    return "import asyncio, inferlet\nasync def main():\n" + textwrap.indent(
        textwrap.dedent(body).strip(), "    "
    )


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def wait_until_idle(process):
    """Until the process has used no CPU for longer than `NOISY` sleeps."""
    wait_until(lambda: process.cpu_percent(1.5) < 1)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def cli(*arguments, stdin="", **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, encoding="utf-8", timeout=PATIENCE, **options
    )


@dataclass
class Result:
    events: list

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def failure(self):
        return self.events[-1].failure

    @property
    def output(self):
        return "".join(event.text for event in self.of(events.Output))

    @property
    def text(self):
        assert self.failure is None, self.failure.traceback or self.failure.message
        return self.events[-1].value

    @property
    def value(self):
        return json.loads(self.text)


class Engine:
    reuses = False  # Otherwise a run's passes would depend on the tests before it.

    def __init__(self, model=None, connect=EngineClient, **options):
        self.events = []
        self.death = None
        self._news = threading.Condition()
        self.client = connect(self._on_events, self._on_death)
        if model:
            self.ask(LoadModel(str(model), ModelOptions(**options)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()

    def _on_events(self, batch):
        with self._news:
            self.events += batch
            self._news.notify_all()

    def _on_death(self, report):
        self.death = report
        self._on_events([])

    def ask(self, command):
        return self.client.request(command).result(PATIENCE)

    def wait_for(self, kind, run=None, where=lambda _: True):
        return self.wait_until_event(
            lambda event: isinstance(event, kind) and event.run == run and where(event)
        )

    def wait_until_event(self, wanted):
        def found():
            assert self.death is None, self.death
            return next(filter(wanted, reversed(self.events)), None)

        with self._news:
            event = self._news.wait_for(found, PATIENCE)
        assert event, "the event did not come"
        return event

    def has_ended(self, run, within):
        def found():
            return any(isinstance(event, events.RunEnded) and event.run == run for event in self.events)

        with self._news:
            return self._news.wait_for(found, within)

    def take_events(self):
        with self._news:
            taken, self.events = self.events, []
        return taken

    def launch(self, source, *arguments, seed=0):
        if not self.reuses:
            self.ask(ForgetPrefixes())
        return self.ask(
            Launch(source if isinstance(source, Program) else program(source), list(arguments), seed)
        )

    def finish(self, run):
        self.wait_for(events.RunEnded, run)
        return self.of_run(run)

    def of_run(self, run):
        return Result([event for event in self.events if event.run == run])

    def run(self, source, *arguments, seed=0):
        return self.finish(self.launch(source, *arguments, seed=seed))

    def do(self, body, seed=0):
        return self.run(in_main(body), seed=seed)

    def batches(self, result):
        """For each batch that ran some of this run's passes, their (id, tokens)."""
        own = {event.pass_id for event in result.of(events.PassSubmitted)}
        ran = [event.passes for event in self.events if isinstance(event, events.BatchRan)]
        return [mine for passes in ran if (mine := [part for part in passes if part[0] in own])]

    @property
    def pages_used(self):
        return next(
            event.used
            for event in reversed(self.events)
            if isinstance(event, events.PagesChanged) or getattr(event, "kind", None) == "pages"
        )


class Hosting(Engine):
    def _on_events(self, batch):
        super()._on_events(batch)
        answer_calls(batch, lambda answer: self.client.request(answer))

    def start(self, host, source, *arguments, files=()):
        self.host = host  # It answers only while it is referenced.
        source = program(source) if isinstance(source, str) else source
        return self.ask(Launch(source, list(arguments), 1, supplies=host.supplies(files)))

    def hosted(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))
