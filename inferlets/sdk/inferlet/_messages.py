"""Texts and blobs to and from whoever launched the run; topics and the store, which all runs share."""

import asyncio
import base64
from collections.abc import Coroutine, Iterator, MutableMapping
from typing import Any, Self

from componentize_py_types import Err
from wit_world.imports import messages

from inferlet import _checks, _host, _loop, _sites

_in_turn = {blobs: asyncio.Lock() for blobs in (False, True)}  # receivers are served in the order they asked


def send(message: str) -> None:
    """Send a message. It appears in the console, or as a line on stdout."""
    messages.send(_checks.text("message", message), _sites.caller())


def receive() -> Coroutine[Any, Any, str]:
    """Wait for the next message. Raises EOFError once the input has ended."""
    return _receive(False, _sites.site())


def send_blob(data: bytes) -> None:
    """Send bytes. The console offers to save them, as does `run --save-blobs`."""
    messages.send_blob(base64.b64encode(_checks.blob("data", data)).decode(), _sites.caller())


def receive_blob() -> Coroutine[Any, Any, bytes]:
    """Wait for the next file from the console's clip, or from `run --blob`. Raises EOFError if none can come."""

    async def decoded(site: int) -> bytes:
        return base64.b64decode(await _receive(True, site))

    return decoded(_sites.site())


async def _receive(blobs: bool, site: int) -> str:
    async with _in_turn[blobs]:
        while True:
            try:
                message = messages.take(blobs, _sites.caller(site))
            except Err:
                raise EOFError(
                    f"the input has ended, so no {'blob' if blobs else 'message'} will come"
                ) from None
            if message is not None:
                return message
            await _loop.result(messages.await_mail(blobs))


def broadcast(topic: str, message: str) -> None:
    """Offer a message to every subscription of the topic, in any run. Nothing is kept for later ones."""
    _host.call(
        messages.broadcast, _checks.text("topic", topic), _checks.text("message", message), _sites.caller()
    )


class Subscription:
    """An async iterator of a topic's messages. It buffers 64, and drops newer ones with a warning."""

    __module__ = "inferlet"

    def __init__(self, topic: str) -> None:
        self._handle: messages.Subscription | None = _host.call(
            messages.subscribe, _checks.text("topic", topic)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while self._handle:
            if (message := messages.take_broadcast(self._handle)) is not None:
                return message
            await _loop.result(messages.await_broadcast(self._handle))
        raise StopAsyncIteration

    def close(self) -> None:
        """End it, and any loop over it. So do the end of `with` and the last reference."""
        handle, self._handle = self._handle, None
        if handle:
            handle.__exit__(None, None, None)


def subscribe(topic: str) -> Subscription:
    """In force as soon as it returns: `async for message in inferlet.subscribe("news")`."""
    return Subscription(topic)


class _Store(MutableMapping[str, str]):
    """Strings that all runs share, for as long as the engine lasts."""

    def __repr__(self) -> str:
        return f"<store of {len(self)} keys>"

    def __getitem__(self, key: str) -> str:
        if (value := messages.store_get(_checks.text("key", key))) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: str) -> None:
        _host.call(messages.store_set, _checks.text("key", key), _checks.text("value", value))

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        _host.call(messages.store_set, key, None)

    def __iter__(self) -> Iterator[str]:
        return iter(messages.store_keys())

    def __len__(self) -> int:
        return len(messages.store_keys())

    def clear(self) -> None:
        """Remove every key."""
        for key in self:  # the inherited method would list the keys again for each one
            _host.call(messages.store_set, key, None)


store: MutableMapping[str, str] = _Store()
"""Strings that all runs share, for as long as the engine lasts."""
