"""Steer by a feature of a sparse autoencoder: a safetensors file from SAELens.

Copy `hook_name` and the two switches from its cfg.json. With no `feature`, it takes
the one that `concept` raises most. A scale of 1 adds the stream's own length.
"""

import re

import inferlet
from inferlet import Array


async def main(
    sae: inferlet.File,
    hook_name: str,
    apply_b_dec_to_input: bool = True,
    center_writing_weights: bool = False,
    feature: int | None = None,
    concept: str = "The ship sailed across the ocean",
    prompt: str = "Yesterday I was thinking about",
    scales: list[float] = [0, 0.5, 1],
    max_tokens: int = 24,
) -> list[str]:
    ctx, other = inferlet.Context(), inferlet.Context()
    ctx.fill(prompt)
    other.fill(concept)
    hook = re.fullmatch(r"blocks\.(\d+)\.hook_resid_(pre|post)", hook_name)
    if not hook or (layer := int(hook[1]) - (hook[2] == "pre")) < 0:
        raise ValueError("hook_name must be like blocks.8.hook_resid_post or _pre")
    decoder, width = Array.load(sae, "W_dec"), ctx.model.hidden_size
    if decoder.shape[1:] != (width,):
        raise ValueError(f"W_dec is {decoder.shape}, but the model is {width} wide")
    state = await ctx.hidden(layer)

    if feature is None:
        x = Array.stack([state, await other.hidden(layer)])
        if center_writing_weights:  # as TransformerLens does for GPT-2
            x -= x.mean(1, keepdims=True)
        if apply_b_dec_to_input:
            x -= Array.load(sae, "b_dec")
        x = x @ Array.load(sae, "W_enc") + Array.load(sae, "b_enc")
        if "threshold" in sae.tensors():  # JumpReLU
            x *= x > Array.load(sae, "threshold")
        before, after = x.relu()
        feature = int((after - before).argmax())
        if after[feature] <= before[feature]:
            raise ValueError("the concept raises no feature above the prompt's")
        print(f"Feature {feature}: {before[feature]:.3f} -> {after[feature]:.3f}")
    if not 0 <= feature < len(decoder):
        raise ValueError(f"feature must be from 0 to {len(decoder) - 1}")
    vector = decoder[feature] / decoder[feature].norm() * state.norm()

    async def answer(scale: float) -> str:
        fork = ctx.fork()
        fork.steer(layer, vector, scale)
        text = await fork.generate(max_tokens, temperature=0)
        inferlet.log(feature=feature, scale=scale, text=text)
        return text

    return await inferlet.map(answer, scales)
