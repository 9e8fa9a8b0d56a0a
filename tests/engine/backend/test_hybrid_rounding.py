"""A quantized hybrid that calls itself exact gives the same bits in any chunks, batches and replays."""

import ctypes

import llama_cpp.llama_cpp as llama
import numpy as np
import pytest

from engine.backend.backend import Backend
from engine.protocol.values import ModelOptions
from tests import tiny_families
from tests.engine.backend.test_paging import chunk, forward

X = np.random.default_rng(1).integers(5, 250, 200).tolist()


def run(backend, sizes, texts):
    """Returns the first text's logits. Each text has pages of its own."""
    rows, low = [], 0
    for size in sizes:
        pages = [list(range(1 + 13 * number, 14 + 13 * number)) for number in range(len(texts))]
        chunks = [chunk(own, low, text[low : low + size]) for own, text in zip(pages, texts, strict=True)]
        rows.append(forward(backend, *(each._replace(tiled=False) for each in chunks))[:size])
        low += size
    return np.concatenate(rows)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid", "nemotron_h"])
def test_exact_means_the_same_bits(family, tmp_path):
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama.LLAMA_FTYPE_MOSTLY_Q8_0, 1
    path = tmp_path / "a.gguf"
    assert not llama.llama_model_quantize(
        bytes(tiny_families.saved(family)[1]), bytes(path), ctypes.byref(options)
    )
    backend = Backend(path, ModelOptions(1024, "f16", 1, 0))
    whole = run(backend, [200], [X])
    others = [
        run(backend, [1] * 200, [X]),
        run(backend, [70, 1, 2, 7, 40, 80], [X, X[::-1], X[1:] + X[:1]]),
    ]
    replayed = forward(backend, chunk(list(range(1, 14)), 190, X[190:])._replace(tiled=False))
    same = [np.array_equal(each, whole[-len(each) :]) for each in (*others, replayed)]
    assert all(same) == backend.exact
    backend.close()
