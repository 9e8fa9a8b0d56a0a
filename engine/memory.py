"""Says how much memory is free, and gives unused memory back to the system."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def free_bytes() -> int:
    """Returns the memory that this process can still take, within the limits of its container."""
    taken = psutil.Process().memory_info().rss
    return max(min([psutil.virtual_memory().available, *(each - taken for each in group_limits())]), 0)


def group_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields the memory limits of this process's Linux control groups, of version 1 or 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text("utf-8").splitlines():
            _, controller, name = line.split(":", 2)
            if controller in ("", "memory"):
                file = "memory.limit_in_bytes" if controller else "memory.max"
                for group in (own := Path(name.lstrip("/")), *own.parents):
                    with suppress(OSError, ValueError):  # A group without a limit says "max".
                        yield int((root / "sys/fs/cgroup" / controller / group / file).read_bytes())


def give_back() -> None:
    gc.collect()
    # glibc keeps what has been freed in an arena for each thread, and each model brings new threads.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
