"""Finds pages by the tokens that lead up to their end, so that a later context can reuse them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blake3 import blake3

from engine.protocol.events import MissReason

ROOT = b""
_COMPARED = 256  # A miss is explained from so many of the latest pages that follow the same prefix.
_REMEMBERED = 1 << 16  # So many evicted pages are remembered, to explain misses.


class Content(NamedTuple):
    """The tokens of one page, which may be partly filled. `tiled` flags those that take the tiled kernel."""

    tokens: list[int]
    tiled: bytes


class _Entry(NamedTuple):
    space: str
    parent: bytes
    key: bytes
    content: Content


def key_of(parent: bytes, content: Content) -> bytes:
    """Returns a page's identity. `parent` is that of the page before it, or ROOT."""
    return blake3(parent + repr(content).encode()).digest(16)


def _alike(ours: Sequence[int], theirs: Sequence[int]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((offset for offset, (one, other) in pairs if one != other), min(len(ours), len(theirs)))


class PrefixCache:
    """Each space finds only the pages that its own runs have computed."""

    def __init__(self) -> None:
        self.entries: dict[int, _Entry] = {}  # The key is a page.
        self.unheld: OrderedDict[int, None] = OrderedDict()  # The least recently used page comes first.
        self._pages: dict[tuple[str, bytes], int] = {}
        self._children: dict[tuple[str, bytes], dict[int, Content]] = {}
        self._evicted: OrderedDict[tuple[str, bytes], None] = OrderedDict()

    def find(self, space: str, key: bytes) -> int | None:
        return self._pages.get((space, key))

    def find_part(self, space: str, parent: bytes, content: Content) -> tuple[int, int]:
        """Returns how many of the tokens the nearest cached page begins with, and that page."""
        found = (
            (min(_alike(content.tokens, each.tokens), _alike(content.tiled, each.tiled)), page)
            for page, each in self._following(space, parent)
        )
        # The oldest page wins a tie, since a newer one may have yet to be computed.
        return max(reversed(list(found)), key=lambda each: each[0], default=(0, 0))

    def add(self, page: int, space: str, parent: bytes, key: bytes, content: Content) -> bool:
        """Returns whether the page can now be found. An earlier page with the same key stays in its place."""
        if page not in self.entries and (space, key) not in self._pages:
            self.entries[page], self._pages[space, key] = _Entry(space, parent, key, content), page
            self._children.setdefault((space, parent), {})[page] = content
            self._evicted.pop((space, key), None)
        return self.find(space, key) == page

    def remove(self, page: int) -> None:
        space, parent, key, _ = self.entries.pop(page)
        del self._pages[space, key], self._children[space, parent][page]
        if not self._children[space, parent]:
            del self._children[space, parent]
        self.unheld.pop(page, None)

    def evict(self) -> int:
        """Removes the least recently used page that nobody holds, and returns it."""
        entry = self.entries[page := next(iter(self.unheld))]
        self.remove(page)
        self._evicted[entry.space, entry.key] = None
        if len(self._evicted) > _REMEMBERED:
            self._evicted.popitem(last=False)
        return page

    def explain(self, space: str, parent: bytes, content: Content) -> tuple[int, MissReason]:
        """Returns the offset at which a page departs from the nearest cached one, and the reason."""
        if (space, key_of(parent, content)) in self._evicted:
            return 0, "evicted"
        # The nearest page is the one with the most tokens in common.
        found = [
            (_alike(content.tokens, each.tokens), _alike(content.tiled, each.tiled), len(each.tokens))
            for _, each in self._following(space, parent)
        ]
        tokens, kernels, length = max(found, default=(0, 0, 0))
        if kernels < tokens:
            return kernels, "kernel"
        return tokens, "token" if tokens < length else "new"

    def _following(self, space: str, parent: bytes) -> Iterator[tuple[int, Content]]:
        return itertools.islice(reversed(self._children.get((space, parent), {}).items()), _COMPARED)
