"""Holds what OpenAI's two kinds of completion share: several choices, their chunks, and their usage."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from workbench.client.chat import Answer, Logprob, Request
from workbench.server.endpoint.bodies import parse, wrong
from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.exchange import Exchange, Job, server_event
from workbench.server.endpoint.settings import Sampling, answer_format
from workbench.server.endpoint.tools import new_id

MOST_CHOICES = 128
MOST_JOBS = 2048
_GUIDES = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}

Limit = Annotated[int, Meta(ge=-1)]  # llama-server's clients send -1 for no limit.
Rivals = Annotated[int, Meta(ge=0, le=32)]


class _StreamOptions(Struct):
    include_usage: bool = False


class _Schema(Struct):
    schema: dict[str, Any] | None = None


class _Format(_Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class _Structured(Struct):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: Any = None


class Choosing(Sampling, kw_only=True):
    """The fields of both bodies. `grammar` and `json_schema` are llama-server's, and those after them vLLM's."""

    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Limit = -1
    stop: str | list[str] | None = None
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None
    grammar: str = ""
    json_schema: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structured_outputs: _Structured | None = None

    def generation(self, max_tokens: int) -> dict[str, Any]:
        settings = self.settings(None if max_tokens < 0 else min(max_tokens, 2**31 - 1), self.stop)
        return settings | {setting: value for _, setting, value in self.constraint()}

    def constraint(self) -> list[tuple[str, str, Any]]:
        """Returns the one constraint, if there is any: its field, its setting and its value."""
        outputs, form = self.structured_outputs or _Structured(), self.response_format or _Format()
        if outputs.structural_tag is not None:
            raise wrong(
                "structured_outputs.structural_tag", "is not supported. Use `grammar`, or strict tools"
            )
        formats = answer_format(
            form.type, (form.json_schema or form).schema, "response_format.json_schema.schema"
        )
        if outputs.json_object:
            outputs = replace(outputs, json=outputs.json or {"type": "object", "additionalProperties": True})
        asked: list[tuple[str, str, Any]] = [
            ("grammar", "grammar", self.grammar or None),
            (
                "response_format" if formats else "json_schema",
                "json_schema",
                formats.get("json_schema", self.json_schema),
            ),
        ]
        for name, setting in _GUIDES.items():
            asked.append((f"guided_{name}", setting, getattr(self, f"guided_{name}")))
            asked.append((f"structured_outputs.{name}", setting, getattr(outputs, name)))
        asked = [
            (
                field,
                setting,
                parse(value, field) if setting == "json_schema" and isinstance(value, str) else value,
            )
            for field, setting, value in asked
            if value is not None
        ]
        if others := [each for each in asked if each[1:] != asked[0][1:]]:
            raise wrong(
                others[0][0], f"cannot stand beside `{asked[0][0]}`. An answer can have one constraint"
            )
        return asked[:1]


class Choices(Exchange):
    """Each request gets `n` choices in a row."""

    _ID_PREFIX: str
    _OBJECT: str
    _CHUNK: str

    def _ask(self, body: Choosing, requests: Sequence[Request]) -> None:
        self.id, self.model, self.stream = new_id(self._ID_PREFIX), body.model, body.stream
        self.jobs = [Job(request, body.seed, choice) for request in requests for choice in range(body.n)]
        self.fields = {setting: field for field, setting, _ in body.constraint()}
        self._n, self._created = body.n, int(time.time())
        self._reports_usage = bool(body.stream_options and body.stream_options.include_usage)

    @abstractmethod
    def _choice(self, index: int, answer: Answer) -> dict[str, Any]: ...

    def closing(self, answers: Sequence[Answer]) -> Iterable[bytes]:
        if self._reports_usage:
            yield server_event(self._body(self._CHUNK, []) | {"usage": self._usage(answers)})
        yield b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterable[bytes]:
        return [server_event(error.for_openai())]

    def whole(self, answers: Sequence[Answer]) -> object:
        choices = [self._choice(index, answer) for index, answer in enumerate(answers)]
        return self._body(self._OBJECT, choices) | {"usage": self._usage(answers)}

    def _chunk(self, choice: dict[str, Any]) -> bytes:
        return server_event(self._body(self._CHUNK, [choice]))

    def _body(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """A prompt counts once, however many choices it has. What one choice computes for another is not cached."""
        prompts = [answers[start : start + self._n] for start in range(0, len(answers), self._n)]
        read = sum(choices[0].prompt_tokens for choices in prompts)
        cached = sum(min(each.cached_tokens for each in choices) for choices in prompts)
        written = sum(each.completion_tokens for each in answers)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in answers)},
        }


def spelled(piece: bytes) -> str:
    """A token that is not whole characters is written as OpenAI does, so that no two tokens look the same."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def scored_tokens(tokens: Sequence[Logprob]) -> list[dict[str, Any]]:
    """Returns log-probabilities as chat completions and Responses have them."""
    return [_token(each) | {"top_logprobs": list(map(_token, each.top))} for each in tokens]


def _token(token: Logprob) -> dict[str, Any]:
    return {"token": spelled(token.piece), "logprob": token.logprob, "bytes": list(token.piece)}
