"""A pool on the CPU takes memory as it is written. Giving memory back changes no result."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from engine.backend.backend import Backend
from engine.backend.native import ggml
from engine.protocol.values import ModelOptions
from engine.scheduler.work import Chunk

TOKENS = np.arange(5, 205, dtype=np.int32)
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops released pages at once")


def chunk(pages, start, end):
    positions = np.arange(start, end, dtype=np.int32)
    return Chunk(np.array(pages, np.int32), start, TOKENS[start:end], positions, outputs=(end - start - 1,))


def resident(mapping):
    """Asks the system how many bytes of a mapping are in memory."""
    size = mapping.end - mapping.start
    flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(mapping.start), ctypes.c_size_t(size), flags)
    return sum(flag & 1 for flag in flags.raw) * mmap.PAGESIZE


@pytest.fixture(params=["f16", "q8_0"])
def decoder(tiny, request):
    backend = Backend(tiny, ModelOptions(400_000, request.param, 1, 0))
    yield backend._decoder
    backend.close()
    assert not backend._decoder._context.host.mappings


@linux
def test_a_pool_is_resident_only_where_it_is_in_use(decoder):
    mappings = decoder._context.host.mappings.values()
    pool = max(mappings, key=lambda each: each.end - each.start)
    loaded, pages = resident(pool), list(range(9000, 9013))
    assert loaded < (pool.end - pool.start) / 10  # This leaves room for a huge page in each tensor.
    decoder.forward([chunk(pages, 0, 200)])
    written, everything = resident(pool), sum(map(resident, mappings))
    assert written > loaded
    decoder.release_memory(range(2, 25_001))
    assert resident(pool) <= loaded
    assert sum(map(resident, mappings)) - resident(pool) < (everything - written) / 4


def test_page_0_is_zero_after_the_load(decoder):
    assert not any(ggml.host_rows(tensor)[:16].any() for tensor in decoder._graph.pool_tensors)


def test_releasing_the_pages_around_a_context_changes_none_of_its_steps(decoder):
    def steps(pages, between):
        decoder.forward([chunk(pages, 0, 40)])
        for end in range(41, 47):
            between()
            yield decoder.forward([chunk(pages, end - 1, end)]).copy()

    pages = [31, 7, 9]
    others = [page for page in range(1, 100) if page not in pages]
    expected = list(steps(pages, lambda: None))
    assert np.array_equal(list(steps(pages, lambda: decoder.release_memory(others))), expected)
    assert np.array_equal(list(steps(pages, lambda: decoder.release_memory([]))), expected)
