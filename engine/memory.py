"""Gives unused memory back to the system."""

import ctypes
import gc
import sys


def give_back() -> None:
    gc.collect()
    # glibc keeps what has been freed in an arena for each thread, and each model brings new threads.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
