"""Gives a guest the arrays of its files."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from engine.backend.arrays import files
from engine.protocol.values import MAX_FILES, MAX_MESSAGE, check_text
from engine.resources.memory_allowance import Charge
from engine.runtime.arrays import computing, held
from engine.runtime.runs.run import Run

# This is a file's name, and its digest if the engine keeps it. Otherwise its bytes follow, in base64.
Source = tuple[str, str, str]


@contextmanager
def _opened(run: Run, source: Source) -> Iterator[memoryview]:
    name, digest, data = source
    try:
        if digest and digest not in run.array_files:
            raise ValueError(
                "it has changed or gone since the run read it" if run.id else "the past has no files"
            )
        yield run.array_files[digest].data if digest else memoryview(base64.b64decode(data))
    except ValueError as error:
        raise ValueError(f"cannot read {name[:200]}: {error}") from None


async def load(run: Run, source: Source, name: str | None) -> str:
    """An array from a file has an allowance of its own. It takes none if it shares the file's memory."""
    array = held.HeldArray(0, Charge(run.allowance, held.OVERHEAD))
    with _opened(run, source) as data:
        planned = await computing.aside(partial(files.plan, data, name))
        shared = 0 if source[1] else len(data)
        array.base = Charge(run.file_allowance, planned.size or shared)
        array.values = await computing.aside(planned.run)
    array.handle = run.keep(array)
    return computing.answer(array)


async def tensors(run: Run, source: Source) -> str:
    with _opened(run, source) as data:
        text = msgspec.json.encode(await computing.aside(partial(files.tensors, data))).decode()
        check_text(text, "list of its tensors", MAX_MESSAGE)
        return text


def content(run: Run, source: Source) -> str:
    with _opened(run, source) as data:
        if len(data) > MAX_FILES:
            raise ValueError(f"it has more than {MAX_FILES >> 20} MiB, so only Array.load can read it")
        return base64.b64encode(data).decode()
