"""The WASI that guests get: output, clocks and randomness. No files, no network, no environment."""

import struct
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from engine.sandbox.interface import Interface, Refusal, Trap
from engine.sandbox.replay import Replay, Trait
from engine.sandbox.waiter import Waiter

Stream = Literal["stdout", "stderr"]

_WRITE_BYTES = 1 << 16
_MAX_RANDOM_BYTES = 1 << 20


class Guest(Protocol):
    waiter: Waiter

    def random_bytes(self, count: int) -> bytes: ...
    def write(self, stream: Stream, data: bytes) -> None: ...
    @property
    def clock(self) -> Callable[[], int]:
        """Nanoseconds on the guest's monotonic clock."""


class Exit(Exception):
    """The guest asked to end."""


class Source(Protocol):
    """What a pollable watches. Whoever makes it ready notifies the guest's waiter."""

    @property
    def ready(self) -> bool: ...
    @property
    def hopeless(self) -> str | None:
        """Returns what the source waits for, if that can never come."""


class Watched:
    """A source that wants to know when a guest waits for it."""

    def note_awaited(self) -> None:
        raise NotImplementedError


class Pollable(NamedTuple):
    source: Source | None = None
    ready_at: int = 0  # on the guest's clock, if there is no source

    def is_ready(self, now: int) -> bool:
        return self.ready_at <= now if self.source is None else self.source.ready


INTERFACES: list[Interface] = []


def _interface(name: str) -> Interface:
    INTERFACES.append(interface := Interface(f"wasi:{name}"))
    return interface


def _denied(*_: Any) -> NoReturn:
    raise Refusal("access-denied")


_poll = _interface("io/poll")
_streams = _interface("io/streams")
_exit = _interface("cli/exit")
_random = _interface("random/random")
_monotonic = _interface("clocks/monotonic-clock")
_monotonic.add(Replay.SKIP, Trait.HARMLESS, now=lambda guest: guest.clock(), resolution=lambda _: 1)
_interface("clocks/wall-clock").add(
    Replay.SKIP, Trait.HARMLESS, now=lambda _: divmod(time.time_ns(), 10**9), resolution=lambda _: (0, 1)
)
_monotonic.add(
    Replay.REPEAT,
    Trait.SLEEPS,
    subscribe_instant=lambda _, instant: Pollable(None, instant),
    subscribe_duration=lambda guest, duration: Pollable(None, guest.clock() + duration),
)
# These are constants. libc asks for them on first use, which can come at another time in a replay.
_interface("cli/environment").add(
    Replay.UNTAPED, get_environment=lambda _: [], get_arguments=lambda _: [], initial_cwd=lambda _: None
)
for _name in ("stdin", "stdout", "stderr"):
    _interface(f"cli/{_name}").add(Replay.UNTAPED, **{f"get-{_name}": lambda _, name=_name: name})
    _interface(f"cli/terminal-{_name}").add(Replay.UNTAPED, **{f"get-terminal-{_name}": lambda _: None})
_interface("filesystem/preopens").add(Replay.UNTAPED, get_directories=lambda _: [])
_interface("filesystem/types").add(Replay.UNTAPED, filesystem_error_code=lambda *_: None)
_interface("sockets/instance-network").add(Replay.REPEAT, instance_network=lambda _: "network")
_interface("sockets/ip-name-lookup").add(Replay.REPEAT, resolve_addresses=_denied)
_interface("sockets/tcp-create-socket").add(Replay.REPEAT, create_tcp_socket=_denied)
_interface("sockets/udp-create-socket").add(Replay.REPEAT, create_udp_socket=_denied)


def _for_ever(reason: str | None) -> Trap:
    return Trap(f"the inferlet would wait for ever for {reason}")


@_poll.function(Replay.POLL, Trait.SLEEPS)
def poll(guest: Guest, pollables: list[Pollable]) -> Any:
    if not pollables:
        raise Trap("poll was called with nothing to wait for")
    for source, _ in pollables:
        if isinstance(source, Watched) and not source.ready:
            source.note_awaited()
    if len(pollables) == 1 and (only := pollables[0].source) and not only.hopeless:  # as for most tokens
        return [0] if only.ready else guest.waiter.sleep(partial(_check_one, only))
    return _poll_all(guest, pollables)


