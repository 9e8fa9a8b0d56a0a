"""Tracks one path through a run's tree of tokens, from the first token to a tip."""

from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token


class Trail:
    def __init__(self) -> None:
        self.tokens: list[Token] = []

    def __contains__(self, token: Token) -> bool:
        return token.position < len(self.tokens) and self.tokens[token.position] is token

    @property
    def tip(self) -> Token | None:
        return self.tokens[-1] if self.tokens else None

    def follow(self, tip: Token | None) -> int:
        """Makes the path end at `tip`, and returns how many tokens stayed. Only changed tokens cost time."""
        new = []
        while tip and tip not in self:
            new.append(tip)
            tip = tip.previous
        kept = tip.position + 1 if tip else 0
        self.tokens[kept:] = reversed(new)
        return kept

    def tip_for(self, run: RunState | None, token: Token | None) -> Token | None:
        """Returns the tip of a path that shows this selection. It prefers to keep the current path."""
        tip = self.tip if self.tip and self.tip.branch.run is run else None
        if token:
            if not (tip and token in self) or (tip.rewound and not token.rewound):
                tip = token
            return tip.branch.stretch_end(tip) if tip.rewound else tip.branch.tip
        if run is None:
            return None
        ends = [branch.tip for branch in run.tree.branches] if tip is None else [tip.branch.tip]
        ends.append(run.tree.latest and run.tree.latest.branch.tip)
        return max(filter(None, ends), key=lambda end: end.position, default=None)
