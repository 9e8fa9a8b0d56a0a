"""Rewires flash-attention nodes to row lists and masks of ours."""

from engine.backend.layout import Layout, Shape
from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at
from engine.backend.native.survey import KEYS, MASK, QUERY, ROWS, VALUES

_BYTES_PER_CALL = 16 << 10  # Copying so much takes about as long as one more write.


class AttentionInputs:
    """The row lists and masks for layouts of one shape. They are inputs of one graph."""

    def __init__(self, context: int, graph: int, layout: Layout) -> None:
        self._context, self._shape = context, layout.shape
        slices, width, _, padding = layout.shape
        self._tokens = len(layout.tokens) // slices
        shape = width, self._tokens + padding, 1, slices
        self._near_mask = self._mask = ggml.add_lasting_input(context, graph, ggml.F16, *shape)
        self._rows = 0
        if layout.rows is not None:
            self._rows = ggml.add_lasting_input(context, graph, ggml.I32, width, slices)
        if layout.near_mask is not None:
            self._near_mask = ggml.add_lasting_input(context, graph, ggml.F16, *shape)

    def attach(self, splicer: ggml.Splicer, index: int, slides: bool, cells: int) -> None:
        """Shapes and offsets may change only here, since some backends cache a graph once it has run."""
        node, tokens, slices = tensor_at(splicer.nodes[index]), self._tokens, self._shape.slices
        query = tensor_at(node.src[QUERY])
        assert query.ne[1] * query.ne[3] == tokens * slices
        for source in (KEYS, VALUES):
            _aim(node, source, self._shape, cells if self._rows else self._shape.width)
        node.src[MASK] = self._near_mask if slides else self._mask
        node.src[ROWS] = self._rows or None
        # This is the same memory, seen as `slices` groups of tokens. Each group has its own row list.
        query.ne[1], query.ne[3], query.nb[3] = tokens, slices, query.nb[1] * tokens
        node.ne[2], node.ne[3] = tokens + self._shape.padding, slices
        node.nb[3] = node.nb[2] * node.ne[2]
        if self._shape.padding:  # What follows the node reads only the first rows of its result.
            node.src[QUERY] = ggml.pad(self._context, node.src[QUERY], 0, self._shape.padding, 0, 0)
            splicer.put_before(index, node.src[QUERY])

    def write(self, layout: Layout, patch: bool) -> None:
        """With `patch`, the inputs hold the last decode step's values, and only the changes are written."""
        for tensor, values in (
            (self._rows, layout.rows),
            (self._mask, layout.mask),
            (self._near_mask, layout.near_mask),
        ):
            if values is not None and patch and values.nbytes > _BYTES_PER_CALL * len(layout.changed):
                for low, high in layout.changed:
                    ggml.write(tensor, values[low:high], low * values.itemsize)
            elif values is not None:
                ggml.write(tensor, values)


def _aim(node: ggml.Tensor, source: int, shape: Shape, cells: int) -> None:
    """Makes the node's keys or values a view of so many cells of the pool."""
    view = tensor_at(node.src[source])
    if view.op == ggml.op("CPY"):  # llama.cpp casts an F32 pool to F16, and we skip that.
        view.flags &= ~ggml.FLAG_COMPUTE
        node.src[source] = view.src[0]
        view = tensor_at(view.src[0])
    view.ne[1] = cells
    view.view_offs += shape.first_cell * view.nb[1]
    view.data += shape.first_cell * view.nb[1]
