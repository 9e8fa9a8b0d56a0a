"""Defines tokens, the branch that holds a context's tokens, and the traces of the passes that ran them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.protocol import events
from engine.protocol.events import PassSubmitted
from engine.protocol.examination import WholeVocabulary
from engine.protocol.patches import Patch
from engine.protocol.points import POINTS, Point
from engine.protocol.values import Choice, Distribution, ModelInfo, Operand, Site
from workbench.state.run_info import RunInfo

Origin = events.Origin | Literal["message", "generated", "scored", "draft"]
Kind = Literal["prompt", "template", "generated", "forced"]


@dataclass
class Pieces:
    """The bytes of the tokens that one run has mentioned. `whole` has all tokens, once it is fetched."""

    model: ModelInfo | None = None
    known: dict[int, bytes] = field(default_factory=dict)
    special: set[int] = field(default_factory=set)
    whole: WholeVocabulary | None = None

    def __getitem__(self, token: int) -> bytes:
        if (piece := self.known.get(token)) is not None:
            return piece
        if token < 0:  # A negative id marks an input that is a vector.
            return "‹embedding›".encode()
        # A token is unknown only after a gap.
        return self.whole.pieces[token] if self.whole else f"#{token}".encode()


class KnownPatch(NamedTuple):
    patch: Patch
    data: bytes  # These are its values.


class Write(NamedTuple):
    """One input of a pass."""

    trace: "Trace"
    row: int

    @property
    def before(self) -> "Write | None":
        """The write in the KV slot before this one's."""
        return Write(self.trace, self.row - 1) if self.row else self.trace.after

    @property
    def depth(self) -> int:
        """The number of writes that lead up to this one through `before`."""
        return self.trace.depth + self.row

    def sees(self, other: "Write") -> bool:
        """Returns whether this input attends to `other`, which is an earlier write of the same context."""
        trace, event = self.trace, self.trace.event
        if not (event.flips or event.spans) and event.cached == trace.depth:
            return True
        slot = event.cached + other.row if other.trace is trace else trace.slot_of(other)
        return slot is not None and (slot > event.cached + self.row or not bisect_right(self.edges, slot) % 2)

    @property
    def edges(self) -> list[int]:
        """The edges of the slot ranges in which this input's mask differs from the causal mask."""
        flips = self.trace.event.flips or []
        found = bisect_right(flips, self.row, key=lambda change: change[0])
        return flips[found - 1][1] if found else []


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Trace:
    event: PassSubmitted
    after: Write | None
    spans: list[tuple[Write | None, int]]  # Each stretch of cached slots has its last write and length.
    vectors: list[Write]
    depth: int
    whole: bool  # It is set if every pass that the event refers to is known.
    inputs: "list[Token | None]"
    steering: tuple[list[int], bytes] | None = None  # It holds the layers and their vectors.
    patches: Sequence[KnownPatch] = ()  # Each covers an input, or a later position.
    given: Sequence[tuple[int, bytes]] = ()  # Each of these inputs is a vector that the guest gave.
    plain: bool = False  # It is set if the pass's context was plain.
    heir: "Branch | None" = None  # This is the last context that continued from the pass.

    @property
    def steered(self) -> list[int]:
        """The layers to whose output a vector was added."""
        return self.steering[0] if self.steering else []

    @property
    def patched(self) -> list[Point]:
        """The points at which some input's activations were replaced."""
        event = self.event
        low = min(event.positions) if event.positions else event.position
        high = max(event.positions) + 1 if event.positions else low + len(event.tokens)
        found = {
            patch.point
            for patch, _ in self.patches
            if any(start < high and low < end for start, end, _ in patch.spans)
        }
        return [point for point in POINTS if point in found]

    @property
    def looks_ahead(self) -> bool:
        event = self.event
        return any(edges and edges[-1] > event.cached + row + 1 for row, edges in event.flips or ())

    def slot_of(self, write: Write) -> int | None:
        end = 0
        for last, count in self.spans:
            end += count
            if last and 0 <= last.depth - write.depth < count:
                return end - 1 - (last.depth - write.depth)
        return None


class Reading(NamedTuple):
    """A distribution, with the input whose logits gave it."""

    distribution: Distribution
    pass_id: int
    source: Write | None
    moment: int | None = None


class Odds(NamedTuple):
    """A token's place in one distribution. A value is None if it was not recorded."""

    token: int
    distribution: Distribution | None
    choice: Choice | None

    @property
    def rank(self) -> int | None:
        """The rank, counted from 1."""
        if self.choice:
            return self.choice.rank
        ids = self.distribution.ids if self.distribution else []
        return ids.index(self.token) + 1 if self.token in ids else None

    @property
    def logprob(self) -> float | None:
        if self.choice:
            return self.choice.logprob
        if self.distribution and (rank := self.rank):
            return logarithm(self.distribution.probs[rank - 1])
        return None

    @property
    def probability(self) -> float | None:
        return None if (logprob := self.logprob) is None else probability_of(logprob)


