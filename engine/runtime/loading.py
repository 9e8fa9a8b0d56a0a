"""From what the user typed to a backend, without blocking the loop."""

import asyncio
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from engine.jobs import Report, run_job
from engine.models.files import checked_gguf
from engine.models.sources import parse_source, ready_file
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions

if TYPE_CHECKING:
    from engine.backend.backend import Backend


async def load_backend(text: str, options: ModelOptions, report: Report) -> tuple[str, "Backend"]:
    """Returns the model's name too."""
    try:
        source = await asyncio.to_thread(parse_source, text)
        path = await asyncio.to_thread(ready_file, source)
        path = path or Path(await run_job("engine.models.prepare", [text], report))
        path = await asyncio.to_thread(checked_gguf, path)
    except (OSError, RuntimeError, ValueError) as error:
        raise EngineError(f"Cannot read {text}: {error}") from None
    report(f"Loading {source.name}", 0, None)
    abandoned = threading.Event()

    def load() -> "Backend":
        from engine.backend.backend import Backend

        return Backend(path, options, lambda _: not abandoned.is_set())

    loading = asyncio.ensure_future(asyncio.to_thread(load))
    try:
        return source.name, await asyncio.shield(loading)
    except asyncio.CancelledError:
        abandoned.set()
        loading.add_done_callback(lambda done: done.cancelled() or done.exception() or done.result().close())
        raise
