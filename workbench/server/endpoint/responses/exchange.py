"""Answers /v1/responses."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count
from typing import Any

from workbench.client.chat import Answer, Logprob
from workbench.server.endpoint.blocks import Block, BlockExchange, Event
from workbench.server.endpoint.bodies import decode
from workbench.server.endpoint.choices import scored_tokens
from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.responses.body import Body
from workbench.server.endpoint.responses.toolbox import Toolbox
from workbench.server.endpoint.tools import new_id
from workbench.server.endpoint.turns import pack

_FIELDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format.schema",
    "logprobs": "top_logprobs",
    "template": "reasoning",
}
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_FIXED = {
    "object": "response",
    "store": False,
    "background": False,
    "truncation": "disabled",
    "service_tier": "default",
    **dict.fromkeys(("previous_response_id", "max_tool_calls")),
    **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
}
# For each kind of text: the stem of its events' names, that of its part's, and the name of that part's index.
_STEMS = {
    "output_text": ("output_text", "content_part", "content_index"),
    "reasoning_text": ("reasoning_text", "content_part", "content_index"),
    "summary_text": ("reasoning_summary_text", "reasoning_summary_part", "summary_index"),
}
# For each kind of call: the start of its id, the stem of its events' names, and the field that they fill.
_CALLS = {
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class Responses(BlockExchange):
    """A client that asks for a summary shows only that. So it gets the whole reasoning as the summary too."""

    fields = _FIELDS

    def __init__(self, body: bytes) -> None:
        self._given = given = decode(body, Body)
        self.id, self.model, self.stream = new_id("resp_"), given.model, given.stream
        self._toolbox = Toolbox(given.tools)
        self._ask(given.request(self._toolbox), given.seed)
        self._created, self._numbers = int(time.time()), count()
        self._output: list[dict[str, Any]] = []  # These items are done.
        self._item: dict[str, Any] = {}

    def opening(self, answers: Sequence[Answer]) -> Iterable[bytes]:
        response = self._snapshot("in_progress")
        return self._write(_event(name, response=response) for name in ("created", "in_progress"))

    def closing(self, answers: Sequence[Answer]) -> Iterable[bytes]:
        response = self._response(answers[0])
        return self._write([_event(response["status"], response=response)])

    def failure(self, error: ApiError) -> Iterable[bytes]:
        """The `openai` package raises at the first event's `error`, and Codex reads only the second event."""
        nested = error.for_openai()
        code = error.code if error.code == "context_length_exceeded" else _failure_code(error.status)
        response = self._snapshot("failed") | {"error": {"code": code, "message": error.message}}
        return self._write(
            [nested | nested["error"] | {"type": "error"}, _event("failed", response=response)]
        )

    def _write(self, events: Iterable[Event]) -> list[bytes]:
        return super()._write(event | {"sequence_number": next(self._numbers)} for event in events)

    def _begin(self, block: Block) -> Iterator[Event]:
        empty: dict[str, Any]
        if block.call:
            call = self._toolbox.item(block.call)
            prefix, _, field = _CALLS[call["type"]]
            self._item, empty = {"id": new_id(prefix), "call_id": new_id("call_"), **call}, {field: ""}
        elif block.kind == "reasoning":
            self._item, empty = {"id": new_id("rs_"), "type": "reasoning", "summary": []}, {"content": []}
        else:
            self._item, empty = (
                {"id": new_id("msg_"), "type": "message", "role": "assistant"},
                {"content": []},
            )
        item = self._item | empty | {"status": "in_progress"}
        yield _event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._part_event(block, "added")

    def _grow(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> Iterator[Event]:
        own = _spelling(text, logprobs) if len(block.pieces) == 1 else logprobs
        yield self._text_event(block, "delta", own, delta=text)

    def _finish(self, block: Block, is_cut_off: bool) -> Iterator[Event]:
        item = self._item | {"status": "incomplete" if is_cut_off else "completed"}
        if block.call:
            _, stem, field = _CALLS[item["type"]]
            place = {"item_id": item["id"], "output_index": block.index}
            yield _event(f"{stem}.delta", **place, delta=item[field])
            yield _event(f"{stem}.done", **place, name=item["name"], **{field: item[field]})
        else:
            block.logprobs = _spelling(block.text, block.logprobs)
            yield self._text_event(block, "done", block.logprobs, text=block.text)
            yield self._part_event(block, "done")
            item["content"] = [_part(block, "output_text" if block.kind == "content" else "reasoning_text")]
        if block.kind == "reasoning" and self._given.reasoning.summary:
            item["summary"] = [_part(block, "summary_text")]
        if block.kind == "reasoning" and "reasoning.encrypted_content" in self._given.include:
            item["encrypted_content"] = pack(block.text)
        self._output.append(item)
        yield _event("output_item.done", output_index=block.index, item=item)

    def _text_kind(self, block: Block) -> str:
        if block.kind == "content":
            return "output_text"
        return "summary_text" if self._given.reasoning.summary else "reasoning_text"

    def _part_event(self, block: Block, step: str) -> Event:
        _, stem, index = _STEMS[kind := self._text_kind(block)]
        place = {"item_id": self._item["id"], "output_index": block.index, index: 0}
        return _event(f"{stem}.{step}", **place, part=_part(block, kind))

    def _text_event(self, block: Block, step: str, logprobs: Sequence[Logprob], **text: str) -> Event:
        stem, _, index = _STEMS[self._text_kind(block)]
        place = {"item_id": self._item["id"], "output_index": block.index, index: 0}
        event = _event(f"{stem}.{step}", **place, **text)
        return event | {"logprobs": scored_tokens(logprobs)} if block.kind == "content" else event

    def _snapshot(self, status: str) -> dict[str, Any]:
        used = {**self.recommended, **self.jobs[0].request.settings}
        samplers = {name: _NEUTRAL[name] if used.get(name) is None else used[name] for name in _NEUTRAL}
        head = {"id": self.id, "created_at": self._created, "model": self.model, "status": status}
        return (
            head
            | _FIXED
            | self._given.repeated()
            | samplers
            | {"tools": self._toolbox.listed, "output": self._output}
        )

    def _response(self, answer: Answer) -> dict[str, Any]:
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        if answer.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._snapshot("incomplete") | {"incomplete_details": details, "usage": usage}
        return self._snapshot("completed") | {"completed_at": int(time.time()), "usage": usage}


def _event(name: str, /, **fields: Any) -> Event:
    return {"type": f"response.{name}", **fields}


def _part(block: Block, kind: str) -> dict[str, Any]:
    part: dict[str, Any] = {"type": kind, "text": block.text}
    return (
        part | {"annotations": [], "logprobs": scored_tokens(block.logprobs)}
        if kind == "output_text"
        else part
    )


def _spelling(text: str, tokens: Sequence[Logprob]) -> list[Logprob]:
    """Returns the tokens of the text, without those of the markers around it."""
    wanted = text.encode()
    start = b"".join(each.piece for each in tokens).rfind(wanted)
    if start < 0:
        return list(tokens)
    ends = accumulate(len(each.piece) for each in tokens)
    return [
        each
        for each, end in zip(tokens, ends, strict=True)
        if start < end < start + len(wanted) + len(each.piece)
    ]


def _failure_code(status: int) -> str:
    return "rate_limit_exceeded" if status == 429 else "invalid_prompt" if status < 500 else "server_error"
