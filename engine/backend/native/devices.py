"""The devices that a model's layers can go to: this machine's GPUs, or llama.cpp's RPC workers."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from engine.backend.device_traits import Traits, traits_for
from engine.backend.native import workers
from engine.backend.native.ggml import bind, libggml
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions

_CPU, _DISCRETE, _INTEGRATED = 0, 1, 2

_count = bind("ggml_backend_dev_count", c_size_t, library=libggml)
_at = bind("ggml_backend_dev_get", c_void_p, c_size_t, library=libggml)
_registry = bind("ggml_backend_reg_by_name", c_void_p, c_char_p, library=libggml)
_function = bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
_count_in = bind("ggml_backend_reg_dev_count", c_size_t, c_void_p)
_at_in = bind("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
_registry_of = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_registry_name = bind("ggml_backend_reg_name", c_char_p, c_void_p)
_type = bind("ggml_backend_dev_type", c_int, c_void_p)
_description = bind("ggml_backend_dev_description", c_char_p, c_void_p)
_memory = bind("ggml_backend_dev_memory", None, *[c_void_p] * 3, slow=True)


class Device(NamedTuple):
    handle: int
    name: str

    def free_bytes(self) -> int | None:
        """None if it does not tell."""
        free, total = self.memory()
        return free if total else None

    def memory(self) -> tuple[int, int]:
        """Returns its free bytes, and all its bytes."""
        free, total = c_size_t(), c_size_t()
        _memory(self.handle, ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value


def _local(kind: int) -> list[Device]:
    handles = [_at(index) for index in range(_count())]
    return [Device(handle, _description(handle).decode()) for handle in handles if _type(handle) == kind]


def _rpc(name: bytes, result: Any, *arguments: Any) -> Any:
    if not (registry := _registry(b"RPC")):
        raise EngineError("llama.cpp was built without RPC. Build it again with -DGGML_RPC=ON.")
    return ctypes.CFUNCTYPE(result, *arguments)(_function(registry, name))


def _of_worker(address: str, relay: str) -> list[Device]:
    if not (registry := _rpc(b"ggml_backend_rpc_add_server", c_void_p, c_char_p)(relay.encode())):
        raise EngineError(f"No RPC worker of this version of llama.cpp answers at {address}.")
    return [Device(_at_in(registry, index), f"worker {address}") for index in range(_count_in(registry))]


def find() -> list[Device]:
    """This machine's GPUs."""
    return _local(_DISCRETE) or _local(_INTEGRATED)


def discrete_bytes() -> int:
    """Returns all the memory of the GPUs that do not share the host's."""
    return sum(device.memory()[1] for device in _local(_DISCRETE))


def find_for(options: ModelOptions) -> list[Device]:
    if options.gpu_layers == 0:
        return []
    pairs = zip(options.workers, options.relays or options.workers, strict=True)
    return [device for pair in pairs for device in _of_worker(*pair)] or find()


def traits_of(devices: Sequence[Device]) -> Traits:
    return traits_for({_registry_name(_registry_of(device.handle)).decode() for device in devices})


def own() -> list[Device]:
    """What this machine offers as a worker."""
    return find() or _local(_CPU)


def handles(devices: Sequence[Device]) -> Any:
    """As a C array that ends with a null."""
    return (c_void_p * (len(devices) + 1))(*[device.handle for device in devices])


def serve(address: str, threads: int, devices: Sequence[Device]) -> None:
    """Be a worker. It returns only if it cannot listen."""
    workers.advertise([device.handle for device in devices])
    start = _rpc(b"ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    start(address.encode(), None, threads, len(devices), handles(devices))
