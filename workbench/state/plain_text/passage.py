"""Keeps a text together with its tokens, through edits, continuations and scorings."""

import os
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

from engine.protocol.values import ModelInfo
from workbench.state.analysis.token_path import Trail
from workbench.state.plain_text.spans import Span, editable, end_of, whole_characters
from workbench.state.tokens.branches import Token


class Prompt(NamedTuple):
    """What a run is given: text to tokenize, the exact tokens that follow it, and a rival after those."""

    text: str
    ids: list[int]
    rival: int | None = None


def shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class Passage:
    """Generated tokens are given back to the model as they are. After an edit, all the text is tokenized anew."""

    def __init__(self, text: str, cut_off: bool = False) -> None:
        self.text = text
        self.cut_off = cut_off  # The text ends where the model would have gone on.
        self.spans: list[Span] = []  # They cover the start of the text, without gaps.
        self._tokens: list[Token] = []  # These are the spans' tokens, and any of an unfinished character.
        self._typed = 0, 0  # So many characters, and so many tokens, came from a prompt's text.
        self._exact = False  # The tokens stand for the whole text.
        self._trail = Trail()  # This is the path in the latest run.

    def span_at(self, index: int) -> Span | None:
        found = bisect_right(self.spans, index, key=lambda span: span.end)
        return self.spans[found] if found < len(self.spans) else None

    def span_of(self, token: Token | None) -> Span | None:
        """Also knows the latest run's copy of a token that an earlier run has generated."""
        if not token or token.position >= self._covered:
            return None
        span = self.spans[self._spans_before(token.position)]
        return span if token in span.tokens or token in self._trail else None

    def edit(self, text: str) -> None:
        """Takes the user's text. The tokens before the first change stay known."""
        if text != self.text:
            kept = bisect_right(self.spans, shared_length(text, self.text), key=lambda span: span.end)
            del self.spans[kept:]
            del self._tokens[self._covered :]
            self.text, self._exact, self.cut_off = text, False, False

    def cut(self, position: int) -> None:
        """Drops the token at `position` and all that follows."""
        self._drop_from(position)
        self._exact, self.cut_off = True, False
        if position < self._typed[1]:  # Only text that ends before a space is sure to keep its tokens.
            ends = (
                (before.end, after.tokens[0].position)
                for after, before in pairwise(reversed(self.spans))
                if after.tokens[0].piece.startswith(b" ")
                and self.text[before.start : before.end][-1:].strip()
            )
            self._typed = next(ends, (0, 0))

    def prompt(self, model: ModelInfo | None, rival: int | None = None) -> Prompt:
        """Token ids are used only if they are this model's. For another model, `rival` joins the text."""
        author = self._tokens[-1].branch.pieces if self._tokens else None
        if self._exact and author and author.model and model and author.model.digest == model.digest:
            characters, count = self._typed
            return Prompt(self.text[:characters], [token.id for token in self._tokens[count:]], rival)
        if author and rival is not None:
            self.edit(self.text + editable(author[rival].decode(errors="ignore")))
        return Prompt(self.text, [])

    def begin(self, prompt: Prompt, tip: Token | None, given: int) -> None:
        """Takes the path of a run of `prompt`. The first `given` tokens of that path are the prompt's."""
        self._trail = Trail()
        self._trail.follow(tip)
        tokens = self._trail.tokens[:given]
        for position, (old, new) in enumerate(zip(self._tokens, tokens, strict=False)):
            if old.id != new.id or old.branch.pieces.model != new.branch.pieces.model:
                break
            if new.logprob is None and old.logprob is not None:
                tokens[position] = old
        self._tokens, self.spans, end = tokens, [], 0
        for group, piece in whole_characters(tokens):
            is_bos = not self.spans and group[0].special and not self.text.startswith(piece)
            start, end = end, end if is_bos else end_of(piece, self.text, end)
            self.spans.append(Span(start, end, group))
        if self.spans:
            self.spans[-1] = self.spans[-1]._replace(end=len(self.text))
        self._typed, self._exact = (len(prompt.text), given - len(prompt.ids)), True
        self.follow(tip)

    def follow(self, tip: Token | None) -> None:
        """Adds to the text what the run has generated since, and takes away what it has rewound."""
        if (kept := self._trail.follow(tip)) < len(self._tokens):
            self._drop_from(kept)
        self._tokens += self._trail.tokens[len(self._tokens) :]
        for group, piece in whole_characters(self._tokens[self._covered :]):
            self.spans.append(Span(len(self.text), len(self.text) + len(piece), group))
            self.text += piece

    @property
    def _covered(self) -> int:
        """The number of tokens in spans."""
        return self.spans[-1].tokens[-1].position + 1 if self.spans else 0

    def _spans_before(self, position: int) -> int:
        return bisect_left(self.spans, position, key=lambda span: span.tokens[-1].position)

    def _drop_from(self, position: int) -> None:
        del self._tokens[position:], self.spans[self._spans_before(position) :]
        self.text = self.text[: self.spans[-1].end if self.spans else 0]
