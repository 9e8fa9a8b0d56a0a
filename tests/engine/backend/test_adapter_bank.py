"""Adapters in the backend: fused projections, the dense fallback, and more variants than the bank has slots."""

import numpy as np
import pytest

from engine.backend import adapter_slots
from engine.backend.adapters.adapter import Adapter, AdapterSettings, AdapterWeights
from engine.backend.backend import Backend
from engine.models.convert import convert
from engine.protocol.values import ModelOptions
from tests import tiny_models
from tests.engine.backend.test_paging import assert_close, chunk, forward
from tests.reference import Reference

TOKENS = [5, 40, 77, 200, 9]


def fuse(tensors):
    """One matrix for Q, K and V, as Phi-3 and GPT-2 have."""
    for layer in range(2):
        parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight") for part in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(parts)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bank")
    tiny_models.save(folder, tiny_models.byte_level())
    convert(folder, folder / "separate.gguf", "tiny", "F32", lambda *_: None)
    tiny_models.rewrite(folder / "separate.gguf", folder / "fused.gguf", change_tensors=fuse)
    return folder


@pytest.mark.parametrize("place", ["row lists", "dense fallback", "device"])
@pytest.mark.parametrize("form", ["separate", "fused"])
def test_variants_of_any_rank_match_transformers_as_the_bank_grows_and_overflows(
    folder, monkeypatch, form, place, request
):
    options = ModelOptions(
        512, "f32", workers=(request.getfixturevalue("device"),) if place == "device" else ()
    )
    if place == "dense fallback":
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
    backend, reference = Backend(folder / f"{form}.gguf", options), Reference(folder)
    geometry = backend.geometry
    assert geometry == (2, 128, (256, 128, 128))
    monkeypatch.setattr(adapter_slots, "BANK_BYTES", 3 * 4 * 2 * geometry.size(16))  # three slots at rank 16
    low, high = Adapter(), Adapter()
    for adapter, rank in ((low, 2), (high, 11)):
        adapter.weights = AdapterWeights.initial(geometry, AdapterSettings(rank, 3, 1, 1, 0.05), rank)

    def expected(variant):
        if variant is None:
            return reference.logits(TOKENS)
        weights, tensors = variant[0].weights, {}
        for layer in range(2):
            parts = geometry.split(weights.perturbed(layer, variant[1]))
            tensors[f"qkv_down_weight.{layer}"], tensors[f"qkv_up_weight.{layer}"] = parts
        with reference.adapted(tensors, 3 / weights.settings.rank):
            return reference.logits(TOKENS)

    for variants in (
        [(low, 1), None],
        [(low, 1), None, *((high, seed) for seed in range(1, 7))],
        [(high, 6), (low, 1)],
    ):
        chunks = [
            chunk([page], 0, TOKENS)._replace(adapter=variant) for page, variant in enumerate(variants, 1)
        ]
        assert_close(forward(backend, *chunks), np.concatenate([expected(variant) for variant in variants]))
    assert np.abs(expected((low, 1)) - expected(None)).max() > 0.1
    backend.close()
