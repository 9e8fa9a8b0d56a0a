"""Reads and replaces a transformers model's activations with hooks."""

import contextlib

import numpy as np
import torch


def _modules(block):
    """For each point: its module, and whether it is that module's input."""
    found = {"resid_pre": (block, True), "mlp_out": (block.mlp, False), "resid_post": (block, False)}
    if hasattr(block, "attn"):
        found["z"] = block.attn.c_proj, True
    elif hasattr(block, "self_attn"):
        found["z"] = block.self_attn.o_proj, True
    return found


@contextlib.contextmanager
def hooked(reference, change=lambda point, layer, values: None):
    """`change` may write to each point's values, by position. Gives a dict that gets each point's layers."""
    heads, seen, handles = reference.model.config.num_attention_heads, {}, []

    def visit(point, layer, given):
        own = (given[0] if isinstance(given, tuple) else given).clone().contiguous()
        values = own[0].numpy().reshape(own.shape[1], *[heads] * (point == "z"), -1)
        change(point, layer, values)
        seen.setdefault(point, []).append(values.copy())
        return (own, *given[1:]) if isinstance(given, tuple) else own

    for layer, block in enumerate(reference._blocks):
        for point, (module, is_input) in _modules(block).items():
            register = module.register_forward_pre_hook if is_input else module.register_forward_hook
            handles.append(register(lambda *given, point=point, layer=layer: visit(point, layer, given[-1])))
    try:
        yield seen
    finally:
        for handle in handles:
            handle.remove()


def setting(*patches):
    """Each patch is a point, a layer, an index by position and head, and a value."""

    def change(point, layer, values):
        for *place, index, value in patches:
            if place == [point, layer]:
                values[index] = value

    return change


def logprobs(reference, tokens, *patches):
    with hooked(reference, setting(*patches)):
        return reference.logprobs(tokens)


def activations(reference, tokens, *patches):
    with hooked(reference, setting(*patches)) as seen, torch.no_grad():
        reference.logits(tokens)
    return {point: np.array(layers) for point, layers in seen.items()}
