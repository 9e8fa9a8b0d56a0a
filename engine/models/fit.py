"""Judges whether a model fits this machine's memory, before it is downloaded."""

import asyncio
from contextlib import suppress
from functools import cache

import psutil

from engine.jobs import run_job
from engine.memory import free_bytes, group_limits
from engine.models.header import GgufHeader
from engine.models.memory_estimate import facts_from
from engine.protocol.errors import EngineError
from engine.protocol.hub_values import FIT_TOKENS, Fit
from engine.protocol.values import ModelFacts, ModelOptions

_SYSTEM_SHARE = 5  # The system and other programs keep the memory divided by this,
_SYSTEM_MOST = 4 << 30  # but no more than this.


def least_facts(name: str, header: GgufHeader | None, size: int) -> ModelFacts | None:
    """Returns the facts of a model with a small pool, or None if its header does not tell them."""
    with suppress(EngineError):
        return facts_from(name, header, size, ModelOptions(FIT_TOKENS), first=True) if header else None
    return None


def fit_of(needed: int) -> Fit:
    """Only the difference between "yes" and "tight" depends on what other programs are doing."""
    total = psutil.virtual_memory().total
    most = min([total - min(total // _SYSTEM_SHARE, _SYSTEM_MOST), *group_limits()])
    free = min(free_bytes(), most)
    if needed <= free or needed <= free + _gpu_bytes():
        return "yes"
    return "tight" if needed <= most + _gpu_bytes() else "no"


@cache
def _gpu_bytes() -> int:
    """Asks in a process of its own, because a GPU's driver may crash. Call it outside the event loop."""
    try:
        return int(asyncio.run(run_job("engine.backend.gpu_memory", [], lambda *_, **__: None)))
    except EngineError:
        return 0
