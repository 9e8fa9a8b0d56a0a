"""The part of ggml's C API that llama-cpp-python does not bind."""

import ctypes
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp._ggml import libggml as libggml
from llama_cpp._ggml import libggml_base_path

F32, F16, Q8_0, I32 = 0, 1, 8, 26
_NUMPY_TYPES = {F32: np.float32, F16: np.float16, I32: np.int32}
FLAG_INPUT, FLAG_COMPUTE = 1, 16
Piece = tuple[
    int, int, int, int
]  # This is a tensor, an offset and a size in it, and an offset in the host's bytes.

_libbase = load_shared_library("ggml-base", libggml_base_path)


class Tensor(ctypes.Structure):
    """`struct ggml_tensor` of the pinned llama-cpp-python."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class _GgufOptions(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


class _ContextOptions(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def bind(name: str, result: Any, *arguments: Any, library: ctypes.CDLL = _libbase, slow: bool = False) -> Any:
    # PYFUNCTYPE keeps the GIL: most calls take less time than handing it over would.
    return (ctypes.CFUNCTYPE if slow else ctypes.PYFUNCTYPE)(result, *arguments)((name, library))


tensor_at = Tensor.from_address
_new_tensor = bind("ggml_new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
_set_input = bind("ggml_set_input", None, c_void_p)
_set_output = bind("ggml_set_output", None, c_void_p)
_sum = bind("ggml_sum", c_void_p, c_void_p, c_void_p)
mul_mat = bind("ggml_mul_mat", c_void_p, *[c_void_p] * 3)
add = bind("ggml_add", c_void_p, *[c_void_p] * 3)
mul = bind("ggml_mul", c_void_p, *[c_void_p] * 3)
get_rows = bind("ggml_get_rows", c_void_p, *[c_void_p] * 3)
permute = bind("ggml_permute", c_void_p, c_void_p, c_void_p, *[c_int] * 4)
pad = bind("ggml_pad", c_void_p, c_void_p, c_void_p, *[c_int] * 4)
mul_mat_id = bind("ggml_mul_mat_id", c_void_p, *[c_void_p] * 4)
reshape_2d = bind("ggml_reshape_2d", c_void_p, c_void_p, c_void_p, *[c_int64] * 2)
reshape_3d = bind("ggml_reshape_3d", c_void_p, c_void_p, c_void_p, *[c_int64] * 3)
cont_3d = bind("ggml_cont_3d", c_void_p, c_void_p, c_void_p, *[c_int64] * 3)
is_contiguous = bind("ggml_is_contiguous", c_bool, c_void_p)
rope_set_truncate = bind("ggml_rope_set_truncate", c_void_p, c_void_p, c_bool)
expand = bind("ggml_build_forward_expand", None, c_void_p, c_void_p)
node_count = bind("ggml_graph_n_nodes", c_int, c_void_p)
_tensor_overhead = bind("ggml_tensor_overhead", c_size_t)
_context_new = bind("ggml_init", c_void_p, _ContextOptions)
_context_size = bind("ggml_get_mem_size", c_size_t, c_void_p)
_context_used = bind("ggml_used_mem", c_size_t, c_void_p)
_context_free = bind("ggml_free", None, c_void_p)
_first_tensor = bind("ggml_get_first_tensor", c_void_p, c_void_p)
_next_tensor = bind("ggml_get_next_tensor", c_void_p, c_void_p, c_void_p)
buffer_from = bind("ggml_backend_cpu_buffer_from_ptr", c_void_p, c_void_p, c_size_t)
_buffer_new = bind("ggml_backend_alloc_ctx_tensors_from_buft", c_void_p, c_void_p, c_void_p, slow=True)
_buffer_clear = bind("ggml_backend_buffer_clear", None, c_void_p, ctypes.c_uint8, slow=True)
_buffer_usage = bind("ggml_backend_buffer_set_usage", None, c_void_p, c_int)
_is_host = bind("ggml_backend_buffer_is_host", c_bool, c_void_p)
buffer_type = bind("ggml_backend_buffer_get_type", c_void_p, c_void_p)
_device_of = bind("ggml_backend_buft_get_device", c_void_p, c_void_p)
_supports = bind("ggml_backend_dev_supports_op", c_bool, c_void_p, c_void_p)
_buffer_free = bind("ggml_backend_buffer_free", None, c_void_p, slow=True)
_nodes = bind("ggml_graph_nodes", c_void_p, c_void_p)
_op_name = bind("ggml_op_name", c_char_p, c_int)
# Each of these has a binding for a device, which may keep us waiting, and then one for the host.
_set, _get = (
    [bind(name, None, c_void_p, c_void_p, c_size_t, c_size_t, slow=slow) for slow in (True, False)]
    for name in ("ggml_backend_tensor_set", "ggml_backend_tensor_get")
)
_get_many = bind("ggml_backend_tensor_get_n", None, *[c_void_p] * 5, c_size_t, slow=True)
_set_many = bind("ggml_backend_tensor_set_n", None, *[c_void_p] * 5, c_size_t, slow=True)
_gguf_open = bind("gguf_init_from_file", c_void_p, c_char_p, _GgufOptions, slow=True)
_gguf_free = bind("gguf_free", None, c_void_p)
_gguf_tensors = bind("gguf_get_n_tensors", c_int64, c_void_p)
_gguf_tensor_name = bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
_gguf_tensor_size = bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
_gguf_find_tensor = bind("gguf_find_tensor", c_int64, c_void_p, c_char_p)
_gguf_tensor_offset = bind("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
_gguf_data_offset = bind("gguf_get_data_offset", c_size_t, c_void_p)
_type_traits = bind("ggml_get_type_traits", c_void_p, c_int)
_WEIGHTS_USAGE = 1


@functools.cache
def op(name: str) -> int:
    """An operation's number. The name must exist: ggml does not check the end of its table."""
    return next(number for number in itertools.count() if _op_name(number) == name.encode())


