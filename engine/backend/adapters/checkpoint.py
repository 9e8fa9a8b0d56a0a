"""Saves and reads an adapter's whole state as safetensors. docs/adapters.md describes the format."""

import json
import struct
from dataclasses import asdict

import numpy as np
import safetensors
import safetensors.numpy

from engine.backend.adapters.adapter import AdapterSettings, AdapterWeights, Geometry, Layer
from engine.scheduler.work import Floats

FORMAT = "pie-workbench-adapter"
VERSION = 1

# For each array of a Layer, this has the names of its down and up parts.
_NAMES = (
    ("qkv_down_weight", "qkv_up_weight"),
    ("qkv_down_sigma", "qkv_up_sigma"),
    ("ps_down", "ps_up"),
    ("pc_down", "pc_up"),
    ("diag_C_down", "diag_C_up"),
)


def encode(weights: AdapterWeights, geometry: Geometry) -> bytes:
    tensors = {}
    for index, (*arrays, sigma) in enumerate(weights.layers):
        tensors[f"layer_sigma.{index}"] = np.array([sigma], np.float32)
        for names, array in zip(_NAMES, arrays, strict=True):
            parts = geometry.split(np.asarray(array))
            tensors |= {f"{name}.{index}": part for name, part in zip(names, parts, strict=True)}
    facts = {**asdict(weights.settings), **_shape(geometry), "version": VERSION}
    metadata = {"format": FORMAT, **{key: json.dumps(value) for key, value in facts.items()}}
    return safetensors.numpy.save(tensors, metadata)


def decode(data: bytes, geometry: Geometry) -> AdapterWeights:
    """Raises a ValueError that says why, if `data` is not a checkpoint for this model."""
    if data.startswith((b"PK\3\4", b"\x80\2\x8a")):
        raise ValueError("the checkpoint is a torch.save pickle, which is never opened; only safetensors is")
    try:
        tensors = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(f"the checkpoint is not a whole safetensors file ({error})") from None
    (size,) = struct.unpack_from("<Q", data)
    settings = _settings(json.loads(data[8 : 8 + size]).get("__metadata__") or {}, geometry)

    def read(name: str, shape: tuple[int, ...]) -> Floats:
        tensor = tensors.get(name)
        if not tensor or tensor["dtype"] != "F32" or tuple(tensor["shape"]) != shape:
            raise ValueError(f"the checkpoint lacks {name} as F32 of shape {shape}")
        values = np.frombuffer(tensor["data"], "<f4")
        if not np.isfinite(values).all():
            raise ValueError(f"the checkpoint's {name} holds values that are not finite")
        if name.startswith(("diag_C", "layer_sigma")) and values.min() < 0:
            raise ValueError(f"the checkpoint's {name} holds negative values")
        return values

    down_shape, up_shape = (geometry.hidden, 3 * settings.rank), (settings.rank, sum(geometry.widths))
    layers = []
    for index in range(geometry.layers):
        arrays = [
            np.concatenate([read(f"{down}.{index}", down_shape), read(f"{up}.{index}", up_shape)])
            for down, up in _NAMES
        ]
        layers.append(Layer._make([*arrays, read(f"layer_sigma.{index}", (1,)).item()]))
    return AdapterWeights(settings, layers)


def _shape(geometry: Geometry) -> dict[str, object]:
    return {"num_layers": geometry.layers, "in_features": geometry.hidden, "out_features": [*geometry.widths]}


def _settings(metadata: dict[str, str], geometry: Geometry) -> AdapterSettings:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"the file is safetensors, but its format is not {FORMAT}")
    if (version := metadata.get("version", "")) != str(VERSION):
        raise ValueError(f"the checkpoint has format version {version[:20]}; this release reads {VERSION}")
    try:
        shape = {key: json.loads(metadata[key]) for key in _shape(geometry)}
        rank, population = int(metadata["rank"]), int(metadata["population_size"])
        alpha, fraction, sigma = (float(metadata[key]) for key in ("alpha", "mu_fraction", "initial_sigma"))
    except (KeyError, ValueError, RecursionError) as error:
        raise ValueError(f"the checkpoint's metadata is damaged ({type(error).__name__}: {error})") from None
    if shape != _shape(geometry):
        raise ValueError(f"the checkpoint is for a model with {shape}, but this one has {_shape(geometry)}")
    return AdapterSettings(rank, alpha, population, fraction, sigma)
