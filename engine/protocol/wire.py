"""Frames between a client and the engine: a 32-bit length, then MessagePack."""

import functools
import operator
import struct
import traceback
from asyncio import CancelledError, Task
from typing import IO, Any, get_args

import msgspec
from msgspec import Raw, Struct

from engine.protocol.commands import Command
from engine.protocol.errors import Cancelled, DoesNotFit, EngineError, NoReplay
from engine.protocol.events import Event
from engine.protocol.values import Offer, Sender

_LENGTH = struct.Struct("<I")


class Request(Struct, tag=True):
    id: int
    command: Raw
    sender: Sender | None = None


ERROR_KINDS = {"cancelled": Cancelled, "no replay": NoReplay}


class Reply(Struct, tag=True):
    id: int
    value: Raw = Raw(msgspec.msgpack.encode(None))
    error: str | None = None
    kind: str = ""  # of the error, if it is one of `ERROR_KINDS`
    offers: list[Offer] = []


class EventBatch(Struct, tag=True):
    events: Raw
    resume: int = 0  # from a server: where to go on from after a lost connection


class Received(Struct, tag=True):
    """Tells a server that the client has taken in all the events before this number."""

    position: int


def failed(number: int, error: BaseException) -> Reply:
    if isinstance(error, CancelledError | Cancelled):
        return Reply(number, error="Cancelled.", kind="cancelled")
    if isinstance(error, NoReplay):
        return Reply(number, error=str(error), kind="no replay")
    if not isinstance(error, EngineError):
        return Reply(number, error=f"Internal error.\n{''.join(traceback.format_exception(error))}")
    offers = error.offers if isinstance(error, DoesNotFit) else []
    return Reply(number, error=str(error).encode(errors="backslashreplace").decode(), offers=offers)


def reply_of(number: int, task: Task[Any]) -> Reply:
    try:
        return Reply(number, Raw(encode(task.result())))
    except (Exception, CancelledError) as error:
        return failed(number, error)


def _any_of(base: type) -> Any:
    return functools.reduce(operator.or_, base.__subclasses__())


_AnyEvent: Any = _any_of(Event)

encode = msgspec.msgpack.encode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_from_client = msgspec.msgpack.Decoder(Request | Received).decode
decode_command = msgspec.msgpack.Decoder(_any_of(Command)).decode
decode_frame = msgspec.msgpack.Decoder(Reply | EventBatch).decode
decode_events = msgspec.msgpack.Decoder(list[_AnyEvent]).decode


def decode_result(command: Command[Any], value: Raw) -> Any:
    (result_type,) = get_args(vars(type(command))["__orig_bases__"][0])
    return msgspec.msgpack.decode(value, type=result_type)


def framed(frame: Struct) -> bytes:
    data = encode(frame)
    return _LENGTH.pack(len(data)) + data


def write_frame(stream: IO[bytes], frame: Struct) -> None:
    stream.write(framed(frame))
    stream.flush()


def read_frame(stream: IO[bytes]) -> bytes | None:
    """The next frame, or None once the other side has gone."""
    header = stream.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(header)
    data = stream.read(length)
    return data if len(data) == length else None
