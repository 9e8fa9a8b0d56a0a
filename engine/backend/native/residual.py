"""Changes to a graph's residual stream: adding to it, reading it, and replacing its end."""

from engine.backend.native import ggml
from engine.backend.native.ggml import Splicer, tensor_at

TENSORS_PER_LAYER = 3  # what they can add to a graph


def steer(context: int, splicer: Splicer, index: int) -> int:
    """Gives the input that is added to that node."""
    node = tensor_at(splicer.nodes[index])
    twin = tensor_at(original := ggml.new_matrix(context, node.ne[0], node.ne[1]))
    twin.op, twin.op_params, twin.src = node.op, node.op_params, node.src
    addend = ggml.add_input(context, splicer.graph, ggml.F32, node.ne[0], node.ne[1])
    splicer.put_before(index, original)
    ggml.become(node, "ADD", original, addend)
    return addend


def tap(context: int, splicer: Splicer, index: int, outputs: int) -> int:
    """Gives an output with the rows of that node that the input `outputs` lists, unless it has no others."""
    node = splicer.nodes[index]
    whole = tensor_at(node).ne[1] == tensor_at(outputs).ne[0]
    rows: int = ggml.cont(context, node) if whole else ggml.get_rows(context, node, outputs)
    splicer.put_before(index + 1, rows)
    return ggml.add_output(splicer.graph, rows)


def cut_off(context: int, graph: int, nodes: list[int], index: int) -> int:
    """Compute only what follows that node. Gives the input that takes its place."""
    node = tensor_at(nodes[index])
    states = ggml.add_input(context, graph, ggml.F32, node.ne[0], node.ne[1])
    ggml.switch_off(nodes[:index])
    ggml.become(node, "CONT", states)
    return states
