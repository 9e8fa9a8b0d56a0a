"""A light client of `/v1/chat/completions`, which both servers get."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp
import msgspec

Message = dict[str, str]
_T = TypeVar("_T")


@dataclass
class Reply:
    pieces: list[str] = field(default_factory=list)
    first_seconds: float = 0.0  # The first text came so long after the request began.
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    done: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_whole(self) -> bool:
        return bool(self.done and self.finish_reason and self.usage)


class Client:
    def __init__(self, session: aiohttp.ClientSession, base_url: str) -> None:
        self._session, self._url = session, f"{base_url}/chat/completions"

    async def chat(
        self, messages: list[Message], most_pieces: int | None = None, **settings: object
    ) -> Reply:
        """It hangs up after `most_pieces` of text."""
        started, reply = time.perf_counter(), Reply()
        body = {
            "model": "any",
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._session.post(self._url, json=body | settings) as response:
            if response.status != 200:
                raise RuntimeError(f"{self._url} answered {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    reply.done = True
                elif line.startswith(b"data:"):
                    _take(reply, msgspec.json.decode(line[5:]), started)
                if len(reply.pieces) == most_pieces:
                    response.close()
                    break
        return reply


def _take(reply: Reply, chunk: dict[str, Any], started: float) -> None:
    if "error" in chunk:
        raise RuntimeError(chunk["error"])
    reply.usage = chunk.get("usage") or reply.usage
    for choice in chunk["choices"]:
        reply.finish_reason = choice.get("finish_reason")
        if text := choice["delta"].get("content"):
            reply.first_seconds = reply.first_seconds or time.perf_counter() - started
            reply.pieces.append(text)


def with_client(base_url: str, work: Callable[[Client], Awaitable[_T]]) -> _T:
    async def main() -> _T:
        connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=1200)
        async with aiohttp.ClientSession(connector=connector, timeout=patience) as session:
            return await work(Client(session, base_url))

    return asyncio.run(main())
