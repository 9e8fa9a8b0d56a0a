"""Keeps the latest output of a detached instance."""

import heapq
from collections import Counter, defaultdict, deque

_PIECE_BYTES = 4096
_PIECES = 4096  # Past this many pieces in a stream, small writes are joined, even across the other's.


class KeptOutput:
    def __init__(self, most: int) -> None:
        self._most = most  # This many bytes of each stream are kept.
        self._streams = defaultdict[str, deque[tuple[int, str, bytes]]](deque)
        self._sizes = Counter[str]()
        self._turn = 0

    def add(self, stream: str, text: str) -> None:
        pieces, data = self._streams[stream], text.encode()
        self._sizes[stream] += len(data)
        joins = pieces and (pieces[-1][0] == self._turn or len(pieces) >= _PIECES)
        if joins and len(pieces[-1][2]) < _PIECE_BYTES:
            pieces[-1] = pieces[-1][0], stream, pieces[-1][2] + data
        else:
            self._turn += 1
            pieces.append((self._turn, stream, data))
        while (excess := self._sizes[stream] - self._most) > 0:
            turn, _, oldest = pieces.popleft()
            self._sizes[stream] -= min(excess, len(oldest))
            if excess < len(oldest):
                pieces.appendleft((turn, stream, oldest[excess:]))

    def take(self) -> list[tuple[str, str]]:
        """Removes and returns the streams and texts, in the order in which they were written."""
        pieces = heapq.merge(*self._streams.values())
        output = [(stream, data.decode(errors="ignore")) for _, stream, data in pieces]
        self._streams.clear()
        self._sizes.clear()
        return output
