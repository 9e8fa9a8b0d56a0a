"""Finds where messages stand in a conversation's text, with one more rendering however many they are."""

import codecs
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from engine.backend.text.dialect import Message
from engine.backend.text.edits import Drawn, Span
from engine.backend.text.template import ChatError
from engine.backend.text.tokenizer import MID_TEXT, Tokenizer, guard_positions, unguarded

Render = Callable[[Sequence[Message]], str]

# These stand round a message's index. No valid string holds a lone surrogate.
_START, _END = "\udffd", "\udffe"
_MARK = re.compile(f"([{_START}{_END}])([0-9]+)\\1")
_SAMPLE = "Xq7sample"
_LEAST = 16  # A turn's first characters, if they are fewer than this, could be the template's own text.


def _marked(message: Message, index: int) -> Message:
    """The marks stand inside the whitespace, which a template may trim."""
    if not (core := message.content.strip()):
        return message
    marked = f"{_START}{index}{_START}{core}{_END}{index}{_END}"
    return replace(message, content=message.content.replace(core, marked, 1))


def spans_of(render: Render, messages: Sequence[Message], first: int, text: str) -> dict[int, Span]:
    """Returns where `text` has the content of each message from `first` on. Some may have no place."""
    try:
        marked = render(
            tuple(messages[:first]) + tuple(map(_marked, messages[first:], range(first, len(messages))))
        )
    except ChatError:
        marked = ""
    spans: dict[int, Span] = {}
    plain = max(marked.find(_START), 0)  # A search for the marks need not go through all the old messages.
    is_faithful = text.startswith(marked[:plain]) and text[plain:] == _MARK.sub("", marked[plain:])
    if not is_faithful:  # The template looks at the content, and the marks have misled it.
        end = len(text)
        for index in reversed(range(first, len(messages))):
            if (core := messages[index].content.strip()) and (start := text.rfind(core, 0, end)) >= 0:
                spans[index], end = (start, start + len(core)), start
        return spans
    removed, begun = 0, (-1, 0)
    for mark in _MARK.finditer(marked, plain):
        index, position = int(mark[2]), mark.start() - removed
        removed += len(mark[0])
        if mark[1] == _START:
            begun = index, position
        elif begun[0] == index:
            spans[index], begun = (begun[1], position), (-1, 0)
    return spans


def check_shown(render: Render, messages: Sequence[Message], index: int) -> None:
    """Raises ChatError if the template drops a message that has just been added."""
    message = messages[index]
    # The dialect finds a place for every system text and every call.
    if message.role == "system" or message.tool_calls or not message.content.strip():
        return
    if _SAMPLE not in render([*messages[:index], replace(message, content=_SAMPLE)]):
        unasked = message.role == "tool" and not (index and messages[index - 1].tool_calls)
        hint = "; it may need a tool call that it answers" * unasked
        raise ChatError(f"the model's chat template would drop this {message.role} message{hint}")


def drawn_in(
    tokenizer: Tokenizer, text: str, messages: Sequence[Message], first: int, spans: dict[int, Span]
) -> Iterator[Drawn]:
    """Yields each message's `ids`, as far as the template has left their text as it was."""
    if not any(message.ids for message in messages[first:]):
        return
    # The tokens know of no guards, so they are looked for in the plain text.
    plain, guards = unguarded(text), guard_positions(text)
    gaps = [position - count for count, position in enumerate(guards)]
    spans = {n: (a - bisect_left(guards, a), b - bisect_left(guards, b)) for n, (a, b) in spans.items()}
    low, placed = 0, sorted(spans)
    for index in range(first, len(messages)):
        later = bisect_left(placed, index + 1)
        within = low, spans[placed[later]][0] if later < len(placed) else len(plain)
        # A SentencePiece token may begin with a space that is no part of the text.
        for previous in (MID_TEXT, None) if (ids := messages[index].ids) else ():
            if drawn := _place(tokenizer, ids, previous, plain, within, spans.get(index)):
                low = drawn.start + len(drawn.text)
                start, end = (each + bisect_right(gaps, each) for each in (drawn.start, low))
                yield Drawn(start, drawn.tokens, text[start:end])
        low = max(low, spans.get(index, (0, 0))[1])


def _place(
    tokenizer: Tokenizer, ids: Sequence[int], previous: int | None, text: str, within: Span, span: Span | None
) -> Drawn | None:
    """Finds the longest start of `ids` that `text` has within a range. `span` is the turn's content."""
    if previous is None and tokenizer.covered(ids[0], None) == tokenizer.covered(ids[0], MID_TEXT):
        return None
    decoder, whole = codecs.getincrementaldecoder("utf-8")("replace"), ""
    cuts = []  # Each has a number of tokens that end with a whole character, and the length of their text.
    for count, piece in enumerate(map(tokenizer.covered, ids, [previous, *ids]), 1):
        whole += decoder.decode(piece)
        cuts += [] if decoder.getstate()[0] else [(count, len(whole))]
    low, high = within
    starts = [text.find(whole[:_LEAST], low, high)]
    if span:
        core = re.compile(f"(?={re.escape(text[span[0] : span[1]][:_LEAST])})")
        starts = [span[0] - match.start() for match in core.finditer(whole)]
    for start in starts:
        if start >= low and (not span or text.startswith(whole[: span[0] - start], start)):
            fitting = bisect_left(
                cuts, True, key=lambda cut: not text.startswith(whole[: cut[1]], start, high)
            )
            if fitting:
                count, length = cuts[fitting - 1]
                return Drawn(start, ids[:count], whole[:length])
    return None
