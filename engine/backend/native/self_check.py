"""Learns a model's window and positions from a stock decode, and checks the paged way against that decode.

The check has twelve tokens, near the end of the trained context. Two texts of four tokens lie a window apart,
so the window's edge falls into the first. Three more tokens and a decode step then attend to both texts, and
go on from the second one's recurrent state. The paged way runs both texts in one batch, on scattered pages.
"""

from collections.abc import Callable, Sequence

import numpy as np

from engine.backend.layout import Window
from engine.backend.native.graph import Inputs
from engine.backend.native.llama_context import LlamaContext
from engine.backend.native.survey import POSITIONS, Unpageable
from engine.backend.native.weights import Weights
from engine.protocol.errors import EngineError
from engine.scheduler.work import PAGE_SIZE, Chunk, Floats

PAGES = 3, 1  # The two texts lie in these pages. Even the smallest pool has cells for them.

_TEXT = "One, two, three, four, five, six, seven, eight"
_FIRST, _SECOND, _BOTH, _STEP = slice(4), slice(4, 8), slice(8, 11), slice(11, 12)
_FARTHEST = 1 << 29  # This bounds the window and the trained context, so that no position overflows.
# Rounding moves a quantized model's logits by up to 2% of their range. It can also send a token to another expert,
# so the check takes the mean of its four rows.
_TOLERANCE = 0.05


class SelfCheck:
    def __init__(self, context: LlamaContext, weights: Weights) -> None:
        """Decodes the stock way, and tells the graph what that has shown. It may raise Unpageable."""
        self._graph = graph = context.graph
        self._name = weights.path.name
        if not graph.attached:
            raise Unpageable("a device without sampler hooks")
        self._tokens = np.resize(np.array(weights.tokenize(_TEXT), np.int32), _STEP.stop)
        if weights.wants_bos and weights.bos is not None:  # Without it, some models magnify rounding errors.
            self._tokens[[0, _SECOND.start]] = weights.bos
        size = min(weights.window, _FARTHEST)
        self._positions = _positions(size, min(weights.trained_context, _FARTHEST))
        graph.watched = watched = list[Inputs]()
        self._logits = [self._decode(context, _FIRST)]
        context.move_stock(0, 1)
        self._logits.append(self._decode(context, _SECOND))
        context.move_stock(0, 1)
        context.move_stock(1, 0)
        self._logits += [self._decode(context, part) for part in (_BOTH, _STEP)]
        graph.watched, self._inputs = None, watched[2:]
        context.forget_stock()
        graph.clear_cells(list(range(PAGE_SIZE)))  # Stock decoding has written to page 0.
        if any(np.isnan(row).any() or not np.isfinite(row).any() for row in self._logits):
            raise EngineError(
                f"{self._name} gives logits that are not numbers; the file is probably damaged."
            )

        if (positions := self._inputs[-1].others.get(POSITIONS)) is not None:
            graph.axes = (positions > 0).astype(np.int32)[:, None]
        self.window, graph.sliding = self._find_window(size)

    def compare(self, forward: Callable[[Sequence[Chunk]], Floats]) -> None:
        """Decodes the paged way. Raises EngineError unless the inputs are equal, and the logits are close."""
        pages, gap = np.array(PAGES, np.int32), (_FIRST.stop, PAGE_SIZE)
        both = self._chunk(pages, PAGE_SIZE + 4, _BOTH)
        self._graph.watched = watched = list[Inputs]()
        logits = [*forward([self._chunk(pages[:1], 0, _FIRST), self._chunk(pages[1:], 0, _SECOND)]).copy()]
        for chunk in (both, self._chunk(pages, both.start + len(both.tokens), _STEP)):
            logits.append(forward([chunk._replace(hidden=(gap,))])[0].copy())
        self._graph.watched = None
        for stock, paged in zip(self._inputs, watched[1:], strict=True):
            if wrong := _difference(stock, paged):
                raise EngineError(f"{self._name} failed the paging self-check: {wrong} is not llama.cpp's.")
        if not (error := np.mean(list(map(_error, self._logits, logits)))) <= _TOLERANCE:
            raise EngineError(
                f"{self._name} failed the paging self-check: its logits are off by {error:.0%} of their range."
            )

    def _decode(self, context: LlamaContext, part: slice) -> Floats:
        return context.decode_stock(self._tokens[part], self._positions[part].item(0))

    def _chunk(self, pages: np.ndarray, start: int, part: slice) -> Chunk:
        tokens, long = self._tokens[part], self._graph.anatomy.stock_is_long
        return Chunk(pages, start, tokens, self._positions[part], outputs=(len(tokens) - 1,), long=long)

    def _find_window(self, size: int) -> tuple[Window | None, list[bool]]:
        """Returns the window that explains llama.cpp's masks, and says which attention nodes have it."""
        keys, queries = self._positions[: _BOTH.stop], self._positions[_BOTH, None]
        counts = [np.isfinite(mask).sum(1).tolist() for mask in self._inputs[0].masks]

        def explains(count: list[int], window: Window | None) -> bool:
            seen = (keys <= queries) & (keys >= (window.start(queries) if window else 0))
            return bool(count == seen.sum(1)[-len(count) :].tolist())  # A node may have just the last query.

        sliding = [not explains(count, None) for count in counts]
        if not any(sliding):
            return None, sliding
        for window in [Window(size), Window(size, chunked=True)] if size else []:
            if all(explains(count, window) for count, slides in zip(counts, sliding, strict=True) if slides):
                return window, sliding
        raise Unpageable("an attention mask that is neither causal nor a window")


def _positions(window: int, trained: int) -> np.ndarray:
    """The tenth token begins a new chunk, if the window is one of chunked attention."""
    step, gap = window or 1, max(window, 8)
    tenth = max((trained - 3) // step, gap // step + 2) * step
    return np.array([*range(tenth - 1 - gap, tenth + 3 - gap), *range(tenth - 5, tenth + 3)], np.int32)


def _error(expected: Floats, row: Floats) -> float:
    """Returns the largest difference, as a share of the logits' range."""
    finite = np.isfinite(expected)
    return float(np.abs(expected[finite] - row[finite]).max() / (np.ptp(expected[finite]) or 1))


def _difference(stock: Inputs, paged: Inputs) -> str | None:
    """Names an input that differs. The two ways put the keys in different columns of a mask."""
    for name, values in stock.others.items():
        if not np.array_equal(values, paged.others[name]):
            return f"the input {name}"
    for number, masks in enumerate(zip(stock.masks, paged.masks, strict=True)):
        theirs, ours = ([sorted(row[np.isfinite(row)]) for row in mask] for mask in masks)
        if theirs != ours:
            return f"the mask of attention layer {number}"
    return None
