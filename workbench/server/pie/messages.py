"""Decodes the requests of Pie's clients, and encodes the server's messages."""

import functools
import operator
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated, Any

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct

from workbench.server.limits import MALFORMED

CHUNK = 262_144
LARGEST = (1 << 20) - 1024  # A message has this many bytes of text at most. Python clients hang up at 1 MiB.

Count = Annotated[int, Meta(ge=0, lt=2**32)]


class Code(IntEnum):
    MESSAGE = 0
    COMPLETED = 1
    ABORTED = 2
    EXCEPTION = 3
    SERVER_ERROR = 4
    OUT_OF_RESOURCES = 5


class Request(Struct, tag=lambda name: re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(), kw_only=True):
    corr_id: Count | None = None


class Identification(Request):
    username: str


class Signature(Request):
    signature: str


class InternalAuthenticate(Request):
    token: str


class Authenticate(Request):
    token: str


class Ping(Request):
    pass


class Query(Request):
    subject: str
    record: str = ""


class UploadProgram(Request):
    program_hash: str
    chunk_index: Count
    total_chunks: Count
    chunk_data: bytes
    manifest: str | None = None  # The client at Pie's tag 0.2.0 sends this, and launches by the name in it.


class UploadBlob(Request):
    instance_id: str
    blob_hash: str
    chunk_index: Count
    total_chunks: Count
    chunk_data: bytes


class LaunchInstance(Request):
    program_hash: str | None = None
    inferlet: str | None = None
    arguments: list[str] = []
    detached: bool | None = None  # Dialect A leaves this out.


class LaunchInstanceFromRegistry(Request):
    pass


class LaunchServerInstance(Request):
    pass


class AttachRemoteService(Request):
    pass


class AttachInstance(Request):
    instance_id: str


class ListInstances(Request):
    pass


class SignalInstance(Request):
    instance_id: str
    message: str


class TerminateInstance(Request):
    instance_id: str


class Envelope(Struct):
    """The fields that are needed to answer a request, even a malformed one."""

    type: str = ""
    corr_id: Count | None = None
    detached: Any = None


_AnyRequest: Any = functools.reduce(operator.or_, Request.__subclasses__())
decode = msgspec.msgpack.Decoder(_AnyRequest).decode


def envelope(data: bytes) -> Envelope:
    try:
        return msgspec.msgpack.decode(data, type=Envelope)
    except MALFORMED:
        return Envelope()


def message(kind: str, **fields: object) -> bytes:
    return msgspec.msgpack.encode({"type": kind, **fields})


def blob_messages(instance: str, data: bytes) -> Iterator[bytes]:
    """Cuts a blob into messages. The last chunk is empty, because the Python clients stop one short."""
    total, digest = max(-(-len(data) // CHUNK), 1) + 1, blake3(data).hexdigest()
    for index in range(total):
        chunk = data[index * CHUNK : (index + 1) * CHUNK]
        yield message(
            "download_blob",
            corr_id=0,
            instance_id=instance,
            blob_hash=digest,
            chunk_index=index,
            total_chunks=total,
            chunk_data=chunk,
        )
