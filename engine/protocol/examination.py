"""Defines recipes, by which a pass is computed again, and the results. They are private, like commands."""

from msgspec import Struct

from engine.protocol.points import Edits
from engine.protocol.values import Flips


class Recipe(Struct, frozen=True):
    """Inputs with all that they depend on, as one long pass over empty pages."""

    model: str
    tokens: list[int]
    positions: list[int]
    flips: Flips = []
    adapters: list[tuple[int, tuple[int, int] | None]] = []  # from an input on: a revision and a seed
    vectors: list[tuple[int, int]] = []  # an input, and the earlier one whose hidden state it is
    tiled: list[tuple[int, int]] = []  # ranges of inputs that take the tiled attention kernel
    edits: list[tuple[int, Edits]] = []  # From each of these inputs on, the given edits apply.
    given: list[tuple[int, bytes]] = []  # Each of these inputs is the given float32 vector.


class WholeVocabulary(Struct, frozen=True):
    pieces: list[bytes]
    special: list[int]


class Attention(Struct, frozen=True):
    """`weights` are float32, by layer, head and then each of the `inputs` that the query sees."""

    layers: list[int]  # These have attention.
    heads: int
    inputs: list[int]
    weights: bytes


class Divergence(Struct, frozen=True, gc=False):
    """Two models' predictions of one token. `kl` is KL(first ‖ second) in nats."""

    kl: float
    best: tuple[int, int]
    logprobs: tuple[float, float]
