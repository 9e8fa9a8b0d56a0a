"""wasmtime's C API, bound with plain integers for pointers.

wasmtime-py's own component wrappers cost half a millisecond a token and share one global error slot.
"""

import ctypes
import struct
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_void_p
from typing import Any

import wasmtime
from wasmtime import _bindings, _ffi

VALUE_SIZE = 32  # a wasmtime_component_val_t: a kind byte, then its union at PAYLOAD
PAYLOAD = 8
if (ctypes.sizeof(_bindings.wasmtime_component_val_t), _bindings.wasmtime_component_val_t.of.offset) != (
    32,
    8,
):
    raise ImportError("this wasmtime lays out component values differently from the pinned version")

# The whole address space as bytes, so that struct can read and write at any pointer without a ctypes call.
MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")
# The same memory as aligned numbers. Indexing these is quicker still.
WORDS, HALF_WORDS = MEMORY.cast("Q"), MEMORY.cast("I")
WORD, PAIR, TRIPLE = struct.Struct("<Q"), struct.Struct("<2Q"), struct.Struct("<3Q")

_P = c_void_p
ASYNC_CALLBACK = ctypes.CFUNCTYPE(None, _P, _P, _P, _P, c_size_t, _P, c_size_t, _P, _P)
CONTINUATION = ctypes.CFUNCTYPE(c_bool, _P)
DESTRUCTOR = ctypes.CFUNCTYPE(c_size_t, _P, _P, c_uint32)


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    # PYFUNCTYPE keeps the GIL: these calls take less time than handing it over would.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, _ffi.dll))


bytes_new = _bind("wasm_byte_vec_new", None, _P, c_size_t, c_char_p)
list_new = _bind("wasmtime_component_vallist_new_uninit", None, _P, c_size_t)
list_of = _bind("wasmtime_component_vallist_new", None, _P, c_size_t, c_char_p)  # it copies the values
record_new = _bind("wasmtime_component_valrecord_new_uninit", None, _P, c_size_t)
value_delete = _bind("wasmtime_component_val_delete", None, _P)
value_box = _bind("wasmtime_component_val_new", _P, _P)
resource_to_host = _bind("wasmtime_component_resource_any_to_host", _P, _P, _P, _P)
resource_to_any = _bind("wasmtime_component_resource_host_to_any", _P, _P, _P, _P)
resource_new = _bind("wasmtime_component_resource_host_new", _P, c_bool, c_uint32, c_uint32)
resource_delete = _bind("wasmtime_component_resource_host_delete", None, _P)
add_function = _bind(
    "wasmtime_component_linker_instance_add_func_async", _P, _P, c_char_p, c_size_t, ASYNC_CALLBACK, _P, _P
)
add_resource = _bind(
    "wasmtime_component_linker_instance_add_resource", _P, _P, c_char_p, c_size_t, _P, DESTRUCTOR, _P, _P
)
instantiate = _bind("wasmtime_component_linker_instantiate_async", _P, _P, _P, _P, _P, _P)
call = _bind("wasmtime_component_func_call_async", _P, _P, _P, _P, c_size_t, _P, c_size_t, _P)
future_delete = _bind("wasmtime_call_future_delete", None, _P)
# The header declares an error result, but the function returns nothing.
yield_at_deadline = _bind("wasmtime_context_epoch_deadline_async_yield_and_update", None, _P, ctypes.c_uint64)
set_async_stack = _bind("wasmtime_config_async_stack_size_set", None, _P, c_size_t)
set_wasm_stack = _bind("wasmtime_config_max_wasm_stack_set", None, _P, c_size_t)
# This one runs the guest, so it lets go of the GIL.
future_poll = ctypes.CFUNCTYPE(c_bool, _P)(("wasmtime_call_future_poll", _ffi.dll))


def kind(name: str) -> int:
    return int(getattr(_ffi, f"WASMTIME_COMPONENT_{name}").value)


def address(pointer: Any) -> int:
    return ctypes.cast(pointer, c_void_p).value or 0


def check(error: int | None) -> None:
    """Raise, and free, an error that a call returned."""
    if error:
        raise wasmtime.WasmtimeError._from_ptr(ctypes.cast(error, ctypes.POINTER(_bindings.wasmtime_error_t)))


def _find_rep() -> int:
    """Returns which half word of a host resource holds its number. Reading it there spares a call."""
    probe = resource_new(True, mark := 0x5EED_CAFE, 0)
    fields = HALF_WORDS[probe // 4 : probe // 4 + 4].tolist()
    resource_delete(probe)
    if fields.count(mark) != 1:
        raise ImportError("this wasmtime lays out resources differently from the pinned version")
    return fields.index(mark)


REP_INDEX = _find_rep()
# A continuation is what wasmtime asks whether a call is over: a callback, its argument and a finalizer.
# This one is a C function with an argument for which it is true. Unlike a Python callback, it needs no GIL.
FINISHED = TRIPLE.pack(address(_ffi.dll.wasmtime_component_resource_host_owned), resource_new(True, 0, 0), 0)
