"""A ggml device whose memory is not the host's: llama.cpp's RPC backend, with a CPU worker on loopback.

ggml then splits the graph and copies inputs as it does for a GPU. Run as a module, this file is the worker.
"""

import contextlib
import ctypes
import gc
import mmap
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path


def spare_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def worker(free=0, real=0, counting=False, meter=""):
    """Gives its address. It claims to have `free` bytes, and has `real` ones; 0 is all of this machine's.

    With `counting`, what it has taken since its start is no longer free. `meter` is for `metered_worker`.
    """
    port = spare_port()
    command = [sys.executable, "-m", __name__, *map(str, (port, free, real, int(counting))), meter]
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


@contextlib.contextmanager
def metered_worker():
    """Gives its address, and a pair of counters that may be reset: the bytes to the worker, and those from it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (file := Path(folder, "counters")).write_bytes(bytes(16))
        with worker(meter=str(file)) as address:
            yield address, _counters(file)


@contextlib.contextmanager
def lacking(address, operation):
    """Makes ggml believe that a worker has no kernel for an operation, as a GPU may not."""
    from engine.backend.native import devices, ggml

    (device,) = devices._of_worker(address, address)
    table = (ctypes.c_void_p * 10).from_address(device.handle)  # The tenth function is `supports_op`.
    supports = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)(
        lambda _, node: ggml.tensor_at(node).op != ggml.op(operation)
    )
    stock, table[9] = table[9], ctypes.cast(supports, ctypes.c_void_p).value
    try:
        yield
    finally:
        table[9] = stock


def _counters(file):
    with Path(file).open("r+b") as opened:
        return memoryview(mmap.mmap(opened.fileno(), 0)).cast("q")


def _relay(port, inner_port, counters):
    """It runs in the worker's process, because the client holds the GIL during some transfers."""

    def pass_on(source, target, direction):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                counters[direction] += len(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    while not listens(inner_port):
        time.sleep(0.05)
    server = socket.create_server(("127.0.0.1", port))
    while True:
        near, far = server.accept()[0], socket.create_connection(("127.0.0.1", inner_port))
        for ends in ((near, far, 0), (far, near, 1)):
            threading.Thread(target=pass_on, args=ends, daemon=True).start()


def _serve(port, free, real, counting, meter):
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
    if meter:
        outer_port, port = port, spare_port()
        threading.Thread(target=_relay, args=(outer_port, port, _counters(meter)), daemon=True).start()
    devices.serve(f"127.0.0.1:{port}", 1, [cpu])


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:5]), sys.argv[5])
