"""Patches each of GPT-2's heads in turn, against a loop of transformers' hooks. Both sides compute in F32."""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.racing import Lap, Rival, Standing, Target
from benchmarks.table.field import Field, timed
from engine.protocol import events

_REPOSITORY = "openai-community/gpt2"
MODEL = f"{_REPOSITORY}:F32"
_CLEAN = "<|endoftext|>When Mary and John went to the store, John gave a drink to"
_CORRUPT = "<|endoftext|>When Mary and John went to the store, Mary gave a drink to"
_ANSWERS = " Mary John"
_TOLERANCE = 0.02  # This is in logits. ggml looks GELU up in a table of half-precision numbers.
_SOURCE = b"""
import asyncio
import inferlet

async def main(prompt: list[int], clean: list[int], answers: list[int], first: int):
    source, corrupt = inferlet.Context(), inferlet.Context()
    source.extend(clean)
    corrupt.extend(prompt)
    model, positions = source.model, slice(first, None)
    z = await source.read("z", positions=positions)

    async def difference(layer, head):
        ctx = corrupt.fork()
        ctx.patch("z", layer, z[layer, :, head], positions, head)
        right, wrong = await (await ctx.logits()).logprob(answers)
        return right - wrong

    heads = [(layer, head) for layer in range(model.layers) for head in range(model.heads)]
    return await asyncio.gather(*(difference(*each) for each in heads))
"""


@dataclass(eq=False)
class _Differences:
    """The logit difference under each head's patch. Two sides are equal if they agree on every head."""

    values: list[float]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Differences) and np.allclose(self.values, other.values, 0, _TOLERANCE)


class _Hooks:
    """The peer. It computes logits only for the last token, as ours does."""

    def __init__(self, threads: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.set_num_threads(threads)
        model: Any = AutoModelForCausalLM.from_pretrained(_REPOSITORY, dtype=torch.float32)
        self._model = model.requires_grad_(False)
        self._projections = [block.attn.c_proj for block in self._model.transformer.h]
        encode = AutoTokenizer.from_pretrained(_REPOSITORY).encode
        self.clean, self.corrupt, self.answers = map(encode, (_CLEAN, _CORRUPT, _ANSWERS))

    def patch_each(self, first: int) -> _Differences:
        """The tokens before `first` run once, and every patched pass gets their keys and values."""
        import torch

        heads, z, found = self._model.config.n_head, list[Any](), list[float]()

        def patch(layer: int, head: int, _: object, inputs: Any) -> None:
            inputs[0].unflatten(2, (heads, -1))[:, :, head] = z[layer][:, first:, head]

        def keep(_: object, inputs: Any) -> None:
            z.append(inputs[0].unflatten(2, (heads, -1)))

        with torch.inference_mode():
            hooks = [each.register_forward_pre_hook(keep) for each in self._projections]
            self._model.transformer(torch.tensor([self.clean]), use_cache=False)
            for hook in hooks:
                hook.remove()
            start, rest = torch.tensor([self.corrupt]).tensor_split([first], 1)
            cache = self._model.transformer(start)[1] if first else None
            for layer, head in np.ndindex(len(z), heads):
                with self._projections[layer].register_forward_pre_hook(partial(patch, layer, head)):
                    result = self._model(rest, deepcopy(cache), use_cache=bool(first), logits_to_keep=1)
                right, wrong = result.logits[0, -1, self.answers].tolist()
                found.append(right - wrong)
        return _Differences(found)


def heads(field: Field) -> Iterator[Standing]:
    """Before the first token that differs, a head's output is the same in both prompts, so it needs no patch."""
    hooks = _Hooks(field.threads)
    shared = int(np.not_equal(hooks.clean, hooks.corrupt).argmax())

    def patch_each(first: int, number: int) -> _Differences:
        lists = {"clean": hooks.clean, "answers": hooks.answers}
        flags = [f"--{name}={','.join(map(str, ids))}" for name, ids in lists.items()]
        seen = field.run(_SOURCE, number, hooks.corrupt, *flags, f"--first={first}")
        value = next(event.value for event in reversed(seen) if isinstance(event, events.RunEnded))
        return _Differences(json.loads(value or ""))

    def ours(first: int, number: int) -> Lap:
        return timed(partial(patch_each, first, number))

    def loop(name: str, first: int, target: float | None) -> Rival:
        return Rival(name, {"": lambda _: timed(partial(hooks.patch_each, first))}, Target(target))

    plain = "a loop of transformers hooks"
    rivals = [loop(plain, 0, 0.5), loop("that loop with a KV cache", shared, None)]
    yield from field.race("144 heads, patched where the prompts differ", partial(ours, shared), rivals, 7)
    yield from field.race("144 heads, patched at all 15 tokens", partial(ours, 0), [loop(plain, 0, 0.5)], 7)
