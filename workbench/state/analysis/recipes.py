"""Works out, from the traces of passes, how to compute a token again."""

import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from engine.protocol.examination import Recipe
from engine.protocol.patches import ONWARDS, steering_edits
from engine.protocol.points import Edits
from workbench.state.tokens.branches import KnownPatch, Token, Trace, Write

_T = TypeVar("_T")
Ranges = tuple[tuple[int, int], ...]  # Each is a range of a recipe's inputs.


class Unrepeatable(Exception):
    """A token cannot be computed again. The message says why."""


class RecipeBuilder:
    """Builds the recipe for one `input`: `start`, or the last of the `unrun` tokens that follow `start`.

    Building only reads the session and may take a while, so do it on another thread.
    """

    def __init__(self, model: str, start: Write | None, unrun: list[Token]) -> None:
        self.recipe = recipe = Recipe(model, [], [])
        self._bases: dict[Trace, int] = {}  # This is the index of each pass's first input.
        # What follows an input that ran aside sees the same token's lasting write instead.
        repeated = start.trace.inputs[0] if start and start.trace.event.aside else None
        # Only a mask can put both writes into one recipe.
        info = repeated.branch.pieces.model if repeated else None
        lasting = repeated.write if repeated and not (info and "masks" in info.lacks) else None
        self._counts = _needed([start, lasting])
        self._chains: dict[Trace, Ranges] = {}  # These are the inputs that lead up to each pass.
        for trace in sorted(self._counts, key=lambda trace: trace.event.pass_id):
            self._add(trace)
        self.input, self.unseen, self.adapter, self.position = -1, [], None, -1
        if start:
            event, self.input = start.trace.event, self._bases[start.trace] + start.row
            # A token that followed the input would not see the ranges with these edges.
            edges = [*self._edges(start), self.input + 1, len(recipe.tokens)]
            if (index := self._index(lasting)) is not None:
                edges += [index, index + 1, self.input, self.input + 1]
            self.unseen = _odd(edges)
            self.adapter, self.position = event.adapter, recipe.positions[self.input]
        steering = _steering(start.trace) if start else ()
        patches = list(unrun[-1].conditions if unrun else start.trace.patches if start else ())
        self._unrun = {token: index for index, token in enumerate(unrun, len(recipe.tokens))}
        if unrun:
            _change(recipe.flips, len(recipe.tokens), self.unseen, [])
            positions = range(self.position + 1, self.position + 1 + len(unrun))
            _change(recipe.edits, len(recipe.tokens), steering + _edits(patches, positions), ())
            recipe.given.extend((index, token.vector) for token, index in self._unrun.items() if token.vector)
            recipe.tokens.extend(token.id for token in unrun)
            recipe.positions.extend(positions)
            self.input, self.position = len(recipe.tokens) - 1, recipe.positions[-1]
        # A token that followed the input would get these edits.
        standing = _edits([each for each in patches if each.patch.end == ONWARDS], [ONWARDS - 1])
        self.later = steering + tuple(replace(edit, positions=None) for edit in standing)

    @classmethod
    def of_input(cls, model: str, token: Token) -> "RecipeBuilder":
        """Builds a token's recipe. If it never ran, it continues the last input that did, with its mask."""
        unrun: list[Token] = []
        start, at = token.write, token
        while not start:
            unrun.append(at)
            if not at.previous:
                break
            start, at = at.source or at.previous.write, at.previous
        return cls(model, start, unrun[::-1])

    @classmethod
    def of_prediction(cls, model: str, token: Token) -> "RecipeBuilder":
        """Builds the recipe for the input whose logits predict `token`."""
        if token.source:
            return cls(model, token.source, [])
        if not token.previous:
            raise Unrepeatable("Nothing comes before the first token, so the model has no prediction of it.")
        return cls.of_input(model, token.previous)

    def predictor(self, token: Token) -> int | None:
        """Returns the index of the input that predicts `token`, if the recipe has that input."""
        for write in (token.source, token.previous.write if token.previous else None):
            if (index := self._index(write)) is not None:
                return index
        return self._unrun.get(token.previous) if token.previous else None

    def tokens(self, preferred: Iterable[Token]) -> list[Token | None]:
        """Returns each input's token. An imported token exists in two runs; one in `preferred` wins."""
        found = [token for trace in self._bases for token in trace.inputs[: self._counts[trace]]]
        for token in preferred:
            if token.origin == "imported" and (index := self._index(token.write)) is not None:
                found[index] = token
        return [*found, *self._unrun]

    def _index(self, write: Write | None) -> int | None:
        known = write and write.row < self._counts.get(write.trace, 0)
        return self._bases[write.trace] + write.row if write and known else None

    def _add(self, trace: Trace) -> None:
        recipe, event, count = self.recipe, trace.event, self._counts[trace]
        base = self._bases[trace] = len(recipe.tokens)
        self._chains[trace] = self._chain(trace.after)
        recipe.tokens.extend(event.tokens[:count])
        positions = event.positions or range(event.position, event.position + count)
        recipe.positions.extend(positions[:count])
        recipe.tiled.extend((base + low, base + min(high, count)) for low, high in event.tiled if low < count)
        _change(recipe.adapters, base, event.adapter, None)
        patched = _edits(trace.patches, sorted(set(positions[:count]))) if trace.patches else ()
        _change(recipe.edits, base, _steering(trace) + patched, ())
        given = {row: vector for row, vector in trace.given if row < count}
        recipe.given.extend((base + row, vector) for row, vector in given.items())
        for row in sorted({0, *(row for row, _ in event.flips or () if row < count)}):
            _change(recipe.flips, base + row, self._edges(Write(trace, row)), [])
        if trace.vectors:
            rows = (row for row, token in enumerate(event.tokens[:count]) if token < 0 and row not in given)
            for row, source in zip(rows, trace.vectors, strict=False):
                recipe.vectors.append((base + row, self._bases[source.trace] + source.row))

    def _chain(self, write: Write | None) -> Ranges:
        if not write:
            return ()
        earlier, low = self._chains[write.trace], self._bases[write.trace]
        high = low + write.row + 1
        if earlier and earlier[-1][1] == low:
            return (*earlier[:-1], (earlier[-1][0], high))
        return (*earlier, (low, high))

    def _edges(self, write: Write) -> list[int]:
        """Returns the edges of a write's mask, as indices of the recipe's inputs instead of slots."""
        edges, base, cached = write.edges, self._bases[write.trace], write.trace.event.cached
        unseen, reached = [], 0
        for low, high in sorted(self._seen_in_cache(write.trace, edges)):
            unseen += [reached, low] * (low > reached)
            reached = max(reached, high)
        return _odd([*unseen, reached, base, *(max(edge, cached) - cached + base for edge in edges)])

    def _seen_in_cache(self, trace: Trace, edges: list[int]) -> Iterator[tuple[int, int]]:
        end = 0
        for last, count in trace.spans:
            first, end = end, end + count
            slot = end  # The span is the last part of the chain, so the loop walks backwards.
            for low, high in reversed(self._chain(last)):
                start, shift = max(slot - (high - low), first), high - slot
                passed = bisect_right(edges, start)
                bounds = [start, *edges[passed : bisect_left(edges, slot)], slot]
                for left, right in itertools.islice(itertools.pairwise(bounds), passed % 2, None, 2):
                    yield left + shift, right + shift
                if (slot := start) == first:
                    break


