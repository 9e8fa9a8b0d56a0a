"""Builds components from a WIT folder, as a user would, and keeps them. The tests use this too."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import platformdirs

from engine.protocol.home import replacing

ROOT = Path(__file__).parents[1]
WIT = ROOT / "engine" / "api" / "wit"
EXAMPLES = ROOT / "inferlets" / "components"
_CACHE = platformdirs.user_cache_path("pie-workbench-tests") / "guests"


def _cached(name: str, folders: list[Path], build: Callable[[Path, Path], None]) -> Path:
    files = [file for folder in folders for file in sorted(folder.rglob("*.*"))]
    sources = [file.read_bytes() for file in files if file.suffix in (".py", ".js", ".json", ".wit")]
    key = hashlib.sha256(repr([sources, metadata.version("componentize-py")]).encode()).hexdigest()[:16]
    path = _CACHE / key / f"{name}.wasm"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch, replacing(path) as draft:
            build(shutil.copytree(folders[0], Path(scratch) / "source"), draft)
    return path


def python_component(folder: Path, module: str, wit: Path, world: str) -> Path:
    def build(source: Path, target: Path) -> None:
        tool = Path(sys.executable).with_name("componentize-py")
        (source / "none" / "lib" / "site-packages").mkdir(parents=True)  # keeps our packages out of it
        subprocess.run(
            [tool, "-q", "-d", wit, "-w", world, "componentize", "-p", source, "-o", target, module],
            env={**os.environ, "VIRTUAL_ENV": str(source / "none")},
            check=True,
        )

    return _cached(module, [folder, wit], build)


def python_example() -> Path:
    return python_component(EXAMPLES / "python", "app", WIT / "pie-0.2", "exec")


def javascript_example() -> Path:
    def build(source: Path, target: Path) -> None:
        npm = shutil.which("npm") or "npm"
        subprocess.run([npm, "install", "--no-audit", "--no-fund", "--silent"], cwd=source, check=True)
        options = ["--wit", str(WIT / "pie-0.2"), "--world-name", "exec", "--out", str(target)]
        subprocess.run([npm, "exec", "--", "componentize-js", "app.js", *options], cwd=source, check=True)

    return _cached("javascript", [EXAMPLES / "javascript", WIT / "pie-0.2"], build)
