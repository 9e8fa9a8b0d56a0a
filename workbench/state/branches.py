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
        return self.known.get(token, f"#{token}".encode())  # unknown only after a gap


@dataclass(eq=False, slots=True)
class Token:
    """`pass_id` is the pass whose logits it was picked from, or else the one that took it in."""

    id: int
    branch: "Branch"
    index: int  # in `branch.tokens`
    position: int  # in the context
    origin: Origin | Literal["generated"]
    site: Site | None
    distribution: Distribution | None = None
    choice: Choice | None = None
    pass_id: int | None = None
    rewound: bool = False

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
    # What the guest last read. If it then appends a token, that is what it picked from.
    last_read: tuple[Distribution, int] | None = None
    _kept: list[Token] = field(default_factory=list)

    def add(self, token_id: int, origin: Origin | Literal["generated"], site: Site | None) -> Token:
        token = Token(token_id, self, len(self.tokens), self.inherited + len(self._kept), origin, site)
        if origin == "appended" and self.last_read:
            token.distribution, token.pass_id = self.last_read
        self.last_read = None
        self.tokens.append(token)
        self._kept.append(token)
        return token

    def rewind(self, count: int) -> None:
        own = min(count, len(self._kept))
        for _ in range(own):
            self._kept.pop().rewound = True
        self.inherited -= count - own
        self.last_read = None

    def since(self, position: int) -> list[Token]:
        return self._kept[max(position - self.inherited, 0) :]