@dataclass(eq=False, slots=True, repr=False)
class Token:
    """`pass_id` is the pass whose logits the token was picked from, or else the pass that took it in."""

    id: int
    branch: "Branch"
    index: int  # This is its index in `branch.tokens`.
    position: int  # This is its position in the context.
    origin: Origin
    site: Site | None
    previous: "Token | None"
    time: float
    kind: Kind = "prompt"
    distribution: Distribution | None = None
    choice: Choice | None = None
    combination: "Combination | None" = None  # If set, it was picked from this instead of `distribution`.
    rescored: bool = False  # It is set if the window computed `choice` afterwards.
    exact: bool = False  # It is set if the run itself would have got the very same `choice`.
    reused: bool = False  # It is set if the token's first KV came from the prefix cache.
    miss: events.MissReason | None = None  # If the prefix cache failed at this token, this says why.
    pass_id: int | None = None
    rewound: bool = False
    following: Reading | None = None  # This is the guest's last reading of what follows the token.
    write: Write | None = None  # This is where a pass took the token as an input.
    source: Write | None = None  # The token was picked from this input's logits.
    total: float = 0.0  # This is the log-probability of the predicted tokens up to here.
    bounded: bool = False  # If set, `total` is only an upper bound.
    repeats: "Token | None" = None  # In an exploration, this is the same token in the explored run.
    moment: int | None = None  # This is the tape index at which it was picked, or else added.
    joined: int | None = None  # This is the tape index at which it joined its context.
    left: int | None = None  # This is the tape index at which its context rewound it.
    intervention: str = ""  # If the user intervened where the token was picked, this says what happened.
    yours: bool = False  # It is the token that the user chose.
    delayed: bool = False  # It is set if the run paused between the previous token and this one.
    vector: bytes | None = None  # It is set if the token is a vector that the guest gave.
    superseded: bool = False  # Its context has changed its patches, and goes on with a copy of the token.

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
        """The layers that were steered in the pass that predicted the token, or else that took it in."""
        write = self.source if self.source and self.kind in ("generated", "forced") else self.write
        return write.trace.steered if write else []

    @property
    def conditions(self) -> Iterable[KnownPatch]:
        """The patches under which the token ran, or would run. They need not cover it."""
        if self.write:
            return self.write.trace.patches
        if self.rewound:
            return self.source.trace.patches if self.source else ()
        return self.branch.patches.values()

    @property
    def patches(self) -> list[KnownPatch]:
        """The patches of the token's own activations."""
        return [each for each in self.conditions if each.patch.covers(self.position)]

    @property
    def own(self) -> "Odds":
        """The token's odds under the model alone, in its own context."""
        return Odds(self.id, self.distribution, self.choice)

    @property
    def odds(self) -> "Odds":
        """The token's odds in the distribution that it was picked from."""
        source = self.combination or self
        return Odds(self.id, source.distribution, source.choice)

    @property
    def rank(self) -> int | None:
        return self.odds.rank

    @property
    def logprob(self) -> float | None:
        return self.odds.logprob

    @property
    def probability(self) -> float | None:
        return self.odds.probability

    @property
    def latency(self) -> float | None:
        """The seconds between the context's previous growth and this token, if the token was picked."""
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
        """Computes `total` from that of the previous token."""
        before = self.previous
        self.total, self.bounded = (before.total, before.bounded) if before else (0.0, False)
        if self.repeats:
            self.total, self.bounded = self.repeats.total, self.repeats.bounded
        elif self.kind in ("generated", "forced") and (
            self.source or self.combination or self.origin == "draft"
        ):
            odds = self.odds
            logprob, bound = odds.logprob, logarithm(odds.distribution.probs[-1]) if odds.distribution else 0
            self.total += bound if logprob is None else logprob
            self.bounded |= logprob is None


def probability_of(logprob: float) -> float:
    """Returns at most 1, because a damaged recording may hold a value that would overflow."""
    return math.exp(min(logprob, 0))


def logarithm(probability: float) -> float:
    return math.log(probability) if probability > 0 else -math.inf


