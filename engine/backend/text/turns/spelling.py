"""Describes how a model writes calls, and writes them in that way."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.backend.text.turns.calls import ToolCall

SLOT = "$"  # In a `Spelling` or in `Members`, this stands for a name or a value.


@dataclass(frozen=True)
class Members:
    """The spelling of arguments that are not a JSON object."""

    key: str
    value: str = SLOT  # This holds JSON.
    text: str | None = None  # This holds a string without escapes. Without it, a string is a `value`.
    separator: str = ""
    has_python_constants: bool = False
    is_nested: bool = False  # Objects inside a value are spelled in the same way, and all keys are sorted.

    @property
    def is_untyped(self) -> bool:
        """Whether only the tool's schema tells a string from another value."""
        return self.text == self.value


@dataclass(frozen=True)
class Spelling:
    """The calls of a turn are `opening`, then each call's `head`, arguments and `tail`, then `closing`."""

    head: str
    tail: str = ""
    members: Members | None = None  # Without this, the arguments are a JSON object.
    between: str | None = ""  # None means that a turn has only one call.
    opening: str = ""
    closing: str = ""

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            self.head.replace(SLOT, call["name"]) + _members(self.members, call["arguments"]) + self.tail
            for call in calls
        )
        between = "\n" if self.between is None else self.between
        return self.opening + between.join(written) + self.closing if calls else ""


def _members(members: Members | None, values: dict[str, Any]) -> str:
    if members is None:
        return json.dumps(values, ensure_ascii=False)
    keys = sorted(values, key=str.lower) if members.is_nested else values
    return members.separator.join(
        members.key.replace(SLOT, key) + _value(members, values[key]) for key in keys
    )


def _value(members: Members, value: Any) -> str:
    if members.text and isinstance(value, str):
        return members.text.replace(SLOT, value)
    if members.is_nested and isinstance(value, dict):
        return f"{{{_members(members, value)}}}"
    if members.is_nested and isinstance(value, list):
        return f"[{members.separator.join(_value(members, each) for each in value)}]"
    is_constant = members.has_python_constants and (value is None or isinstance(value, bool))
    return members.value.replace(SLOT, str(value) if is_constant else json.dumps(value, ensure_ascii=False))
