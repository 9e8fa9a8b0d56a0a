"""Supplies a run with its input files, the modules beside its program, and the user's tools."""

import asyncio
import errno
import inspect
import math
import os
import secrets
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.array_files import why_unreadable
from engine.protocol.commands import AnswerModule, AnswerTool, Command
from engine.protocol.errors import EngineError
from engine.protocol.source import decode_source
from engine.protocol.values import MAX_FILES, InputFile, Supplies
from workbench.client.programs import read_source
from workbench.client.threads import GLANCE_SECONDS, in_thread
from workbench.client.tools import Toolbox
from workbench.client.uploads import array_file

TOOL_SECONDS = 60.0
_MOST_MODULES = 10_000

_ENVIRONMENTS: "weakref.WeakValueDictionary[int, RunEnvironment]" = weakref.WeakValueDictionary()


def read_files(wanted: Iterable[str], arguments: list[str], folder: Path | None = None) -> list[InputFile]:
    """Reads the files that a `Description` asks for, but only those that the user's arguments name."""
    named = {*arguments, *(word.partition("=")[2] for word in arguments)}
    files, room = list[InputFile](), MAX_FILES
    for word in dict.fromkeys(word for word in wanted if word in named):
        path = (folder or Path()) / Path(word).expanduser()
        try:
            with path.open("rb") as file:
                if arrays := array_file(word, path, file):
                    files.append(arrays)
                    continue
                data = file.read(room + 1)
            if (room := room - len(data)) < 0:
                limit = f"a run's files can have {MAX_FILES >> 20} MiB together, apart from files of arrays"
                raise OSError(errno.EFBIG, f"{limit}, and {why_unreadable(data[:64])}")
        except (OSError, ValueError) as error:
            raise EngineError(f"Cannot read {word}: {getattr(error, 'strerror', None) or error}.") from None
        files.append(InputFile(word, path.name, data))
    return files


async def load_tools(path: Path) -> Toolbox:
    """Runs the file on a thread of its own, because the file may never end."""
    return await asyncio.wrap_future(in_thread(partial(Toolbox.from_file, path), "tools"))


def answer_calls(batch: Iterable[events.Event], send: Callable[[Command[Any]], object]) -> None:
    """Answers the calls that are meant for an environment of this process. `send` runs on any thread."""
    for event in batch:
        if isinstance(event, events.ModuleWanted | events.ToolCalled):
            if (environment := _ENVIRONMENTS.get(event.host)) and (answer := environment.answer(event)):
                answer.add_done_callback(lambda done: send(done.result()))
        elif isinstance(event, events.ToolReturned):
            for reference in _ENVIRONMENTS.valuerefs():
                if environment := reference():
                    environment.unconfirmed.pop((event.run, event.cause), None)


class RunEnvironment:
    """Serves one or more launches of a program, and the runs under them, for as long as it is referenced."""

    def __init__(
        self,
        folder: Path | None = None,
        tools: Toolbox | None = None,
        tool_seconds: float = TOOL_SECONDS,
        modules: Mapping[str, events.ModuleRead] | None = None,
        private: bool = False,
        texts: Mapping[Path, str] | None = None,
    ) -> None:
        """The given `modules` take precedence over the folder's.

        `texts` has what an editor holds of some files, by their resolved paths. It is used in place of the disk.

        `answer_calls` skips a `private` environment, so that no other run can reach it by its id.
        """
        self.id = secrets.randbits(53) or 1
        self.folder = folder
        self.tools = tools or Toolbox()
        self.modules = dict(modules or {})
        self.texts = dict(texts or {})
        self.unconfirmed: dict[tuple[int | None, int | None], Future[AnswerTool]] = {}
        self._tool_seconds = tool_seconds
        self._newest_call = 0
        if not private:
            _ENVIRONMENTS[self.id] = self

    def supplies(self, files: Iterable[InputFile] = ()) -> Supplies:
        """Returns what a launch needs. The folder's modules are only listed, and are read on demand."""
        names = {name.partition(".")[0] for name in list(self.modules)}
        names.update(path.stem for path in self.texts if (path.parent, path.suffix) == (self.folder, ".py"))
        with suppress(OSError):
            entries = list(os.scandir(self.folder)) if self.folder else []
            modules = (each.name for each in entries if each.name.endswith(".py") or each.is_dir())
            names.update(name.removesuffix(".py") for name in modules)
        listed = sorted(filter(str.isidentifier, names))[:_MOST_MODULES]
        return Supplies(self.id, list(files), listed, self.tools.definitions)

    def answer(self, event: events.ModuleWanted | events.ToolCalled) -> Future[Any] | None:
        """Starts to answer a call. A tool is called only once, even if a new connection repeats the event."""
        if isinstance(event, events.ModuleWanted):
            return in_thread(partial(self._import, event), "module")
        if event.seq > self._newest_call:
            self._newest_call = event.seq
            self.unconfirmed[event.run, event.seq] = self.call(
                event.name, event.arguments, event.run or 0, event.call
            )
        return self.unconfirmed.get((event.run, event.seq))

    def call(self, name: str, arguments: str, run: int = 0, call: int = 0) -> Future[AnswerTool]:
        """Starts a tool with its arguments in JSON. The answer repeats `run` and `call`."""
        return in_thread(partial(self._call, name, arguments, AnswerTool(run, call)), "tool timer")

    def forget_engine(self) -> None:
        """Call this before a launch on a new engine, whose events are numbered from 1 again."""
        self._newest_call = 0
        self.unconfirmed.clear()

    def module(self, name: str) -> AnswerModule:
        """Reads a module. Each is read once, so that an edit during a sweep does not reach its later runs."""
        answer, parts = AnswerModule(0, 0), name.split(".")
        if known := self.modules.get(name):
            answer.file, answer.source = known.file, known.source
        elif self.folder and all(map(str.isidentifier, parts)):
            stem = "/".join(parts)
            try:
                for file in f"{stem}/__init__.py", f"{stem}.py":
                    if (source := self._read(self.folder / file)) is not None:
                        answer.file, answer.source = file, source
                        self.modules[name] = events.ModuleRead(name, file, source)
                        return answer
                if (self.folder / stem).is_dir():
                    answer.file = f"{stem}/"
            except (OSError, ValueError) as error:
                answer.error = str(getattr(error, "strerror", None) or error)
        return answer

    def _read(self, path: Path) -> str | None:
        if self.texts and (text := self.texts.get(Path(os.path.realpath(path)))) is not None:
            return text
        return decode_source(read_source(path))[0] if path.is_file() else None

    def _import(self, event: events.ModuleWanted) -> AnswerModule:
        return replace(self.module(event.name), run=event.run or 0, call=event.call)

    def _call(self, name: str, arguments: str, answer: AnswerTool) -> AnswerTool:
        """Calls a tool on a thread of its own. It cannot be stopped, so a slow one is left behind."""

        def work() -> str:
            result = self.tools.call(name, arguments)
            return self.tools.encode(asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result)

        outcome = in_thread(work, f"tool {name}")
        # The time is counted in short waits, so that it does not run out while this process is suspended.
        waits = math.ceil(self._tool_seconds / GLANCE_SECONDS)
        if not any(wait([outcome], self._tool_seconds / waits).done for _ in range(waits)):
            answer.error = f"it did not return within {self._tool_seconds:g} s"
        elif error := outcome.exception():
            answer.error = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
        else:
            answer.value = outcome.result()
        return answer


async def _awaited(awaitable: Any) -> Any:
    return await awaitable
