"""Describes why a request fails, and writes that in the form of each API."""

from typing import Any

from engine.protocol.values import Site

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """`field` names the part of the client's request that is wrong. `code` is OpenAI's, if it has one."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.field = field
        self.code = code
        self.culprit = (
            ""  # This names the program that has failed, and the place. It has no text of the request.
        )

    def headers(self) -> dict[str, str]:
        """The clients of both APIs retry any status from 500 on, unless they are told not to."""
        if self.status in (429, 503):
            return {"Retry-After": "1"}
        return {"x-should-retry": "false"} if self.status >= 500 else {}

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": self.message}}


def engine_lost(report: str) -> ApiError:
    return ApiError(503, report.partition("\n")[0], code="engine_unavailable")


def model_gone(name: str) -> ApiError:
    return ApiError(503, f"The model {name} was unloaded as the request began.", code="engine_unavailable")


def program_failed(name: str, problem: str, site: Site | None = None) -> ApiError:
    culprit = f"{name!r} ({site.file[:200]}, line {site.line})" if site else repr(name)
    error = ApiError(500, f"The chat program {culprit} has failed: {problem}", code="program_failed")
    error.culprit = culprit
    return error


def too_long(context_length: int, prompt_tokens: int, field: str | None) -> ApiError:
    """LiteLLM and OpenAI's clients know the first words, and Anthropic's the others. Agents then compact."""
    counts = f": {prompt_tokens} tokens > {context_length - 1} maximum" if prompt_tokens else ""
    message = (
        f"This model's maximum context length is {context_length} tokens, so the prompt is too long{counts}."
    )
    return ApiError(400, message, field, "context_length_exceeded")
