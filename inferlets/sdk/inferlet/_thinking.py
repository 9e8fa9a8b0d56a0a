"""The stage of a generation in which the model thinks, until it closes its thinking or its budget is spent."""

from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Any

from inferlet._drawing import Drawer
from inferlet._sequence import Chosen
from inferlet._text import TextBuilder

_BLANK_TOKENS = 8  # So much whitespace may come before the opening.
_GRACE = 3  # A character may take so many tokens past the budget to become whole.


def _latin(text: str) -> str:
    """Tokens' bytes come as Latin-1, so markers are compared in that form."""
    return text.encode().decode("latin-1")


class Thinking:
    """`form` is the engine's `Thinking`. All the thinking's tokens together are at most `most`."""

    def __init__(
        self, drawer: Drawer, form: Mapping[str, Any], stop_ids: Collection[int], budget: int, most: int
    ) -> None:
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.stopped = False  # The model has ended its turn without closing its thinking.
        self._drawer, self._stop_ids, self._budget, self._most = drawer, stop_ids, budget, most
        self._opening, self._end = _latin(form["opening"]), _latin(form["end"])
        self._padding, self._closing = _latin(form["padding"]), _latin(form["closing"])
        self._gap = self._closing.partition(self._end)[2]
        self._recent, self._end_token = _latin(form["recent"]), form["end_token"]
        self._owed: str | None = None  # Once the model has closed its thinking, this must follow.

    async def begins(self, chosen: Chosen) -> bool:
        """Returns whether the model thinks. It adds to `chosen` what it has to draw to find that out."""
        most = min(len(self._opening) + _BLANK_TOKENS, self._most)
        while not (written := "".join(piece for _, _, piece in chosen).lstrip()).startswith(self._opening):
            has_stopped = bool(chosen) and chosen[-1][0] in self._stop_ids
            if has_stopped or len(chosen) >= most or not self._opening.startswith(written):
                return False
            chosen += await self._drawer.draw(1, self._most - len(chosen), drafting=False)
        if self._opening:
            self._budget += len(chosen)
        self._padding = self._padding if written == self._opening else ""
        return True

    async def stream(self, chosen: Chosen, text: TextBuilder, must_close: bool) -> AsyncGenerator[str]:
        """Yields the text of `chosen`, and of the rest of the thinking. `must_close` overrules a stop token."""
        drawer = self._drawer
        while True:
            chunk = self._take(chosen, text)
            await drawer.review()
            if chunk:
                yield chunk
            left = min(self._budget + _GRACE * text.is_mid_character, self._most) - len(self.ids)
            if self.stopped or self._owed is not None or left <= 0:
                break
            chosen = await drawer.draw(1, max(left - _GRACE * text.is_mid_character, 1))
            self._padding = ""
        if self.stopped and not must_close:
            return
        self.stopped = False
        owed = self._padding + self._closing if self._owed is None else self._owed
        forced = await drawer.force(
            owed.encode("latin-1").decode(errors="ignore"), self._most - len(self.ids)
        )
        # With these numbers gone, a budget that is not reached leaves a seed's text as it is.
        drawer.skip(len(forced))
        if chunk := "".join([self._add(*each, text) for each in forced]):
            yield chunk

    def _take(self, chosen: Chosen, text: TextBuilder) -> str:
        """Keeps the tokens up to the end of the thinking. Accepted drafts can run past that."""
        chunk = ""
        for index, (token, logprob, piece) in enumerate(chosen):
            later = len(chosen) - index - 1
            before, end, after = (self._recent + piece).partition(self._end)
            end = end if self._end_token in (None, token) else ""
            if end and self._gap.startswith(after):
                self._owed = self._gap[len(after) :]
                self._drawer.take_back(later, later)
                return chunk + self._add(token, logprob, piece, text)
            if end:  # The marker is several tokens, and the last of them reaches into the answer.
                self._owed = self._end[max(len(self._recent) - len(before), 0) :] + self._gap
            if end or token in self._stop_ids:
                self.stopped = not end
                self._drawer.take_back(later + 1, later)
                return chunk
            chunk += self._add(token, logprob, piece, text)
        return chunk

    def _add(self, token: int, logprob: float, piece: str, text: TextBuilder) -> str:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self._recent = (self._recent + piece)[1 - len(self._end) :]
        return text.add(piece.encode("latin-1"))
