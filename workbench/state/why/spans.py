"""Cuts a prompt into words, sentences or messages. No span holds a token of the chat template."""

import itertools
from collections.abc import Iterator
from typing import Literal

import regex

from workbench.state.tokens.branches import Token
from workbench.state.why.subject import Span, Subject

Unit = Literal["word", "sentence", "paragraph", "message"]

# The default unit is the finest one that computes at most this many tokens.
_DEFAULT_TOKENS = 20_000
MOST_COLUMNS = 64

_TITLES = "Mr|Mrs|Ms|Dr|Prof|St|vs|e\\.g|i\\.e"
# Each match ends where a span may end. The flag gives Unicode's boundaries, which keep "don't" whole.
_ENDS: dict[Unit, regex.Pattern[str]] = {
    "word": regex.compile(r"(?w)\S\b|\n"),
    "sentence": regex.compile(
        rf"(?<!\b(?:{_TITLES}|\p{{Lu}})|(?m:^)\d+)[.!?…]+[\"'”’)\]*]*(?=\s+[^\s\p{{Ll}}])|[。！？]+[”」』]*|\n"
    ),
    "paragraph": regex.compile(r"\n\s*\n"),
    "message": regex.compile(r"(?!)"),
}
# In raw text, such a line after a special token is still the template's.
_ROLE = regex.compile(rb"(?:system|developer|user|assistant|model|tool)(?:\n|$)")
_ROLE_TOKENS = 4


def units_of(prompt: list[Token]) -> list[Unit]:
    chat = any(token.original.origin == "template" or token.special for token in prompt[1:])
    return ["word", "sentence", "message" if chat else "paragraph"]


def spans_of(prompt: list[Token], unit: Unit) -> list[Span]:
    """Leaves out spans of mere white space, and one that is the whole prompt."""
    spans: list[Span] = []
    for start, end in _free_stretches(prompt):
        for low, high in itertools.pairwise(_cuts(prompt[start:end], unit)):
            low, high = start + low, start + high
            while low < high and not prompt[high - 1].piece.strip():
                high -= 1
            while low < high and b"\n" in prompt[low].piece and not prompt[low].piece.strip():
                low += 1
            if 0 < high - low < len(prompt):
                spans.append((low, high))
    return spans


def default_unit(subject: Subject) -> Unit:
    """A span costs as much as the tokens that follow it, because those must be computed again."""
    spans = {unit: spans_of(subject.prompt, unit) for unit in units_of(subject.prompt)}
    length = len(subject.prompt) + len(subject.answer)
    useful = [unit for unit in spans if spans[unit][1:]] or [next(iter(spans))]
    cheap = (unit for unit in useful if sum(length - end for _, end in spans[unit]) <= _DEFAULT_TOKENS)
    return next(cheap, useful[-1])


def columns_of(prompt: list[Token], start: int = 0) -> list[Span]:
    """Covers the prompt from `start` on with single tokens, or with longer spans if those would be too many.

    The last token, which makes the prediction, always has a column of its own.
    """
    last = len(prompt) - 1
    cuts = list(range(start, last + 1))
    for unit in units_of(prompt)[:2]:
        if len(cuts) > MOST_COLUMNS:
            ends = itertools.chain.from_iterable(spans_of(prompt, unit))
            cuts = sorted({start, last, *(end for end in ends if start < end < last)})
    step = -(-(len(cuts) - 1) // (MOST_COLUMNS - 1)) or 1
    return list(itertools.pairwise([*cuts[:-1:step], last, last + 1]))


def _free_stretches(prompt: list[Token]) -> Iterator[Span]:
    fixed = [token.original.origin == "template" or token.special for token in prompt]
    for at in (at + 1 for at, token in enumerate(prompt) if token.special):
        following = itertools.takewhile(lambda token: not token.special, prompt[at : at + _ROLE_TOKENS])
        pieces = [token.piece for token in following]
        if (role := _ROLE.match(b"".join(pieces))) and prompt[at].origin != "message":
            count = sum(end <= role.end() for end in itertools.accumulate(map(len, pieces)))
            fixed[at : at + count] = [True] * count
    start = 0
    for is_fixed, group in itertools.groupby(fixed):
        end = start + len(list(group))
        if not is_fixed:
            yield start, end
        start = end


def _cuts(tokens: list[Token], unit: Unit) -> list[int]:
    """Returns the indices at which spans begin, and the number of tokens. A span never ends inside a token."""
    borders = list(itertools.accumulate(len(token.piece) for token in tokens))
    text = b"".join(token.piece for token in tokens).decode(errors="surrogateescape")
    index_at = {border: index for index, border in enumerate(borders, 1)}
    cuts, offset, done = {0, len(tokens)}, 0, 0
    for match in _ENDS[unit].finditer(text):
        offset += len(text[done : match.end()].encode(errors="surrogateescape"))
        done = match.end()
        cuts.add(index_at.get(offset, 0))
    return sorted(cuts)
