"""What the backend does differently on a device with memory of its own."""

from contextlib import contextmanager

import numpy as np
import pytest

from engine.backend.backend import Backend
from engine.protocol.values import ModelOptions
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.work import LogitRow, Pass, Read
from tests.engine.backend.test_paging import assert_close, chunk
from tests.reference import Reference

X = np.random.default_rng(0).integers(3, 250, 700).tolist()
PAGES = list(range(1, 65))


@contextmanager
def loaded(path, workers=(), tokens=1024, **options):
    options = {"gpu_layers": None if workers else 0, "workers": workers} | options
    backend = Backend(path, ModelOptions(tokens, "f32", 1, **options))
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
