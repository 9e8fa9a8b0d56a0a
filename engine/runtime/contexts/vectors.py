"""Reads hidden states and attention for a guest, and builds the steering that it asks for."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.resources.memory_allowance import Charge
from engine.runtime.contexts.context import Context
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import Floats, LogitRow, Readout, Steering

MAX_ENTRY = 1e6  # Far larger values would overflow in a norm, and spoil the pool for other runs.
_OVERHEAD = 400  # A handle takes about this many bytes.

Terms = list[tuple[int, float]]  # This is a sum of vectors. Each term is a handle and a factor.


@dataclass(eq=False, slots=True)
class HiddenState:
    model: ServedModel
    values: Floats
    charge: Charge
    origin: tuple[int, int, int] | None = None  # These are the context, its length and the layer.


def encoded(values: Floats) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def checked_layer(model: ServedModel, layer: int) -> int:
    model.require("layers")
    count = model.backend.layers
    if not -count <= layer < count:
        raise ValueError(f"{model.name} has layers 0 to {count - 1}, or -{count} to -1, and not {layer}")
    return layer % count


def _charge(run: Run, model: ServedModel) -> Charge:
    return Charge(run.allowance, 4 * model.backend.hidden_size + _OVERHEAD)


def _read(
    run: Run, model: ServedModel, row: LogitRow, compute: Callable[[], Any], accept: Callable[[Any], Any]
) -> int:
    def deliver(result: Any) -> None:
        if ticket in run.tickets:
            run.tickets.resolve(ticket, accept(result))

    ticket = run.tickets.issue()
    model.submit(Readout(run.id, row, lambda _: compute(), deliver))
    return ticket


def hidden(context: Context, layer: int, caller: Caller) -> int:
    run, model = context.run, context.model
    layer, charge = checked_layer(model, layer), _charge(run, model)
    row, length = context.tapped(caller), len(context.tokens)
    handle = next(run.handle_numbers)

    def compute() -> Floats:
        assert row.layers
        assert row.layers.values is not None
        return np.array(row.layers.values[layer])

    def accept(values: Floats) -> int:
        run.handles[handle] = HiddenState(model, values, charge, (context.id, length, layer))
        return handle

    return _read(run, model, row, compute, accept)


def attention(context: Context, layer: int | None, head: int | None, caller: Caller) -> int:
    model = context.model
    model.require("attention")
    having, layers = model.backend.attention_layers, slice(None)
    if layer is not None:
        if (layer := checked_layer(model, layer)) not in having:
            listed = ", ".join(map(str, having))
            raise ValueError(f"layer {layer} of {model.name} has no attention; these layers have: {listed}")
        layers = slice(having.index(layer), having.index(layer) + 1)
    if head is not None and not 0 <= head < model.backend.heads:
        raise ValueError(f"{model.name} has heads 0 to {model.backend.heads - 1}, and not {head}")
    (row, weights, indices, _), length = context.attended(caller), len(context.tokens)

    def compute() -> str:
        assert weights.values is not None
        by_token = np.zeros(length, np.float32)
        by_token[indices] = weights.values[layers][:, slice(None) if head is None else [head]].mean((0, 1))
        return encoded(by_token)

    return _read(context.run, model, row, compute, str)


def make(run: Run, model: ServedModel, data: bytes) -> int:
    if len(data) != 4 * (size := model.backend.hidden_size):
        raise ValueError(f"a vector of {model.name} has {size} values, not {len(data) // 4}")
    return run.keep(HiddenState(model, np.frombuffer(data, "<f4"), _charge(run, model)))


def summed(run: Run, terms: Terms, model: ServedModel | None = None) -> Floats:
    """Returns the weighted sum. With a `model`, the sum must have a size and values that the model takes."""
    states = [run.lookup(handle, HiddenState) for handle, _ in terms]
    sizes = {len(state.values) for state in states} | ({model.backend.hidden_size} if model else set())
    if len(sizes) != 1 or not states:
        listed = " and ".join(map(str, sorted(sizes))) or "no"
        raise ValueError(f"vectors of {listed} values do not go together")
    total = np.zeros(sizes.pop())
    with np.errstate(all="ignore"):
        for state, (_, factor) in zip(states, terms, strict=True):
            total += np.float64(factor) * state.values
        if not np.abs(total).max() <= (most := MAX_ENTRY if model else float(np.finfo(np.float32).max)):
            raise ValueError(f"a vector's values must lie within ±{most:g}")
    return total.astype(np.float32)


def steering(
    run: Run, model: ServedModel, earlier: Steering | None, layer: int, terms: Terms
) -> Steering | None:
    """Returns `earlier` with that layer's vector replaced. Without terms, the layer's vector is removed."""
    layers, layer = dict(earlier.layers) if earlier else {}, checked_layer(model, layer)
    layers.pop(layer, None)
    if terms:
        layers[layer] = summed(run, terms, model)
    return run.events.define_steering(Steering.of(layers)) if layers else None
