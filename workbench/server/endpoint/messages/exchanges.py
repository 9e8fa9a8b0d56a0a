"""Answers /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from workbench.client.chat import Answer, Logprob
from workbench.server.endpoint.blocks import Block, BlockExchange, Event
from workbench.server.endpoint.bodies import decode
from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.messages.body import Body
from workbench.server.endpoint.tools import arguments_text, new_id
from workbench.server.endpoint.turns import pack

_FIELDS = {
    "stop": "stop_sequences",
    "json_schema": "output_config.format.schema",
    "thinking_budget": "thinking.budget_tokens",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    "template": "thinking",
}


class Messages(BlockExchange):
    fields = _FIELDS

    def __init__(self, body: bytes) -> None:
        given = decode(body, Body)
        self.id, self.model, self.stream = new_id("msg_"), given.model, given.stream
        self._max_tokens = given.max_tokens
        self._hides_thinking = given.thinking.display == "omitted"
        self._content: list[dict[str, Any]] = []
        self._ask(given.request(), given.seed)

    def opening(self, answers: Sequence[Answer]) -> Iterable[bytes]:
        usage = _usage(answers[0]) | {"output_tokens": 0, "output_tokens_details": None}
        message = self._response(Answer()) | {"usage": usage}
        return self._write([{"type": "message_start", "message": message}])

    def closing(self, answers: Sequence[Answer]) -> Iterable[bytes]:
        delta = {"type": "message_delta", "delta": self._ending(answers[0]), "usage": _usage(answers[0])}
        return self._write([delta, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> Iterable[bytes]:
        return self._write([error.for_anthropic()])

    def _begin(self, block: Block) -> Iterator[Event]:
        empty: dict[str, Any]
        if block.call:
            empty = {"type": "tool_use", "id": new_id("toolu_"), "name": block.call.name, "input": {}}
            empty["caller"] = {"type": "direct"}
        elif block.kind == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            empty = {"type": "text", "text": "", "citations": None}
        self._content.append(dict(empty))
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _grow(self, block: Block, text: str, logprobs: Sequence[Logprob]) -> Iterator[Event]:
        if block.kind == "content":
            yield _delta(block, "text_delta", text=text)
        elif not self._hides_thinking:
            yield _delta(block, "thinking_delta", thinking=text)

    def _finish(self, block: Block, is_cut_off: bool) -> Iterator[Event]:
        written = self._content[block.index]
        if block.call:
            written["input"] = block.call.arguments
            yield _delta(block, "input_json_delta", partial_json=arguments_text(block.call))
        elif block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
            written.update(thinking=shown, signature=pack(hidden))
            yield _delta(block, "signature_delta", signature=written["signature"])
        else:
            written["text"] = block.text
        yield {"type": "content_block_stop", "index": block.index}

    def _response(self, answer: Answer) -> dict[str, Any]:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": self._content, "usage": _usage(answer)} | self._ending(answer)

    def _ending(self, answer: Answer) -> dict[str, Any]:
        reason = None
        match answer.finish_reason:
            case "tool_calls":
                reason = "tool_use"
            case "stop":
                reason = "stop_sequence" if answer.stop_string else "end_turn"
            case "length" if self._max_tokens is not None and answer.completion_tokens >= self._max_tokens:
                reason = "max_tokens"
            case "length":
                reason = "model_context_window_exceeded"
        stop = answer.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop, "stop_details": None, "container": None}


class CountTokens(Messages):
    """The program builds the prompt and generates nothing. So the count is right for a user's own program too."""

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self.stream = False
        self._ask(replace(self.jobs[0].request, settings={"max_tokens": 0}), None)

    def whole(self, answers: Sequence[Answer]) -> object:
        return {"input_tokens": answers[0].prompt_tokens}


def _delta(block: Block, kind: str, **fields: str) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


def _usage(answer: Answer) -> dict[str, Any]:
    """Here, `input_tokens` leaves out the cached ones. Anthropic's schema requires the fields that are null."""
    return {
        "input_tokens": answer.prompt_tokens - answer.cached_tokens,
        "cache_read_input_tokens": answer.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": answer.completion_tokens,
        "output_tokens_details": {"thinking_tokens": answer.reasoning_tokens},
        **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
    }
