"""Resolves the point, layers, positions and heads that a guest names, by NumPy's rules for indices."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from engine.protocol.patches import ONWARDS, Patch, PatchSpans
from engine.protocol.points import POINTS, Edit, Point
from engine.resources.patches import Applied, Patches, Site, Values, check_spans, spans_of
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import Floats

MAX_PATCH_VALUES = 1 << 24

_HOOK = re.compile(r"(?:blocks\.(?P<layer>\d{1,4})\.)?(?:attn\.|mlp\.)?(?:hook_)?(?P<name>\w{1,20})")


class _Slice(Struct):
    start: int | None
    stop: int | None
    step: int | None


_Index = int | list[int] | _Slice | None


class Address(Struct, array_like=True):
    """The activations that a guest has asked for."""

    point: str
    layer: _Index = None
    positions: _Index = None
    head: _Index = None


class Selection(NamedTuple):
    point: Point
    layers: Sequence[int]
    positions: Sequence[int]
    heads: Sequence[int] | None  # It is None if the point has no heads.
    own: tuple[int, ...]  # This is the point's shape at one position.
    axes: list[tuple[int, bool]]  # Each axis has its length, and whether the guest's array keeps it.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(length for length, kept in self.axes if kept)


def _resolved(index: _Index, count: int, owner: str, word: str) -> Sequence[int]:
    if index is None or isinstance(index, _Slice):
        return range(count)[slice(index.start, index.stop, index.step) if index else slice(None)]
    listed = [index] if isinstance(index, int) else index
    for each in listed:
        if not -count <= each < count:
            having = (
                f"{word} 0 to {count - 1}, or -{count} to -1, and not {each}" if count else f"no {word} yet"
            )
            raise ValueError(f"{owner} has {having}")
    return [each % count for each in listed]


def checked_layer(model: ServedModel, layer: int) -> int:
    model.require("layers")
    return _resolved(layer, model.backend.layers, model.name, "layers")[0]


def points_of(model: ServedModel) -> list[Point]:
    return [point for point in POINTS if point in model.backend.points]


def _advice(model: ServedModel, address: Address) -> str:
    """Translates the name of a TransformerLens hook, such as `blocks.9.attn.hook_z`, into a point and a layer."""
    if not (hook := _HOOK.fullmatch(address.point)):
        return ""
    point = "mlp_act" if hook["name"] == "post" else hook["name"]
    if point not in points_of(model):
        return ""
    return f". Use {point!r}" + (f" and the layer {hook['layer']}" if hook["layer"] else "")


def select(model: ServedModel, address: Address, length: int) -> Selection:
    """Returns what the address means in a text of this length. Raises ValueError if the model lacks any of it."""
    if not (point := next((each for each in points_of(model) if each == address.point), None)):
        listed = ", ".join(points_of(model)) or "none"
        raise ValueError(
            f"{model.name} has no point {address.point[:100]!r}; it has {listed}{_advice(model, address)}"
        )
    shapes = model.backend.points[point]
    layers = _resolved(address.layer, model.backend.layers, model.name, "layers")
    if isinstance(layers, range):
        layers = [layer for layer in layers if layer in shapes]
    elif lacking := [layer for layer in layers if layer not in shapes]:
        what, listed = "attention" if point == "pattern" else point, ", ".join(map(str, sorted(shapes)))
        raise ValueError(f"layer {lacking[0]} of {model.name} has no {what}; these layers have: {listed}")
    own, *others = {shapes[layer] for layer in layers or [min(shapes)]}
    if others:
        raise ValueError(
            f"the size of {point} differs between layers of {model.name}; take them one at a time"
        )
    positions = _resolved(address.positions, length, "the context", "positions")
    by_layer = len(layers), not isinstance(address.layer, int)
    by_position = len(positions), not isinstance(address.positions, int)
    if point not in ("z", "pattern"):
        if address.head is not None:
            raise ValueError(f"{point} has no heads; only z and pattern have")
        return Selection(point, layers, positions, None, own, [by_layer, by_position, (own[0], True)])
    heads = _resolved(address.head, own[0], model.name, "heads")
    by_head = len(heads), not isinstance(address.head, int)
    axes = [by_position, by_head, (own[1], True)] if point == "z" else [by_head, by_position, (length, True)]
    return Selection(point, layers, positions, heads, own, [by_layer, *axes])


def patched(
    run: Run, model: ServedModel, patches: Patches, address: Address, length: int, value: Floats | None
) -> tuple[Patches, int]:
    """Returns the patches with the value put in, or taken off, and the first position that may differ."""
    chosen = select(model, address, length)
    if chosen.point == "pattern":
        raise ValueError("pattern can be read, but not patched; patch z to change what a head puts out")
    # Of two equal indices, the last wins.
    layers = {layer: index for index, layer in enumerate(chosen.layers)}
    heads = {None: 0} if chosen.heads is None else {head: index for index, head in enumerate(chosen.heads)}
    blocks = None if value is None else _by_site(value, chosen)
    has_rows = blocks is not None and blocks.shape[2] != 1
    # In a text of one token, a value with a position axis is that token's alone.
    is_single = value is not None and length == 1 and value.ndim >= len(chosen.shape) - chosen.axes[0][1]
    spans: PatchSpans = ((0, ONWARDS, 0),)
    if address.positions is not None or has_rows or is_single:
        spans = spans_of(chosen.positions, has_rows)
    if not spans:
        return patches, ONWARDS
    check_spans(0 if blocks is None else len(spans) * len(layers) * len(heads))
    new: dict[Site, Applied | None] = {}
    held: dict[tuple[int, int], Values] = {}
    for layer, row in layers.items():
        for head, column in heads.items():
            new[chosen.point, layer, head] = None
            if blocks is not None:
                if (place := (row % len(blocks), column % blocks.shape[1])) not in held:
                    held[place] = run.events.definitions.hold(blocks[place], run.allowance)
                patch = Patch(
                    chosen.point, layer, head, spans, held[place].name, 4 * chosen.own[-1] * has_rows
                )
                new[chosen.point, layer, head] = Applied.of(patch, held[place])
    return patches.changed(spans, new)


def patch_of(run: Run, model: ServedModel, edit: Edit) -> Applied:
    """Turns an edit from a recipe back into a patch."""
    model.backend.check_edits((edit,))
    if edit.adds or edit.positions == () or len(edit.heads or ()) != (edit.point == "z"):
        raise ValueError("the edit is not that of a patch")
    size = 4 * model.backend.points[edit.point][edit.layer][-1]
    has_rows = len(edit.values) > size
    spans = ((0, ONWARDS, 0),) if edit.positions is None else spans_of(edit.positions, has_rows)
    values = run.events.definitions.hold(np.frombuffer(edit.values, "<f4"), run.allowance)
    head = edit.heads[0] if edit.heads else None
    return Applied.of(Patch(edit.point, edit.layer, head, spans, values.name, size * has_rows), values)


def _by_site(value: Floats, chosen: Selection) -> Floats:
    """Gives the value the axes layer, head, position and width. An axis along which it broadcasts has length 1."""
    shape = chosen.shape
    sizes = (1,) * (len(shape) - value.ndim) + value.shape
    if len(sizes) > len(shape) or any(own not in (1, size) for own, size in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"a value of shape {value.shape} does not broadcast to this {chosen.point}'s {shape}"
        )
    kept = iter(sizes)
    value = value.reshape([next(kept) if is_kept else 1 for _, is_kept in chosen.axes])
    value = value[:, None] if chosen.heads is None else value.swapaxes(1, 2)
    if value.shape[2] != 1:
        value = np.broadcast_to(value, (*value.shape[:3], chosen.own[-1]))
    if value.size > MAX_PATCH_VALUES:
        raise ValueError(f"the patch has {value.size:,} values; the limit is {MAX_PATCH_VALUES:,}")
    return value
