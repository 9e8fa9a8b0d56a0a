"""transformers, the source of expected values."""

import contextlib

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Reference:
    def __init__(self, name):
        self.name = name
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )

    @property
    def tokenizer(self):
        if not hasattr(self, "_tokenizer"):
            self._tokenizer = AutoTokenizer.from_pretrained(self.name)
        return self._tokenizer

    def encode(self, text):
        return self.tokenizer(text).input_ids

    def chat(self, *turns, prompt=False):
        messages = [{"role": role, "content": content} for role, content in turns]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)

    @torch.no_grad()
    def _forward(self, tokens, positions=None, visible=None, **outputs):
        if positions is None and visible is None:
            return self.model(torch.tensor([list(tokens)]), use_cache=False, **outputs)
        count = len(tokens)
        visible = torch.tensor(np.tri(count, dtype=bool) if visible is None else visible)
        positions = torch.tensor([list(range(count) if positions is None else positions)])

        def additive(seen):
            return torch.zeros(1, 1, count, count).masked_fill(~seen, torch.finfo(torch.float32).min)

        mask, config = additive(visible), self.model.config
        if window := getattr(config, "sliding_window", None):  # a given mask replaces the model's own
            near = additive(visible & (positions.T - positions < window))
            mixed = "sliding_attention" in (getattr(config, "layer_types", None) or ())
            mask = {"full_attention": mask, "sliding_attention": near} if mixed else near
        return self.model(
            torch.tensor([list(tokens)]), attention_mask=mask, position_ids=positions, **outputs
        )

    def logits(self, *inputs):
        return self._forward(*inputs).logits[0].numpy()

    def attention(self, *inputs):
        """By layer, head, query and key."""
        found = self._forward(*inputs, output_attentions=True).attentions
        return torch.cat([layer for layer in found if layer is not None]).numpy()

    @property
    def attention_layers(self):
        having = [any(name.endswith("q_proj") for name, _ in block.named_modules()) for block in self._blocks]
        return np.flatnonzero(having).tolist()

    @property
    def _blocks(self):
        base = self.model.base_model
        return base.h if hasattr(base, "h") else base.layers

    @contextlib.contextmanager
    def _hooked(self, hook):
        """It gets a layer and its output, which it may change."""
        handles = [
            block.register_forward_hook(
                lambda _, __, out, layer=layer: hook(layer, out[0] if isinstance(out, tuple) else out)
            )
            for layer, block in enumerate(self._blocks)
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def layer_outputs(self, *inputs):
        """By layer and token, without the final norm."""
        found = []
        with self._hooked(lambda _, output: found.append(output[0].numpy().copy())):
            self._forward(*inputs)
        return np.array(found)

    def steered(self, vectors, rows):
        def add(layer, output):
            if layer in vectors:
                output[0, rows] += torch.as_tensor(vectors[layer])

        return self._hooked(add)

    @torch.no_grad()
    def head(self, states):
        base = self.model.base_model
        name = next(name for name in ("norm", "ln_f", "norm_f", "embedding_norm") if hasattr(base, name))
        logits = self.model.lm_head(getattr(base, name)(torch.as_tensor(states)))
        logits /= getattr(self.model.config, "logits_scaling", 1)
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        return (cap * torch.tanh(logits / cap) if cap else logits).numpy()

    @torch.no_grad()
    def lens(self, tokens):
        """Each layer's log-probabilities for what follows. The last hidden state has had the norm already."""
        *early, last = (
            state[0, -1] for state in self._forward(tokens, output_hidden_states=True).hidden_states[1:]
        )
        states = torch.stack([*map(self.model.model.norm, early), last])
        return self.model.lm_head(states).double().log_softmax(-1).numpy()

    @contextlib.contextmanager
    def adapted(self, tensors, scale):
        """With the LoRA whose means are in a checkpoint's `tensors`."""
        hooks = []
        for index, layer in enumerate(self.model.model.layers):
            projections = [getattr(layer.self_attn, f"{name}_proj") for name in "qkv"]
            downs = torch.tensor(tensors[f"qkv_down_weight.{index}"]).chunk(3, 1)
            ups = torch.tensor(tensors[f"qkv_up_weight.{index}"]).split(
                [each.out_features for each in projections], 1
            )
            for projection, down, up in zip(projections, downs, ups, strict=True):
                hooks.append(
                    projection.register_forward_hook(
                        lambda _, inputs, output, down=down, up=up: output + scale * inputs[0] @ down @ up
                    )
                )
        yield
        for hook in hooks:
            hook.remove()

    def logprobs(self, tokens):
        return torch.from_numpy(self.logits(tokens)).double().log_softmax(-1).numpy()

    def next_probs(self, tokens):
        return np.exp(self.logprobs(tokens)[-1])

    def greedy(self, tokens, count):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[-count:]
