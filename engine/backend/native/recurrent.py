"""Addresses the rows of llama.cpp's recurrent cache ourselves.

llama.cpp is told that every sequence of a decode is new. Its graph then clears row 0, reads that row for
each sequence, and writes the new states to the first rows. We switch the clearing off, and name the rows to read.
"""

import numpy as np

from engine.backend.native import ggml, rows
from engine.backend.native.ggml import tensor_at

SOURCES = "rs_s_copy"  # This input lists the row that each sequence reads.


def clearing_nodes(nodes: list[int]) -> list[int]:
    """Returns the indices of the nodes that clear a row. Names would not do, since some models rename the cache."""
    pairs = enumerate(map(tensor_at, nodes))
    return [index for index, node in pairs if node.op == ggml.op("FILL") and ggml.is_lasting(node.view_src)]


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
        clearing = clearing_nodes(nodes)
        for tensor in (tensor_at(nodes[index]).view_src for index in clearing):
            self.tensors[tensor] = ggml.host_rows(tensor)
        return clearing

    def rewire(self, clearing: list[int], sources: int) -> None:
        self._input = sources
        for node in clearing:
            tensor_at(node).flags &= ~ggml.FLAG_COMPUTE

    def write_sources(self) -> None:
        assert tensor_at(self._input).ne[0] == len(self.sources)
        ggml.write(self._input, np.array(self.sources, np.int32))

    def copy(self, source: int, target: int) -> None:
        rows.copy(self.tensors, [(source, target, 1)])
