"""Lists the texts with which a model begins a call, and where each of them stands in the grammar of calls."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from engine.backend.text.turns.calls import Schemas
from engine.backend.text.turns.families import Family
from engine.backend.text.turns.parser import TurnParser
from engine.backend.text.turns.spelling import SLOT

FIRST = b"\xff\xfe\xff"  # This stands before a turn's content. No text has it, because it is not UTF-8.


class Trigger(NamedTuple):
    text: str
    pattern: bytes  # This matches `text`, and its other spellings. It has no groups.
    lead: str | None  # The trigger counts as this start of the grammar's text. None bars the trigger.


def triggers(family: Family, schemas: Schemas) -> Iterator[Trigger]:
    """A parser reads more forms than the grammar writes. A form that cannot be joined to it is barred."""
    spelling = family.spelling
    opening = spelling.opening + spelling.head
    sample = spelling.write([{"name": "f", "arguments": {}}])
    for start in family.starts:
        before, found, _ = opening.partition(start)
        lead = before + start if found else "" if _is_only_a_call(family, start + sample) else None
        yield Trigger(start, regex.escape(start.encode()), lead)
    if not any(form.is_bare and form.place == "first" for form in family.calls):
        return
    # Llama's calls have no marker. Up to a tool's name, the text could still be an answer in JSON.
    kind = rb'"type"\s*:\s*"\w*"\s*,\s*'
    yield Trigger('"', FIRST + rb'\s*\{\s*%b"(?:parameters|arguments|id)"' % kind, None)
    for name in schemas:
        own, escaped = opening.replace(SLOT, name), regex.escape(name.encode())
        for text, pattern in (
            (f'{{"name": "{name}"', rb'\{\s*(?:%b)?"name"\s*:\s*"%b"' % (kind, escaped)),
            (f"[{name}(", rb"\[\s*%b\(" % escaped),
        ):
            yield Trigger(text, FIRST + rb"\s*" + pattern, text if own.startswith(text) else None)


def _is_only_a_call(family: Family, text: str) -> bool:
    parser = TurnParser(family, {"f": {}})
    return [kind for kind, _ in parser.feed(text) + parser.finish()] == ["tool_call"]
