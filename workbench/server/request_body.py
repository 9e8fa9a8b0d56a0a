"""Reads the body of an HTTP request, and refuses it as soon as it passes a limit."""

import asyncio
import zlib
from array import array
from collections.abc import AsyncIterator, Iterator
from itertools import accumulate

from aiohttp import web

from workbench.server.endpoint.errors import ApiError
from workbench.server.limits import MAX_DEPTH, Limits

_PIECE = 1 << 16  # Other clients get a turn after this many bytes. Each piece earns its sender a second.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, these are 1 and -1.
_OTHERS = bytes(set(range(256)) - set(b'"[{]}'))


class Nesting:
    """Follows the depth of a JSON text that comes in pieces. It leaves every other check to the parser."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escape = b""  # A piece can end between a backslash and what that escapes.

    def deepest(self, piece: bytes) -> int:
        text = (self._escape + piece).replace(b"\\\\", b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").translate(_STEPS, _OTHERS).split(b'"')
        depths = list(accumulate(array("b", b"".join(parts[self._in_string :: 2])), initial=self._depth))
        self._in_string ^= len(parts) % 2 == 0
        self._depth = depths[-1]
        return max(depths)


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body:
        text = f"The request's body is too large: this server takes {limits.body / (1 << 20):g} MiB."
        raise ApiError(413, text, code="request_too_large")


class _Unpacker:
    def __init__(self, encoding: str) -> None:
        if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
            raise ApiError(415, "The request's Content-Encoding must be gzip, deflate or none.")
        self._stream = None if encoding in ("", "identity") else zlib.decompressobj(_GZIP_OR_ZLIB)

    def pieces(self, data: bytes) -> Iterator[bytes]:
        if not self._stream:
            yield data
            return
        try:
            while not self._stream.eof and (piece := self._stream.decompress(data, _PIECE)):
                yield piece
                data = self._stream.unconsumed_tail
        except zlib.error:
            raise ApiError(400, "The request's body is not compressed as its header says.") from None


async def _arriving(request: web.Request, limits: Limits) -> AsyncIterator[bytes]:
    began, size = asyncio.get_running_loop().time(), 0
    while not request.content.at_eof():
        try:
            async with asyncio.timeout_at(began + limits.idle + size / _PIECE):
                data = await request.content.read(_PIECE)
        except TimeoutError:
            raise ApiError(408, "The request's body has come too slowly.") from None
        except web.RequestPayloadError:
            raise ApiError(400, "The chunks of the request's body are malformed.") from None
        _check_size(size := size + len(data), limits)
        yield data


async def pieces_of(request: web.Request, limits: Limits) -> AsyncIterator[bytes]:
    """Yields the body, unpacked. Raises ApiError. It is JSON whatever its type says, as `curl -d` needs."""
    _check_size(request.content_length or 0, limits)
    unpacker = _Unpacker(request.headers.get("Content-Encoding", "").strip().lower())
    nesting, size = Nesting(), 0
    async for data in _arriving(request, limits):
        for piece in unpacker.pieces(data):
            _check_size(size := size + len(piece), limits)
            if nesting.deepest(piece) > MAX_DEPTH:
                raise ApiError(400, f"The request's body is nested more than {MAX_DEPTH} levels deep.")
            yield piece
            if size > _PIECE:
                await asyncio.sleep(0)
