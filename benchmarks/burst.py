"""Measures the memory that a default pool takes at load, and the memory that a burst of forks leaves behind."""

import time
from contextlib import closing
from pathlib import Path

from benchmarks.product import Product

_FORKS, _REST_SECONDS = 1000, 6
_UNUSED_POOL_BYTES, _LEFT_BYTES = 20e6, 100e6
_PROGRAM = b"""
import asyncio
import inferlet

async def main(forks: int):
    ctx = inferlet.Context()
    ctx.fill("Once")  # No page fills up, so the prefix cache keeps none.
    branches = [ctx.fork() for _ in range(forks)]
    await asyncio.gather(*(each.generate(max_tokens=3) for each in branches))
"""


def _after(product: Product, forks: int) -> tuple[int, int]:
    """Returns the engine's own memory at the end of a run, and again after a rest."""
    product.run(_PROGRAM, ["--forks", str(forks)])
    at_once = product.own_bytes
    time.sleep(_REST_SECONDS)
    return at_once, product.own_bytes


def measure(product: Product, path: Path, *_: object) -> bool:
    with closing(Product(str(path), product.model.threads, 256)) as small:
        unused = product.own_bytes - small.own_bytes
    before = _after(product, 1)[1]
    at_once, later = (each - before for each in _after(product, _FORKS))
    tokens = product.model.pages * product.model.page_size
    print("the engine's own memory\n\n| What | Memory | Target |\n|---|---|---|")
    met = True
    for what, size, target in (
        (f"An unused pool of {tokens:,} tokens, over one of 256", unused, _UNUSED_POOL_BYTES),
        (f"Left when {_FORKS:,} forks end", at_once, None),
        (f"Left {_REST_SECONDS} s later", later, _LEFT_BYTES),
    ):
        met &= (enough := not target or size <= target)
        verdict = f"{target / 1e6:.0f} MB{'' if enough else ', MISSED'}" if target else ""
        print(f"| {what} | {size / 1e6:.0f} MB | {verdict} |")
    return met
