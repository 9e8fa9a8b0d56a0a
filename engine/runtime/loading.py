"""From what the user typed to a backend, without blocking the loop."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine.jobs import Report, run_job
from engine.models.files import checked_gguf
from engine.models.sources import parse_source, ready_file
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions

if TYPE_CHECKING:
    from engine.backend.backend import Backend  # it imports torch, which only loading a model should do


class Loaded(NamedTuple):
    """A backend must do all its work on `thread`.

    OpenMP keeps a team for each thread that has computed, and with more members than cores it stops
    spinning at barriers. A second team, even an idle one, made decoding a third slower.
    """

    name: str
    backend: "Backend"
    thread: ThreadPoolExecutor

    def close(self) -> None:
        """The memory goes back after the batch in flight."""
        self.thread.submit(self.backend.close)
        self.thread.shutdown(wait=False)


async def load_backend(text: str, options: ModelOptions, report: Report) -> Loaded:
    try:
        source = await asyncio.to_thread(parse_source, text)
        path = await asyncio.to_thread(ready_file, source)
        path = path or Path(await run_job("engine.models.prepare", [text], report))
        path = await asyncio.to_thread(checked_gguf, path)
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"Cannot read {text}: {error}") from None
    report(f"Loading {source.name}")
    abandoned = threading.Event()

    def load() -> "Backend":
        from engine.backend.backend import Backend

        return Backend(path, options, lambda _: not abandoned.is_set())

    thread = ThreadPoolExecutor(1, f"model {source.name}")
    loading = thread.submit(load)
    try:
        return Loaded(source.name, await asyncio.wrap_future(loading), thread)
    except BaseException:
        abandoned.set()
        thread.submit(lambda: loading.result().close())  # in case it was too late to give up
        thread.shutdown(wait=False)
        raise
