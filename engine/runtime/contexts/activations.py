"""Reads a context's activations for a guest, and builds the patches and steering that it asks for."""

from collections.abc import Callable
from typing import Any

from engine.backend.arrays.requests import checked_size
from engine.resources.patches import Steering
from engine.runtime.arrays import held
from engine.runtime.contexts import selection
from engine.runtime.contexts.context import Context
from engine.runtime.contexts.selection import Address, checked_layer
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import LogitRow, Read, Readout

Awaited = tuple[held.Described, int]  # The array has its values once the ticket is resolved.


def _ticket(context: Context, row: LogitRow, compute: Callable[[], Any] = lambda: None) -> int:
    """Returns a ticket for what `compute` gives after the row's pass."""
    tickets = context.run.tickets

    def deliver(result: Any) -> None:
        if ticket in tickets:
            tickets.resolve(ticket, result)

    ticket = tickets.issue()
    context.model.submit(Readout(context.run.id, row, lambda _: compute(), deliver))
    return ticket


def read(context: Context, address: Address, caller: Caller) -> Awaited:
    run, length = context.run, context.checked_length()
    chosen = selection.select(context.model, address, length)
    size, array = checked_size(chosen.shape), None

    def make() -> Read:
        nonlocal array
        array = held.reserve(run, chosen.shape)
        wanted = Read(chosen.point, chosen.layers, chosen.positions, chosen.own, chosen.heads, length)
        array.values = wanted.values.reshape(chosen.shape)
        return wanted

    if size:
        row = context.read(min(chosen.positions), max(chosen.positions) + 1, make, caller)
    else:
        row = LogitRow(0, due=True, values=make().values)
    assert array
    return array.described, _ticket(context, row, lambda: array and None)  # The run pays until the pass ends.


def hidden(context: Context, layer: int, caller: Caller) -> Awaited:
    run, model = context.run, context.model
    layer, row = checked_layer(model, layer), context.tapped(caller)
    array = held.reserve(run, [model.backend.hidden_size], (context.id, len(context.tokens), layer))

    def compute() -> None:
        assert row.outputs
        array.values = row.outputs.values[layer, 0].copy()

    return array.described, _ticket(context, row, compute)


def attention(context: Context, layer: int | None, head: int | None, caller: Caller) -> int:
    context.model.require("attention")
    chosen = selection.select(context.model, Address("pattern", layer, None, head), 0)
    row, found, _ = context.attended(caller)
    layers, heads = [found.layers.index(each) for each in chosen.layers], list(chosen.heads or ())
    return _ticket(context, row, lambda: held.encoded(found.values[layers][:, heads, 0].mean((0, 1))))


def patch(context: Context, address: Address, value: held.Operand | None, caller: Caller) -> None:
    run, length = context.run, len(context.tokens)
    values = None if value is None else held.model_input(run, value)
    patches, first = selection.patched(run, context.model, context.patches, address, length, values)
    context.set_patches(patches, first, caller)


def steering(
    run: Run, model: ServedModel, earlier: Steering | None, layer: int, vector: held.Operand | None
) -> Steering | None:
    """Returns `earlier` with that layer's vector replaced. Without a vector, the layer's vector is removed."""
    layer = checked_layer(model, layer)
    data = held.model_vector(run, model, vector).tobytes() if vector else None
    return Steering.changed(earlier, layer, data)
