"""Python comes back to the first line of a long statement, but that is no new hit for its breakpoint."""

import ast
import functools
import itertools
import linecache
import opcode
from types import FrameType

_THROWN_IN = opcode.opmap["CLEANUP_THROW"]  # an exception arrives at an `await`


@functools.cache
def _long_statements(file: str) -> dict[int, int]:
    """The simple ones' last lines, by their first."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    simple = (
        node
        for node in nodes
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and not isinstance(node, ast.Match)
    )
    return {
        node.lineno: node.end_lineno for node in simple if node.end_lineno and node.end_lineno > node.lineno
    }


def is_return_visit(frame: FrameType, line: int) -> bool:
    code = frame.f_code
    if code.co_code[frame.f_lasti] == _THROWN_IN:
        return True
    if not (last := _long_statements(code.co_filename).get(line)):
        return False
    earlier = [(low, own) for low, _, own in code.co_lines() if own and low < frame.f_lasti]
    within = itertools.takewhile(lambda part: line <= part[1] <= last, reversed(earlier))
    return any(own == line for _, own in within)
