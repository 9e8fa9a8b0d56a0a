"""Gives back the memory that a burst of work took, once the burst is over."""

import asyncio
from collections.abc import Mapping

from engine.journal import Journal
from engine.memory import give_back
from engine.runtime.serving.served_model import ServedModel

_QUIET_SECONDS = 2
_MOST_BUSY_PERIODS = 30  # An engine that is never quiet gives memory back after this many periods.


async def reclaim(journal: Journal, models: Mapping[str, ServedModel]) -> None:
    """Runs until it is cancelled. A period without events is quiet."""
    seen, periods = journal.seq, 0  # `periods` counts the busy ones since memory was last given back.
    while True:
        await asyncio.sleep(_QUIET_SECONDS)
        busy = journal.seq != seen or any(model.busy for model in models.values())
        seen, periods = journal.seq, periods + busy
        if periods >= (_MOST_BUSY_PERIODS if busy else 1):
            periods = 0
            _release(models)


def _release(models: Mapping[str, ServedModel]) -> None:
    """This is a function of its own, so that the loop's frame keeps no unloaded model alive."""
    for model in models.values():
        model.release_memory()
    give_back()
