"""Presents a run as text in two ways: each context's own tokens, or all the tokens of one context."""

from functools import partial

from workbench.state.analysis.token_path import Trail
from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token
from workbench.state.tokens.descriptions import heading
from workbench.ui.text.wrapping import Place, Section, Text


class AllContexts(Text):
    def __init__(self, run: RunState) -> None:
        super().__init__()
        self.run = run

    def update(self) -> None:
        new = self.run.tree.branches[len(self.sections) :]
        self.sections += (Section(each.tokens, partial(heading, each)) for each in new)

    def locate(self, token: Token) -> Place | None:
        own = token.branch.run is self.run and token.origin != "draft"
        return (token.branch.number - 1, token.index) if own else None


class OnePath(Text):
    def __init__(self) -> None:
        super().__init__()
        self.trail = Trail()
        self.sections = [Section(self.trail.tokens)]

    def follow(self, tip: Token | None) -> None:
        self.sections[0].forget(self.trail.follow(tip))

    def locate(self, token: Token) -> Place | None:
        return (0, token.position) if token in self.trail else None
