"""Logits from paged KV against transformers, with F32 weights and pool, and against llama.cpp's own cache."""

import itertools

import llama_cpp.llama_cpp as llama
import numpy as np
import pytest

from engine.backend.backend import Backend
from engine.backend.native.llama_context import new_context
from engine.protocol.values import ModelOptions
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.work import Batch, Chunk, LogitRow, Pass, pages_for

TOLERANCE = 1e-3


def chunk(pages, start, tokens, positions=None, mask=None, outputs=None):
    positions = range(start, start + len(tokens)) if positions is None else positions
    outputs = range(len(tokens)) if outputs is None else outputs
    arrays = [
        np.array(values, np.int32) for values in (pages[: pages_for(start + len(tokens))], tokens, positions)
    ]
    return Chunk(arrays[0], start, arrays[1], arrays[2], mask, tuple(outputs))


def forward(backend, *chunks):
    for each in chunks:
        backend.check(each)
    rows = [[LogitRow(0) for _ in each.outputs] for each in chunks]
    backend.run(Batch(chunks=list(chunks), rows=rows))
    return np.array([row.values for own in rows for row in own])


def assert_close(ours, expected, tolerance=TOLERANCE):
    assert ours.shape == expected.shape
    assert np.abs(ours - expected).max() < tolerance


def assert_close_in_half_precision(ours, expected):
    """For an f16 pool, which is off by 0.06% of the range on the CPU. A GPU also rounds in its matrix products."""
    assert_close(ours, expected, 0.01 * np.ptp(expected))


@pytest.fixture(
    scope="module",
    params=[
        "row lists",
        "dense fallback",
        pytest.param("device", marks=pytest.mark.slow),
        pytest.param("partly on a device", marks=pytest.mark.slow),
    ],
)
def backend(request, exact_gguf):
    layers = {"device": None, "partly on a device": 12}.get(request.param, 0)
    workers = (request.getfixturevalue("device"),) if layers != 0 else ()
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "dense fallback":
            patch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
        backend = Backend(exact_gguf, ModelOptions(2048, "f32", gpu_layers=layers, workers=workers))
    assert backend._decoder._graph.has_row_lists == (request.param != "dense fallback")
    yield backend
    backend.close()
    vars(backend).clear()  # its tokenizer holds the weights, and pytest holds it


def test_prefill(backend, reference, x):
    assert_close(forward(backend, chunk([1, 2, 3], 0, x[:44])), reference.logits(x[:44]))


def test_decoding_on_scattered_pages(backend, reference, x):
    pages = [100, 3, 77, 128]
    forward(backend, chunk(pages, 0, x[:44], outputs=[]))
    steps = [forward(backend, chunk(pages, index, [x[index]])) for index in range(44, 52)]
    assert_close(np.concatenate(steps), reference.logits(x[:52])[44:])


def test_forks_share_full_pages_and_copy_the_last(backend, reference, x):
    forward(backend, chunk([90, 41, 60], 0, x[:37], outputs=[]))
    backend.copy(60 * 16, 7 * 16, 5)
    left, right = x[100:103], x[200:203]
    ours = forward(backend, chunk([90, 41, 60], 37, left), chunk([90, 41, 7], 37, right))
    assert_close(ours, np.concatenate([reference.logits(x[:37] + tail)[37:] for tail in (left, right)]))


@pytest.mark.parametrize("sizes", [(1, 7, 3), (1, 40, 19)], ids=["short", "long"])
def test_ragged_batch(backend, reference, x, sizes):
    texts = [x[:21], x[50:55], []]
    pages = [[30, 31], [120, 50, 9], [64, 63]]
    forward(backend, *(chunk(own, 0, text, outputs=[]) for own, text in zip(pages, texts[:2], strict=False)))
    tails = [x[300 + 50 * n :][:size] for n, size in enumerate(sizes)]
    ours = forward(backend, *(chunk(pages[n], len(texts[n]), tails[n]) for n in range(3)))
    assert_close(
        ours, np.concatenate([reference.logits(texts[n] + tails[n])[len(texts[n]) :] for n in range(3)])
    )


