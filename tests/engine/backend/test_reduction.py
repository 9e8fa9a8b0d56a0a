"""Logits that a device has reduced, against NumPy's reduction of the whole rows."""

import numpy as np
import pytest

from engine.backend.adapters.adapter import AdapterSettings, AdapterWeights
from engine.backend.native import devices
from tests import mock_device, tiny_families, tiny_models
from tests.engine.backend.test_devices import X, loaded
from tests.engine.backend.test_paging import chunk


def steps(count, start=0):
    return [chunk([1 + row], start, [X[row + start]]) for row in range(count)]


def check(decoder, chunks, temperatures, slots=None):
    rows = decoder.forward(chunks, slots).copy()
    found, whole_row = decoder.summarize(chunks, slots, temperatures)
    np.testing.assert_allclose(fetched := [whole_row(row) for row in range(len(rows))], rows, atol=1e-3)
    compare(found, np.array(fetched), temperatures)
    return found


def compare(found, rows, temperatures):
    ids = np.argsort(-rows, kind="stable")[:, :64]
    np.testing.assert_array_equal(found.ids, ids)
    np.testing.assert_array_equal(found.logits, np.take_along_axis(rows, ids, 1))
    x = rows.astype(np.float64) - rows.max(1, keepdims=True)
    np.testing.assert_allclose(found.totals, np.exp(x).sum(1), rtol=1e-4)
    np.testing.assert_allclose(found.means, (np.maximum(x, -1e9) * np.exp(x)).sum(1), rtol=1e-4)
    np.testing.assert_allclose(found.masses, np.exp(x / np.array(temperatures)[:, None]).sum(1), rtol=1e-4)
    assert [each.dtype for each in found] == [np.intp, np.float32, np.float64, np.float64, np.float64]


@pytest.mark.parametrize(
    "place",
    [
        "cpu",
        "device",
        pytest.param("partly on a device", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
def test_summaries_are_those_of_the_whole_rows(tiny, device, place):
    if place == "gpu" and not devices.find():
        pytest.skip("there is no GPU, or llama.cpp was built without it")
    layers = {"cpu": 0, "partly on a device": 2}.get(place)
    with loaded(tiny, (device,) * ("device" in place), 4096, gpu_layers=layers) as backend:
        decoder = backend._decoder
        assert decoder.can_summarize == (place != "cpu")
        for count in (1, 3, 70, 256):
            check(decoder, steps(count), np.linspace(0.2, 3, count))
        check(decoder, [chunk([9, 8], 0, X[:20], outputs=[19]), *steps(2)], [1, 2, 3])
        check(decoder, steps(3), [3, 2, 1])

        # This step takes the last one's graph, with other temperatures.
        found, whole_row = decoder.summarize(steps(3, 1), None, [0, 1, 0.5])
        compare(found, np.array([whole_row(row) for row in range(3)]), [1e-5, 1, 0.5])
        decoder.forward(steps(3))
        with pytest.raises(RuntimeError, match="are gone"):
            whole_row(0)

        weights = AdapterWeights.initial(backend.geometry, AdapterSettings(2, 3, 1, 1, 0.05), 1)
        slots = backend._space.prepare(steps(2), [None, (weights, 5)])
        plain, adapted = check(decoder, steps(2), [1, 1]), check(decoder, steps(2), [1, 1], slots)
        assert np.isclose(plain.totals, adapted.totals, rtol=1e-4).tolist() == [True, False]


def test_a_device_that_lacks_a_kernel_does_not_offer_summaries(tiny, device):
    with mock_device.lacking(device, "TOP_K"), loaded(tiny, (device,)) as backend:
        assert not backend._decoder.can_summarize


def with_head(tiny, folder, change):
    def change_tensors(tensors):
        tensors["output.weight"] = change(tensors["output.weight"].copy())

    tiny_models.rewrite(tiny, folder / "head.gguf", change_tensors=change_tensors)
    return folder / "head.gguf"


@pytest.mark.parametrize("copies", [5, 160])
def test_the_lower_id_wins_a_tie_however_many_tokens_are_in_it(tiny, device, tmp_path, copies):
    path = with_head(tiny, tmp_path, lambda head: np.tile(head[: 320 // copies], (copies, 1)))
    with loaded(path, (device,)) as backend:
        found = check(backend._decoder, steps(4), [1] * 4)
    assert (found.logits[:, 0] == found.logits[:, 4]).all()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_only_the_candidates_cross_to_the_host(tiny, metered, family):
    address, counters = metered
    with loaded(tiny if family == "llama" else tiny_families.saved(family)[1], (address,)) as backend:
        decoder, row_bytes = backend._decoder, 4 * len(backend.tokenizer.pieces)

        def received(run, start):
            backend._space.prepare(chunks := steps(4, start), [None] * 4)
            counters[1] = 0
            return run(chunks), counters[1]

        received(decoder.forward, 0)
        assert received(decoder.forward, 1)[1] >= 4 * row_bytes
        for start in (2, 3):  # The first of these also asks the worker for the sizes of a new graph.
            (found, whole_row), count = received(lambda own: decoder.summarize(own, None, [2] * 4), start)
        # A row has 96 ids, their logits and three sums. The protocol adds some bytes to each answer.
        assert 4 * 780 <= count < 4 * 780 + 200 < 4 * row_bytes
        rows = np.array([whole_row(row) for row in range(4)])
        assert 4 * row_bytes <= counters[1] - count < 4 * row_bytes + 200
        compare(found, rows, [2] * 4)


def test_a_barred_token_adds_nothing_and_an_infinite_one_spoils_only_its_row(tiny, device, tmp_path):
    def make_infinite(head):  # The sign of a row's first hidden value decides which infinity token 7 gets.
        head[7, 0] = np.inf
        return head

    with loaded(with_head(tiny, tmp_path, make_infinite), (device,)) as backend:
        found, whole_row = backend._decoder.summarize(steps(16), None, [0.7] * 16)
        rows = np.array([whole_row(row) for row in range(16)])
    barred = rows[:, 7] < 0
    assert 0 < barred.sum() < 16
    assert np.isnan(found.totals).tolist() == (~barred).tolist()
    compare(found._make(each[barred] for each in found), rows[barred], [0.7] * barred.sum())


def test_a_head_that_caps_its_logits(device):
    with loaded(tiny_families.saved("gemma4_text")[1], (device,)) as backend:
        check(backend._decoder, steps(3), [0.5, 1, 2])
