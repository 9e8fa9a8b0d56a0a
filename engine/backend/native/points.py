"""Finds the points of a graph by its structure, since architectures name their nodes differently.

A point is known by the nodes that read it. An edit gives those nodes another tensor to read.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

from engine.backend.layout import Site
from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at
from engine.backend.native.survey import QUERY, SINKS, Landmarks, Place, source_at
from engine.protocol.points import Point

_RESHAPING = "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"
_NORMS = "RMS_NORM", "NORM"
_PRODUCTS = "MUL_MAT", "MUL_MAT_ID"
_ACTIVATIONS = "GLU", "UNARY", "MUL", "SQR", "LEAKY_RELU"
_OF_A_LAYER = b"blk."  # GGUF fixes this start for the name of a layer's weight.
_ROW_LISTS = b"out_ids", b"leaf_"  # llama.cpp picks the tokens that have outputs by such an input.
_VALUE_ROTATION = b"v_rot"  # A quantized pool holds rotated values, and this matrix turns them back.

# A mixer is attention or a recurrent block. It reads other tokens, and an MLP does not.
_Kind = Literal["mixer", "mlp", "other", "constant"]


class Found(NamedTuple):
    places: list[Place]  # These read the point. For `pattern`, it is the attention node's query.
    shape: tuple[int, ...]
    pruned: bool  # If this is true, only the tokens with outputs reach the point.
    views: list[int]  # These nodes lie in the point's memory.


class _Node(NamedTuple):
    number: int  # This is its index among the nodes. A leaf has -1.
    op: str
    sources: list[int | None]


def find(nodes: list[int], marks: Landmarks, has_layers: bool) -> dict[Site, Found]:
    """Call it on a graph as llama.cpp has built it. Unless it `has_layers`, only `pattern` is looked for."""
    search = _Search(nodes, marks)
    if not has_layers:
        for number, index in enumerate(marks.attention):
            search.add_pattern(number, index)
        return {site: found for site, found in search.found.items() if not found.pruned}
    for layer in range(len(marks.layers)):
        search.add_layer(layer)
    return search.found


class _Search:
    def __init__(self, nodes: list[int], marks: Landmarks) -> None:
        self.found: dict[Site, Found] = {}
        self._nodes, self._marks = nodes, marks
        self._graph: dict[int, _Node] = defaultdict(lambda: _Node(-1, "NONE", []))
        self._readers: dict[int, list[Place]] = defaultdict(list)
        self._views: dict[int, list[int]] = defaultdict(list)
        self._fixed: set[int] = set()  # These are weights and caches, and what follows from them alone.
        self._deep: set[int] = set()  # These depend on the weights of some layer.
        self._states = {tensor_at(nodes[index]).view_src for index in marks.clearing}
        self._recalled: set[int] = (
            set()
        )  # These are read from a recurrent state, often before their layer starts.
        self._prunings: set[int] = set()
        self._pruned: set[int] = set()
        for index, address in enumerate(nodes):
            self._note(index, address)

    def _note(self, index: int, address: int) -> None:
        node = tensor_at(address)
        self._graph[address] = own = _Node(index, ggml.op_name(node.op), node.src[:])
        self._views[node.view_src].append(index)
        sources = [source for source in own.sources if source]
        for slot, source in enumerate(own.sources):
            if source:
                self._readers[source].append((index, slot))
            if source and ggml.is_lasting(source):
                self._fixed.add(source)
                if tensor_at(source).name.startswith(_OF_A_LAYER):
                    self._deep.add(source)
        if self._fixed.issuperset(sources):
            self._fixed.add(address)
        if not self._deep.isdisjoint(sources):
            self._deep.add(address)
        elif not (self._states.isdisjoint(sources) and self._recalled.isdisjoint(sources)):
            self._recalled.add(address)
        if own.op == "GET_ROWS" and sources[0] not in self._fixed:
            rows = tensor_at(sources[1])
            if rows.flags & ggml.FLAG_INPUT and rows.name.startswith(_ROW_LISTS):
                self._prunings.add(address)
        if address in self._prunings or not self._pruned.isdisjoint(sources):
            self._pruned.add(address)

    def add_layer(self, layer: int) -> None:
        outputs = self._marks.layers
        low, high = outputs[layer - 1] if layer else -1, outputs[layer]
        self._add("resid_post", layer, self._readers[self._nodes[high]])
        if layer:
            self._add("resid_pre", layer, self._readers[self._nodes[low]])
        attention = [index for index in self._marks.attention if low < index < high]
        if len(attention) == 1:
            self.add_pattern(layer, attention[0])
            self._add_z(layer, attention[0])
        self._add_stream(layer, low, high)

    def add_pattern(self, layer: int, index: int) -> None:
        node = tensor_at(self._nodes[index])
        if not node.src[SINKS] or ggml.is_lasting(node.src[SINKS]):  # Computed sinks cannot be read.
            pruned = node.src[QUERY] in self._pruned
            self.found["pattern", layer] = Found([(index, QUERY)], (node.ne[1],), pruned, [])

    def _add(self, point: Point, layer: int, places: list[Place], heads: int = 0) -> None:
        while len(places) == 1 and self._is_pruned_for_one(address := source_at(self._nodes, places[0])):
            places = [(self._graph[address].number, 0)]  # Before the pruning, it has all tokens.
        tensor = tensor_at(address := source_at(self._nodes, places[0]))
        viewed = any(tensor_at(self._nodes[index]).view_src for index, _ in places)
        if tensor.type == ggml.F32 and tensor.nb[0] == 4 and not (viewed and tensor.view_src):
            shape = (heads, tensor.ne[0] // heads) if heads else (tensor.ne[0],)
            views = self._views[address] if viewed else []
            self.found[point, layer] = Found(places, shape, address in self._pruned, views)

    def _is_pruned_for_one(self, address: int) -> bool:
        return address in self._prunings and len(self._readers[address]) == 1

    def _add_z(self, layer: int, index: int) -> None:
        """Follows the attention's result to the first node that mixes its heads. A gate comes before that."""
        address = self._nodes[index]
        heads, width = tensor_at(address).ne[1], tensor_at(address).ne[0] * tensor_at(address).ne[1]
        while len(places := self._readers[address]) == 1:
            size = tensor_at(address).ne[0]
            reader = self._graph[address := self._nodes[places[0][0]]]
            if reader.op == "MUL_MAT" and reader.sources[0] in self._fixed:
                weight = tensor_at(reader.sources[0])
                if weight.ne[2] == heads > 1:  # Latent attention expands each head by a matrix of its own.
                    width = heads * weight.ne[1]
                elif _VALUE_ROTATION not in weight.name:
                    if size == width and reader.sources[0] in self._deep:
                        self._add("z", layer, places, heads)
                    return
            elif reader.op in _NORMS and size == width:
                self._add("z", layer, places, heads)
                return
            elif reader.op not in (*_RESHAPING, "CONT", "MUL", "SCALE") and address not in self._prunings:
                return

    def _add_stream(self, layer: int, low: int, high: int) -> None:
        """Adds the points that follow from the layer's additions to the residual stream."""

        def is_start(address: int) -> bool:
            if layer:
                return address == self._nodes[low]
            return address not in self._deep and address not in self._fixed

        end = self._nodes[high]
        while self._graph[end].op in ("MUL", "SCALE") and len(sources := self._varying(end)) == 1:
            end = sources[0]  # Gemma 4 scales a layer's whole output.
        if not (path := self._path(end, is_start, low)):
            return
        start, additions = path
        if not layer:
            self._add("resid_pre", 0, list(filter(self._in_first_layer, self._readers[start])))
        sums = [self._nodes[index] for index, _ in additions]
        stream, branches = {start, *sums}, dict[_Kind, list[Place]]()
        for addition in additions:
            for place in self._terms(addition, stream, low):
                branches.setdefault(self._kind(place, stream, low), []).append(place)
        mixers, mlps = branches.get("mixer", []), branches.get("mlp", [])
        if "constant" in branches or len(mixers) > 1:
            return
        if mixers:
            self._add("attn_out", layer, mixers)
        if len(mlps) == 1:
            self._add("mlp_out", layer, mlps)
            self._add_mlp_act(layer, source_at(self._nodes, mlps[0]))
        if mixers == additions[:1] and mlps:
            inputs = set().union(*(self._ancestors(place, stream, low) for place in mlps)) & stream
            if sums[0] in inputs:  # In a parallel block, the MLP does not read the mixer's result.
                self._add("resid_mid", layer, self._readers[sums[0]])

    def _in_first_layer(self, place: Place) -> bool:
        """Some models also project their embeddings for later layers."""
        address = self._nodes[place[0]]
        projects = self._graph[address].op in _PRODUCTS and address not in self._deep
        return place[0] <= self._marks.layers[0] and not projects

    def _path(self, end: int, is_start: Callable[[int], bool], low: int) -> tuple[int, list[Place]] | None:
        """Returns the stream's start, and the place of each term that is added to it on the way to `end`."""
        while end in self._prunings:
            end = self._varying(end)[0]
        if is_start(end):
            return end, []
        node = self._graph[end]
        if node.op != "ADD" or node.number <= low:
            return None
        paths = [
            (path[0], [*path[1], (node.number, 1 - slot)])
            for slot, source in enumerate(node.sources[:2])
            if source and (path := self._path(source, is_start, low))
        ]
        return max(paths, key=lambda path: len(path[1]), default=None)

    def _terms(self, place: Place, stream: set[int], low: int) -> list[Place]:
        """A parallel block may add its two results to each other first."""
        if (node := self._graph[source_at(self._nodes, place)]).op == "ADD":
            parts = [(node.number, 0), (node.number, 1)]
            if {self._kind(part, stream, low) for part in parts} == {"mixer", "mlp"}:
                return parts
        return [place]

    def _kind(self, place: Place, stream: set[int], low: int) -> _Kind:
        ancestors = self._ancestors(place, stream, low) - stream
        operations = {self._graph[each].op for each in ancestors}
        if "FLASH_ATTN_EXT" in operations or ancestors & self._recalled:
            return "mixer"
        if not (varying := ancestors - self._fixed):
            return "constant"
        # Gemma 4 adds a third term, which reads an embedding of the layer's own.
        outside = any(
            self._graph[each].number <= low or (self._graph[each].op == "GET_ROWS" and each not in self._deep)
            for each in varying - self._prunings
            if self._graph[each].number >= 0
        )
        return "other" if outside or operations.isdisjoint(_PRODUCTS) else "mlp"

    def _ancestors(self, place: Place, stream: set[int], low: int) -> set[int]:
        """Returns the tensor at a place, and all that it comes from, back to the stream or the layer's start."""
        found, waiting = set[int](), [source_at(self._nodes, place)]
        while waiting:
            if (address := waiting.pop()) not in found:
                found.add(address)
                if address not in stream and self._graph[address].number > low:
                    waiting += filter(None, self._graph[address].sources)
        return found

    def _add_mlp_act(self, layer: int, address: int) -> None:
        """Goes back from an MLP's result, past its bias, norm and scale, to the input of its last matrix."""
        while len(sources := self._varying(address)) == 1 or address in self._prunings:
            node = self._graph[address]
            if node.op == "MUL_MAT" and self._graph[sources[0]].op in _ACTIVATIONS:
                self._add("mlp_act", layer, [(node.number, 1)])
            if node.op not in (*_NORMS, "ADD", "MUL", "SCALE", "GET_ROWS"):
                return
            address = sources[0]

    def _varying(self, address: int) -> list[int]:
        return [source for source in self._graph[address].sources if source and source not in self._fixed]
