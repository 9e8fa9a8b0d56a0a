"""Names the points at which a model's activations can be read, and defines an edit of them."""

from typing import Literal, get_args

from msgspec import Struct

# These are TransformerLens's names, in the order in which a layer computes them.
Point = Literal["resid_pre", "pattern", "z", "attn_out", "resid_mid", "mlp_act", "mlp_out", "resid_post"]
POINTS: tuple[Point, ...] = get_args(Point)

# For each point that a model has, and each layer that has it, this is the shape of one position's value.
# That is `(width,)`, or `(heads, head_size)` for `z`. For `pattern` it is `(heads,)`, and the keys come on top.
PointShapes = dict[Point, dict[int, tuple[int, ...]]]


class Edit(Struct, frozen=True):
    """Replaces the activations at a point of one layer, or adds to them.

    `values` are float32. They are one number, one row for all positions, or one row for each of `positions`.
    A row has the point's width, or that of the `heads` in their order.
    At one point of a layer, additions come first. Of two replacements, the later one wins.
    """

    point: Point
    layer: int
    values: bytes
    positions: tuple[int, ...] | None = None  # No position is listed twice. None stands for every input.
    heads: tuple[int, ...] | None = None  # Only `z` has heads. No head is listed twice.
    adds: bool = False


Edits = tuple[Edit, ...]
