"""Keeps llama.cpp from copying every row of logits into its output buffer."""

import ctypes
import mmap
from ctypes import c_char, c_size_t, c_void_p

from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at

TENSORS = 2  # `withhold` adds so many to a graph.
_GET_TENSOR = 5  # A buffer begins with its table of functions, and this is the place of that one.

# This buffer answers every read by doing nothing. It lives as long as the process.
_memory = mmap.mmap(-1, mmap.PAGESIZE)
_NOWHERE = ctypes.addressof(c_char.from_buffer(_memory))
_SILENT = ggml.buffer_from(_NOWHERE, len(_memory))
_ignore = ctypes.CFUNCTYPE(None, *[c_void_p] * 3, c_size_t, c_size_t)(lambda *_: None)
(c_void_p * (_GET_TENSOR + 1)).from_address(_SILENT)[_GET_TENSOR] = ctypes.cast(_ignore, c_void_p).value


def withhold(context: int, graph: int, logits: int) -> int:
    """Returns the node that computes the logits from now on.

    llama.cpp fetches all rows unless every sequence has a sampler, and each sampler enlarges every graph.
    So a twin takes over the computation, and llama.cpp's own node becomes a view of the silent buffer.
    """
    node = tensor_at(logits)
    twin, hollow = (ggml.new_tensor(context, ggml.F32, *node.ne) for _ in range(2))
    ctypes.memmove(twin, logits, ctypes.sizeof(node))
    ggml.add_output(graph, twin)
    for tensor in (node, tensor_at(hollow)):
        tensor.buffer, tensor.data = _SILENT, _NOWHERE
    ggml.become(node, "VIEW", hollow)
    node.view_src, node.view_offs = hollow, 0
    ggml.expand(graph, hollow)
    return twin
