"""Keeps an answer's tokens with their rivals, and finds each token's place in the answer's text."""

import codecs
import itertools
import zlib
from bisect import bisect_left
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token
from workbench.state.tokens.rivals import Rival, recorded

KEPT_RIVALS = 10


class Candidate(Struct, frozen=True, array_like=True, gc=False):
    id: int
    piece: bytes
    probability: float
    rank: int | None = None
    chance: float | None = None  # This is the probability under the sampler.
    stage: str | None = None  # This stage of the sampler removed it.

    @classmethod
    def of(cls, rival: Rival) -> "Candidate":
        return cls(rival.id, rival.piece, rival.probability, rival.rank, rival.chance, rival.stage)

    def rival(self) -> Rival:
        facts = self.id, self.piece, self.probability, self.rank, None, None, self.chance, self.stage
        return Rival._make((*facts, False))


class Pick(Struct, frozen=True, array_like=True):
    """One token of an answer. A token that the program gave to the model has no odds and no rivals."""

    id: int
    piece: bytes
    logprob: float | None = None
    rivals: list[Candidate] = []
    yours: bool = False  # The user picked it.

    @classmethod
    def of(cls, token: Token) -> "Pick":
        rivals = [
            Candidate.of(each)
            for place, each in enumerate(recorded(token))
            if place < KEPT_RIVALS or each.id == token.id
        ]
        return cls(token.id, token.piece, token.logprob, rivals, token.yours)


def pack(picks: Sequence[Pick]) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(picks), 1) if picks else b""


def unpack(packed: bytes) -> list[Pick]:
    """Damaged bytes give no picks, so that the turn's text still shows."""
    try:
        return msgspec.msgpack.decode(zlib.decompress(packed), type=list[Pick]) if packed else []
    except (zlib.error, msgspec.DecodeError):
        return []


def tokens_so_far(run: RunState) -> list[Token]:
    """Returns the answer's tokens in the context that drew last. They follow the template's opening of the turn."""
    tip, tokens, count = run.tree.latest.branch.tip if run.tree.latest else None, [], 0
    while tip and tip.origin != "message":
        tokens.append(tip)
        count = count if tip.origin == "template" else len(tokens)
        tip = tip.previous
    return tokens[:count][::-1]


def tokens_with(run: RunState, ids: list[int]) -> list[Token]:
    """Returns the tokens with these ids at the end of one of the run's contexts, if there are any."""
    for branch in reversed(run.tree.branches):
        tip, tokens = branch.tip, list[Token]()
        while tip and len(tokens) < len(ids) and tip.id == ids[-1 - len(tokens)]:
            tokens.append(tip)
            tip = tip.previous
        if len(tokens) == len(ids):
            return tokens[::-1]
    return []


class Places:
    """Maps the characters of a turn's reasoning and content to the picks that spell them.

    The program has removed markers, calls and some white space. So each text is searched for in what the
    picks spell, as a whole or else line by line.
    """

    def __init__(self, picks: Sequence[Pick], reasoning: str, content: str) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        texts = [decoder.decode(pick.piece) for pick in picks]
        self._spelled, self._ends = "".join(texts), list(itertools.accumulate(map(len, texts)))
        self._owners = [index for index, text in enumerate(texts) for _ in text]
        self._searched, self._missed = 0, False
        self.reasoning, self.content = self._locate(reasoning), self._locate(content)

    @property
    def needed(self) -> int:
        """The number of picks that it takes to spell both texts, or 0 if the picks do not spell them."""
        return self._owners[self._searched - 1] + 1 if self._searched and not self._missed else 0

    def unfinished_before(self, index: int) -> range:
        """Returns the picks that hold only earlier bytes of the first character that this pick spells."""
        spelled = self._ends[index - 1] if index else 0
        return range(bisect_left(self._ends, spelled) + 1 if spelled else 0, index)

    def _locate(self, text: str) -> list[int | None]:
        """Returns the index of a pick for each character of the text, or None if no pick spells it."""
        owners: list[int | None] = []
        whole = text in self._spelled[self._searched :]
        for part in [text] if whole else text.splitlines(keepends=True):
            words = part if whole else part.strip()
            if not words or (start := self._find(words)) < 0:
                owners += [None] * len(part)
                self._missed |= bool(words)
                continue
            self._searched, margin = start + len(words), part.index(words)
            owners += [None] * margin + self._owners[start : self._searched]
            owners += [None] * (len(part) - margin - len(words))
        return owners

    def _find(self, words: str) -> int:
        """Prefers a match that begins a token, since a short text may also occur inside a marker."""
        first = found = self._spelled.find(words, self._searched)
        while found >= 0:
            index = self._owners[found]
            if not self._spelled[self._ends[index - 1] if index else 0 : found].strip():
                return found
            found = self._spelled.find(words, found + 1)
        return first
