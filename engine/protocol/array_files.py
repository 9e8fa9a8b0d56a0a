"""Recognises files of arrays by their first bytes. They go to the engine by their hash, and not to the guest."""

MAX_ARRAY_FILES = 1 << 30  # The array files of one launch can have so many bytes.
UPLOAD_CHUNK = 2 << 20
KEPT_SECONDS = 60  # A file outlives its last use by so long, so that a sweep sends it only once.
NPY_MAGIC = b"\x93NUMPY"

_CONVERT = "Save its arrays with numpy.save or safetensors' save_file"


def is_safetensors(head: bytes) -> bool:
    """Such a file begins with the length of a JSON object, in eight bytes, and then that object."""
    return head[8:9] == b"{" and head[4:8] == bytes(4) and any(head[:4])


def holds_arrays(head: bytes) -> bool:
    return head.startswith(NPY_MAGIC) or is_safetensors(head)


def why_unreadable(head: bytes) -> str:
    """Says what a file is that does not hold arrays in a form that we read."""
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and not the file itself. Fetch that with `git lfs pull`"
    if head.startswith(b"PK\x03\x04"):
        return f"it is a zip archive, as .npz and PyTorch's .pt files are. {_CONVERT}"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return f"it is a pickle, which could run code. {_CONVERT}"
    if len(head) <= 8:
        return f"it is cut off: it has {len(head)} bytes" if head else "it is empty"
    return "it is neither an .npy nor a safetensors file"
