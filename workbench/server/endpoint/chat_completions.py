"""Answers OpenAI's /v1/chat/completions."""

from collections.abc import Iterable, Sequence
from typing import Any

from workbench.client.chat import Answer, Logprob, Part, ToolCall
from workbench.server.endpoint.bodies import decode
from workbench.server.endpoint.chat_request import Body, translate
from workbench.server.endpoint.choices import Choices, scored_tokens
from workbench.server.endpoint.tools import arguments_text, new_id


class ChatCompletion(Choices):
    _ID_PREFIX, _OBJECT, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: bytes) -> None:
        given = decode(body, Body)
        self._ask(given, [translate(given)])
        self.fields = {**self.fields, "template": "chat_template_kwargs", "max_tokens": given.limit_field}
        self._has_logprobs = given.logprobs
        self._calls = [0] * given.n

    def opening(self, answers: Sequence[Answer]) -> Iterable[bytes]:
        return [self._delta(index, {"role": "assistant", "content": ""}) for index in range(len(answers))]

    def part(self, index: int, part: Part) -> Iterable[bytes]:
        delta: dict[str, Any] = _reasoning(part.reasoning)
        if part.content:
            delta["content"] = part.content
        if part.tool_call:
            delta["tool_calls"] = [{"index": self._calls[index], **_call(part.tool_call)}]
            self._calls[index] += 1
        return [self._delta(index, delta, part.logprobs)] if delta or part.logprobs else []

    def end(self, index: int, answer: Answer) -> Iterable[bytes]:
        return [self._delta(index, {}, reason=answer.finish_reason)]

    def _delta(
        self, index: int, delta: dict[str, Any], tokens: Sequence[Logprob] = (), reason: str | None = None
    ) -> bytes:
        logprobs = _logprobs(tokens) if tokens else None
        return self._chunk({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason})

    def _choice(self, index: int, answer: Answer) -> dict[str, Any]:
        message = {
            "role": "assistant",
            "content": answer.content,
            "refusal": None,
            "annotations": [],
            **_reasoning(answer.reasoning),
        }
        if calls := answer.tool_calls:
            message |= {"content": answer.content or None, "tool_calls": list(map(_call, calls))}
        logprobs = _logprobs(answer.logprobs) if self._has_logprobs else None
        return {
            "index": index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": answer.finish_reason,
        }


def _reasoning(text: str) -> dict[str, Any]:
    """llama-server's clients read the first name, and vLLM's the second."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments_text(call)}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _logprobs(tokens: Sequence[Logprob]) -> dict[str, Any]:
    return {"content": scored_tokens(tokens), "refusal": None}
