"""The tokens of one context, in the order they came."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from engine.protocol import events
from engine.protocol.examination import WholeVocabulary
from engine.protocol.values import Choice, Distribution, ModelInfo, Site
from workbench.state.traces import Write

if TYPE_CHECKING:
    from workbench.state.combinations import Combination
    from workbench.state.runs import RunState

Origin = events.Origin | Literal["message", "generated", "scored", "draft"]
Kind = Literal["prompt", "template", "generated", "forced"]


@dataclass
class Pieces:
    """As much of a model's vocabulary as one run has mentioned, until the window has fetched the rest."""

    model: ModelInfo | None = None
    known: dict[int, bytes] = field(default_factory=dict)
    special: set[int] = field(default_factory=set)
    whole: WholeVocabulary | None = None

    def __getitem__(self, token: int) -> bytes:
        if (piece := self.known.get(token)) is not None:
            return piece
        if token < 0:  # an input that is a vector
            return "‹embedding›".encode()
        return self.whole.pieces[token] if self.whole else f"#{token}".encode()  # unknown only after a gap


class Reading(NamedTuple):
    """A distribution, and the input whose logits it is."""

    distribution: Distribution
    pass_id: int
    source: Write | None
    moment: int | None = None


@dataclass(eq=False, slots=True, repr=False)
class Token:
    """`pass_id` is the pass whose logits it was picked from, or else the one that took it in."""

    id: int
    branch: "Branch"
    index: int  # in `branch.tokens`
    position: int  # in the context
    origin: Origin
    site: Site | None
    previous: "Token | None"
    time: float
    kind: Kind = "prompt"
    distribution: Distribution | None = None
    choice: Choice | None = None
    combination: "Combination | None" = None  # if it was picked from that, and not from `distribution`
    rescored: bool = False  # its choice was computed later, by the window
    pass_id: int | None = None
    rewound: bool = False
    following: Reading | None = None  # what the guest last read after it
    write: Write | None = None  # where it was an input
    source: Write | None = None  # the input whose logits it was picked from
    total: float = 0.0  # the log-probability of the predicted tokens up to here
    bounded: bool = False  # `total` is only an upper bound
    repeats: "Token | None" = None  # in an exploration: the token of the run that is explored
    moment: int | None = None  # on the tape: where it was picked, or else added
    joined: int | None = None  # and where its context got it
    left: int | None = None  # and where that rewound it
    intervention: str = ""  # what the user did, if they forced it
    delayed: bool = False  # its run was paused since the token before it

    def __repr__(self) -> str:
        return f"<Token {self.position} {self.piece!r}>"

    @property
    def piece(self) -> bytes:
        return self.branch.pieces[self.id]

    @property
    def original(self) -> "Token":
        return self.repeats or self

    @property
    def special(self) -> bool:
        return self.id in self.branch.pieces.special

    @property
    def hidden(self) -> bool:
        return not self.rewound and self.branch.hides(self)

    @property
    def steering(self) -> list[int]:
        """The layers that had a vector added, in the pass that it was picked from or else that took it in."""
        write = self.source if self.source and self.kind in ("generated", "forced") else self.write
        return write.trace.steered if write else []

    @property
    def rank(self) -> int | None:
        """Under the model, from 1, where it is known."""
        if self.choice:
            return self.choice.rank
        ids = self.distribution.ids if self.distribution else []
        return ids.index(self.id) + 1 if self.id in ids else None

    @property
    def logprob(self) -> float | None:
        if self.choice:
            return self.choice.logprob
        if self.distribution and (rank := self.rank):
            return logarithm(self.distribution.probs[rank - 1])
        return None

    @property
    def probability(self) -> float | None:
        """The model's own, where it is known."""
        return None if (logprob := self.logprob) is None else probability_of(logprob)

    @property
    def latency(self) -> float | None:
        """Seconds since its context last grew, if it was picked."""
        if not self.source or self.kind == "prompt" or self.origin == "draft" or self.delayed:
            return None
        return self.time - max(self.previous.time if self.previous else 0, self.branch.opened)

    def note_pick(self, reading: Reading, choice: Choice | None = None) -> None:
        self.distribution, self.pass_id, self.source, self.moment = reading
        self.choice = choice
        only = choice and choice.shaped and choice.shaped.allowed == 1
        self.kind = "forced" if only or self.origin == "scored" else "generated"
        self.add_up()

    def add_up(self) -> None:
        """Work out `total` from that of the token before it."""
        before = self.previous
        self.total, self.bounded = (before.total, before.bounded) if before else (0.0, False)
        if self.repeats:
            self.total, self.bounded = self.repeats.total, self.repeats.bounded
        elif self.kind in ("generated", "forced") and (self.source or self.origin == "draft"):
            logprob = self.logprob
            bound = logarithm(self.distribution.probs[-1]) if self.distribution else 0
            self.total += bound if logprob is None else logprob
            self.bounded |= logprob is None


