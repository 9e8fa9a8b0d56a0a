"""The only code that touches llama.cpp and ggml. No pointer leaves this package."""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path


def _bind_to_the_pinned_build() -> None:
    """Before llama_cpp is imported, or another build that the environment names would take its place."""
    os.environ.pop("LLAMA_CPP_LIB_PATH", None)
    if sys.platform == "linux" and (spec := find_spec("llama_cpp")) and spec.origin:
        folder = Path(spec.origin).with_name("lib")
        # Each after those that it needs. A library that is loaded wins over any on LD_LIBRARY_PATH.
        for pattern in ("libggml-base.so", "libggml-*.so", "libggml.so"):
            for file in folder.glob(pattern):
                ctypes.CDLL(str(file))


_bind_to_the_pinned_build()
