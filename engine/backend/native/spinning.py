"""Stops ggml's threads from spinning while other programs compete for their cores.

They wait for each other hundreds of times a step, spinning for milliseconds. That is quickest on idle cores.
But when two of them have to share one, each wait lasts its whole spin, and a step takes fifty times as long.

libgomp reads its spin count only as it loads. It does, however, all but stop spinning while it has more
threads than there are cores. So we give it an idle team for as long as the cores are contested.
"""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path

_REVIEW_SECONDS, _CALM_SECONDS = 0.2, 5.0
_CONTESTED, _STILL_CONTESTED = 0.3, 0.1  # shares of the time in which the thread wanted a core
_STATISTICS = Path("/proc/thread-self/schedstat")


def _nanoseconds() -> tuple[int, int]:
    """That this thread has run, and has waited for a core."""
    ran, waited, *_ = map(int, _STATISTICS.read_bytes().split())
    return ran, waited


class SpinGuard:
    """For the thread that makes it. It does nothing but on Linux with libgomp."""

    def __init__(self, threads: int) -> None:
        self._due, self._calm_at = float("inf"), 0.0
        if sys.platform == "linux" and threads > 1:
            try:
                self._openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
                self._before = _nanoseconds()
            except OSError:
                return
            self._team = max(len(os.sched_getaffinity(0)) - threads, 0) + 2
            self._due = 0.0

    def review(self) -> None:
        """After each decode."""
        if (now := time.monotonic()) < self._due:
            return
        self._due, counted = now + _REVIEW_SECONDS, _nanoseconds()
        ran, waited = (new - old for new, old in zip(counted, self._before, strict=True))
        if ran + waited < _REVIEW_SECONDS * 0.5e9:
            return
        self._before, holding = counted, now < self._calm_at
        if waited > (_STILL_CONTESTED if holding else _CONTESTED) * (ran + waited):
            self._calm_at = now + _CALM_SECONDS
            if not holding:
                threading.Thread(target=self._hold, name="idle team", daemon=True).start()

    def _hold(self) -> None:
        """A team lasts as long as the thread that has led it."""
        self._openmp.GOMP_parallel(ctypes.CDLL(None).sched_yield, None, self._team, 0)
        while (left := self._calm_at - time.monotonic()) > 0:
            time.sleep(left)
