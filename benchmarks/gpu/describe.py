"""Prints this machine's GPUs, and the paths that the engine takes for a model. Exits 3 if it runs on the CPU."""

import platform
import sys

import llama_cpp

from benchmarks.gpu.stages import NO_GPU
from engine.backend.build import gpu_backends
from engine.backend.native import devices
from engine.backend.native.decoder import Decoder
from engine.backend.native.weights import Weights
from engine.models.fetch_and_convert import prepare
from engine.models.sources import parse_source, ready_file
from engine.protocol.values import spelled_size
from engine.scheduler.work import pages_for


def main(model: str) -> int:
    print(f"System: {platform.platform()}, Python {platform.python_version()}")
    print(f"llama-cpp-python {llama_cpp.__version__}, built for: {', '.join(gpu_backends()) or 'the CPU'}")
    for device in (found := devices.find()):
        free, total = map(spelled_size, device.memory())
        print(f"GPU: {device.name}, with {free} free of {total}")
    weights = Weights(ready_file(parse_source(model)) or prepare(model, lambda *_, **__: None))
    decoder = Decoder(weights, pages_for(4096), "f16", 1)
    print(f"Model: {weights.description}, on {weights.device}. It has passed the self-check.")
    print(f"Attention: {'row lists' if decoder.has_row_lists else 'a masked window of the pool'}")
    print(f"Logits are reduced on: {'the device' if decoder.can_summarize else 'the host'}")
    print(f"Tokens in a batch: {decoder.batch_sizes.tokens}")
    print(f"Warning: {decoder.warning or 'none'}")
    decoder.close()
    return 0 if found else NO_GPU


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
