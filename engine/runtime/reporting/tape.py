"""All that a guest got from outside, in order. A guest is deterministic otherwise, so this is enough to replay it.

The format is private. A tape is only ever replayed by the build that wrote it, which its header names.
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

_ADDRESS = re.compile(rb" at 0x[0-9a-f]+")  # in a `repr`. The debugger's own objects move the program's


class _Entry(Struct, array_like=True, gc=False):
    pass


class Header(_Entry, tag=0):
    version: int
    build: str


class Call(_Entry, tag=1):
    label: str | int  # after its first use, the number of labels before that
    digest: int
    clock: int  # 0 for a call without a result
    how: int
    outcome: Any


class Pick(_Entry, tag=2):
    """A token was drawn, or a distribution read. A lane is one request of the guest's."""

    draw_id: int
    token: int | None
    task: int | None
    handle: int = 0  # of its context, if the guest has one
    forced: bool = False


class Submitted(_Entry, tag=3):
    """A pass."""

    task: int | None


class Scored(_Entry, tag=7):
    """A token that the guest gave."""

    task: int | None


class Appended(_Entry, tag=8):
    """The one token that the next call adds to a context. With it, a branch can compute ahead."""

    handle: int
    token: int


class Stood(_Entry, tag=9):
    """The run was paused. Nothing else shows how far it has come since its last call."""

    place: Place
    tick: int


class Arrived(_Entry, tag=4):
    """A message. `box` is a subscription's number, or a mailbox. No content closes it."""

    box: int | Literal["texts", "blobs"]
    content: Any  # a text, or bytes


class Held(_Entry, tag=10):
    """The debugger holds a message that would come to these arrivals. A branch from here must still get them."""

    arrivals: list[Arrived]


class Passed(_Entry, tag=11):
    """It has let go of the message of that entry."""

    entry: int


class Witness(_Entry, tag=5):
    """Something that the run relied on, and that may change or go."""

    kind: Literal["model", "export", "checkpoint", "LoRA"]
    name: str
    fingerprint: str


class Edit(_Entry, tag=6):
    """Code that the user ran in the guest. Without any, the debugger attached here."""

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
    """Of a call's arguments, by which a replay can tell that it has strayed."""
    if import_.plain is None:
        return 0
    data = _encode(import_.plain(values))
    return crc32(_ADDRESS.sub(b"", data) if data.find(b" at 0x") >= 0 else data)  # `in` is slower


def is_same(one: Any, other: Any) -> bool:
    """Of outcomes, whether or not they have been on a tape."""
    return _encode(one) == _encode(other)


def read(chunks: list[bytes]) -> list[Entry]:
    """With every label spelled out. Raises ValueError."""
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
    """It is sent to viewers as it grows, and they keep it."""

    def __init__(self, journal: Journal, emit: Callable[[Taped], object], clock: Callable[[], int]) -> None:
        self.length = 0
        self.cut = False
        self.kept: list[bytes] | None = None  # its chunks, if someone here wants them too
        self._journal = journal
        self._emit = emit
        self._clock = clock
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
        """A component makes a dozen calls a token, most of which return nothing."""
        how, name = RETURNED, import_.label
        if (label := self._labels.get(name)) is None:
            self._labels[name] = len(self._labels)
        if outcome is None or self.cut:
            pass
        elif isinstance(outcome, BaseException):
            how, outcome = (REFUSED, outcome.payload) if type(outcome) is Refusal else (ENDED, str(outcome))
        elif import_.writer is None:
            outcome = None
        elif import_.makes:
            outcome = [] if type(outcome) is list else 0  # the guest cannot tell one resource from another
        checksum = digest(import_, values) if import_.plain and not self.cut else 0
        clock = self._clock() if import_.writer else 0  # a guest learns the time only from results
        self.add(Call(name if label is None else label, checksum, clock, how, outcome))

    def flush(self) -> None:
        if self._data:
            self._send(self.length, cut=False)

    def _send(self, end: int, cut: bool) -> None:
        first, self._sent, self.cut = self._sent, end, cut
        chunk = b"\xdd" + (end - first).to_bytes(4) + self._data  # MessagePack's header of an array
        self._room -= len(self._data)
        self._data = bytearray()
        if self.kept is not None:
            self.kept.append(chunk)
        self._emit(Taped(first, end - first, chunk, cut))
