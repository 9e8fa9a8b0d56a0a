"""Gives a llama.cpp context memory that is resident only where it has been written, and can be given back.

llama.cpp clears its KV buffer and its output buffer as soon as it has them, which makes all of both resident.
So we take over the allocator of ggml's CPU buffer type, and hand out fresh mappings, which are zero already.
"""

import ctypes
import mmap
import sys
import threading
from contextlib import suppress
from ctypes import CFUNCTYPE, c_char, c_int, c_size_t, c_uint8, c_void_p

from engine.backend.native.ggml import bind, buffer_from

_COMPUTE_USAGE = 2
_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Free = CFUNCTYPE(None, c_void_p)
_Clear = CFUNCTYPE(None, c_void_p, c_uint8)


class _BufferType(ctypes.Structure):
    """The start of `struct ggml_backend_buffer_type` of the pinned llama-cpp-python."""

    _fields_ = (("get_name", c_void_p), ("allocate", c_void_p))


class _Buffer(ctypes.Structure):
    """`struct ggml_backend_buffer` of the pinned llama-cpp-python."""

    _fields_ = (
        ("free", c_void_p),
        ("functions_before_clear", c_void_p * 8),
        ("clear", c_void_p),
        ("functions_after_clear", c_void_p * 4),
        ("type", c_void_p),
        ("data", c_void_p),
        ("size", c_size_t),
        ("usage", c_int),
    )


_cpu_type = _BufferType.from_address(bind("ggml_backend_cpu_buffer_type", c_void_p)())
_stock_allocate = _Allocate(_cpu_type.allocate)
_current = threading.local()  # Its `owner` gets the buffers that this thread allocates.


class _Mapping:
    def __init__(self, size: int, owner: "HostMemory") -> None:
        if sys.platform == "win32":
            self.memory = mmap.mmap(-1, size)
        else:  # The system would keep the contents of a shared mapping, whatever we advise.
            self.memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.start = ctypes.addressof(c_char.from_buffer(self.memory))
        self.end = self.start + size
        self.owner = owner
        self.cleared = False

    def release(self, start: int, end: int) -> None:
        """Gives back the system's pages that lie wholly between two addresses."""
        low = -(-(start - self.start) // mmap.PAGESIZE) * mmap.PAGESIZE
        high = (end - self.start) // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform != "win32" and low < high:
            advice = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE
            with suppress(OSError):  # The system refuses if the process's memory is locked.
                self.memory.madvise(advice, low, high - low)


_mappings: dict[int, _Mapping] = {}  # The key is the address of the ggml buffer.


class HostMemory:
    """Owns the CPU buffers that ggml allocates inside its `with` blocks. It ignores a device's memory.

    Memory that has been released stays usable. It then holds either zeros or its old values.
    """

    def __init__(self) -> None:
        self.mappings: dict[int, _Mapping] = {}

    def __enter__(self) -> None:
        _current.owner = self

    def __exit__(self, *_: object) -> None:
        _current.owner = None

    def release(self, address: int, stretches: list[tuple[int, int]]) -> None:
        """Releases stretches of one tensor. Each has a first and an end offset in bytes from `address`."""
        for mapping in self.mappings.values():
            if mapping.start <= address < mapping.end:
                for low, high in stretches:
                    mapping.release(address + low, address + high)

    def release_scratch(self, outputs: int) -> None:
        """Releases the graph's working memory, and the buffer that holds the address `outputs`."""
        for buffer, mapping in self.mappings.items():
            if _Buffer.from_address(buffer).usage == _COMPUTE_USAGE or mapping.start <= outputs < mapping.end:
                mapping.release(mapping.start, mapping.end)


def _free(buffer: int) -> None:
    del _mappings.pop(buffer).owner.mappings[buffer]  # The last reference unmaps the memory.


def _clear(buffer: int, value: int) -> None:
    # llama.cpp's first clearing of a buffer comes before anything is written to it.
    mapping = _mappings[buffer]
    if value or mapping.cleared:
        ctypes.memset(mapping.start, value, mapping.end - mapping.start)
    mapping.cleared = True


def _allocate(kind: int, size: int) -> int | None:
    if not (owner := getattr(_current, "owner", None)):
        return _stock_allocate(kind, size)  # type: ignore[no-any-return]
    try:
        mapping = _Mapping(size, owner)
    except (OSError, MemoryError):
        return None  # llama.cpp reports that the allocation has failed.
    address: int = buffer_from(mapping.start, size)
    buffer = _Buffer.from_address(address)
    buffer.type, buffer.free, buffer.clear = kind, _FREE, _CLEAR
    _mappings[address] = owner.mappings[address] = mapping
    return address


_callbacks = _Free(_free), _Clear(_clear), _Allocate(_allocate)  # ggml keeps pointers to these.
_FREE, _CLEAR, _cpu_type.allocate = (ctypes.cast(each, c_void_p) for each in _callbacks)
