"""Sparse autoencoders with random weights, and a way to hand files to an example."""

import asyncio

import numpy as np
from safetensors.numpy import save_file

from workbench.client.environment import RunEnvironment, read_files
from workbench.client.uploads import uploaded

FEATURES = 64


def random_tensors(width):
    """They have SAELens's names and shapes."""
    shapes = {"W_enc": (width, FEATURES), "b_enc": FEATURES, "W_dec": (FEATURES, width), "b_dec": width}
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def handed(engine, path):
    """Returns the `files` of a launch whose arguments name the path."""

    async def request(command):
        return engine.ask(command)

    supplies = RunEnvironment().supplies(read_files([str(path)], [str(path)]))
    return asyncio.run(uploaded(supplies, request)).files


def required(engine, name, folder):
    """Returns the arguments and the files that an example cannot run without."""
    if name != "sae_steering":
        return [], []
    width = engine.do("return inferlet.model().hidden_size").value
    save_file(random_tensors(width), path := folder / "sae.safetensors")
    return [f"--sae={path}", "--hook-name=blocks.1.hook_resid_post"], handed(engine, path)
