"""Rewrites a JSON Schema into one that llguidance compiles."""

from collections.abc import Mapping
from typing import Any

# If whitespace were free, a small model could go on generating it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def for_grammar(schema: Mapping[str, Any] | bool) -> dict[str, Any]:
    whole = {"allOf": [schema]} if isinstance(schema, bool) else dict(schema)
    return whole | {"x-guidance": _LAYOUT | whole.get("x-guidance", {})}
