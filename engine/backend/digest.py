"""Hashes samples of a model file, which tells files apart without reading them whole."""

from pathlib import Path

from blake3 import blake3

_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


def sampled_digest(path: Path) -> str:
    size = path.stat().st_size
    digest = blake3(str(size).encode())
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
