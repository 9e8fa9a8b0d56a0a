"""Finds and reads what a user can name: inferlets, the shipped examples, tools and blobs."""

import errno
from importlib import resources
from pathlib import Path

from engine.protocol.source import MAX_SOURCE_BYTES
from engine.protocol.values import MAX_BLOB, Program
from engine.protocol.wasm import MAGIC, MAX_COMPONENT_BYTES

FIRST_EXAMPLE = "completion"


def examples() -> dict[str, Path]:
    files = sorted(Path(str(resources.files("inferlets"))).glob("[!_]*.py"))
    return {file.stem: file for file in sorted(files, key=lambda file: file.stem != FIRST_EXAMPLE)}


def find_program(name: str) -> Path:
    """Returns the file of that name, or else the example. Raises FileNotFoundError with a user's message."""
    path, known = Path(name).expanduser(), examples()
    if path.exists() and not path.is_dir():
        return path
    if example := known.get(name.lower().removesuffix(".py").replace("-", "_")):
        return example
    problem = "is a folder, not an inferlet" if path.is_dir() else "is neither a file nor an example"
    raise FileNotFoundError(f"{name} {problem}. The examples are: {', '.join(known)}.")


def find_tools(name: str) -> Path:
    """Returns the file of that name, or else the gallery's tools of that name."""
    shipped = Path(str(resources.files("inferlets"))) / "tools" / f"{name}.py"
    path = Path(name).expanduser()
    return shipped if name.isidentifier() and shipped.exists() and not path.is_file() else path


def read_source(path: Path) -> bytes:
    """Reads just past the size limit, so that a huge file is refused quickly."""
    with path.open("rb") as file:
        head = file.read(len(MAGIC))
        return head + file.read(MAX_COMPONENT_BYTES if head == MAGIC else MAX_SOURCE_BYTES)


def read_program(path: Path) -> Program:
    return Program(path.name, read_source(path))


def read_blob(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_BLOB + 1)
    if len(data) > MAX_BLOB:
        raise OSError(errno.EFBIG, f"it is larger than the {MAX_BLOB >> 20} MiB limit for blobs", str(path))
    return data
