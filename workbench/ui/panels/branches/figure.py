"""Describes a tree of tokens as a diagram for the page."""

from collections.abc import Collection

from workbench.figures.data import Diagram, Label, Link, Span
from workbench.state.analysis.colour_scales import Scale
from workbench.state.analysis.fork_tree import Tree
from workbench.state.analysis.token_figures import bar_of, style_of
from workbench.state.tokens.branches import Token
from workbench.state.tokens.descriptions import stretches
from workbench.ui.panels.branches.layout import HANDLE, LINK, MARGIN, TreeLayout
from workbench.ui.text.token_painter import Chip

_COLUMN = (
    HANDLE + LINK
) // 2  # The layout counts pixels. With this many to a column, a fork takes two columns.


def _text(cell: Token | str) -> str:
    return f" {cell} " if isinstance(cell, str) else "".join(text for text, _ in stretches(cell))


def _width(cell: Token | str) -> int:
    return _COLUMN * len(_text(cell))


def _in_order(tokens: list[Token]) -> list[Chip]:
    return [Chip(offset, (), _width(token)) for offset, token in enumerate(tokens)]


def diagram_of(tree: Tree, folded: Collection[Token], opened: Token | None, scale: Scale) -> Diagram:
    layout = TreeLayout(tree, set(folded), opened, _width, _in_order)

    def column(x: int) -> float:
        return (x - MARGIN) / _COLUMN

    def span(cell: Token | str) -> Span:
        if isinstance(cell, str):
            return Span(_text(cell), None, "note")
        return Span(_text(cell), scale.level(cell), style_of(cell))

    labels = [
        Label(column(left), placed.row, width / _COLUMN, span(cell))
        for placed in layout.placed.values()
        for cell, left, width in placed.cells
    ]
    links = []
    for fork in layout.forks:
        for child in fork.children:
            start, end = column(fork.right), column(child.left)
            trunk = (start + end) / 2
            links.append(Link([(start, fork.row), (trunk, fork.row), (trunk, child.row), (end, child.row)]))
    return Diagram(labels, links, bar_of(scale), "Numbers are cumulative log-probabilities")
