"""From what the user typed to a backend, without blocking the loop."""

import asyncio
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from engine.jobs import Report
from engine.models.manager import pull
from engine.models.sources import parse_source
from engine.protocol.values import ModelOptions
from engine.runtime.thread import ModelThread

if TYPE_CHECKING:
    from engine.backend.backend import Backend  # it imports torch, which only loading a model should do


class Loaded(NamedTuple):
    name: str
    backend: "Backend"
    thread: ModelThread

    def close(self) -> None:
        """The memory goes back after the batch in flight."""
        self.thread.post(self.backend.close)
        self.thread.end()


async def load_backend(text: str, options: ModelOptions, report: Report) -> Loaded:
    path = await pull(text, report)
    source = await asyncio.to_thread(parse_source, text)
    report(f"Loading {source.name}")
    thread = ModelThread(f"model {source.name}")
    abandoned = threading.Event()
    loading: Future[Backend] = Future()
    loading.set_running_or_notify_cancel()

    def load() -> None:
        try:
            from engine.backend.backend import Backend

            loading.set_result(Backend(path, options, lambda _: not abandoned.is_set()))
        except Exception as error:
            loading.set_exception(error)

    def discard() -> None:
        if not loading.exception():  # it was too late to give up
            loading.result().close()

    thread.post(load)
    try:
        return Loaded(source.name, await asyncio.wrap_future(loading), thread)
    except BaseException:
        abandoned.set()
        thread.post(discard)
        thread.end()
        raise
