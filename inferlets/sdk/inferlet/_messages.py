"""Text to and from whoever launched the run."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from componentize_py_types import Err
from wit_world.imports import messages

from inferlet import _checks, _loop, _sites

_in_turn = asyncio.Lock()  # receivers are served in the order they asked


def send(message: str) -> None:
    """Send a message. It appears in the console, or as a line on stdout."""
    messages.send(_checks.text("message", message), _sites.caller())


def receive() -> Coroutine[Any, Any, str]:
    """Wait for the next message. Raises EOFError once the input has ended."""
    return _receive(_sites.site())


async def _receive(site: int) -> str:
    async with _in_turn:
        while True:
            try:
                message = messages.take(_sites.caller(site))
            except Err:
                raise EOFError("the input has ended, so no message will come") from None
            if message is not None:
                return message
            await _loop.result(messages.await_mail())
