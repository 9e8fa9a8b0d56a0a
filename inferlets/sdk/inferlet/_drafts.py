"""Speculative decoding: guesses at the next tokens, which one pass checks together."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from inferlet import _checks

Drafts = Sequence[Sequence[int]]
DraftFunction = Callable[[list[int]], Drafts | Awaitable[Drafts]]

_MOST = 255  # tokens in one tree


class Drafter(Protocol):
    """For `generate(drafter=...)`, which also takes a bare `draft` function. Drafts never change the text.

    It may have a method `review(accepted, predictions)` too, which is called after each pass. `accepted` are
    the new tokens, and `predictions[i][j]` is the model's likeliest token after `drafts[i][: j + 1]`.
    """

    def draft(self, tokens: list[int]) -> Drafts | Awaitable[Drafts]:
        """Rival continuations of `tokens`, the best first. Those that begin alike are checked as a tree."""
        ...


class Tree:
    def __init__(self, drafts: list[list[int]], depth: int) -> None:
        """What lies deeper than `depth`, or past the size of a batch, is left out."""
        nodes: dict[tuple[int, int], int] = {}  # by parent and token
        self.paths: list[list[int]] = []
        for draft in drafts:
            path = [-1]
            for token in draft[:depth]:
                if len(nodes) == _MOST and (path[-1], token) not in nodes:
                    break
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
            self.paths.append(path[1:])
        self.parents, self.tokens = [parent for parent, _ in nodes], [token for _, token in nodes]
        self.depth = max(map(len, self.paths), default=0)


async def ask(drafter: Any, tokens: list[int], vocab_size: int) -> list[list[int]]:
    drafts = getattr(drafter, "draft", drafter)(tokens)
    if inspect.isawaitable(drafts):
        drafts = await drafts
    return [
        _checks.tokens("a draft", draft, vocab_size)
        for draft in _checks.items("the drafter's result", drafts)
    ]


async def review(drafter: Any, tree: Tree, accepted: list[int], predictions: list[int]) -> None:
    if hasattr(drafter, "review"):
        result = drafter.review(accepted, [[predictions[node] for node in path] for path in tree.paths])
        if inspect.isawaitable(result):
            await result
