"""Finds the next marker in streamed text, with transformers' `ResponseParser`.

The library holds back what may be half a marker. It also keeps, and copies, all the text that it has seen.
So each search gives a short piece of text to a new `ResponseParser`, whose template has one field a marker.
"""

import threading
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import regex

# A marker is exact text, or a compiled pattern. A pattern, with its lookahead, must have a bounded length.
Marker: TypeAlias = str | regex.Pattern

_importing = threading.Lock()  # transformers replaces its own module on import, so two threads must not race.


class Found(NamedTuple):
    before: str  # No marker begins in this text.
    which: int | None = None  # This marker comes next. None means that more text is needed.
    marker: str = ""


@cache
def _library() -> ModuleType:
    with _importing:
        from transformers.utils import chat_parsing

    return chat_parsing


def is_loaded() -> bool:
    return bool(_library.cache_info().currsize)


@cache
def preload() -> None:
    """Imports the library on a thread of its own, so that loading a model does not wait for it."""
    threading.Thread(target=_library, name="import transformers").start()


@lru_cache(maxsize=1024)
def _template(markers: tuple[Marker, ...]) -> Any:
    fields = {
        str(index): {"open": each} if isinstance(each, str) else {"open_pattern": each.pattern}
        for index, each in enumerate(markers)
    }
    template = {"start_anchor_pattern": r"\A", "fields": {"text": {}, **fields}}
    return _library().response_templates.load_response_template(template)


def find(markers: tuple[Marker, ...], text: str, is_last: bool) -> Found:
    """Returns the first of `markers` in `text`. `is_last` says that no text will follow."""
    if not markers:
        return Found(text)
    parser = _library().ResponseParser(_template(markers), prefix="")
    before, after, index = "", "", None
    for event in parser.feed(text) + (parser.finalize()[1] if is_last else []):
        if event["field"] == "text":
            before += event.get("text", "")
        else:  # No field has an end, so this one gets the rest of the text.
            index, after = int(event["field"]), after + event.get("text", "")
    return (
        Found(before) if index is None else Found(before, index, text[len(before) : len(text) - len(after)])
    )
