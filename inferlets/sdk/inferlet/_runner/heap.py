"""Prepares the heap for the snapshot, whose pages all runs share until they write to them."""

import sys

_plugs: list[object] = []


def plug_holes() -> None:
    """Fill the gaps that the imports have left. A run's objects would scatter into them, and each would
    cost it a page of its own.
    """
    _plugs.extend([None] * 200_000)
    top, count = id(bytes(8 << 20)), 0  # no gap is that large, so this lies past them all
    for size in (*(1 << power for power in range(18, 8, -1)), *range(496, 24, -8), 0):
        while count < len(_plugs):
            plug = bytes(size - sys.getsizeof(b"")) if size else object()
            if id(plug) >= top:
                break
            _plugs[count], count = plug, count + 1
