"""Runs a stage in a process of its own, since a GPU's driver may crash or hang, and words the report."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PASSED, NO_GPU = "passed", 3  # The second is an exit status.
ROOT = Path(__file__).parents[2]
_TRACEBACK = "Traceback (most recent call last)"


class Stage(NamedTuple):
    title: str
    arguments: Sequence[str]  # These are Python's.
    weight: int  # The stages share the time that is left in proportion to this.
    verdicts: Mapping[int, str] = {}  # These exit statuses mean something other than a failure.
    proof: str = ""  # A stage that succeeds without printing this has done nothing.


class Result(NamedTuple):
    stage: Stage
    verdict: str
    seconds: float
    output: str


def run(stage: Stage, limit: float) -> Result:
    """A stage that takes more than `limit` seconds is ended, and keeps what it has printed."""
    started = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *stage.arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end(process)
        log.seek(0)
        output = log.read().decode(errors="replace").strip()
    return Result(stage, _verdict(stage, status, output), time.monotonic() - started, output)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Ends its engines too, which would keep the GPU from the next stage."""
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()


def _verdict(stage: Stage, status: int | None, output: str) -> str:
    if status is None:
        return "out of time"
    if status in stage.verdicts and _TRACEBACK not in output:  # An exception has the exit status 1 too.
        return stage.verdicts[status]
    if status:
        return f"failed with status {status}"
    return PASSED if stage.proof in output else "skipped"


def report(results: Sequence[Result]) -> str:
    lines = ["# Pie Workbench on a GPU", "", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.stage.title} | {each.verdict} | {each.seconds:.0f} |" for each in results]
    for each in results:
        command = f"`python {subprocess.list2cmdline(each.stage.arguments)}`"
        lines += ["", f"## {each.stage.title}", "", command, "", "````text", each.output, "````"]
    return "\n".join(lines) + "\n"
