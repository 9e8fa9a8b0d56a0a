"""The tokens of one context, in the order they came."""

import math
from dataclasses import dataclass, field
from typing import Literal

from engine.protocol.events import Origin
from engine.protocol.values import Choice, Distribution, Site


@dataclass
class Pieces:
    """As much of a model's vocabulary as one run has mentioned."""

    known: dict[int, bytes] = field(default_factory=dict)
    special: set[int] = field(default_factory=set)

    def __getitem__(self, token: int) -> bytes:
        # -1 stands for an input that is a vector. Any other token is unknown only after a gap.
        return self.known.get(token, "‹embedding›".encode() if token < 0 else f"#{token}".encode())


@dataclass(eq=False, slots=True)
class Token:
    """`pass_id` is the pass whose logits it was picked from, or else the one that took it in."""

    id: int
    branch: "Branch"
    index: int  # in `branch.tokens`
    position: int  # in the context
    origin: Origin | Literal["generated", "scored"]
    site: Site | None
    previous: "Token | None" = field(repr=False)
    distribution: Distribution | None = None
    choice: Choice | None = None
    pass_id: int | None = None
    rewound: bool = False
    hidden: bool = False
    following: tuple[Distribution, int] | None = None  # what the guest last read after it, with the pass

    @property
    def piece(self) -> bytes:
        return self.branch.pieces[self.id]

    @property
    def special(self) -> bool:
        return self.id in self.branch.pieces.special

    @property
    def probability(self) -> float | None:
        """The model's own, where it was recorded."""
        if self.choice:
            return math.exp(self.choice.logprob)
        if self.distribution and self.id in self.distribution.ids:
            return self.distribution.probs[self.distribution.ids.index(self.id)]
        return None


@dataclass(eq=False)
class Branch:
    """`tokens` only grows: rewound ones stay, marked. Those inherited from `parent` are not repeated."""

    number: int
    pieces: Pieces
    parent: "Branch | None"
    inherited: int
    site: Site | None
    tokens: list[Token] = field(default_factory=list)
    tip: Token | None = None  # its last token, which may be inherited
    _kept: list[Token] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.inherited + len(self._kept)

    def add(self, token_id: int, origin: Origin | Literal["generated", "scored"], site: Site | None) -> Token:
        token = Token(token_id, self, len(self.tokens), self.length, origin, site, self.tip)
        if origin == "appended" and self.tip and self.tip.following:  # the guest picked it from that
            token.distribution, token.pass_id = self.tip.following
        self.tokens.append(token)
        self._kept.append(token)
        self.tip = token
        return token

    def rewind(self, count: int) -> None:
        self.tip = self.at(self.length - count - 1)
        own = min(count, len(self._kept))
        for _ in range(own):
            self._kept.pop().rewound = True
        self.inherited -= count - own

    def at(self, position: int) -> Token | None:
        if position >= self.inherited:
            return self._kept[position - self.inherited] if position < self.length else None
        token = self._kept[0].previous if self._kept else self.tip
        while token and token.position > position:
            token = token.previous
        return token

    def last(self, count: int) -> list[Token]:
        """Those of the last `count` tokens that are its own."""
        return self._kept[-count:] if count else []

    def set_hidden(self, start: int, end: int, hidden: bool) -> None:
        """Marks its own tokens. Inherited ones are shown under the context that they came from."""
        for token in self._kept[max(start - self.inherited, 0) : max(end - self.inherited, 0)]:
            token.hidden = hidden

    def note_read(self, length: int | None, distribution: Distribution, pass_id: int) -> None:
        """The guest read what follows the first `length` tokens."""
        length = self.length if length is None else length
        if before := self.at(length - 1):
            before.following = distribution, pass_id
        if (after := self.at(length)) and after.distribution is None:
            after.distribution, after.pass_id = distribution, pass_id
