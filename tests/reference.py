"""transformers, the source of expected values."""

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
    def logits(self, tokens, positions=None, visible=None):
        count = len(tokens)
        visible = torch.tensor(np.tri(count, dtype=bool) if visible is None else visible)
        mask = torch.zeros(count, count).masked_fill(~visible, torch.finfo(torch.float32).min)
        positions = torch.tensor([list(range(count) if positions is None else positions)])
        inputs = torch.tensor([list(tokens)])
        return self.model(inputs, attention_mask=mask[None, None], position_ids=positions).logits[0].numpy()

    def logprobs(self, tokens):
        return torch.from_numpy(self.logits(tokens)).double().log_softmax(-1).numpy()

    def next_probs(self, tokens):
        return np.exp(self.logprobs(tokens)[-1])

    def greedy(self, tokens, count):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[-count:]