def _needed(starts: list[Write | None]) -> dict[Trace, int]:
    """Returns, for each pass that the writes depend on, how many of its inputs are needed."""
    counts: dict[Trace, int] = {}
    pending = list(filter(None, starts))
    while pending:
        trace, row = pending.pop()
        if trace not in counts:
            if not trace.whole:
                raise Unrepeatable(
                    "This token depends on passes that the window has missed, or no longer keeps."
                )
            if trace.event.flips is None:
                raise Unrepeatable(f"The mask of pass {trace.event.pass_id} was too intricate to record.")
            pending += [*filter(None, (last for last, _ in trace.spans)), *trace.vectors]
            counts[trace] = len(trace.inputs) if trace.looks_ahead else 0
        counts[trace] = max(counts[trace], row + 1)
    return counts


def _steering(trace: Trace) -> Edits:
    return steering_edits(*trace.steering) if trace.steering else ()


def _edits(patches: Iterable[KnownPatch], positions: Sequence[int]) -> Edits:
    return tuple(filter(None, (patch.edit(data, positions) for patch, data in patches)))


def _odd(edges: list[int]) -> list[int]:
    """Returns the edges in order. Two edges at the same index cancel each other."""
    return sorted(edge for edge, count in Counter(edges).items() if count % 2)


def _change(changes: list[tuple[int, _T]], start: int, value: _T, initial: _T) -> None:
    if value != (changes[-1][1] if changes else initial):
        changes.append((start, value))
