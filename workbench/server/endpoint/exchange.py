"""Defines what a route must do: translate a request to the chat contract, and write the answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from workbench.client.chat import Answer, Part, Request
from workbench.server.endpoint.errors import ApiError


class Job(NamedTuple):
    """One answer that a request asks for. Each job is one run."""

    request: Request
    seed: int | None = None  # This is the client's.
    choice: int = 0  # Each choice for one prompt gets a seed of its own from that.


class Exchange(ABC):
    """One request and its response. A subclass is made from the body's bytes, and raises ApiError for a wrong one.

    The methods that stream return server-sent events. They are called in the order in which they stand here.
    """

    id: str  # The response has this id.
    model: (
        str  # This is the name that the client asked for, or "". The core replaces it with the listed name.
    )
    recommended: Mapping[str, float] = {}  # The core sets the samplers that this model begins from.
    stream: bool
    jobs: Sequence[Job]
    fields: Mapping[str, str] = {}  # Where this API has another name than the contract, a refusal uses that.

    @abstractmethod
    def __init__(self, body: bytes) -> None: ...

    @abstractmethod
    def opening(self, answers: Sequence[Answer]) -> Iterable[bytes]:
        """There is an answer for each job, and it fills as its run goes on."""

    @abstractmethod
    def part(self, index: int, part: Part) -> Iterable[bytes]: ...

    @abstractmethod
    def end(self, index: int, answer: Answer) -> Iterable[bytes]: ...

    @abstractmethod
    def closing(self, answers: Sequence[Answer]) -> Iterable[bytes]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[bytes]:
        """Ends a stream that has begun, in place of the events that remain."""

    @abstractmethod
    def whole(self, answers: Sequence[Answer]) -> object:
        """Returns the response to a request that does not stream."""


def server_event(data: object, name: str = "") -> bytes:
    return b"%sdata: %s\n\n" % (b"event: %s\n" % name.encode() if name else b"", msgspec.json.encode(data))
