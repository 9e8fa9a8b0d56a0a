"""Compiles users' components to native code once, and keeps them in the cache under their hash."""

import hashlib
import os
import platform
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from engine.jobs import Report, building, job_main
from engine.protocol.errors import EngineError
from engine.protocol.home import cache_dir
from engine.sandbox.native.component import UnusableComponent, precompile

CACHE_BYTES = 2 << 30


def compiled_path(digest: str) -> Path:
    key = hashlib.sha256(repr([digest, metadata.version("wasmtime"), platform.machine()]).encode())
    return cache_dir() / "components" / f"{key.hexdigest()[:32]}.cwasm"


def mark_used(path: Path) -> None:
    """Notes a use of the file. When the cache is full, the files that were unused for longest go first."""
    with suppress(OSError):
        os.utime(path)


def stage(data: bytes, path: Path) -> Path:
    """Put a component where the job that compiles it to `path` can read it. The caller removes it."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, name = tempfile.mkstemp(".wasm", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)


def _compile(name: str, source: Path, path: Path, report: Report) -> str:
    data = source.read_bytes()
    source.unlink()  # now, since the engine may be killed meanwhile
    report(f"Compiling {name} (first launch only)")
    with building(path) as draft:
        if draft:
            try:
                draft.write_bytes(precompile(data))
            except UnusableComponent as error:
                raise EngineError(f"Cannot run {name}: it is not a valid component ({error}).") from None
    with suppress(OSError):  # another engine may be doing the same
        size = 0
        for file in sorted(path.parent.glob("*.cwasm"), key=lambda file: -file.stat().st_mtime):
            size += file.stat().st_size
            if size > CACHE_BYTES and file != path:
                with suppress(PermissionError):  # Windows keeps one that an engine has mapped
                    file.unlink()
    return str(path)


if __name__ == "__main__":
    job_main(lambda report: _compile(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), report))
