"""The frames of the pinned llama.cpp's RPC protocol, and the answers of a worker that computes nothing.

A request is a command, a size and a body. An answer is a size and a body. The client waits for each answer
before it sends more, and it aborts the process unless the answer has the size that it expects.
"""

import struct

HEAD = struct.Struct("<BQ")
_SIZE = struct.Struct("<Q")
_VERSION = 10

# These are values of `enum rpc_cmd` in ggml-rpc.cpp.
_ALLOC_BUFFER, _GET_ALIGNMENT, _GET_MAX_SIZE, _BUFFER_GET_BASE = 0, 1, 2, 3
_SET_TENSOR_HASH, _GET_TENSOR, _COPY_TENSOR, _GET_DEVICE_MEMORY = 7, 8, 9, 11
_GET_ALLOC_SIZE, _HELLO, _DEVICE_COUNT, _GET_TENSOR_2D = 13, 14, 15, 19

GREETING = HEAD.pack(_HELLO, 24) + bytes(24)
# Each body begins with these bytes and has this size. ggml aborts on a null address or an alignment of zero.
_BODIES = {
    _GET_ALIGNMENT: (_SIZE.pack(256), 8),
    _GET_MAX_SIZE: (_SIZE.pack(1 << 60), 8),
    _BUFFER_GET_BASE: (_SIZE.pack(1 << 20), 8),
    _SET_TENSOR_HASH: (b"\1", 1),
    _COPY_TENSOR: (b"\1", 1),
    _GET_DEVICE_MEMORY: (b"", 16),
    _GET_ALLOC_SIZE: (b"", 8),
    _HELLO: (bytes([_VERSION]), 28),
    _DEVICE_COUNT: (b"", 4),
}


def blank_answer(command: int, request: bytes) -> tuple[bytes, int]:
    """Returns the first bytes of an answer, and its whole length. The rest is zeros.

    A real worker's answer has the same length. It is 0 for a command that gets no answer.
    """
    if command == _ALLOC_BUFFER:  # The request ends with the size that it asks for.
        start, size = _SIZE.pack(1) + request[-8:], 16
    elif command == _GET_TENSOR:
        start, size = b"", _SIZE.unpack(request[-8:])[0]
    elif command == _GET_TENSOR_2D:
        row, rows, _ = struct.unpack("<3Q", request[-24:])
        start, size = b"", row * rows
    elif command in _BODIES:
        start, size = _BODIES[command]
    else:
        return b"", 0
    return _SIZE.pack(size) + start, _SIZE.size + size


def is_our_version(answer: bytes) -> bool:
    """Checks the first nine bytes of the answer to `GREETING`."""
    return answer == blank_answer(_HELLO, b"")[0]
