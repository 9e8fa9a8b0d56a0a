"""Splits a turn into its parts while it streams.

The parser is in the content, in the reasoning, in a call, or in a quoted argument of a call. Each of these
has its own markers. The text of a call is read once, at its end.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, Literal

from engine.backend.text.turns.calls import Schemas, ToolCall
from engine.backend.text.turns.families import Calls, Family, Frame, Quote
from engine.backend.text.turns.scanner import Marker, find

Part = tuple[Literal["reasoning", "content", "tool_call"], Any]
Moves = dict[Marker, Callable[[str], None]]  # These are the markers that may come next, and what each does.

_PIECE = 128  # One search sees this many characters, and what the last one held back.


class _Trimmer:
    """Drops the whitespace that separates some text from a marker, and keeps all other whitespace."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self.has_words = False
        self._at_marker = False

    def add(self, text: str) -> str:
        if not (words := text.rstrip()):
            self._held.append(text)
            return ""
        ready = words.lstrip() if self._at_marker and not self.has_words else "".join(self._held) + words
        self._held, self.has_words, self._at_marker = [text[len(words) :]], True, False
        return ready

    def mark(self) -> None:
        self._at_marker = True

    def rest(self) -> str:
        return "" if self._at_marker else "".join(self._held)


class TurnParser:
    """Parses one turn. However its text is cut into pieces, the joined parts are the same."""

    def __init__(self, family: Family, schemas: Schemas, begun: str = "") -> None:
        """`begun` is the start of the turn. It sets the parser's state, and none of its text is reported."""
        self._family, self._schemas = family, schemas
        self._forms = [form for form in family.calls if schemas or not form.needs_tools]
        self.thinking = False  # The text so far ends inside the reasoning.
        self._form: Calls | None = None
        self._quote: Quote | None = None
        self._call: list[str] = []  # This is the text of the open call, beginning with its marker.
        self._has_called = self._just_called = self._is_wrapped = False
        self._unread = ""
        self._reasoning, self._content = _Trimmer(), _Trimmer()
        self._ready: list[Part] = []
        self._known: list[Part] = []  # The end of `begun` is held back, and may yet come out as these parts.
        if begun:
            self.feed(begun)
            twin = TurnParser(family, schemas)
            twin.feed(begun)
            self._known = twin.finish()

    @property
    def is_first(self) -> bool:
        """Whether the turn has had neither content nor a call."""
        return not (self._has_called or self._content.has_words)

    def feed(self, text: str) -> list[Part]:
        """Returns the parts that `text` has made certain."""
        for start in range(0, len(text), _PIECE):
            self._unread += text[start : start + _PIECE]
            self._scan(False)
        return self._take()

    def finish(self) -> list[Part]:
        """Ends the turn, and returns what was held back."""
        self._scan(True)
        self._close_call("")
        if self.thinking:
            self._ready.append(("reasoning", self._reasoning.rest()))
        self._ready.append(("content", self._content.rest()))
        return self._take()

    def _scan(self, is_last: bool) -> None:
        while self._unread:
            moves, place = self._moves(), self._places()
            before, index, marker = find(tuple(moves), self._unread, is_last)
            self._unread = self._unread[len(before) :]
            self._add(before)
            if place != self._places():  # Some of those markers are only text after these words.
                continue
            if index is None:
                return
            self._unread = self._unread[len(marker) :]
            list(moves.values())[index](marker)

    def _places(self) -> dict[str, bool]:
        """Returns, for each place that a frame can name, whether the parser is there."""
        return {
            "anywhere": True,
            "first": self.is_first,
            "after a call": self._just_called,
            "wrapped": self._is_wrapped,
        }

    def _moves(self) -> Moves:
        thinking = self._family.thinking
        if quote := self._quote:
            escapes: Moves = dict.fromkeys(quote.escapes, self._add)
            return {quote.end: partial(self._set_quote, None), **escapes}
        if form := self._form:
            moves: Moves = {each.start: partial(self._set_quote, each) for each in form.quotes}
            moves |= dict.fromkeys(form.ends, self._close_call)
            return moves if form.place == "first" else {**moves, form.start: partial(self._open_call, form)}
        if thinking and self.thinking:
            return {thinking.end: partial(self._set_thinking, False)}
        here = self._places()
        moves = {form.start: partial(self._open_call, form) for form in self._forms if here[form.place]}
        moves |= {each.marker: partial(self._skip, each) for each in self._family.frames if here[each.place]}
        if thinking and here[thinking.place]:
            moves[thinking.start] = partial(self._set_thinking, True)
        if thinking and here["first"]:  # DeepSeek and GLM turn thinking off with its end alone.
            moves.setdefault(thinking.end, partial(self._set_thinking, False))
        return moves

    def _add(self, text: str) -> None:
        if self._form:
            self._call.append(text)
        elif self.thinking:
            self._ready.append(("reasoning", self._reasoning.add(text)))
        else:
            self._just_called &= not text.strip()
            self._ready.append(("content", self._content.add(text)))

    def _set_thinking(self, is_open: bool, _: str) -> None:
        self.thinking = is_open
        self._reasoning.mark()
        self._content.mark()

    def _set_quote(self, quote: Quote | None, marker: str) -> None:
        self._quote = quote
        self._call.append(marker)

    def _skip(self, frame: Frame, _: str) -> None:
        if frame.place in ("first", "wrapped"):
            self._is_wrapped = frame.place == "first"

    def _open_call(self, form: Calls, marker: str) -> None:
        self._close_call("")
        self._form, self._call = form, [marker]

    def _close_call(self, end: str) -> None:
        """Reads the open call, if there is one. If it cannot be read, all its text is content."""
        if not (form := self._form):
            return
        start, body = self._call[0], "".join(self._call[1:])
        self._form = self._quote = None
        calls: list[ToolCall] = []
        if end or not form.needs_end:
            with suppress(ValueError, RecursionError):
                calls, rest = form.read(start + body if form.is_bare else body, self._schemas)
        if not calls or (form.is_bare and any(call["name"] not in self._schemas for call in calls)):
            self._add(start + body + end)
            return
        self._has_called = self._just_called = True
        self._content.mark()
        self._ready += [("tool_call", call) for call in calls]
        self._add(rest)

    def _take(self) -> list[Part]:
        """Returns the parts that are ready, without what belongs to the text that began the turn."""
        new, self._ready = _joined(self._ready), []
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
    for kind, run in groupby((part for part in parts if part[1]), lambda part: part[0]):
        values = [value for _, value in run]
        joined += [(kind, each) for each in (values if kind == "tool_call" else ["".join(values)])]
    return joined
