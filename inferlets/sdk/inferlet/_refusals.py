"""Marks the exceptions for which a chat program's request is at fault. The run's failure then says so."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from inferlet._host import ChatError

_Error = TypeVar("_Error", bound=BaseException)

_MARK = "_refusal"


def of(error: BaseException) -> dict[str, Any] | None:
    """Returns the engine's `Refusal` for a marked exception."""
    return vars(error).get(_MARK)


def marked(error: _Error, field: str | None, **more: Any) -> _Error:
    vars(error).setdefault(_MARK, {"message": str(error), "field": field, **more})
    return error


def refusal(message: str, field: str | None) -> ValueError:
    return marked(ValueError(message), field)


def too_long(field: str, length: int, limit: int) -> ValueError:
    """Clients know this fault by its first words, and some read the number."""
    text = f"this model's maximum context length is {limit} tokens, by its training and --kv-tokens, but the prompt has {length} tokens"
    error = ValueError(text + ", which leaves none for the answer" * (length == limit))
    return marked(error, field, too_long=True, prompt_tokens=length, context_length=limit)


@contextmanager
def blaming(field: str | None) -> Iterator[None]:
    """Marks what the checks and the engine raise for a bad value."""
    try:
        yield
    except (ValueError, TypeError, RecursionError, ChatError) as error:
        marked(error, field)
        raise
