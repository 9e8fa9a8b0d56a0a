"""A ggml device whose memory is not the host's: llama.cpp's RPC backend, with a CPU worker on loopback.

ggml then splits the graph and copies inputs as it does for a GPU. Run with a port, this file is the worker.
"""

import contextlib
import ctypes
import gc
import socket
import subprocess
import sys
import time
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import llama_cpp.llama_cpp as llama
from llama_cpp._ggml import libggml


def _function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((name, libggml))


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def worker():
    """Gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    process = subprocess.Popen([sys.executable, __file__, str(port)], stdout=subprocess.DEVNULL)
    try:
        while not _listens(port):
            assert process.poll() is None, "the worker did not start"
            time.sleep(0.05)
        yield port
    finally:
        gc.collect()  # a model that is freed after its worker has gone aborts the process
        process.kill()
        process.wait()


def use(port, monkeypatch):
    """Models that are loaded from now on go to the device. It is not registered, which could not be undone."""
    backend = _function("ggml_backend_rpc_add_server", c_void_p, c_char_p)(b"127.0.0.1:%d" % port)
    devices = (c_void_p * 2)(_function("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)(backend, 0))
    defaults = llama.llama_model_default_params

    def with_device():
        options = defaults()
        options.devices = ctypes.cast(devices, c_void_p)
        return options

    monkeypatch.setattr(llama, "llama_model_default_params", with_device)


if __name__ == "__main__":
    cpu = c_void_p(_function("ggml_backend_dev_by_type", c_void_p, c_int)(0))
    serve = _function("ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    serve(b"127.0.0.1:" + sys.argv[1].encode(), None, 1, 1, ctypes.byref(cpu))
