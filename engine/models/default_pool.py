"""Chooses the size of a KV pool that the user has left at its default."""

from bisect import bisect_right
from collections.abc import Callable

from engine.protocol.values import BASE_KV_TOKENS, MAX_KV_TOKENS

_CONTEXTS = 4  # All runs share the pool, so it holds several texts of the trained length.
_SHARE = 4  # The pool and its recurrent states take at most the free memory divided by this.
_STEP = 4096  # Small changes of the free memory leave the size as it is.


def default_tokens(trained_context: int, size: Callable[[int], int], free: int) -> int:
    """`size` gives the bytes for a number of tokens. `free` is the memory that the weights leave."""
    affordable = _STEP * bisect_right(range(_STEP, MAX_KV_TOKENS + 1, _STEP), free // _SHARE, key=size)
    return max(min(_CONTEXTS * trained_context, affordable), BASE_KV_TOKENS)
