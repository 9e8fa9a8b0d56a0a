"""What the backend does differently on a device with memory of its own."""

import math
from contextlib import contextmanager

import llama_cpp.llama_cpp as llama
import numpy as np
import pytest

from engine.backend.adapters.adapter import Adapter, AdapterSettings, AdapterWeights
from engine.backend.backend import Backend
from engine.backend.device_traits import traits_for
from engine.backend.layout import FILES, TRAINED
from engine.backend.native import devices, ggml
from engine.backend.native.attention import AttentionInputs
from engine.backend.native.survey import ROWS
from engine.models.memory_estimate import facts_from, header_and_size
from engine.protocol.values import ModelOptions
from engine.runtime.serving import placement
from engine.runtime.serving.fitting import Room
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.work import LogitRow, Pass, Read
from tests import mock_device, tiny_families
from tests.engine.backend.test_paging import assert_close, assert_close_in_half_precision, chunk, forward
from tests.reference import Reference

X = np.random.default_rng(0).integers(3, 250, 700).tolist()
PAGES = list(range(1, 65))


@contextmanager
def loaded(path, workers=(), tokens=1024, kv_type="f32", **options):
    options = {"gpu_layers": None if workers else 0, "workers": workers} | options
    backend = Backend(path, ModelOptions(tokens, kv_type, 1, **options))
    try:
        yield backend
    finally:
        backend.close()
        vars(backend).clear()  # Its tokenizer holds the weights, which must go before their worker does.


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny.parent)


@pytest.fixture
def backend(tiny, device):
    with loaded(tiny, (device,)) as backend:
        yield backend


def scheduled(backend, inputs):
    """Runs one pass through a scheduler. Returns the sizes of its batches, and its logits."""
    scheduler, rows = Scheduler(sizes=backend.batch_sizes), [LogitRow(1) for _ in inputs.outputs]
    scheduler.submit(Pass(1, inputs, rows, owner=1, queue=1))
    sizes = []
    while not scheduler.idle:
        backend.run(batch := scheduler.next_batch())
        sizes.append(len(batch.chunks[0].tokens))
    return sizes, np.array([row.values for row in rows])


def test_a_device_prefills_in_larger_chunks_than_the_cpu(tiny, backend, reference):
    inputs = chunk(PAGES, 0, X, outputs=[500, 699])
    sizes, logits = scheduled(backend, inputs)
    assert sizes == [512, 188]
    assert_close(logits, reference.logits(X)[[500, 699]])
    with loaded(tiny) as cpu:
        assert scheduled(cpu, inputs)[0] == [256, 256, 188]


def test_a_larger_chunk_has_no_more_rows_of_logits(backend, reference):
    sizes, logits = scheduled(backend, chunk(PAGES, 0, X, outputs=range(100, 700)))
    assert sizes == [356, 256, 88]
    assert_close(logits, reference.logits(X)[100:])

    read = Read("resid_post", [3], range(700), (backend.hidden_size,))
    assert scheduled(backend, chunk(PAGES, 0, X, outputs=[699])._replace(reads=(read,)))[0] == [256, 256, 188]
    assert_close(backend.head(read.values[0]), reference.logits(X))


