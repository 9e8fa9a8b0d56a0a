"""The launcher's side of a run: the files that it is handed, the modules beside it, and the user's tools."""

import asyncio
import errno
import inspect
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.protocol import events
from engine.protocol.commands import AnswerModule, AnswerTool, Command
from engine.protocol.errors import EngineError
from engine.protocol.source import decode_source
from engine.protocol.values import MAX_FILES, InputFile, Supplies
from workbench.programs import read_source
from workbench.tools import Toolbox

TOOL_SECONDS = 60.0
_MOST_MODULES = 10_000

Send = Callable[[Command[Any]], object]


def read_files(wanted: Iterable[str], arguments: list[str], folder: Path | None = None) -> list[InputFile]:
    """`wanted` is a description's `files`. Only what the user has named is read."""
    named = {*arguments, *(word.partition("=")[2] for word in arguments)}
    files, room = [], MAX_FILES
    for word in dict.fromkeys(word for word in wanted if word in named):
        path = (folder or Path()) / Path(word).expanduser()
        try:
            with path.open("rb") as file:
                data = file.read(room + 1)
            if (room := room - len(data)) < 0:
                raise OSError(errno.EFBIG, f"a run's files can have {MAX_FILES >> 20} MiB together")
        except (OSError, ValueError) as error:
            raise EngineError(f"Cannot read {word}: {getattr(error, 'strerror', None) or error}.") from None
        files.append(InputFile(word, path.name, data))
    return files


class Host:
    """For one or more launches of a program, and the runs under them."""

    def __init__(
        self,
        folder: Path | None = None,
        tools: Toolbox | None = None,
        tool_seconds: float = TOOL_SECONDS,
        modules: Mapping[str, events.ModuleRead] | None = None,
    ) -> None:
        """`modules` are those that an earlier run read. They come before the folder's."""
        self.id = secrets.randbits(53) or 1
        self._folder = folder
        self._tools = tools or Toolbox()
        self._tool_seconds = tool_seconds
        self._modules = dict(modules or {})

    def supplies(self, files: Iterable[InputFile] = ()) -> Supplies:
        """It lists the folder, and reads nothing in it."""
        names = {name.partition(".")[0] for name in list(self._modules)}
        with suppress(OSError):
            entries = list(os.scandir(self._folder)) if self._folder else []
            names.update(
                each.name.removesuffix(".py")
                for each in entries
                if each.name.endswith(".py") or each.is_dir()
            )
        listed = sorted(filter(str.isidentifier, names))[:_MOST_MODULES]
        return Supplies(self.id, list(files), listed, self._tools.definitions)

    def answer(self, batch: Iterable[events.Event], send: Send) -> None:
        """Give it the engine's events. It never blocks, and calls `send` from other threads."""
        for event in batch:
            if isinstance(event, events.ModuleWanted | events.ToolCalled) and event.host == self.id:
                work = self._import if isinstance(event, events.ModuleWanted) else self._call
                threading.Thread(target=work, args=(event, send), name="host", daemon=True).start()

    def _import(self, event: events.ModuleWanted, send: Send) -> None:
        answer, parts = AnswerModule(event.run or 0, event.call), event.name.split(".")
        if known := self._modules.get(event.name):
            answer.file, answer.source = known.file, known.source
        elif self._folder and all(map(str.isidentifier, parts)):
            stem = "/".join(parts)
            try:
                files = (
                    file for file in (f"{stem}/__init__.py", f"{stem}.py") if (self._folder / file).is_file()
                )
                if file := next(files, None):
                    answer.file, answer.source = file, decode_source(read_source(self._folder / file))[0]
                    # An edit during a sweep must not reach its later runs.
                    self._modules[event.name] = events.ModuleRead(event.name, file, answer.source)
                elif (self._folder / stem).is_dir():
                    answer.file = f"{stem}/"
            except (OSError, ValueError) as error:
                answer.error = str(getattr(error, "strerror", None) or error)
        send(answer)

    def _call(self, event: events.ToolCalled, send: Send) -> None:
        """A tool that takes too long cannot be stopped, so it runs on a thread that is left behind."""
        outcome: Future[tuple[str, str | None]] = Future()

        def work() -> None:
            try:
                result = self._tools.call(event.name, event.arguments)
                result = asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result
                found: tuple[str, str | None] = self._tools.encode(result), None
            except BaseException as error:
                found = "null", f"{type(error).__name__}: {error}".encode(errors="replace").decode()
            outcome.set_result(found)

        threading.Thread(target=work, name=f"tool {event.name}", daemon=True).start()
        try:
            value, error = outcome.result(self._tool_seconds)
        except TimeoutError:
            value, error = "null", f"it did not return within {self._tool_seconds:g} s"
        send(AnswerTool(event.run or 0, event.call, value, error))


async def _awaited(awaitable: Any) -> Any:
    return await awaitable
