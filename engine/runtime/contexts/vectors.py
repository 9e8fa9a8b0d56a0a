"""Reads hidden states and attention for a guest, and builds the steering that it asks for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from engine.runtime.arrays import held
from engine.runtime.contexts.context import Context
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import LogitRow, Readout, Steering


def checked_layer(model: ServedModel, layer: int) -> int:
    model.require("layers")
    count = model.backend.layers
    if not -count <= layer < count:
        raise ValueError(f"{model.name} has layers 0 to {count - 1}, or -{count} to -1, and not {layer}")
    return layer % count


def _read(
    run: Run, model: ServedModel, row: LogitRow, compute: Callable[[], Any], accept: Callable[[Any], Any]
) -> int:
    def deliver(result: Any) -> None:
        if ticket in run.tickets:
            run.tickets.resolve(ticket, accept(result))

    ticket = run.tickets.issue()
    model.submit(Readout(run.id, row, lambda _: compute(), deliver))
    return ticket


def hidden(context: Context, layer: int, caller: Caller) -> tuple[held.Described, int]:
    run, model = context.run, context.model
    layer = checked_layer(model, layer)
    row = context.tapped(caller)
    array = held.reserve(run, [model.backend.hidden_size], (context.id, len(context.tokens), layer))

    def compute() -> None:
        assert row.layers
        assert row.layers.values is not None
        array.values = np.array(row.layers.values[layer])

    return array.described, _read(run, model, row, compute, lambda _: None)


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
        return held.encoded(by_token)

    return _read(context.run, model, row, compute, str)


def steering(
    run: Run, model: ServedModel, earlier: Steering | None, layer: int, vector: held.Operand | None
) -> Steering | None:
    """Returns `earlier` with that layer's vector replaced. Without a vector, the layer's vector is removed."""
    layers, layer = dict(earlier.layers) if earlier else {}, checked_layer(model, layer)
    layers.pop(layer, None)
    if vector:
        layers[layer] = held.model_vector(run, model, vector).copy()
    return run.events.define_steering(Steering.of(layers)) if layers else None
