"""Long work in a process of its own: downloads, conversions, trial loads and the runner's build.

A process can be cancelled at any point, holds no GIL of ours and gives all its memory back.
`run_job` is the engine's side and `job_main` the child's; they speak JSON lines.
"""

import asyncio
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn, Protocol

import psutil
from filelock import FileLock

from engine.protocol.crashes import STDERR_LINES, Death, examine
from engine.protocol.errors import EngineError
from engine.protocol.home import replacing
from engine.protocol.process import claim_pipes

_REPORT_SECONDS = 0.1
_LONGEST_LINE = 1 << 28  # A result is one line.
_drafts: set[Path] = set()


class Report(Protocol):
    def __call__(
        self, label: str, done: int = 0, total: int | None = None, in_bytes: bool = False
    ) -> None: ...


class JobDied(EngineError):
    """The job's process ended without a result."""

    def __init__(self, death: Death) -> None:
        super().__init__(death.report("A background process"))
        self.death = death


async def run_job(module: str, arguments: list[str], report: Report) -> str:
    """Run `module`, which calls `job_main`, and return its result."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-m",
        module,
        *arguments,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        limit=_LONGEST_LINE,
    )
    assert process.stdout
    assert process.stderr
    complaints = asyncio.ensure_future(process.stderr.read())
    try:
        async for line in process.stdout:
            kind, payload = json.loads(line)
            if kind == "result":
                return str(payload)
            if kind == "error":
                raise EngineError(payload)
            report(*payload)
        stderr = (await complaints).decode(errors="replace").splitlines()[-STDERR_LINES:]
        raise JobDied(examine(await process.wait(), stderr))
    finally:
        await _end(process)


async def _end(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()  # asks the child to remove its drafts and go
    try:
        await asyncio.wait_for(process.wait(), 0.5)
    except TimeoutError:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def job_main(work: Callable[[Report], str]) -> NoReturn:
    incoming, outgoing = claim_pipes()
    signal.signal(signal.SIGTERM, lambda *_: _abandon())
    threading.Thread(target=_watch_parent, args=[incoming], daemon=True).start()
    last_label, last_time = "", 0.0

    def send(message: object) -> None:
        outgoing.write(json.dumps(message).encode() + b"\n")
        outgoing.flush()

    def report(label: str, done: int = 0, total: int | None = None, in_bytes: bool = False) -> None:
        nonlocal last_label, last_time
        if label != last_label or done == total or time.monotonic() - last_time > _REPORT_SECONDS:
            last_label, last_time = label, time.monotonic()
            send(["progress", [label, done, total, in_bytes]])

    try:
        outcome = ["result", work(report)]
    except EngineError as error:
        outcome = ["error", str(error)]
    except OSError as error:
        outcome = ["error", f"{last_label or 'Preparing'} failed: {error}"]
    send(outcome)
    os._exit(0)


def _watch_parent(incoming: IO[bytes]) -> None:
    os.read(incoming.fileno(), 1)  # unbuffered: a held buffer would abort the exit after an exception
    _abandon()


def _abandon() -> NoReturn:
    children = psutil.Process().children(recursive=True)  # They may be writing to our drafts.
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    psutil.wait_procs(children, 0.1)
    # huggingface_hub gives each try at a download a new name, so it would never use or remove ours.
    opened = [Path(file.path) for file in psutil.Process().open_files()]
    if sys.platform == "win32":
        os.closerange(3, 256)  # an open file cannot be deleted
    for draft in [*_drafts, *(path for path in opened if path.suffix == ".incomplete")]:
        with suppress(OSError):
            shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink()
    os._exit(1)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which is deleted afterwards, or when the job is cancelled."""
    shutil.rmtree(path, ignore_errors=True)  # A kill may have left it.
    path.mkdir()
    _drafts.add(path)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        _drafts.discard(path)


@contextmanager
def building(path: Path) -> Iterator[Path | None]:
    """Yield a draft that becomes the cache file `path`, or None if another process has just built it."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            yield None
            return
        # Under the lock the draft's name can be fixed, so the next try reuses what a kill left behind.
        with replacing(path, path.with_suffix(".partial")) as draft:
            _drafts.add(draft)
            yield draft
