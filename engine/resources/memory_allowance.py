"""Bounds the engine's memory that one run can tie up with arrays, blobs, passes, results and messages."""

from engine.resources.pool import Exhausted

HELD_LIMIT = 1 << 30


class Allowance:
    def __init__(
        self, limit: int = HELD_LIMIT, holds: str = "arrays, blobs, passes, results and unread broadcasts"
    ) -> None:
        self.left = limit
        self.refusal = f"the run's {holds} passed the limit of {limit >> 20} MiB"


class Charge:
    """Counts against an allowance for as long as something refers to it."""

    __slots__ = ("_allowance", "_size")

    def __init__(self, allowance: Allowance, size: int = 0) -> None:
        self._allowance, self._size = allowance, 0
        self.add(size)

    def add(self, size: int) -> None:
        if size > self._allowance.left:
            raise Exhausted(self._allowance.refusal)
        self._allowance.left -= size
        self._size += size

    def __del__(self) -> None:
        self._allowance.left += self._size
