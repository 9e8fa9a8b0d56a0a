"""Arranges the tokens of runs and their rejected drafts as a tree whose nodes contain no fork."""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Branch, Token


class _Slice(NamedTuple):
    branch: Branch
    low: int
    high: int


@dataclass(eq=False, repr=False)
class Node:
    slices: list[_Slice]
    parent: "Node | None" = None
    children: "list[Node]" = field(default_factory=list)
    reach: int = 0  # This counts the tokens on the longest path from the node's start to a leaf.
    leaves: int = 1

    @property
    def first(self) -> Token:
        return self.slices[0].branch.tokens[self.slices[0].low]

    @property
    def last(self) -> Token:
        return self.slices[-1].branch.tokens[self.slices[-1].high - 1]

    @property
    def length(self) -> int:
        return self.last.position - self.first.position + 1

    def tokens(self, start: int, end: int) -> list[Token]:
        found: list[Token] = []
        for branch, low, high in self.slices:
            found += branch.tokens[low + max(start, 0) : min(low + max(end, 0), high)]
            start, end = start - (high - low), end - (high - low)
        return found


class Tree:
    """The time to build the tree grows with the number of forks, not with the number of tokens."""

    def __init__(self, runs: list[RunState]) -> None:
        self.roots: list[Node] = []
        self._nodes: dict[Branch, list[tuple[_Slice, Node]]] = defaultdict(list)
        stretches = [each for run in runs for each in _stretches(run)]
        cuts: dict[Branch, set[int]] = defaultdict(set)
        for _, parent in stretches:
            if parent:
                cuts[parent.branch].add(parent.index + 1)
        ordered = {branch: sorted(indices) for branch, indices in cuts.items()}
        children: dict[Token | None, list[_Slice]] = defaultdict(list)
        for (branch, low, high), parent in stretches:
            own = ordered.get(branch, [])
            inner_cuts = own[bisect_right(own, low) : bisect_right(own, high - 1)]
            for left, right in itertools.pairwise([low, *inner_cuts, high]):
                previous = parent if left == low else branch.tokens[left - 1]
                children[previous].append(_Slice(branch, left, right))
        self._grow(children)

    def node_of(self, token: Token) -> Node | None:
        entries = self._nodes.get(token.branch, [])
        found = bisect_right(entries, token.index, key=lambda entry: entry[0].low)
        return entries[found - 1][1] if found and token.index < entries[found - 1][0].high else None

    def _grow(self, children: dict[Token | None, list[_Slice]]) -> None:
        self.roots = [Node([part]) for part in children[None]]
        nodes = self.roots[:]
        for node in nodes:  # The loop appends children to the list, so parents come first.
            while (
                len(next_ := children.get(node.last, [])) == 1 and next_[0].branch.run is node.last.branch.run
            ):
                node.slices.append(next_[0])
            node.children = [Node([part], node) for part in next_]
            nodes += node.children
            for part in node.slices:
                self._nodes[part.branch].append((part, node))
        for node in reversed(nodes):
            node.children.sort(
                key=lambda child: (child.first.branch.run.number, child.first.rewound, -child.reach)
            )
            node.reach = node.length + max((child.reach for child in node.children), default=0)
            node.leaves = sum(child.leaves for child in node.children) or 1
        for entries in self._nodes.values():
            entries.sort(key=lambda entry: entry[0].low)


def _stretches(run: RunState) -> Iterator[tuple[_Slice, Token | None]]:
    """Yields each unbroken slice with the token before it. Tokens that an exploration repeats are omitted."""
    graft = run.tree.graft
    for branch in run.tree.all_branches():
        for low, high in itertools.pairwise([*branch.starts, len(branch.tokens)]):
            if graft and graft.anchor and graft.anchor.branch is branch and low <= graft.anchor.index < high:
                low = graft.anchor.index + 1
            if low >= high:
                continue
            first = branch.tokens[low]
            if not (graft and (first.repeats or first.kind != "generated")):
                previous = graft.stock if graft and first.previous is graft.anchor else first.previous
                yield _Slice(branch, low, high), previous