def test_steps_after_a_larger_ragged_batch_keep_their_masks(exact_gguf, reference, x):
    """llama.cpp's own row lists are longer for two tokens than for nine, and only a fresh context shows it."""
    backend = Backend(exact_gguf, ModelOptions(256, "f32", gpu_layers=0))
    forward(backend, chunk([9], 0, x[:8], outputs=[7]))
    forward(backend, chunk([16], 0, x[:8], outputs=[7]), chunk([9], 8, [x[8]]))
    steps = [forward(backend, chunk([16], at, [x[at]]), chunk([9], at + 1, [x[at + 1]])) for at in (8, 9)]
    backend.close()
    assert_close(np.concatenate(steps), reference.logits(x[:11])[[8, 9, 9, 10]])


def test_a_pass_has_its_own_mask_and_positions(backend, reference, x):
    forward(backend, chunk([11, 70], 0, x[:20], outputs=[]))
    visible = np.tri(24, dtype=bool)
    visible[20:, 4:12] = False  # an attention sink
    visible[22, 21] = visible[23, 22] = False  # and two rival branches
    positions = [*range(20), 20, 21, 21, 500]
    ours = forward(backend, chunk([11, 70], 20, x[20:24], positions[20:], visible[20:]))
    assert_close(ours, reference.logits(x[:24], positions, visible)[20:])


def test_a_pass_longer_than_a_batch_runs_in_chunks(backend, reference, x):
    pages = (np.random.default_rng(0).permutation(128)[:38] + 1).tolist()
    visible = np.tri(600, dtype=bool)
    visible[300:, 100:200] = False
    outputs = [5, 255, 256, 599]
    rows = [LogitRow(1) for _ in outputs]
    scheduler = Scheduler()
    inputs = chunk(pages, 0, x[:600], outputs=outputs)
    scheduler.submit(Pass(1, inputs, rows, lambda low, high: visible[low:high, :high], owner=1, queue=1))
    batches = 0
    while not scheduler.idle:
        backend.run(scheduler.next_batch())
        batches += 1
    assert batches == 3
    assert_close(np.array([row.values for row in rows]), reference.logits(x[:600], None, visible)[outputs])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tokens": np.array([49152, 1], np.int32)}, "token id 49152"),
        ({"positions": np.array([0], np.int32)}, "a position for each token"),
        ({"positions": np.array([0, -1], np.int32)}, "position -1"),
        ({"pages": np.array([0], np.int32)}, "numbered from 1"),
        ({"pages": np.array([129], np.int32)}, "numbered from 1"),
        ({"start": 15}, "do not fill"),
        ({"outputs": (2,)}, "outputs"),
    ],
)
def test_a_pass_that_would_abort_ggml_is_refused(backend, change, reason):
    with pytest.raises(ValueError, match=reason):
        backend.check(chunk([1], 0, [5, 6])._replace(**change))


@pytest.mark.parametrize(("kv_type", "tolerance"), [("f16", 0.01), ("q8_0", 0.1)])
def test_smaller_pools_give_nearly_the_same_probabilities(exact_gguf, reference, x, kv_type, tolerance):
    backend = Backend(exact_gguf, ModelOptions(kv_tokens=64, kv_type=kv_type))
    forward(backend, chunk([4, 2], 0, x[:20], outputs=[]))
    backend.copy(2 * 16, 3 * 16, 4)
    (logits,) = forward(backend, chunk([4, 3], 20, [x[20]]))
    backend.close()
    probs = np.exp(logits - logits.max())
    assert_close(probs / probs.sum(), reference.next_probs(x[:21]), tolerance)


def stock_logits(context, tokens, start):
    batch = llama.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for index, token in enumerate(tokens):
        batch.token[index], batch.pos[index], batch.logits[index] = token, start + index, True
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
    assert llama.llama_decode(context, batch) == 0
    llama.llama_batch_free(batch)
    return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), 49152)).copy()


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_scattered_and_copied_pages_give_the_logits_of_the_stock_cache(quantized_gguf, x, kv_type):
    """Both sides use the same kernels, so this also holds on a device that rounds more than the CPU."""
    backend = Backend(quantized_gguf, ModelOptions(kv_tokens=2048, kv_type=kv_type))
    stock = new_context(backend._weights, 2048, kv_type, backend.threads)
    pages = (np.random.default_rng(0).permutation(127)[:20] + 1).tolist()
    for low, high in itertools.pairwise([0, 200, 244, 251, *range(252, 262)]):
        if low == 251:
            backend.copy(pages[15] * 16, 128 * 16, 11)
            pages[15] = 128
        assert_close(forward(backend, chunk(pages, low, x[low:high])), stock_logits(stock, x[low:high], low))
    llama.llama_free(stock)
    backend.close()
