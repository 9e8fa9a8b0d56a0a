"""Chooses the size of a KV pool that the user has left at its default."""

from engine.protocol.values import BASE_KV_TOKENS, MAX_KV_TOKENS
from engine.scheduler.work import PAGE_SIZE

_CONTEXTS = 4  # All runs share the pool, so it holds several texts of the trained length.
_SHARE = 4  # The pool takes at most the free memory divided by this.
_STEP = 4096  # Small changes of the free memory leave the size as it is.
_CELL_STEP = 256  # llama.cpp rounds a pool's cells up to a multiple of this.


def default_tokens(trained_context: int, short_rope: int, token_bytes: float, free: int) -> int:
    """`free` is the memory that the weights leave. `short_rope` is LongRoPE's original length, or 0."""
    affordable = int(free / _SHARE / token_bytes) // _STEP * _STEP
    tokens = min(_CONTEXTS * trained_context, affordable, MAX_KV_TOKENS)
    # A pool's size selects LongRoPE's factors, and the free memory must not change a model's numbers.
    # So a pool that can have the short factors keeps them. Page 0 and the inspector's extra page count too.
    if (short := short_rope // _CELL_STEP * _CELL_STEP - 2 * PAGE_SIZE) >= BASE_KV_TOKENS:
        tokens = min(tokens, short)
    return max(tokens, BASE_KV_TOKENS)
