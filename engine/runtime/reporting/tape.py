"""Records on a tape all that a guest got from outside, in order.

A guest is otherwise deterministic, so the tape is enough to replay it. The format is private. A tape is only
ever replayed by a sandbox with the same sources, which its header names.
"""

import re
from collections.abc import Callable
from typing import Any, Literal
from zlib import crc32

import msgspec
from msgspec import Struct

from engine.journal import Journal
from engine.protocol.debugging import MAX_TAPE, FrameId, Moment, Place
from engine.protocol.events import Taped
from engine.sandbox.interface import Refusal
from engine.sandbox.native.fiber import Import

VERSION = 1
RETURNED, REFUSED, ENDED = range(3)

_ADDRESS = re.compile(rb" at 0x[0-9a-f]+")  # A `repr` has addresses, which a debugger's objects shift.


class _Entry(Struct, array_like=True, gc=False):
    pass


class Header(_Entry, tag=0):
    version: int
    build: str


class Call(_Entry, tag=1):
    label: str | int  # After its first use, a label is written as its index among the labels.
    digest: int
    clock: int  # This is 0 for a call without a result.
    how: int
    outcome: Any


class Pick(_Entry, tag=2):
    """A token was drawn, or a distribution was read. `draw_id` numbers the guest's draw request."""

    draw_id: int
    token: int | None
    task: int | None
    handle: int = 0  # This is the handle of its context, if the guest has one.
    forced: bool = False


class Submitted(_Entry, tag=3):
    """A pass was submitted."""

    task: int | None


class Scored(_Entry, tag=7):
    """A token that the guest supplied was scored."""

    task: int | None


class Appended(_Entry, tag=8):
    """The next call adds this one token to a context. Knowing that, a what-if can compute ahead."""

    handle: int
    token: int


class Stood(_Entry, tag=9):
    """The run was paused here. No other entry shows how far the guest has come since its last call."""

    place: Place
    tick: int


class Arrived(_Entry, tag=4):
    """A message arrived. `box` is a subscription's number, or names a mailbox."""

    box: int | Literal["texts", "blobs"]
    content: Any  # This is a text or bytes. None closes the mailbox.


class Held(_Entry, tag=10):
    """The debugger holds a message. A what-if that starts here must still deliver these arrivals."""

    arrivals: list[Arrived]


class Passed(_Entry, tag=11):
    """The debugger has released or dropped the message of the `Held` entry with this index."""

    entry: int


class Witness(_Entry, tag=5):
    """The run relied on something that may change or disappear."""

    kind: Literal["model", "export", "checkpoint", "LoRA"]
    name: str
    fingerprint: str


class Edit(_Entry, tag=6):
    """The user ran this code in the guest. Without a `source`, the debugger attached here."""

    moment: Moment
    frame: FrameId | None
    source: str | None


Entry = (
    Header | Call | Pick | Submitted | Scored | Appended | Stood | Arrived | Held | Passed | Witness | Edit
)

_encoder = msgspec.msgpack.Encoder(enc_hook=lambda _: None)
_encode, _encode_into = _encoder.encode, _encoder.encode_into
_decode = msgspec.msgpack.Decoder(list[Entry]).decode


def digest(import_: Import, values: list[Any]) -> int:
    """Returns a checksum of a call's arguments, by which a replay can tell that it has diverged."""
    if import_.plain is None:
        return 0
    data = _encode(import_.plain(values))
    return crc32(_ADDRESS.sub(b"", data) if data.find(b" at 0x") >= 0 else data)  # `in` would be slower.


def is_same(one: Any, other: Any) -> bool:
    """Says whether two outcomes are equal. Either may have been read from a tape."""
    return _encode(one) == _encode(other)


def read(chunks: list[bytes]) -> list[Entry]:
    """Returns a tape's entries, with every label as text. Raises ValueError if the tape is damaged."""
    labels: list[str] = []
    try:
        entries: list[Entry] = [entry for chunk in chunks for entry in _decode(chunk)]
        for entry in entries:
            if type(entry) is Call and isinstance(entry.label, str):
                labels.append(entry.label)
            elif type(entry) is Call and isinstance(entry.label, int):
                entry.label = labels[entry.label]
    except (msgspec.DecodeError, IndexError, RecursionError) as error:
        raise ValueError(str(error)) from None
    return entries


class Tape:
    """The tape is sent to clients as it grows, and they keep it."""

    def __init__(self, journal: Journal, emit: Callable[[Taped], object], clock: Callable[[], int]) -> None:
        self.length = 0
        self.cut = False
        self.kept: list[bytes] | None = None  # If this is a list, the engine keeps the chunks too.
        self._journal = journal
        self._emit = emit
        self._clock = clock.__call__  # type: ignore[operator]  # A bound method is quicker to call.
        self._labels: dict[str, int] = {}
        self._data = bytearray()
        self._sent = 0
        self._room = MAX_TAPE

    def add(self, entry: Entry) -> None:
        self.length += 1
        if self.cut:
            return
        if not (size := len(data := self._data)):
            self._journal.before_flush(self.flush)
        _encode_into(entry, data, -1)
        if len(data) > self._room:
            del data[size:]
            self._send(self.length - 1, cut=True)

    def add_call(self, import_: Import, values: list[Any], outcome: Any) -> None:
        """Records a host call. It must be fast: a component makes a dozen a token, most without a result."""
        if self.cut:
            self.length += 1
            return
        how, name = RETURNED, import_.label
        if (label := self._labels.get(name)) is None:
            self._labels[name] = len(self._labels)
        if outcome is None:
            pass
        elif isinstance(outcome, BaseException):
            how, outcome = (REFUSED, outcome.payload) if type(outcome) is Refusal else (ENDED, str(outcome))
        elif import_.writer is None:
            outcome = None
        elif import_.makes:
            outcome = [] if type(outcome) is list else 0  # The guest cannot tell one resource from another.
        checksum = digest(import_, values) if import_.plain else 0
        clock = self._clock() if import_.writer else 0  # A guest learns the time only from results.
        self.add(Call(name if label is None else label, checksum, clock, how, outcome))

    def flush(self) -> None:
        if self._data:
            self._send(self.length, cut=False)

    def _send(self, end: int, cut: bool) -> None:
        first, self._sent, self.cut = self._sent, end, cut
        chunk = b"\xdd" + (end - first).to_bytes(4) + self._data  # This is MessagePack's header of an array.
        self._room -= len(self._data)
        self._data = bytearray()
        if self.kept is not None:
            self.kept.append(chunk)
        self._emit(Taped(first, end - first, chunk, cut))
