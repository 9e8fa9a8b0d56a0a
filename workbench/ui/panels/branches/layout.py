"""Lays out a tree. A node's first child continues its row, and the other children go as high as they fit."""

import itertools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.state.analysis.fork_tree import Node, Tree
from workbench.state.spelling import figure
from workbench.state.tokens.branches import Token
from workbench.ui.style.theme import GAP
from workbench.ui.text.joining import Parts
from workbench.ui.text.token_painter import Chip

MARGIN, HANDLE, LINK = 2 * GAP, 3 * GAP, 4 * GAP
_HEAD, _TAIL, _LEAF = 4, 5, 18  # how many tokens a long node keeps


@dataclass(eq=False, slots=True)
class Placed:
    """`cells` are its tokens, and texts between and after them, each with its left edge and width."""

    node: Node
    left: int
    row: int = 0
    cells: list[tuple[Token | str, int, int]] = field(default_factory=list)
    parts: dict[Token, Parts] = field(default_factory=dict)  # This is what each of its tokens shows.
    right: int = 0  # where its handle is, if it has children
    end: int = 0  # of all that goes on in its row
    children: "list[Placed]" = field(default_factory=list)


def _shown(node: Node, selected: Token | None) -> list[Token | str]:
    """A long node keeps its ends, and the tokens round the selected one."""
    length = node.length
    ranges = [(0, _HEAD if node.children else _LEAF - _TAIL), (length - _TAIL, length)]
    if selected:
        offset = selected.position - node.first.position
        ranges.append((offset - 2, offset + 3))
    cells: list[Token | str] = []
    end = 0
    for low, high in sorted(ranges):
        if low > end + 2:
            cells.append(f"… {low - end:,} more …")
            end = low
        cells += node.tokens(end, high)
        end = max(end, high)
    return cells


def _remark(node: Node, folded: bool) -> str:
    last = node.last
    parts = [("≤ " if last.bounded else "") + figure(last.total)] if last.total or last.bounded else []
    parts += ["rejected draft"] * (last.origin == "draft" and not node.children)
    return " · ".join(parts + [f"{node.leaves} folded"] * folded)


def _tag(node: Node) -> str:
    """An exploration begins with the number of its run."""
    run = node.first.branch.run
    return f"#{run.number}" if node.parent and node.parent.last.branch.run is not run else ""


class TreeLayout:
    def __init__(
        self,
        tree: Tree,
        folded: set[Token],
        selected: Token | None,
        measure: Callable[[str], int],
        arrange: Callable[[list[Token]], list[Chip]],
    ) -> None:
        """`folded` has the last tokens of nodes whose children are not shown."""
        self.rows: list[list[Placed]] = []
        self.forks: list[Placed] = []
        self.placed: dict[Node, Placed] = {}
        self.width = 0
        own = selected and tree.node_of(selected)
        pending: list[tuple[Node, Placed | None]] = [(node, None) for node in reversed(tree.roots)]
        while pending:
            node, parent = pending.pop()
            placed = self.placed[node] = Placed(node, parent.right + HANDLE + LINK if parent else MARGIN)
            if parent:
                parent.children.append(placed)
            is_folded, left = bool(node.children) and node.last in folded, placed.left
            tokens = _shown(node, selected if node is own else None)
            cells = filter(None, [_tag(node), *tokens, _remark(node, is_folded)])
            for _, group in itertools.groupby(cells, lambda cell: cell if isinstance(cell, str) else None):
                first, *others = group
                if isinstance(first, str):
                    placed.cells.append((first, left, width := measure(first)))
                    left += width
                    continue
                stretch = [first, *(each for each in others if isinstance(each, Token))]
                for offset, parts, width in arrange(stretch):
                    placed.cells.append((stretch[offset], left, width))
                    placed.parts[stretch[offset]] = parts
                    left += width
            placed.right = left + 2
            self.width = max(self.width, left + HANDLE + MARGIN)
            if node.children and not is_folded:
                self.forks.append(placed)
                pending += [(child, placed) for child in reversed(node.children)]
        for placed in reversed(self.placed.values()):
            placed.end = placed.children[0].end if placed.children else placed.right + HANDLE
        self._pack()

    def _pack(self) -> None:
        """In depth-first order, all that has been placed lies above or to the right of what comes next."""
        outline: list[tuple[int, int]] = []  # left edges and the lowest rows that they reach, both rising
        for node, placed in self.placed.items():
            parent = self.placed[node.parent] if node.parent else None
            if parent and parent.children[0] is placed:
                placed.row = parent.row
            else:
                reached = bisect_left(outline, (placed.end + LINK, 0))
                placed.row = outline[reached - 1][1] + 1 if reached else 0
                edge = placed.left - LINK
                outline[bisect_left(outline, (edge, 0)) : reached] = [(edge, placed.row)]
            self.rows += [[]] * (placed.row == len(self.rows))
            self.rows[placed.row].append(placed)

    def cell_of(self, tree: Tree, token: Token) -> tuple[int, int, int] | None:
        """Its row, left edge and width, if it is shown."""
        node = tree.node_of(token)
        if not (node and (placed := self.placed.get(node))):
            return None
        return next(((placed.row, *cell[1:]) for cell in placed.cells if cell[0] is token), None)