@functools.cache
def op_name(number: int) -> str:
    return str(_op_name(number).decode())


def nodes(graph: int) -> list[int]:
    count = node_count(graph)
    return (
        memoryview((c_void_p * count).from_address(_nodes(graph))).cast("B").cast("Q").tolist()
        if count
        else []
    )


def counts(graph: int) -> tuple[int, int]:
    """Returns a graph's numbers of nodes and of leaves."""
    _, count, leaves = (c_int * 3).from_address(graph)
    return count, leaves


def spare_tensors(context: int, graph: int) -> int:
    """How many more the graph can take, as nodes or as leaves. ggml aborts past that."""
    size, count, leaves = (c_int * 3).from_address(graph)
    return int(
        min(size - count - leaves, (_context_size(context) - _context_used(context)) // _tensor_overhead())
    )


@contextmanager
def scratch_context(tensors: int) -> Iterator[int]:
    """Gives a context for so many tensors, which get no memory."""
    context = _context_new(_ContextOptions(tensors * _tensor_overhead(), None, True))
    try:
        yield context
    finally:
        _context_free(context)


def tensors_in(context: int) -> Iterator[int]:
    tensor = _first_tensor(context)
    while tensor:
        yield tensor
        tensor = _next_tensor(context, tensor)


def new_tensor(context: int, kind: int, *shape: int) -> int:
    return int(_new_tensor(context, kind, *shape, *[1] * (4 - len(shape))))


def add_input(context: int, graph: int, kind: int, *shape: int) -> int:
    _set_input(tensor := new_tensor(context, kind, *shape))
    expand(graph, tensor)
    return tensor


def add_lasting_input(context: int, graph: int, kind: int, *shape: int) -> int:
    """It keeps its values from one run of the graph to the next, since an output's memory is never reused."""
    _set_output(tensor := add_input(context, graph, kind, *shape))
    return tensor


def keep_allocated(context: int, graph: int, tensor: int) -> None:
    """For an input that llama.cpp still fills, though no node reads it any more.

    ggml reuses an earlier graph's allocation if all nodes and their sources fit it. It would not notice
    that such an input has grown, and filling it would overwrite its neighbours. So it gets a view.
    """
    columns, *others = tensor_at(tensor).ne
    expand(graph, reshape_2d(context, tensor, columns, math.prod(others)))


def add_output(graph: int, tensor: int) -> int:
    _set_output(tensor)
    expand(graph, tensor)
    return tensor


def add_total(context: int, graph: int, tensor: int) -> int:
    """An output that is the sum of all of a tensor's entries."""
    return add_output(graph, _sum(context, tensor))


def become(node: Tensor, operation: str, *sources: int) -> None:
    """Change what a node computes. The nodes that point to it need no change."""
    node.op = op(operation)
    node.src[:] = [*sources, *[None] * (len(node.src) - len(sources))]
    node.op_params[:] = [0] * len(node.op_params)


def is_lasting(tensor: int | None) -> bool:
    """Returns whether a tensor of a graph that is being built has memory of its own, as weights and caches do."""
    return bool(tensor and tensor_at(tensor).buffer)


def switch_off(nodes: list[int]) -> None:
    """Keeps the nodes from being computed. Their memory is still planned."""
    for node in map(tensor_at, nodes):
        node.flags &= ~FLAG_COMPUTE
        if node.op == op("MUL_MAT_ID"):  # A GPU would be sent the experts that its uncomputed source names.
            node.op = op("NONE")


class Splicer:
    """Adds nodes in the middle of a graph. Indices are those of `nodes`, from before any was added."""

    def __init__(self, graph: int, nodes: list[int]) -> None:
        self.graph = graph
        self.nodes = nodes
        self._places: list[float] = list(range(len(nodes)))

    def put_before(self, index: int, *tensors: int) -> None:
        """With all that they need and the graph lacks."""
        for tensor in tensors:
            expand(self.graph, tensor)
        self._places += [index - 0.5] * (node_count(self.graph) - len(self._places))

    def finish(self) -> None:
        if len(self._places) > len(self.nodes):
            array = np.ctypeslib.as_array((c_size_t * len(self._places)).from_address(_nodes(self.graph)))
            array[:] = array[np.argsort(self._places, kind="stable")]


class Allocation:
    """F32 tensors of three dimensions on a device, zero at first."""

    def __init__(self, shapes: list[tuple[int, int, int]], buffer_type: int) -> None:
        self._context = _context_new(_ContextOptions(len(shapes) * _tensor_overhead(), None, True))
        self.tensors: list[int] = [_new_tensor(self._context, F32, *shape, 1) for shape in shapes]
        self._buffer = _buffer_new(self._context, buffer_type)
        if not self._buffer:
            _context_free(self._context)
            raise MemoryError("the device has no memory left for adapters")
        _buffer_clear(self._buffer, 0)
        _buffer_usage(self._buffer, _WEIGHTS_USAGE)  # so that what reads them runs where they are

    def close(self) -> None:
        _buffer_free(self._buffer)
        _context_free(self._context)


def _address(values: Any) -> int:
    return ctypes.addressof(c_char.from_buffer(values))  # much quicker than `values.ctypes`


def write(tensor: int, values: np.ndarray, offset: int = 0) -> None:
    """Copy a contiguous array into a tensor, on whichever device it lives."""
    _set[is_on_host(tensor)](tensor, _address(values), offset, values.nbytes)


def write_indices(tensor: int, indices: Sequence[int]) -> None:
    write(tensor, np.array(indices, np.int32))


def read(tensor: int, values: np.ndarray, offset: int = 0) -> None:
    _get[is_on_host(tensor)](tensor, _address(values), offset, values.nbytes)


def write_pieces(pieces: Sequence[Piece], data: np.ndarray) -> None:
    """Like many calls of `write`, but a GPU is waited for only once."""
    _transfer(_set_many, pieces, data)


def read_pieces(pieces: Sequence[Piece], data: np.ndarray) -> None:
    _transfer(_get_many, pieces, data)


def _transfer(function: Any, pieces: Sequence[Piece], data: np.ndarray) -> None:
    tensors, *others = np.array(pieces, np.uint64).T.copy()
    function(_address(tensors), _address(data), *map(_address, others), len(pieces))


def values(tensor: int) -> np.ndarray:
    """Returns a copy of a contiguous tensor, as a matrix of its rows."""
    found = tensor_at(tensor)
    read(tensor, copy := np.empty((math.prod(found.ne[1:]), found.ne[0]), _NUMPY_TYPES[found.type]))
    return copy


def values_of(tensors: Sequence[int]) -> list[np.ndarray]:
    """Returns flat copies of contiguous tensors."""
    found = list(map(tensor_at, tensors))
    sizes = [each.nb[3] * each.ne[3] for each in found]
    *starts, total = itertools.accumulate(sizes, initial=0)
    data = np.empty(total, np.uint8)
    read_pieces(list(zip(tensors, itertools.repeat(0), sizes, starts)), data)
    parts = zip(found, starts, sizes, strict=True)
    return [data[start : start + size].view(_NUMPY_TYPES[each.type]) for each, start, size in parts]


def host_rows(tensor: int) -> np.ndarray | None:
    """A matrix's own memory, as rows of bytes, unless it is a device's."""
    found = tensor_at(tensor)
    if not _is_host(found.buffer):
        return None
    memory = (c_char * (found.nb[1] * found.ne[1])).from_address(found.data)
    return np.ndarray((found.ne[1], found.nb[1]), np.uint8, memoryview(memory))


def rows_of(tensor: int, indices: np.ndarray) -> np.ndarray:
    """Returns some rows of a matrix as numbers. F16 stays, and any other type becomes F32."""
    found, rows = tensor_at(tensor), host_rows(tensor)
    if rows is None:  # A device is asked once for each stretch of neighbouring rows.
        rows = np.empty((len(indices), found.nb[1]), np.uint8)
        edges = [0, *(np.diff(indices) != 1).nonzero()[0] + 1, len(indices)]
        for low, high in itertools.pairwise(edges):
            read(tensor, rows[low:high], int(indices[low]) * found.nb[1])
    else:
        rows = rows[indices]
    if found.type in _NUMPY_TYPES:
        return rows.view(_NUMPY_TYPES[found.type])
    numbers = np.empty((len(rows), found.ne[0]), np.float32)
    _TypeTraits.from_address(_type_traits(found.type)).to_float(
        _address(rows), _address(numbers), numbers.size
    )
    return numbers


def is_on_host(tensor: int) -> bool:
    """Returns whether the host holds a tensor's bytes as they are. It does not hold a repacked weight so."""
    return bool(_is_host(tensor_at(tensor).buffer))


def runs_beside(node: int, tensor: int) -> bool:
    """Returns whether the device that holds `tensor` has a kernel for `node`. ggml leaves other nodes to the CPU."""
    return is_on_host(tensor) or bool(_supports(_device_of(buffer_type(tensor_at(tensor).buffer)), node))


def borrow(tensor: int, rows: int) -> np.ndarray:
    """The first rows of an F32 tensor. On the CPU it is the tensor's own memory, which the next decode overwrites."""
    found = tensor_at(tensor)
    if _is_host(found.buffer):
        memory = (c_char * (4 * rows * found.ne[0])).from_address(found.data)
        return np.ndarray((rows, found.ne[0]), np.float32, memoryview(memory))
    values = np.empty((rows, found.ne[0]), np.float32)
    if rows:
        read(tensor, values)
    return values


def stored_floats(path: bytes, name: str) -> np.ndarray | None:
    """Reads an F32 tensor from a GGUF file, if the file has it."""
    found = None
    if header := _gguf_open(path, _GgufOptions(True, None)):
        if (index := _gguf_find_tensor(header, name.encode())) >= 0:
            offset = _gguf_data_offset(header) + _gguf_tensor_offset(header, index)
            found = np.fromfile(path, np.float32, _gguf_tensor_size(header, index) // 4, offset=offset)
        _gguf_free(header)
    return found


def tensor_sizes(path: bytes) -> dict[str, int]:
    """From a GGUF header; none if that is unreadable."""
    if not (header := _gguf_open(path, _GgufOptions(True, None))):
        return {}
    sizes = {
        _gguf_tensor_name(header, index).decode(errors="replace"): _gguf_tensor_size(header, index)
        for index in range(_gguf_tensors(header))
    }
    _gguf_free(header)
    return sizes
