"""Workers whose devices lack row lists. Run as a module, this file is such a worker."""

import ctypes
import gc
import os
import subprocess
import sys
from ctypes import c_bool, c_int, c_void_p
from pathlib import Path

import pytest

from engine.backend.native import devices, ggml, workers
from engine.backend.native.decoder import Decoder
from engine.backend.native.weights import Weights
from engine.protocol.values import ModelOptions
from tests.mock_device import listens, spare_port


@pytest.mark.parametrize(
    ("head_size", "ours", "row_lists"),
    [
        (0, True, {"f16": False}),
        pytest.param(128, True, {"f16": False}, marks=pytest.mark.slow),
        pytest.param(64, True, {"f16": True, "f32": False, "q8_0": False}, marks=pytest.mark.slow),
        pytest.param(0, False, {"f16": False}, marks=pytest.mark.slow),
    ],
    ids=["an AMD card", "for other heads", "for these heads", "llama.cpp's own worker"],
)
def test_a_worker_gets_only_the_row_lists_that_its_device_takes(tiny, head_size, ours, row_lists):
    """The model's heads have 64 numbers. Each decoder compares its logits with llama.cpp's as it opens."""
    from tests.support import wait_until

    port = spare_port()
    command = [sys.executable, "-m", __name__, *map(str, (port, head_size, int(ours)))]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: listens(port))
            weights = Weights(tiny, places=devices.find_for(ModelOptions(workers=(f"127.0.0.1:{port}",))))
            found = {}
            for kv_type in row_lists:
                decoder = Decoder(weights, 4, kv_type, 1)
                found[kv_type] = decoder._graph.has_row_lists
                decoder.close()
            del weights, decoder
        finally:
            gc.collect()  # A model that is freed after its worker has gone aborts the process.
            process.kill()
    assert found == row_lists


def _serve(port, head_size, ours):
    """Poses as a GPU that takes row lists for one head size and f16 alone, and that aborts on any others."""
    (cpu,) = devices._local(devices._CPU)
    table, kept = (c_void_p * 10).from_address(cpu.handle), []
    call = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)

    def replace(table, place, callback):
        kept.append(callback)
        table[place] = ctypes.cast(callback, c_void_p).value

    def supports(_, op):
        node = ggml.tensor_at(op)
        if node.op != ggml.op("FLASH_ATTN_EXT") or not node.src[5]:
            return True
        keys = ggml.tensor_at(node.src[1])
        return (keys.ne[0], keys.type) == (head_size, ggml.F16)

    def new_backend(*arguments, stock=call(table[5])):  # noqa: B008
        functions = (c_void_p * 14).from_address(backend := stock(*arguments))

        def compute(backend, graph, stock=call(functions[13])):  # noqa: B008
            if not all(supports(None, node) for node in ggml.nodes(graph)):
                os.abort()
            return stock(backend, graph)

        replace(functions, 13, call(compute))
        return backend

    replace(table, 3, ctypes.CFUNCTYPE(c_int, c_void_p)(lambda _: devices._DISCRETE))
    replace(table, 5, call(new_backend))
    replace(table, 9, ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p)(supports))
    if not ours:
        workers.advertise = lambda _: None
    devices.serve(f"127.0.0.1:{port}", 1, [cpu])


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
