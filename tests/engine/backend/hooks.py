"""Reads and edits the points of a transformers model by hooks, as the source of expected values."""

import contextlib

import numpy as np
import torch

_MIXERS = "self_attn", "attn", "attention", "linear_attn", "conv", "mamba"
_MLPS = "mlp", "feed_forward", "shared_mlp"


def _child(module, *names):
    return next((getattr(module, name) for name in names if getattr(module, name, None) is not None), None)


class Hooks:
    """`sites` has a module for each point and layer, says whether the point is its input, and has a factor."""

    def __init__(self, reference):
        self._reference, self.sites = reference, {}
        config = reference.model.config
        scale, kind = getattr(config, "residual_multiplier", 1), config.model_type
        parallel = kind in ("gpt_neox", "phi", "cohere")
        for layer, block in enumerate(reference._blocks):
            mixer, mlp = _child(block, *_MIXERS), _child(block, *_MLPS)
            if kind == "nemotron_h":  # A layer is a mixer or an MLP.
                mixer, mlp = (None, block.mixer) if hasattr(block.mixer, "up_proj") else (block.mixer, None)
            after_mlp = _child(block, "post_feedforward_layernorm")  # With it, the mixer has a post-norm too.
            before_mlp = _child(block, "pre_feedforward_layernorm") or mlp
            if not after_mlp:
                before_mlp = _child(block, "post_attention_layernorm", "ln_2", "ffn_norm")
            attends = _child(mixer, "q_proj", "qkv_proj", "c_attn", "query_key_value", "q_a_proj")
            has_experts = hasattr(block, "block_sparse_moe")  # Granite adds their result to that of `mlp`.
            found = {
                "resid_pre": (block, True, 1),
                "z": (attends and _child(mixer, "o_proj", "c_proj", "out_proj", "dense"), True, 1),
                "attn_out": (block.post_attention_layernorm if after_mlp else mixer, False, scale),
                "resid_mid": (mixer and mlp and not parallel and before_mlp, True, 1),
                "mlp_act": (_child(mlp, "down_proj", "c_proj", "w2", "fc2", "dense_4h_to_h"), True, 1),
                "mlp_out": (after_mlp or mlp, False, scale),
                "resid_post": (block, False, 1),
            }
            if has_experts:
                self._add_experts(block)
            self.sites |= {(point, layer): each for point, each in found.items() if each[0]}

    @staticmethod
    def _add_experts(block):
        """Moves the experts' result into that of the shared MLP, so that one hook sees their sum."""
        if "summed" not in vars(block):
            block.summed = held = []
            block.block_sparse_moe.register_forward_hook(lambda _, __, out: held.append(out) or out * 0)
            block.shared_mlp.register_forward_hook(lambda _, __, out: out + held.pop())

    def run(self, tokens, edits=()):
        """Returns the logits, and the values by site. `pattern` has the axes head, position and key."""
        found = {}

        def visit(site, tensor, factor):
            rows = tensor.view(len(tokens), -1)
            for edit in sorted(edits, key=lambda edit: not edit.adds):
                if (edit.point, edit.layer) == site:
                    self._apply(edit, rows, factor)
            found[site] = rows.numpy() * np.float32(factor)

        with contextlib.ExitStack() as stack:
            for site, (module, is_input, factor) in self.sites.items():
                register = module.register_forward_pre_hook if is_input else module.register_forward_hook
                stack.enter_context(register(lambda *seen, s=site, f=factor: visit(s, _first(seen[-1]), f)))
            result = self._reference._forward(tokens, output_attentions=True)
        layers = [layer for point, layer in self.sites if point == "z"]
        patterns = [each[0].numpy() for each in result.attentions if each is not None]
        found |= {("pattern", layer): each for layer, each in zip(layers, patterns, strict=True)}
        return result.logits[0].numpy(), found

    def _apply(self, edit, rows, factor):
        by_head = rows.view(
            len(rows), self._reference.model.config.num_attention_heads if edit.heads else 1, -1
        )
        values = torch.tensor(np.frombuffer(edit.values, np.float32)) / factor
        positions, heads = edit.positions or range(len(rows)), list(edit.heads or [0])
        if len(values) > 1:
            values = values.view(-1, len(heads), by_head.shape[2])
        for position, own in zip(positions, values.expand(len(positions), len(heads), -1), strict=True):
            by_head[position, heads] = own + by_head[position, heads] if edit.adds else own


def _first(values):
    return values[0] if isinstance(values, tuple) else values