def _check_one(source: Source, _expired: bool) -> list[int] | Trap | None:
    if source.ready:
        return [0]
    return _for_ever(source.hopeless) if source.hopeless else None


def _poll_all(guest: Guest, pollables: list[Pollable]) -> Any:
    deadline = min((pollable.ready_at for pollable in pollables if pollable.source is None), default=None)

    def check(expired: bool) -> list[int] | Trap | None:
        now = max(guest.clock(), deadline if expired and deadline else 0)
        if ready := [index for index, pollable in enumerate(pollables) if pollable.is_ready(now)]:
            return ready
        reasons = [pollable.source.hopeless if pollable.source else None for pollable in pollables]
        return _for_ever(reasons[-1]) if all(reasons) else None

    return guest.waiter.until(check, None if deadline is None else (deadline - guest.clock()) / 1e9 + 1e-6)


@_poll.method("pollable.block", Replay.POLL, Trait.SLEEPS)
def _block(guest: Guest, pollable: Pollable) -> Any:
    return poll(guest, [pollable])


@_poll.method("pollable.ready", Replay.POLL, Trait.SLEEPS)
def _ready(guest: Guest, pollable: Pollable) -> bool:
    return pollable.is_ready(guest.clock())


@_streams.method("output-stream.write output-stream.blocking-write-and-flush", Replay.LOCAL, Trait.PRINTS)
def _write(guest: Guest, stream: Stream, data: bytes) -> None:
    guest.write(stream, data)


@_streams.method("output-stream.write-zeroes", Replay.LOCAL, Trait.PRINTS)
@_streams.method("output-stream.blocking-write-zeroes-and-flush", Replay.LOCAL, Trait.PRINTS)
def _write_zeroes(guest: Guest, stream: Stream, count: int) -> None:
    if count > _WRITE_BYTES:
        raise Trap(f"the inferlet wrote {count:,} zeroes where {_WRITE_BYTES:,} were permitted")
    guest.write(stream, bytes(count))


@_streams.method("output-stream.check-write", Replay.REPEAT, Trait.HARMLESS)
def _check_write(*_: Any) -> int:
    return _WRITE_BYTES


@_streams.method("output-stream.flush output-stream.blocking-flush", Replay.REPEAT, Trait.HARMLESS)
def _flush(*_: Any) -> None:
    """Nothing to do: a write is complete when it returns."""


@_streams.method("output-stream.subscribe input-stream.subscribe", Replay.REPEAT, Trait.HARMLESS)
def _subscribe(*_: Any) -> Pollable:
    return Pollable()


@_streams.method("input-stream.read input-stream.blocking-read", Replay.REPEAT)
@_streams.method("input-stream.skip input-stream.blocking-skip", Replay.REPEAT)
def _read(*_: Any) -> NoReturn:
    raise Refusal(("closed", None))


@_exit.function(Replay.UNTAPED)
def exit(_: Guest, success: bool) -> NoReturn:
    raise Exit if success else Trap("the inferlet exited with an error status")


@_exit.function(Replay.UNTAPED)
def exit_with_code(_: Guest, code: int) -> NoReturn:
    raise Trap(f"the inferlet exited with status {code}") if code else Exit


@_random.function(Replay.INEXACT, Trait.HARMLESS)
def get_random_u64(guest: Guest) -> int:
    return int.from_bytes(guest.random_bytes(8))


@_random.function(Replay.INEXACT, Trait.HARMLESS)
def get_random_bytes(guest: Guest, count: int) -> bytes:
    if count > _MAX_RANDOM_BYTES:
        raise Trap(
            f"the inferlet asked for {count:,} random bytes; the limit is {_MAX_RANDOM_BYTES:,} a call"
        )
    return guest.random_bytes(count)


_interface("random/insecure").add(
    Replay.INEXACT, get_insecure_random_bytes=get_random_bytes, get_insecure_random_u64=get_random_u64
)
_interface("random/insecure-seed").add(
    Replay.INEXACT, insecure_seed=lambda guest: struct.unpack("<2Q", guest.random_bytes(16))
)