@dataclass(eq=False, repr=False)
class Branch:
    """One context's own tokens, without those inherited from `parent`. Rewound tokens stay, marked."""

    run: RunInfo
    number: int
    pieces: Pieces
    parent: "Branch | None"
    inherited: int
    site: Site | None
    opened: float
    tokens: list[Token] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # These indices in `tokens` each start a new stretch.
    tip: Token | None = None  # This is the context's last token, which may be inherited.
    last_write: Write | None = None
    has_run: bool = False
    steered: bool = False  # It is set if any of the context's passes was steered.
    patched: bool = False  # It is set if the context has ever had a patch.
    patches: dict[int, KnownPatch] = field(default_factory=dict)  # It is replaced, and never changed.
    plain: bool = True  # It is an SDK context that has never been hidden, steered or adapted.
    reused: int = 0  # So many of its own tokens came from the prefix cache.
    missed: Token | None = None  # This is the first of its own tokens at which the prefix cache failed.
    _forked: int = 0  # A fork may share so many of the context's tokens.
    _kept: list[Token] = field(default_factory=list)
    _hidden: list[int] | None = None  # These are the hidden ranges' edges. If None, the passes' masks tell.

    def __post_init__(self) -> None:
        if self.parent:
            self.tip, self._hidden = self.parent.at(self.inherited - 1), self.parent._hidden
            self.plain, self.patches = self.parent.plain, self.parent.patches
            self._forked, self.parent._forked = self.inherited, max(self.parent._forked, self.inherited)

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
        """Creates a token after `previous`, without making it part of the context."""
        position = previous.position + 1 if previous else 0
        token = Token(token_id, self, len(self.tokens), position, origin, site, previous, time)
        if previous:
            token.total, token.bounded = previous.total, previous.bounded
        if origin in ("appended", "draft") and previous and previous.following and token_id >= 0:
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
        self._forked = min(self._forked, self.length)
        if self._hidden:
            edges = self._hidden[: bisect_left(self._hidden, self.length)]
            self._hidden = edges + [self.length] * (len(edges) % 2)

    def note_patches(self, event: events.PatchesChanged, added: dict[int, KnownPatch]) -> None:
        """Gives the context copies of the tokens that will run again, so that the originals keep their numbers."""
        removed = set(event.removed)
        self.patches = {name: each for name, each in self.patches.items() if name not in removed} | added
        self.patched, first = True, self.at(event.start)
        if not first or not (first.write or event.start < self._forked):
            return
        originals, token, hidden = [], self.tip, self._hidden
        while token and token.position >= event.start:
            originals.append(token)
            token.superseded |= token.position >= self.inherited
            token = token.previous
        self.rewind(len(originals), event.moment)
        self._hidden = hidden
        for old in reversed(originals):
            new = self.add(old.id, "text", old.site, event.time)
            new.origin = "appended" if old.origin in ("generated", "scored") else old.origin
            new.kind = "forced" if old.kind == "generated" else old.kind
            new.vector, new.moment, new.joined = old.vector, event.moment, event.moment

    def at(self, position: int) -> Token | None:
        if position >= self.inherited:
            return self._kept[position - self.inherited] if position < self.length else None
        token = self._kept[0].previous if self._kept else self.tip
        while token and token.position > position:
            token = token.previous
        return token

    def stretch_end(self, token: Token) -> Token:
        """Returns the last token that followed `token`, one of this branch's own, without a rewind."""
        following = bisect_right(self.starts, token.index)
        return self.tokens[self.starts[following] - 1 if following < len(self.starts) else -1]

    def toggle_hidden(self, start: int, end: int) -> None:
        self._hidden, self.plain = sorted({*(self._hidden or ())} ^ {start, end}), False

    def note_pass(self, trace: Trace) -> None:
        event = trace.event
        self.steered |= event.steering is not None
        altered = self.steered or event.adapter or event.lane or event.spans or event.vectors
        masked = event.flips != [] and not event.trial  # A tree of drafts has a mask of its own.
        self.plain &= not (altered or masked) and (not trace.after or trace.after.trace.plain)
        trace.plain = self.plain

    def note_miss(self, position: int, reason: events.MissReason) -> None:
        """Ignores a token that has run before. Its miss only follows from an eviction of this context."""
        if (token := self.at(position)) and not token.write:
            token.miss, token.branch.missed = reason, token.branch.missed or token

    def hides(self, token: Token) -> bool:
        """Returns whether a token of this context, inherited or not, is hidden from the next input."""
        if self._hidden is not None:
            return bool(bisect_right(self._hidden, token.position) % 2)
        last = self.last_write
        if not (last and token.write) or token.write.trace.event.pass_id > last.trace.event.pass_id:
            return False
        return not last.sees(token.write)

    def note_read(self, length: int | None, reading: Reading) -> None:
        """Notes that the guest read the distribution that follows the first `length` tokens."""
        length = self.length if length is None else length
        if before := self.at(length - 1):
            before.following = reading
        if (after := self.at(length)) and after.distribution is None:
            after.distribution, after.pass_id, after.source, _ = reading


@dataclass(eq=False, slots=True, repr=False)
class Combination:
    """A distribution that the guest computed by a formula. `branches` has each operand's context, if any."""

    formula: str
    distribution: Distribution
    operands: list[Operand]
    choice: Choice | None
    branches: list[Branch | None]

    @property
    def is_plain(self) -> bool:
        """Whether the result is simply one context's prediction."""
        first = self.operands[0]
        return self.formula == first.name and first.context is not None and first.layer is None

    def brief(self, index: int) -> str:
        """Returns a short label that tells an operand from the others."""
        operand, branch = self.operands[index], self.branches[index]
        if operand.layer is not None:
            return f"layer {operand.layer}"
        if not branch:
            return "vector"
        return "output" if set(self.branches) == {branch} else f"context {branch.number}"

    def source(self, index: int) -> str:
        """Returns a full description of an operand."""
        operand, branch = self.operands[index], self.branches[index]
        layer = "" if operand.layer is None else f"layer {operand.layer} of "
        what = f"{layer}context {branch.number} at token {operand.length}" if branch else "a vector"
        return what + f" on {operand.model}" * any(each.model != operand.model for each in self.operands)
