"""Writes the response to one request as its jobs go on, and keeps a silent connection alive."""

import asyncio
from collections.abc import Callable

import msgspec
from aiohttp import web

from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.jobs import Jobs

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


class Responder:
    """The headers wait for the first news, so that an early error has its true status.

    `late` is told of an error that comes after the headers, and returns its body.
    """

    def __init__(
        self, request: web.Request, jobs: Jobs, silence: float, late: Callable[[ApiError], object]
    ) -> None:
        self._request, self._jobs, self._silence, self._late = request, jobs, silence, late
        self._exchange = jobs.exchange
        self._response: web.StreamResponse | None = None
        self._loop = asyncio.get_running_loop()
        self._written = self._loop.time()
        self._timer = self._loop.call_later(silence, self._tick)
        self._silent = self._opened = False

    async def respond(self) -> web.StreamResponse:
        """Raises ApiError if nothing has been sent yet."""
        try:
            return await (self._stream() if self._exchange.stream else self._whole())
        except ConnectionError:  # The client has gone, and aiohttp is about to notice.
            return web.Response() if self._response is None else self._response
        finally:
            self._timer.cancel()

    async def _stream(self) -> web.StreamResponse:
        jobs, exchange = self._jobs, self._exchange
        while True:
            silent = await self._wait()
            if jobs.error and self._response is None:
                raise jobs.error
            size, over = jobs.waiting, bool(jobs.error or not jobs.unfinished)
            chunks = self._events() if jobs.news or over else []
            if jobs.error:
                self._late(jobs.error)
                chunks += exchange.failure(jobs.error)
            elif over:
                chunks += exchange.closing(jobs.answers)
            if over:
                return await self._finish(b"".join(chunks))
            if chunks or silent:
                await self._write(b"".join(chunks) or b": waiting\n\n")
            jobs.waiting -= size

    def _events(self) -> list[bytes]:
        jobs, exchange = self._jobs, self._exchange
        chunks = [] if self._opened else list(exchange.opening(jobs.answers))
        news, jobs.news, self._opened = jobs.news, [], True
        for index, part in news:
            chunks += exchange.end(index, jobs.answers[index]) if part is None else exchange.part(index, part)
        return chunks

    async def _whole(self) -> web.StreamResponse:
        """Whitespace may stand before JSON, but it commits us to the status 200. So only a paused run gets it."""
        jobs = self._jobs
        while jobs.unfinished and not jobs.error:
            if await self._wait() and (jobs.paused or jobs.call.models.paused or self._response is not None):
                await self._write(b"\n")
        if self._response is None:
            if jobs.error:
                raise jobs.error
            return json_response(self._exchange.whole(jobs.answers))
        if not jobs.error:
            return await self._finish(msgspec.json.encode(self._exchange.whole(jobs.answers)))
        await self._write(msgspec.json.encode(self._late(jobs.error)))
        if transport := self._request.transport:
            transport.close()  # Without its last chunk, no client takes the response for a success.
        return self._response

    async def _wait(self) -> bool:
        """Returns whether the connection has been silent for too long."""
        await self._jobs.changed.wait()
        self._jobs.changed.clear()
        silent, self._silent = self._silent, False
        return silent

    def _tick(self) -> None:
        left = self._written + self._silence - self._loop.time()
        self._timer = self._loop.call_later(left if left > 0 else self._silence, self._tick)
        if left <= 0:
            self._silent = True
            self._jobs.changed.set()

    async def _begun(self) -> web.StreamResponse:
        if self._response is None:
            headers = _STREAM_HEADERS if self._exchange.stream else {"Content-Type": "application/json"}
            self._response = web.StreamResponse(headers=headers)
            await self._response.prepare(self._request)
        return self._response

    async def _write(self, data: bytes) -> None:
        self._written = self._loop.time()
        await (await self._begun()).write(data)

    async def _finish(self, data: bytes) -> web.StreamResponse:
        response = await self._begun()
        await response.write_eof(data)
        return response
