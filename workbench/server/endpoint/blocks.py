"""Cuts an answer into blocks of reasoning, text and calls, which is how Messages and Responses present it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from workbench.client.chat import Answer, Logprob, Part, Request, ToolCall
from workbench.server.endpoint.exchange import Exchange, Job, server_event

Event = dict[str, Any]
Kind = Literal["reasoning", "content", "tool_call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockExchange(Exchange):
    """An exchange with one answer. It streams one block at a time, and names each event by its type.

    A response that does not stream is built by the same steps, so the two cannot differ.
    """

    def _ask(self, request: Request, seed: int | None) -> None:
        """These APIs return only what follows an answer that the request has begun."""
        self.jobs = [Job(replace(request, only_new=request.messages[-1].open), seed)]
        self._block: Block | None = None
        self._count = 0

    @abstractmethod
    def _begin(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> Iterable[Event]:
        """A call's block does not grow, since a call is reported when it is whole."""

    @abstractmethod
    def _finish(self, block: Block, is_cut_off: bool) -> Iterable[Event]:
        """Adds the block to the response."""

    @abstractmethod
    def _response(self, answer: Answer) -> dict[str, Any]: ...

    def _write(self, events: Iterable[Event]) -> list[bytes]:
        return [server_event(event, event["type"]) for event in events]

    def part(self, index: int, part: Part) -> Iterable[bytes]:
        return self._write(self._take(part))

    def end(self, index: int, answer: Answer) -> Iterable[bytes]:
        return self._write(self._close(answer.finish_reason == "length"))

    def whole(self, answers: Sequence[Answer]) -> object:
        for part in answers[0].parts:
            list(self._take(part))
        list(self._close(answers[0].finish_reason == "length"))
        return self._response(answers[0])

    def _take(self, part: Part) -> Iterator[Event]:
        if part.reasoning:
            yield from self._extend("reasoning", part.reasoning, ())
        if part.content:
            yield from self._extend("content", part.content, part.logprobs)
        elif self._block and self._block.kind == "content":  # A program may report them after the text.
            self._block.logprobs += part.logprobs
        if part.tool_call:
            yield from self._open("tool_call", part.tool_call)
            yield from self._close()

    def _extend(self, kind: Kind, text: str, logprobs: Sequence[Logprob]) -> Iterator[Event]:
        if not self._block or self._block.kind != kind:
            yield from self._open(kind)
        assert self._block
        self._block.pieces.append(text)
        self._block.logprobs += logprobs
        yield from self._grow(self._block, text, logprobs)

    def _open(self, kind: Kind, call: ToolCall | None = None) -> Iterator[Event]:
        yield from self._close()
        self._block = Block(kind, self._count, call)
        self._count += 1
        yield from self._begin(self._block)

    def _close(self, is_cut_off: bool = False) -> Iterator[Event]:
        block, self._block = self._block, None
        if block:
            yield from self._finish(block, is_cut_off)
