"""The inferlets that a user can name: files, and the examples that ship with the application."""

from importlib import resources
from pathlib import Path

from engine.protocol.source import MAX_SOURCE_BYTES
from engine.protocol.values import Program

FIRST_EXAMPLE = "completion"


def examples() -> dict[str, Path]:
    files = sorted(Path(str(resources.files("inferlets"))).glob("[!_]*.py"))
    return {file.stem: file for file in sorted(files, key=lambda file: file.stem != FIRST_EXAMPLE)}


def find_program(name: str) -> Path:
    """A file, or else an example. Raises FileNotFoundError with a message for the user."""
    path, known = Path(name).expanduser(), examples()
    if path.exists() and not path.is_dir():
        return path
    if example := known.get(name.lower().removesuffix(".py").replace("-", "_")):
        return example
    problem = "is a folder, not an inferlet" if path.is_dir() else "is neither a file nor an example"
    raise FileNotFoundError(f"{name} {problem}. The examples are: {', '.join(known)}.")


def read_source(path: Path) -> bytes:
    """Reads just past the size limit, so that a huge file is refused quickly."""
    with path.open("rb") as file:
        return file.read(MAX_SOURCE_BYTES + 1)


def read_program(path: Path) -> Program:
    return Program(path.name, read_source(path))
