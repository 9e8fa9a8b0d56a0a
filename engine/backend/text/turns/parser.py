"""Splits a turn into its parts while it streams.

transformers' `ResponseParser` finds the regions, and holds back what may be half a marker. It gives each
region of calls to us as raw text, so that a call that cannot be read stays content.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal

import regex

from engine.backend.text.turns.calls import Schemas
from engine.backend.text.turns.families import AT_START, Calls, Family, Thinking

Part = tuple[Literal["reasoning", "content", "tool_call"], Any]

_RAW = {"content_args": {"strip": False}, "transform": ["{start}", "{content}", "{body}", "{end}"]}


def _start_of(thinking: Thinking) -> str:
    return AT_START * thinking.only_first + str(regex.escape(thinking.start))


def _raw_field(start: str, end: str | None) -> dict[str, Any]:
    """The empty groups stand in for those of an end that never comes."""
    field = {**_RAW, "open_pattern": f"(?P<start>{start})(?P<body>)(?P<end>)"}
    return field if end is None else {**field, "close_pattern": end}


def _call_field(calls: Calls) -> dict[str, Any]:
    """The end's pattern is anchored at the call's start, because only from there can it tell what is quoted."""
    body = rf"(?:{calls.quoted}|(?!{calls.quote}|{calls.end}).)*+"
    return _raw_field(calls.start, calls.end and rf"\G(?P<body>{body})(?P<end>{calls.end})")


@cache
def response_template(family: Family, has_tools: bool) -> Any:
    """Returns the compiled template of a family. The first call imports transformers, which takes a second."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields: dict[str, Any] = {"content": {}}
    if thinking := family.thinking:
        fields["reasoning"] = {"open_pattern": _start_of(thinking), "close": thinking.end}
    if family.frame:
        fields["frame"] = _raw_field(family.frame, "")
    for index, calls in enumerate(family.calls):
        if has_tools or not calls.bare:
            fields[str(index)] = _call_field(calls)
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


class _Trimmer:
    """Drops the whitespace that separates some text from a marker, and keeps all other whitespace."""

    def __init__(self) -> None:
        self._held = ""
        self._begun = False
        self._at_marker = False

    def add(self, text: str) -> str:
        if not (words := text.rstrip()):
            self._held += text
            return ""
        ready = words.lstrip() if self._at_marker and not self._begun else self._held + words
        self._held, self._begun, self._at_marker = text[len(words) :], True, False
        return ready

    def mark(self) -> None:
        self._at_marker = True

    def rest(self) -> str:
        return "" if self._at_marker else self._held


class TurnParser:
    """Parses one turn. However its text is cut into pieces, the joined parts are the same."""

    def __init__(self, family: Family, schemas: Schemas, begun: str = "") -> None:
        """`begun` is the start of the turn. It sets the parser's state, and none of its text is reported."""
        self._family, self._schemas = family, schemas
        self._regions: Any = None
        if family.calls or family.thinking:
            from transformers.utils.chat_parsing import ResponseParser

            self._regions = ResponseParser(response_template(family, bool(schemas)), prefix="")
        self._text = ""
        self._region = ""
        self._failed = False  # The last call could not be read.
        self._texts = {"reasoning": _Trimmer(), "content": _Trimmer()}
        self._known: list[Part] = []  # The end of `begun` is held back, and may yet come out as these parts.
        if begun:
            self.feed(begun)
            twin = TurnParser(family, schemas)
            twin.feed(begun)
            self._known = twin.finish()

    @property
    def thinking(self) -> bool:
        """Whether the text so far ends inside the reasoning."""
        if self._region not in ("", "content", "frame") or not (thinking := self._family.thinking):
            return self._region == "reasoning"
        # The library opens a region only when it has seen the character after the marker.
        text = self._text
        return text.endswith(thinking.start) and not (thinking.only_first and text.lstrip() != thinking.start)

    def feed(self, text: str) -> list[Part]:
        """Returns the parts that `text` has made certain."""
        if self._regions is None:
            return _joined([("content", text)])
        self._text += text
        return self._new(part for event in self._regions.feed(text) for part in self._parts(event))

    def finish(self) -> list[Part]:
        """Ends the turn, and returns what was held back."""
        if self._regions is None:
            return []
        unclosed = self.thinking
        parts = [part for event in self._regions.finalize()[1] for part in self._parts(event)]
        parts.append(("reasoning", self._texts["reasoning"].rest() if unclosed else ""))
        return self._new([*parts, ("content", self._texts["content"].rest())])

    def _parts(self, event: Mapping[str, Any]) -> list[Part]:
        field, kind = event["field"], event["type"]
        self._region = "" if kind == "region_close" else field
        if field in self._texts:
            if kind == "region_chunk":
                return [(field, self._texts[field].add(event["text"]))]
            if field == "reasoning" and kind == "region_open":
                self._texts["reasoning"].mark()
                self._texts["content"].mark()
            return []
        if kind != "region_close":
            return []
        start, unclosed, body, end = event["value"]
        if field != "frame":
            return self._calls(self._family.calls[int(field)], start, unclosed + body, end)
        if self._failed:
            self._failed = False
            return self._content(start)
        return []

    def _calls(self, form: Calls, start: str, body: str, end: str) -> list[Part]:
        try:
            found, rest = form.read(start + body if form.bare else body, self._schemas)
        except (ValueError, RecursionError):
            found, rest = [], ""
        self._failed = not found or (form.bare and any(call["name"] not in self._schemas for call in found))
        if self._failed:
            return self._content(start + body + end)
        self._texts["content"].mark()
        return [*(("tool_call", call) for call in found), *self._content(rest)]

    def _content(self, text: str) -> list[Part]:
        return [("content", self._texts["content"].add(text))]

    def _new(self, parts: Iterable[Part]) -> list[Part]:
        """Leaves out what belongs to the text that began the turn."""
        new = _joined(parts)
        while new and self._known:
            (kind, value), (known_kind, known) = new[0], self._known.pop(0)
            if new[0] == (known_kind, known):
                del new[0]
            elif kind == known_kind != "tool_call" and value.startswith(known):
                new[0] = (kind, value[len(known) :])
            elif kind == known_kind != "tool_call" and known.startswith(value):
                self._known.insert(0, (kind, known[len(new.pop(0)[1]) :]))
        return new


def _joined(parts: Iterable[Part]) -> list[Part]:
    joined: list[Part] = []
    for kind, value in parts:
        if joined and joined[-1][0] == kind != "tool_call":
            joined[-1] = (kind, joined[-1][1] + value)
        elif value:
            joined.append((kind, value))
    return joined
