"""Checks that this build of llama.cpp multiplies quantized weights correctly. A faulty one may crash.

`start.py` runs this module on every build before it installs it. The argument is a folder for scratch files.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from engine.backend.miniature import miniature
from engine.backend.native import devices
from engine.backend.native.decoder import Decoder
from engine.backend.native.weights import Weights
from engine.protocol.errors import EngineError
from engine.scheduler.work import Chunk, Floats, pages_for

_BATCH = 70  # ggml uses other kernels for 64 tokens or more.
_THREADS = 2
_TOLERANCE = 0.05  # This is a share of the logits' range. Sound kernels round activations, so are 0.01 off.


def multiply(path: Path, places: Sequence[devices.Device], extra_buffers: bool = True) -> Floats:
    """Returns the logits of a batch and then of one more token. ggml has different kernels for the two."""
    weights = Weights(path, places=places, extra_buffers=extra_buffers)
    decoder = Decoder(weights, pages_for(_BATCH + 1), "f16", _THREADS)
    tokens = np.arange(_BATCH + 1, dtype=np.int32)

    def forward(low: int, high: int) -> Floats:
        pages, part = tokens[1 : pages_for(high) + 1], tokens[low:high]
        return decoder.forward([Chunk(pages, low, part, part, outputs=tuple(range(high - low)))]).copy()

    try:
        return np.concatenate([forward(0, _BATCH), forward(_BATCH, _BATCH + 1)])
    finally:
        decoder.close()


def check_kernels(folder: Path) -> str:
    """Returns the devices that passed. The expected logits come from the same model as F32, on the CPU."""
    expected = multiply(miniature(folder, quantized=False), [], extra_buffers=False)
    targets = {"the CPU": [], **{gpu.name: [gpu] for gpu in devices.find()[:1]}}
    for name, places in targets.items():
        error = np.abs(multiply(miniature(folder), places) - expected).max() / np.ptp(expected)
        if not error <= _TOLERANCE:
            raise EngineError(
                f"Quantized weights give wrong logits on {name}: off by {error:.0%} of their range."
            )
    return " and ".join(targets)


if __name__ == "__main__":
    print(f"Quantized weights multiply correctly on {check_kernels(Path(sys.argv[1]))}.")
