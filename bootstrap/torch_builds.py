"""Which build of torch goes with a backend, and where pip finds it."""

from __future__ import annotations

import sys
from typing import NamedTuple

from bootstrap.backends import Backend, cuda_release

_INDEX = "https://download.pytorch.org/whl"
_IMPATIENT = ["--timeout", "10", "--retries", "1"]


class Builds(NamedTuple):
    """As pip's arguments. If none of the `preferred` is within reach, `drawback` is said and `usual` taken."""

    preferred: list[list[str]]
    drawback: str
    usual: str


def builds(requirement: str, backend: Backend, system: str = sys.platform) -> Builds:
    """PyPI's build is for CUDA 13 on Linux, and for no CUDA elsewhere."""
    from_pypi = requirement.replace("==", "===")  # `==` is also met by any variant, such as an installed +cpu
    if backend.key == "cuda":
        release = cuda_release(backend) or (13, 0)
        if system == "linux" and release >= (13, 0):
            return Builds([], "", from_pypi)
        # cu126 lacks the cards that came with CUDA 12.8.
        tag = "cu126" if release < (12, 8) else "cu129" if system == "linux" else "cu130"
        lack = (
            "needs a driver for CUDA 13"
            if system == "linux"
            else "runs on the CPU; llama.cpp still has the GPU"
        )
        return Builds(
            [["--extra-index-url", f"{_INDEX}/{tag}", *_IMPATIENT, f"{requirement}+{tag}"]],
            f"No {tag} build of torch is within reach. The usual one {lack}.",
            from_pypi,
        )
    if system != "linux":
        return Builds([], "", from_pypi)
    cpu_only = f"{requirement}+cpu"
    return Builds(
        [[cpu_only], ["--no-deps", "--index-url", f"{_INDEX}/cpu", *_IMPATIENT, cpu_only]],
        "No CPU-only build of torch is within reach. The usual one brings several GB of CUDA libraries.",
        requirement,
    )
