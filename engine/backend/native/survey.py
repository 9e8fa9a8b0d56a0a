"""Finds the landmarks of a graph that llama.cpp has built, and refuses a graph that pages cannot serve."""

import re
from dataclasses import dataclass, field

from engine.backend.native import ggml, recurrent
from engine.backend.native.bank import Projection
from engine.backend.native.ggml import tensor_at

QUERY, KEYS, VALUES, MASK, SINKS, ROWS = range(6)  # These are the sources of a flash-attention node.
FACTORS = 2  # This is a source of a rope node.
POSITIONS, TEMPERATURES = "inp_pos", "inp_attn_scale"
_TOKEN_SCALES = "inp_scale_rows"  # This input scales the embeddings of tokens, and leaves vectors alone.

# llama.cpp fills these from the batch's tokens and outputs, so they are right as they are.
_LEFT_ALONE = "inp_tokens", "inp_embd", "embd", "inp_mixed", _TOKEN_SCALES, "out_ids"
_DECAYS = "slopes", "q_decay", "k_decay", "diag_decay"  # MiniMax's depend on a token's place in its chunk.
_REWRITTEN = POSITIONS, TEMPERATURES, recurrent.SOURCES
_UNNAMED = "leaf_"
_LAYER_OUTPUT = re.compile(rb"(?:l|\w+_block)_out-(\d+)")
_POOL = b"cache_"
_LONG_ROPE = re.compile(rb"rope_factors_(long|short)\.weight")

Place = tuple[int, int]  # This is a node's index, and the number of one of its sources.


class Unpageable(Exception):
    """The graph has a feature that pages cannot serve."""


@dataclass
class Landmarks:
    """Says where things are in a graph, as node indices. The order of nodes is fixed for a given count."""

    logits: int
    attention: list[int] = field(default_factory=list)
    pruned: set[int] = field(default_factory=set)  # These attention nodes get only the tokens with outputs.
    stores: list[int] = field(default_factory=list)  # These nodes write to the pool.
    inputs: dict[str, Place] = field(default_factory=dict)  # We rewrite these inputs.
    kept: list[Place] = field(default_factory=list)  # We keep these inputs, if they pass the self-check.
    ropes: list[int] = field(default_factory=list)
    long_rope: list[int] = field(default_factory=list)  # These nodes take LongRoPE's factors.
    token_scales: Place | None = None
    hidden: int | None = None  # This is the output of the final norm.
    layers: list[int] = field(default_factory=list)  # These are the layers' outputs.
    projections: list[Projection] = field(default_factory=list)
    clearing: list[int] = field(default_factory=list)  # These nodes clear a recurrent state.


def source_at(nodes: list[int], place: Place | None) -> int:
    return tensor_at(nodes[place[0]]).src[place[1]] if place else 0


def survey(nodes: list[int], logits: int) -> Landmarks:
    """Raises Unpageable unless all that depends on positions, cells or sequences is ours to rewrite."""
    marks = Landmarks(nodes.index(logits))
    layers: dict[int, int] = {}
    for index, node in enumerate(map(tensor_at, nodes)):
        if node.op == ggml.op("FLASH_ATTN_EXT"):
            if not (node.src[MASK] and tensor_at(node.src[MASK]).flags & ggml.FLAG_INPUT):
                raise Unpageable("an attention mask that its graph computes, as sparse attention does")
            marks.attention.append(index)
            if tensor_at(node.src[MASK]).name.decode().startswith(_UNNAMED):
                marks.pruned.add(index)
        elif projection := Projection.of(index, node):
            marks.projections.append(projection)
        elif node.op == ggml.op("SET_ROWS") and tensor_at(node.view_src).name.startswith(_POOL):
            marks.stores.append(index)
        elif node.op == ggml.op("ROPE"):
            marks.ropes.append(index)
            if node.src[FACTORS] and _LONG_ROPE.fullmatch(tensor_at(node.src[FACTORS]).name):
                marks.long_rope.append(index)
        if (layer := _LAYER_OUTPUT.fullmatch(node.name)) and not node.view_src:
            layers[int(layer[1])] = index  # Nemotron names a part of some layers so too, before the whole.
        elif node.name == b"result_norm":
            marks.hidden = index
    if not (marks.attention and marks.stores):
        raise Unpageable("a graph without cached flash attention")
    read = {stored(nodes[index], part) for index in marks.attention for part in (KEYS, VALUES)}
    if read != {tensor_at(nodes[index]).view_src for index in marks.stores}:
        raise Unpageable("attention that does not simply read its KV cache, as sparse attention does")
    marks.layers = sorted(layers.values())
    _sort_inputs(nodes, marks)
    _check_writes(nodes, read)
    return marks


def stored(attention: int, source: int) -> int:
    """Returns the tensor of which an attention node's keys or values are a view. It looks through a cast."""
    part = tensor_at(tensor_at(attention).src[source])
    found: int = (tensor_at(part.src[0]) if part.op == ggml.op("CPY") else part).view_src
    return found


def _check_writes(nodes: list[int], pool: set[int]) -> None:
    """All that a decode leaves behind must lie in the pool or in a recurrent state."""
    known = {*pool, *(tensor_at(nodes[index]).view_src for index in recurrent.clearing_nodes(nodes))}
    views = set(map(ggml.op, ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")))
    for node in map(tensor_at, nodes):
        if ggml.is_lasting(node.view_src) and node.op not in views and node.view_src not in known:
            raise Unpageable(f"the cache {tensor_at(node.view_src).name.decode()!r}")


def _sort_inputs(nodes: list[int], marks: Landmarks) -> None:
    """Judges each use of an input. A mask of llama.cpp's is wrong wherever we do not replace it."""
    ours = {(index, slot) for index in marks.attention for slot in (MASK, ROWS)}
    ours |= {(index, 1) for index in marks.stores}
    picks_rows = ggml.op("GET_ROWS"), 1
    for index, node in enumerate(map(tensor_at, nodes)):
        for slot, address in enumerate(node.src):
            if not (address and tensor_at(address).flags & ggml.FLAG_INPUT) or (index, slot) in ours:
                continue
            name = tensor_at(address).name.decode()
            if name in _REWRITTEN:
                marks.inputs[name] = index, slot
            elif name.startswith(_DECAYS) or (name.startswith(_UNNAMED) and (node.op, slot) == picks_rows):
                marks.kept.append((index, slot))
            elif name == _TOKEN_SCALES:
                marks.token_scales = index, slot
            elif not name.startswith(_LEFT_ALONE):
                raise Unpageable(f"the graph input {name!r}")
