"""A ggml device whose memory is not the host's: llama.cpp's RPC backend, with a CPU worker on loopback.

ggml then splits the graph and copies inputs as it does for a GPU. Run as a module, this file is the worker.
"""

import contextlib
import ctypes
import gc
import socket
import subprocess
import sys
import time
from pathlib import Path


def spare_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def worker(free=0, real=0, counting=False):
    """Gives its address. It claims to have `free` bytes, and has `real` ones; 0 is all of this machine's.

    With `counting`, what it has taken since its start is no longer free.
    """
    port = spare_port()
    command = [sys.executable, "-m", __name__, *map(str, (port, free, real, int(counting)))]
    process = subprocess.Popen(command, cwd=Path(__file__).parent.parent, stderr=subprocess.DEVNULL)
    try:
        while not listens(port):
            assert process.poll() is None, "the worker did not start"
            time.sleep(0.05)
        yield f"127.0.0.1:{port}"
    finally:
        gc.collect()  # a model that is freed after its worker has gone aborts the process
        process.kill()
        process.wait()


def _serve(port, free, real, counting):
    import psutil

    from engine.backend.native import devices

    (cpu,) = devices._local(devices._CPU)
    idle = psutil.Process().memory_info().rss
    sizes = ctypes.POINTER(ctypes.c_size_t)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, sizes, sizes)
    def get_memory(_, free_bytes, total_bytes):
        taken = counting * (psutil.Process().memory_info().rss - idle)
        free_bytes[0], total_bytes[0] = max(free - taken, 0), free

    if free:  # a device begins with its table of functions, and this is the third
        (ctypes.c_void_p * 3).from_address(cpu.handle)[2] = ctypes.cast(get_memory, ctypes.c_void_p).value
    if real:
        psutil.Process().rlimit(psutil.RLIMIT_AS, (psutil.Process().memory_info().vms + real,) * 2)
    devices.serve(f"127.0.0.1:{port}", 1, [cpu])


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
