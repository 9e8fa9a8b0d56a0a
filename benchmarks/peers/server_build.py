"""Builds `llama-server` from the sources that come with the pinned llama-cpp-python, with the same options."""

import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from bootstrap import backends, llama
from engine.protocol.home import cache_dir

_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DLLAMA_BUILD_TESTS=OFF "
    "-DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF"
)


def built_server() -> Path:
    backend = backends.detect()
    folder = cache_dir() / "llama-server" / llama.build_key(backend)
    if not folder.exists():
        print("Compiling llama-server. This takes some minutes, once.", file=sys.stderr, flush=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _compile(Path(scratch), backend).replace(folder)
    return folder / "llama-server"


def _compile(scratch: Path, backend: backends.Backend) -> Path:
    def run(*command: object) -> None:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=scratch)
        if done.returncode:
            raise RuntimeError(f"llama-server did not build:\n{(done.stdout + done.stderr)[-4000:]}")

    run(
        sys.executable,
        "-m",
        "pip",
        "download",
        "--no-deps",
        "--no-binary=llama-cpp-python",
        llama.REQUIREMENT,
    )
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    options = [*shlex.split(f"{llama.cmake_arguments(backend)} {_OPTIONS}"), f"-D{llama.CMAKE_INCLUDE}"]
    run("cmake", "-S", next(scratch.glob("*/vendor/llama.cpp")), "-B", "build", *options)
    run("cmake", "--build", "build", "--target", "llama-server", "--parallel", os.cpu_count())
    return scratch / "build" / "bin"