@pytest.mark.parametrize("place", ["device", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_default_settings_through_a_prefill_forks_a_compaction_and_an_adapter(
    tiny, device, reference, place
):
    if place == "gpu" and not devices.find():
        pytest.skip("there is no GPU, or llama.cpp was built without it")
    with loaded(tiny, (device,) * (place == "device"), 16384, "f16", gpu_layers=None) as backend:
        assert backend.warning is None
        shared = (np.random.default_rng(1).permutation(900)[:32] + 1).tolist()
        sizes, logits = scheduled(backend, chunk(shared, 0, X[:510], outputs=[0, 300, 509]))
        assert sizes == [510]
        assert_close_in_half_precision(logits, reference.logits(X[:510])[[0, 300, 509]])

        # These steps pass a multiple of 256 slots, where the row lists grow.
        forks = [[*shared[:31], 1000 + 2 * fork, 1001 + 2 * fork] for fork in range(4)]
        backend.move([(shared[31] * 16, own[31] * 16, 14) for own in forks])
        tails = [X[520 + 10 * fork :][:5] for fork in range(4)]
        steps = [
            forward(
                backend, *(chunk(own, 510 + at, [tail[at]]) for own, tail in zip(forks, tails, strict=True))
            )
            for at in range(5)
        ]
        expected = [reference.logits(X[:510] + tail)[510:] for tail in tails]
        assert_close_in_half_precision(np.array(steps), np.stack(expected, 1))

        forward(backend, chunk([950], 0, X[:15]))
        backend.move([(950 * 16 + 4, 950 * 16 + 1, 11)])  # This drops the tokens 1 to 3.
        visible = np.tri(16, dtype=bool)
        visible[15, 1:4] = False
        ours = forward(backend, chunk([950], 12, X[15:16], [15]))
        assert_close_in_half_precision(ours, reference.logits(X[:16], None, visible)[15:])

        adapter, geometry, tensors = Adapter(), backend.geometry, {}
        adapter.weights = AdapterWeights.initial(geometry, AdapterSettings(2, 3, 1, 1, 0.05), 1)
        for layer in range(geometry.layers):
            parts = geometry.split(adapter.weights.perturbed(layer, 7))
            tensors[f"qkv_down_weight.{layer}"], tensors[f"qkv_up_weight.{layer}"] = parts
        with reference.adapted(tensors, 3 / 2):
            adapted = reference.logits(X[:5])
        ours = forward(backend, chunk([951], 0, X[:5])._replace(adapter=(adapter, 7)), chunk([952], 0, X[:5]))
        assert_close_in_half_precision(ours, np.concatenate([adapted, reference.logits(X[:5])]))
        assert np.abs(adapted - ours[5:]).max() > 0.03 * np.ptp(adapted)


def pool_of(backend):
    return [ggml.rows_of(tensor, np.arange(256)) for tensor in backend._decoder._graph.pool_tensors]


@pytest.mark.parametrize(
    ("moves", "crosses"),
    [([(16, 160, 16), (40, 100, 7), (50, 200, 0)], False), ([(20, 16, 12), (40, 28, 9)], True)],
    ids=["apart", "overlapping"],
)
def test_cells_are_copied_on_the_device_unless_they_overlap(tiny, metered, moves, crosses):
    address, counters = metered
    with loaded(tiny, (address,)) as backend:
        forward(backend, chunk(PAGES, 0, X[:48]))
        expected = pool_of(backend)
        for rows in expected:
            for source, target, count in moves:
                rows[target : target + count] = rows[source : source + count].copy()
        counters[1] = 0
        backend.move(moves)
        assert (counters[1] > expected[0][0].nbytes) == crosses
        np.testing.assert_array_equal(pool_of(backend), expected)


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
@pytest.mark.parametrize("sizes", [[1] * 4, [1] * 9, [3, 1, 2, 1], [20] * 2], ids=str)
def test_row_lists_are_never_longer_in_all_than_the_pool(tiny, device, monkeypatch, family, sizes):
    """Metal copies the keys and values of every entry. Gemma 4's last layers have lists of their own."""
    folder, path = (tiny.parent, tiny) if family == "llama" else tiny_families.saved(family)
    entries, attach = [], AttentionInputs.attach

    def watch(inputs, splicer, index, *others):
        attach(inputs, splicer, index, *others)
        entries.append(math.prod(ggml.tensor_at(ggml.tensor_at(splicer.nodes[index]).src[ROWS]).ne))

    with loaded(path, (device,), 1008) as backend:
        forward(backend, chunk([9, 4], 0, X[:32]))
        monkeypatch.setattr(AttentionInputs, "attach", watch)
        tails = [X[40 + 20 * fork :][:size] for fork, size in enumerate(sizes)]
        ours = forward(
            backend, *(chunk([9, 4, 50 - 2 * n, 51 - 2 * n], 32, own) for n, own in enumerate(tails))
        )
    assert max(entries) == (1024 if sizes == [1] * 4 else 256)
    reference = Reference(folder)
    assert_close(ours, np.concatenate([reference.logits(X[:32] + own)[32:] for own in tails]), 5e-3)


def test_the_fit_counts_what_metal_sets_aside_for_attention(tiny):
    header, size = header_and_size(tiny)
    facts = facts_from("it", header, size, ModelOptions(), False)

    def growth(backend):
        needs = placement._needs(tiny, header, facts, "q8_0", traits_for({backend}))
        large, small = (needs.on([Room("gpu", 1 << 30)], 5, tokens)[0] for tokens in (8192, 4096))
        return (large - small) / 4096

    # A token has 2 heads of 64 keys and 64 values in a layer. Metal makes two copies of them in f16.
    assert growth("MTL") - growth("CUDA") == 2 * (2 * 128 * 2)
    assert growth("CUDA") == 4 * 2 * 128 * 34 / 32 + 2 * 512


def test_adapters_have_ranks_at_which_cuda_keeps_its_graphs(tiny, backend):
    def ranks(backend):
        weights = AdapterWeights.initial(backend.geometry, AdapterSettings(2, 3, 1, 1, 0.05), 1)
        backend._space.adapters.assign([(weights, 1)])
        backend._decoder.open_bank(FILES, {(0, "ffn_up"): 40}, 2)
        banks = backend._decoder._graph.banks
        return [
            {ggml.tensor_at(up).ne[0] for _, up in banks[sign].pairs.values()} for sign in (TRAINED, FILES)
        ]

    assert ranks(backend) == [{32}, {64}]
    with loaded(tiny) as cpu:
        assert ranks(cpu) == [{8}, {40}]


def test_attention_that_the_device_cannot_compute_is_announced(tiny, device, reference):
    with loaded(tiny, (device,)) as backend:
        assert backend.warning is None
    with mock_device.lacking(device, "FLASH_ATTN_EXT"), loaded(tiny, (device,), gpu_layers=4) as backend:
        assert "heads have size 64. So 3 of its layers attend on the CPU" in backend.warning
        assert_close(forward(backend, chunk([7, 3], 0, X[:20])), reference.logits(X[:20]))


def test_the_cpus_logits_are_not_copied_to_llama_cpps_output_buffer(tiny, reference):
    with loaded(tiny) as cpu:
        assert_close(forward(cpu, chunk([1], 0, X[:5]), chunk([2], 0, X[:3]))[5:], reference.logits(X[:3]))
        assert not np.ctypeslib.as_array(
            llama.llama_get_logits(cpu._decoder._context._handle), (8, 320)
        ).any()
