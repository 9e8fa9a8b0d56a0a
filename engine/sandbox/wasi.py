"""The WASI that guests get: output, clocks and randomness. No files, no network, no environment."""

import asyncio
import os
import time
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol

from engine.sandbox.interface import Interface, Refusal, Trap

Stream = Literal["stdout", "stderr"]

_WRITE_BYTES = 1 << 16
_MAX_RANDOM_BYTES = 1 << 20


class Guest(Protocol):
    def write(self, stream: Stream, data: bytes) -> None: ...
    def clock(self) -> int:
        """Nanoseconds on the guest's monotonic clock."""


class Exit(Exception):
    """The guest asked to end."""


@dataclass(frozen=True)
class _Pollable:
    ready_at: int = 0


INTERFACES: list[Interface] = []


def _interface(name: str, **functions: Any) -> Interface:
    interface = Interface(f"wasi:{name}")
    interface.functions.update({key.replace("_", "-"): function for key, function in functions.items()})
    INTERFACES.append(interface)
    return interface


def _denied(*_: Any) -> NoReturn:
    raise Refusal("access-denied")


_poll = _interface("io/poll")
_streams = _interface("io/streams")
_exit = _interface("cli/exit")
_random = _interface("random/random")
_interface("cli/environment", get_environment=lambda _: [], get_arguments=lambda _: [])
_interface("cli/stdin", get_stdin=lambda _: "stdin")
_interface("cli/stdout", get_stdout=lambda _: "stdout")
_interface("cli/stderr", get_stderr=lambda _: "stderr")
_interface("cli/terminal-stdin", get_terminal_stdin=lambda _: None)
_interface("cli/terminal-stdout", get_terminal_stdout=lambda _: None)
_interface("cli/terminal-stderr", get_terminal_stderr=lambda _: None)
_interface("clocks/wall-clock", now=lambda _: divmod(time.time_ns(), 10**9), resolution=lambda _: (0, 1))
_interface(
    "clocks/monotonic-clock",
    now=lambda guest: guest.clock(),
    resolution=lambda _: 1,
    subscribe_instant=lambda _, instant: _Pollable(instant),
    subscribe_duration=lambda guest, duration: _Pollable(guest.clock() + duration),
)
_interface("filesystem/preopens", get_directories=lambda _: [])
_interface("sockets/instance-network", instance_network=lambda _: "network")
_interface("sockets/ip-name-lookup", resolve_addresses=_denied)
_interface("sockets/tcp-create-socket", create_tcp_socket=_denied)
_interface("sockets/udp-create-socket", create_udp_socket=_denied)


@_poll.function
async def poll(guest: Guest, pollables: list[_Pollable]) -> list[int]:
    if not pollables:
        raise Trap("poll was called with nothing to wait for")
    while (left := min(pollable.ready_at for pollable in pollables) - (now := guest.clock())) > 0:
        await asyncio.sleep(left / 1e9)
    return [index for index, pollable in enumerate(pollables) if pollable.ready_at <= now]


@_poll.method("pollable", "block")
def _block(guest: Guest, pollable: _Pollable) -> Any:
    return poll(guest, [pollable]) if pollable.ready_at else None


@_streams.method("output-stream", "write", "blocking-write-and-flush")
def _write(guest: Guest, stream: Stream, data: bytes) -> None:
    guest.write(stream, data)


@_streams.method("output-stream", "check-write")
def _check_write(*_: Any) -> int:
    return _WRITE_BYTES


@_streams.method("output-stream", "flush", "blocking-flush")
def _flush(*_: Any) -> None:
    """Nothing to do: a write is complete when it returns."""


@_streams.method("output-stream", "subscribe")
@_streams.method("input-stream", "subscribe")
def _subscribe(*_: Any) -> _Pollable:
    return _Pollable()


@_streams.method("input-stream", "read", "blocking-read")
def _read(*_: Any) -> NoReturn:
    raise Refusal(("closed", None))


@_exit.function
def exit(_: Guest, success: bool) -> NoReturn:
    raise Exit if success else Trap("the inferlet exited with an error status")


@_random.function
def get_random_bytes(_: Guest, count: int) -> bytes:
    if count > _MAX_RANDOM_BYTES:
        raise Trap(
            f"the inferlet asked for {count:,} random bytes; the limit is {_MAX_RANDOM_BYTES:,} a call"
        )
    return os.urandom(count)
