"""Chooses the size of a KV pool that the user has left at its default."""

from bisect import bisect_right
from collections.abc import Callable

from engine.protocol.values import BASE_KV_TOKENS, MAX_KV_TOKENS
from engine.scheduler.work import PAGE_SIZE

_CONTEXTS = 4  # All runs share the pool, so it holds several texts of the trained length.
_SHARE = 4  # The pool and its recurrent states take at most the free memory divided by this.
_STEP = 4096  # Small changes of the free memory leave the size as it is.
_CELL_STEP = 256  # llama.cpp rounds a pool's cells up to a multiple of this.


def default_tokens(trained_context: int, short_rope: int, size: Callable[[int], int], free: int) -> int:
    """`size` gives the bytes for a number of tokens. `free` is the memory that the weights leave."""
    affordable = _STEP * bisect_right(range(_STEP, MAX_KV_TOKENS + 1, _STEP), free // _SHARE, key=size)
    tokens = min(_CONTEXTS * trained_context, affordable)
    # A pool's size selects LongRoPE's factors, and the free memory must not change a model's numbers.
    # So a pool that can have the short factors keeps them. Page 0 and the inspector's extra page count too.
    if (short := short_rope // _CELL_STEP * _CELL_STEP - 2 * PAGE_SIZE) >= BASE_KV_TOKENS:
        tokens = min(tokens, short)
    return max(tokens, BASE_KV_TOKENS)