def probability_of(logprob: float) -> float:
    """At most 1, since a damaged recording may hold a value that would overflow."""
    return math.exp(min(logprob, 0))


def logarithm(probability: float) -> float:
    return math.log(probability) if probability > 0 else -math.inf


@dataclass(eq=False, repr=False)
class Branch:
    """`tokens` only grows: rewound ones stay, marked. Those inherited from `parent` are not repeated."""

    run: "RunState"
    number: int
    pieces: Pieces
    parent: "Branch | None"
    inherited: int
    site: Site | None
    opened: float
    tokens: list[Token] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # of those that do not follow the one before them
    tip: Token | None = None  # its last token, which may be inherited
    last_write: Write | None = None
    has_run: bool = False
    steered: bool = False  # some pass of its was
    _kept: list[Token] = field(default_factory=list)
    _hidden: list[int] | None = None  # the edges of ranges. None: only its passes' masks tell

    def __post_init__(self) -> None:
        if self.parent:
            self.tip, self._hidden = self.parent.at(self.inherited - 1), self.parent._hidden

    @property
    def length(self) -> int:
        return self.inherited + len(self._kept)

    def add(self, token_id: int, origin: Origin, site: Site | None, time: float) -> Token:
        self.tip = token = self.sprout(self.tip, token_id, origin, site, time)
        self._kept.append(token)
        return token

    def sprout(
        self, previous: Token | None, token_id: int, origin: Origin, site: Site | None, time: float
    ) -> Token:
        """A token that the context need not keep."""
        position = previous.position + 1 if previous else 0
        token = Token(token_id, self, len(self.tokens), position, origin, site, previous, time)
        if previous:
            token.total, token.bounded = previous.total, previous.bounded
        if origin in ("appended", "draft") and previous and previous.following:
            token.note_pick(previous.following)
        elif origin == "draft":
            token.kind, token.bounded = "generated", True
        elif origin == "appended" and previous and previous.kind in ("generated", "forced"):
            token.kind = "forced"
        elif origin == "template" or token.special:
            token.kind = "template"
        if not self.tokens or previous is not self.tokens[-1]:
            self.starts.append(token.index)
        self.tokens.append(token)
        return token

    def rewind(self, count: int, moment: int | None = None) -> None:
        self.tip = self.at(self.length - count - 1)
        own = min(count, len(self._kept))
        for _ in range(own):
            token = self._kept.pop()
            token.rewound, token.left = True, moment
        self.inherited -= count - own
        if self._hidden:
            edges = self._hidden[: bisect_left(self._hidden, self.length)]
            self._hidden = edges + [self.length] * (len(edges) % 2)

    def at(self, position: int) -> Token | None:
        if position >= self.inherited:
            return self._kept[position - self.inherited] if position < self.length else None
        token = self._kept[0].previous if self._kept else self.tip
        while token and token.position > position:
            token = token.previous
        return token

    def stretch_end(self, token: Token) -> Token:
        """The last of the tokens that followed one of its own without a rewind."""
        following = bisect_right(self.starts, token.index)
        return self.tokens[self.starts[following] - 1 if following < len(self.starts) else -1]

    def toggle_hidden(self, start: int, end: int) -> None:
        self._hidden = sorted({*(self._hidden or ())} ^ {start, end})

    def hides(self, token: Token) -> bool:
        """Whether a token of this context, inherited or not, is out of sight of what comes next."""
        if self._hidden is not None:
            return bool(bisect_right(self._hidden, token.position) % 2)
        last = self.last_write
        if not (last and token.write) or token.write.trace.event.pass_id > last.trace.event.pass_id:
            return False
        return not last.sees(token.write)

    def note_read(self, length: int | None, reading: Reading) -> None:
        """The guest read what follows the first `length` tokens."""
        length = self.length if length is None else length
        if before := self.at(length - 1):
            before.following = reading
        if (after := self.at(length)) and after.distribution is None:
            after.distribution, after.pass_id, after.source, _ = reading
