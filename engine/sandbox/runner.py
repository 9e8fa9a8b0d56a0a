"""The Python runner: CPython and our SDK as one component, built once and kept in the cache."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata, resources
from pathlib import Path

from engine.jobs import Report, building, job_main, run_job
from engine.protocol.errors import EngineError
from engine.protocol.home import cache_dir
from engine.sandbox.interface import Interface
from engine.sandbox.native.component import Component, UnusableComponent, precompile

_KEPT_BUILDS = 3


def _sources() -> dict[str, bytes]:
    sdk = Path(str(resources.files("inferlets") / "sdk"))
    files = {file.relative_to(sdk).as_posix(): file.read_bytes() for file in sorted(sdk.rglob("*.py"))}
    return {**files, "runner.wit": (resources.files("engine") / "api" / "wit" / "runner.wit").read_bytes()}


def sources_digest() -> str:
    """Names what the guest's behaviour follows from. It is the same on every machine, and in every build."""
    sources = sorted((name, data.replace(b"\r\n", b"\n")) for name, data in _sources().items())
    return hashlib.sha256(repr([metadata.version("componentize-py"), sources]).encode()).hexdigest()[:32]


def runner_path() -> Path:
    facts = [sources_digest(), metadata.version("wasmtime"), platform.machine()]
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return cache_dir() / "runners" / f"{key}.cwasm"


async def load_runner(interfaces: Iterable[Interface], report: Report) -> Component:
    path = runner_path()
    if path.exists():
        try:
            return Component(path, interfaces)
        except UnusableComponent:  # damaged, or compiled for another processor
            path.unlink(missing_ok=True)
    await run_job(__name__, [str(path)], report)
    return Component(path, interfaces)


def _build(path: Path, report: Report) -> str:
    label = "Building the Python sandbox (first start only)"
    report(label)
    with building(path) as draft:
        if draft:
            component = _componentize(path.with_suffix(".build"))
            report(label, 1, 2)
            draft.write_bytes(precompile(component))
    report(label, 2, 2)
    for old in sorted(path.parent.glob("*.cwasm"), key=lambda file: -file.stat().st_mtime)[_KEPT_BUILDS:]:
        with suppress(OSError):  # Windows keeps one that another engine has mapped
            old.unlink()
    return str(path)


def _componentize(folder: Path) -> bytes:
    from componentize_py import script

    shutil.rmtree(folder, ignore_errors=True)  # what a killed build left
    for name, data in _sources().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    os.environ["TMPDIR"] = os.environ["TMP"] = tempfile.mkdtemp(dir=folder)
    # It scans the environment's packages for guest libraries. The sandbox must see none of the host's.
    (folder / "none" / "site-packages").mkdir(parents=True)
    os.environ["VIRTUAL_ENV"] = str(folder / "none")
    wit, output = folder / "runner.wit", folder / "runner.wasm"
    sys.argv = ["componentize-py", "-q", "-d", str(wit), "-w", "runner", "componentize"]
    sys.argv += ["-p", str(folder), "-o", str(output), "runner_app"]
    try:
        script()
        return output.read_bytes()
    except AssertionError as error:
        reason = str(error).split("Stack backtrace")[0]
        raise EngineError(f"Building the Python sandbox failed: {reason}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    job_main(lambda report: _build(Path(sys.argv[1]), report))
