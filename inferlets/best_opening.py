"""A chat program that begins four answers, and streams the surest one.

The forks share the prompt's pages and their passes share batches. Serve it
as a model: pie-workbench serve --program careful=best_opening.py
"""

import asyncio
import math
from collections.abc import AsyncIterator
from statistics import fmean
from typing import Any

import inferlet

DRAFTS, TOKENS = 4, 16
Part = tuple[str, Any]


async def opening(parts: AsyncIterator[Part]) -> tuple[float, list[Part]]:
    """Reads the first tokens, and rates them by their mean log-probability."""
    held, logprobs = [], []
    async for kind, value in parts:
        held.append((kind, value))
        if kind == "logprobs":
            logprobs += [token["logprob"] for token in value]
        if len(logprobs) >= TOKENS:
            break
    return fmean(logprobs or [-math.inf]), held


async def main() -> dict[str, object]:
    request = await inferlet.chat_request()
    root = request.context()
    if request.settings["max_tokens"] == 0:  # The client only counts tokens.
        return request.finish(root, "length")
    forks = [root, *(root.fork() for _ in range(DRAFTS - 1))]
    settings: dict[str, Any] = {"top_logprobs": 0} | request.settings
    streams = [ctx.stream(**settings) for ctx in forks]
    parts = [stream.parts() for stream in streams]
    openings = await asyncio.gather(*map(opening, parts))
    best = max(range(DRAFTS), key=lambda index: openings[index][0])
    for ctx in forks[:best] + forks[best + 1 :]:
        ctx.close()
    for kind, value in openings[best][1]:
        request.send(kind, value)
    async for kind, value in parts[best]:
        request.send(kind, value)
    return request.finish(forks[best], streams[best].finish_reason)
