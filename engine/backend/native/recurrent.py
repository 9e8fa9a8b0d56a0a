"""Addresses the rows of llama.cpp's recurrent cache ourselves.

llama.cpp is told that every sequence of a decode is new. Its graph then clears row 0, reads that row for
each sequence, and writes the new states to the first rows. We switch the clearing off, and name the rows to read.
"""

import numpy as np

from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at

SOURCES = "rs_s_copy"  # This input lists the row that each sequence reads.
_CACHES = b"cache_r_l", b"cache_s_l"


class RecurrentCache:
    def __init__(self) -> None:
        self.tensors: dict[int, np.ndarray | None] = {}  # Each has its rows here, if the host holds them.
        self.sources: list[int] = []  # The next decode's chunks read these rows.
        self._input = 0

    @property
    def row_bytes(self) -> int:
        """The size of one state."""
        return sum(tensor_at(tensor).nb[1] for tensor in self.tensors)

    def survey(self, nodes: list[int]) -> list[int]:
        """Finds the cache's tensors. Returns the indices of the nodes that clear a row."""
        clearing = []
        for index, node in enumerate(map(tensor_at, nodes)):
            if node.view_src and tensor_at(node.view_src).name.startswith(_CACHES):
                self.tensors[node.view_src] = ggml.host_rows(node.view_src)
                clearing += [index] * (node.op == ggml.op("FILL"))
        return clearing

    def rewire(self, clearing: list[int], sources: int) -> None:
        self._input = sources
        for node in clearing:
            tensor_at(node).flags &= ~ggml.FLAG_COMPUTE

    def write_sources(self) -> None:
        assert tensor_at(self._input).ne[0] == len(self.sources)
        ggml.write(self._input, np.array(self.sources, np.int32))

    def copy(self, source: int, target: int) -> None:
        ggml.copy_rows(self.tensors, [(source, target, 1)])
