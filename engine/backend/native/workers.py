"""Makes up for what llama.cpp's RPC backend lacks: it claims to support every op, and it cannot report a loss.

Its protocol has no question about ops. So a worker of ours asks its own devices which row lists they take, and
puts the answer into the low bits of each device's total memory. Any other worker counts as taking none.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from engine.backend import lost_workers
from engine.backend.native import ggml
from engine.backend.native.ggml import bind, tensor_at
from engine.backend.native.survey import KEYS, ROWS, VALUES
from engine.protocol.errors import EngineError

# A device begins with its table of functions, `ggml_backend_device_i`. These are two places in it.
_GET_MEMORY, _SUPPORTS_OP = 2, 9
_GetMemory = ctypes.CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
_SupportsOp = ctypes.CFUNCTYPE(c_bool, c_void_p, c_void_p)

# The lowest byte of a total is a signature, which no real size ends in since it is odd. The next bits stand for
# the head sizes at which an f16 pool takes row lists. The last bit says that every pool takes them.
_SIGNATURE, _BITS = 0xA5, 20
_HEAD_SIZES = {size: 1 << bit for bit, size in enumerate((40, 64, 72, 80, 96, 112, 128, 256, 512), 8)}
_EVERY_POOL = 1 << (_BITS - 1)
_CPU = 0


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_context_new = bind("ggml_init", c_void_p, _ContextOptions)
_context_free = bind("ggml_free", None, c_void_p)
_new_tensor = bind("ggml_new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
_attention = bind("ggml_flash_attn_ext_rows", c_void_p, *[c_void_p] * 6, *[c_float] * 3)
_supports = bind("ggml_backend_dev_supports_op", c_bool, c_void_p, c_void_p)
_type = bind("ggml_backend_dev_type", c_int, c_void_p)
_name = bind("ggml_backend_dev_name", c_char_p, c_void_p)
_address = bind("ggml_backend_dev_description", c_char_p, c_void_p)  # A worker's description is its address.
_memory = bind("ggml_backend_dev_memory", None, *[c_void_p] * 3, slow=True)

_callbacks: dict[tuple[int, int], Any] = {}  # ggml may call these at any time, so they are never freed.
_marks: dict[int, int] = {}  # These are the bits that each worker's device has reported.


def _table(device: int) -> Any:
    return (c_void_p * (_SUPPORTS_OP + 1)).from_address(device)


def _install(device: int, place: int, callback: Any) -> None:
    _table(device)[place] = ctypes.cast(_callbacks.setdefault((device, place), callback), c_void_p).value


def _takes_row_lists(device: int, head_size: int) -> bool:
    """Asks a local device about a decode step of two sequences, with an f16 pool."""
    context = _context_new(_ContextOptions(1 << 16, None, True))
    try:
        queries = _new_tensor(context, ggml.F32, head_size, 1, 16, 2)
        pool = _new_tensor(context, ggml.F16, head_size, 512, 2, 1)
        mask = _new_tensor(context, ggml.F16, 256, 1, 1, 2)
        rows = _new_tensor(context, ggml.I32, 256, 2, 1, 1)
        return bool(_supports(device, _attention(context, queries, pool, pool, mask, rows, 1, 0, 0)))
    finally:
        _context_free(context)


def advertise(devices: Sequence[int]) -> None:
    """Makes a worker's own devices report which row lists they take. Call it once, before serving."""
    for device in devices:
        marks = sum(bit for size, bit in _HEAD_SIZES.items() if _takes_row_lists(device, size))
        # With row lists, CUDA converts all of any other pool to f16 in every step, and Metal refuses f32.
        marks |= _SIGNATURE | (_EVERY_POOL if marks and _type(device) == _CPU else 0)
        _install(device, _GET_MEMORY, _marking(_GetMemory(_table(device)[_GET_MEMORY]), marks))


def _marking(get_memory: Any, marks: int) -> Any:
    def get_marked_memory(device: int, free: Any, total: Any) -> None:
        get_memory(device, free, total)
        if total[0]:  # Zero means that the device does not tell.
            total[0] = ((total[0] >> _BITS) + 1) << _BITS | marks

    return _GetMemory(get_marked_memory)


def _worker_supports(device: int, op: int) -> bool:
    node, marks = tensor_at(op), _marks[device]
    if node.op != ggml.op("FLASH_ATTN_EXT") or not node.src[ROWS] or marks & _EVERY_POOL:
        return True
    keys, values = tensor_at(node.src[KEYS]), tensor_at(node.src[VALUES])
    # llama.cpp casts an f32 pool to f16 for its own graph, but ours attends to the pool itself.
    is_f16 = keys.type == values.type == ggml.F16 and keys.op != ggml.op("CPY")
    return is_f16 and keys.ne[0] == values.ne[0] and bool(marks & _HEAD_SIZES.get(keys.ne[0], 0))


def _workers_among(devices: Sequence[int]) -> list[int]:
    return [device for device in devices if _name(device).startswith(b"RPC")]


@contextmanager
def honest(devices: Sequence[int]) -> Iterator[None]:
    """Within it, workers refuse the row lists that they cannot take.

    llama.cpp decides on row lists once, as it creates a context. Later graphs are thus spared a call of Python
    for each node.
    """
    with ExitStack() as stack:
        for device in _workers_among(devices):
            free, total = c_size_t(), c_size_t()
            _memory(device, ctypes.byref(free), ctypes.byref(total))
            _marks[device] = total.value % (1 << _BITS) if total.value % 256 == _SIGNATURE else 0
            stack.callback(_table(device).__setitem__, _SUPPORTS_OP, _table(device)[_SUPPORTS_OP])
            _install(device, _SUPPORTS_OP, _SupportsOp(_worker_supports))
        yield


def check(devices: Sequence[int]) -> None:
    """Call it after a decode. Raises EngineError if a worker is lost, since the results are then zeros."""
    for device in _workers_among(devices) if lost_workers.reasons else ():
        if reason := lost_workers.reasons.get(_address(device).decode()):
            raise EngineError(reason)
