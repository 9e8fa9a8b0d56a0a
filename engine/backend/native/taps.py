"""Adds the nodes that edit and read a graph's points, and moves their values to and from the device."""

import math
from collections.abc import Mapping

import numpy as np

from engine.backend.layout import Layout, Site
from engine.backend.native import ggml
from engine.backend.native.ggml import Splicer, tensor_at
from engine.backend.native.points import Found
from engine.backend.native.survey import source_at
from engine.scheduler.work import Floats


def tensors_for(layout: Layout) -> int:
    """Returns how many tensors the layout's taps add to a graph, at most."""
    return sum(
        2 * (tap.keep is not None)
        + 2 * (tap.addend is not None)
        + (3 + (point == "pattern")) * bool(tap.rows)
        for (point, _), tap in layout.taps.items()
    )


class Taps:
    """The taps of one graph. Each turns `x` into `x * keep + addend`, and then copies some rows of that."""

    def __init__(self, context: int, splicer: Splicer, points: Mapping[Site, Found], layout: Layout) -> None:
        self._context, self._splicer, self._points = context, splicer, points
        self._keeps: dict[Site, int] = {}
        self._addends: dict[Site, int] = {}
        self._row_lists: dict[Site, int] = {}
        self._copies: dict[Site, int] = {}
        for site, tap in layout.taps.items():
            if tap.addend is not None:
                self._edit(site, 0 if tap.keep is None else tap.keep.shape[1])
            if tap.rows:
                self._read(site, len(tap.rows))

    def _edit(self, site: Site, keep_width: int) -> None:
        context, graph, nodes = self._context, self._splicer.graph, self._splicer.nodes
        places, _, _, views = self._points[site]
        width, *rows = tensor_at(tensor := source_at(nodes, places[0])).ne
        if keep_width:
            self._keeps[site] = ggml.add_input(context, graph, ggml.F32, keep_width, *rows)
            tensor = ggml.mul(context, tensor, self._keeps[site])
        self._addends[site] = ggml.add_input(context, graph, ggml.F32, width, *rows)
        tensor = ggml.add(context, tensor, self._addends[site])
        self._splicer.put_before(places[0][0], tensor)
        for index, slot in places:
            tensor_at(nodes[index]).src[slot] = tensor
        for index in views:
            tensor_at(nodes[index]).view_src = tensor

    def _read(self, site: Site, count: int) -> None:
        context, graph, place = self._context, self._splicer.graph, self._points[site].places[0]
        shape, axes = tensor_at(tensor := source_at(self._splicer.nodes, place)).ne, 1
        if site[0] == "pattern":  # Flash attention never stores its weights, so the queries are read.
            shape, axes = tensor_at(tensor := ggml.permute(context, tensor, 0, 2, 1, 3)).ne, 2
        if axes == 2 or shape[2] * shape[3] > 1:
            flat = ggml.reshape_3d if ggml.is_contiguous(tensor) else ggml.cont_3d
            tensor = flat(context, tensor, math.prod(shape[:axes]), math.prod(shape[axes:]), 1)
        self._row_lists[site] = ggml.add_input(context, graph, ggml.I32, count)
        self._splicer.put_before(place[0], copy := ggml.get_rows(context, tensor, self._row_lists[site]))
        self._copies[site] = ggml.add_output(graph, copy)

    def write(self, layout: Layout) -> None:
        """Call it before each decode."""
        for site, tap in layout.taps.items():
            kept = layout.kept if self._points[site].pruned else None
            for inputs, values in ((self._keeps, tap.keep), (self._addends, tap.addend)):
                if values is not None:
                    ggml.write(inputs[site], values if kept is None else values[kept])
            if tap.rows:
                ggml.write_indices(
                    self._row_lists[site], [kept.index(row) for row in tap.rows] if kept else tap.rows
                )

    def rows(self, site: Site, indices: np.ndarray) -> Floats:
        """Returns some of the rows that the last decode has copied."""
        return ggml.rows_of(self._copies[site], indices)


def cut_off(context: int, graph: int, nodes: list[int], index: int) -> int:
    """Makes the graph compute only what follows that node. Returns the input that takes the node's place."""
    node = tensor_at(nodes[index])
    states = ggml.add_input(context, graph, ggml.F32, node.ne[0], node.ne[1])
    ggml.switch_off(nodes[:index])
    ggml.become(node, "CONT", states)
    return states
