"""One run, from source text to final report."""

import ast
import asyncio
import builtins
import dataclasses
import inspect
import io
import json
import linecache
import random
import sys
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from wit_world.imports import runtime

from inferlet import _random, _results, _sites
from inferlet._arrays import Array
from inferlet._debugger import server
from inferlet._loop import Loop
from inferlet._runner import arguments, failures, signature, supplies

_WARM_UP = '"""Doc."""\nasync def main(a: int = 1, b: list[str] | None = None) -> str:\n    return f"{a}"\n'

_state = SimpleNamespace(imported=False, arrays=[])


def _no_input(*_: object) -> str:
    raise RuntimeError("an inferlet has no stdin; use `await inferlet.receive()`")


def warm_up() -> None:
    """Do at build time what Python does on first use, and make output appear as it is printed."""
    tree = ast.parse(_WARM_UP)
    compile(tree, "warm-up", "exec")
    arguments.parse(signature.read_parameters(tree), ["--a", "2"])
    builtins.input = _no_input
    sys.stdout = sys.__stdout__ = _unbuffered(1)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _unbuffered(2)  # type: ignore[misc]


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(_WholeWrites(raw), "utf-8", "backslashreplace", write_through=True)


class _WholeWrites(io.BufferedWriter):
    """A raw write may be partial, so this goes through a buffer, and empties it at once."""

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self.flush()
        return count


def run() -> None:
    launch = runtime.get_launch()
    try:
        report = _report(launch)
    except signature.SignatureError as error:
        report = failures.failure("syntax", str(error), "", launch.program, error.line)
    except arguments.ArgumentError as error:
        report = failures.failure("arguments", str(error))
    except SystemExit as exit_:
        report = failures.from_exception(exit_, launch.program) if exit_.code else {}
    except BaseException as error:
        if isinstance(error, MemoryError):
            _reserve.clear()
            error.args = (f"the inferlet passed its memory limit of {launch.memory_limit >> 20} MiB",)
        elif isinstance(error, FileNotFoundError) and error.strerror:
            error.strerror += (
                " (an inferlet has no file system; give main a parameter of the type inferlet.File)"
            )
        report = failures.from_exception(error, launch.program)
    server.note_end()
    runtime.finish(json.dumps(report, ensure_ascii=False).encode(errors="replace").decode())


_reserve = [bytes(1 << 20)]  # room for the report when the program has used up all other memory


def _report(launch: runtime.Launch) -> dict[str, Any]:
    lines = [line + "\n" for line in launch.source.split("\n")]  # splitlines would also split at form feeds
    linecache.cache[launch.program] = len(launch.source), None, lines, launch.program
    tree = compile(launch.source, launch.program, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    try:
        code = compile(tree, launch.program, "exec", dont_inherit=True)
    except UnicodeEncodeError as error:
        reason = f"a docstring holds the lone surrogate {error.object[error.start]!a}"
        raise SyntaxError(reason, (launch.program, None, None, None)) from None
    entry, values, parameters = "main", {}, []
    if launch.entry:
        entry, values = launch.entry[0], json.loads(launch.entry[1])
    else:
        entry, parameters = signature.find_main(tree).name, signature.read_parameters(tree)
        values = {} if launch.arguments is None else arguments.parse(parameters, launch.arguments)
    if launch.describe:
        described = [vars(parameter) for parameter in parameters]
        files: list[str] = []
        arguments.replace_files(parameters, values, files.append)
        return {"signature": {"doc": ast.get_docstring(tree) or "", "parameters": described}, "files": files}
    supplies.take(launch.supplies, parameters, values)
    launch.supplies = ""
    arguments.load_data(parameters, values)
    random.seed(launch.seed)
    _random.run_stream = _random.Stream(launch.seed)
    _sites.user_files[launch.program] = ""
    sys.argv = [launch.program, *(launch.arguments or ())]
    server.begin(code)
    try:
        value = _execute(code, entry, values)
    except Exception as error:
        server.note_failure(error)
        raise
    try:
        return _returned(value, is_child=launch.entry is not None)
    except (TypeError, ValueError) as error:
        line = None if launch.entry else signature.find_main(tree).lineno
        return failures.failure(
            "exception", f"{entry}'s result cannot be shown as JSON: {error}", "", launch.program, line
        )


def _execute(code: CodeType, entry: str, values: dict[str, Any]) -> Any:
    # Not "__main__": an `if __name__ == "__main__":` block must not start the program a second time.
    module = sys.modules["__inferlet__"] = ModuleType("__inferlet__")
    module.__file__ = code.co_filename
    asyncio.run = _run_awaitable  # type: ignore[assignment]
    exec(code, vars(module))
    _state.imported = True
    if not hasattr(module, entry):
        raise signature.SignatureError(f"the program has no function `{entry}` at its top level", 1)
    result = getattr(module, entry)(**values)
    return _run_awaitable(result, is_main=True) if inspect.isawaitable(result) else result


def _run_awaitable(awaitable: Any, is_main: bool = False, **_: Any) -> Any:
    """Also stands in for `asyncio.run`, whose own loop needs sockets."""
    if not _state.imported or asyncio._get_running_loop():
        getattr(awaitable, "close", lambda: None)()
        raise RuntimeError(
            "main() is started for you, in an event loop: remove this asyncio.run(), and await instead"
        )
    loop = Loop()
    asyncio.set_event_loop(loop)
    try:
        return loop.run_until_complete(awaitable)
    except Exception as error:
        if is_main:  # while the other tasks are still there
            server.note_failure(error, loop)
        raise
    finally:
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))


def _returned(value: Any, is_child: bool) -> dict[str, Any]:
    """A client gets the value's arrays beside it. A parent run gets them as lists."""
    if value is None or isinstance(value, str):
        return {"value": value, "is_text": True}
    found = []

    def convert(each: Any) -> Any:
        if not isinstance(each, Array):
            return _as_json(each)
        found.append(each)
        return each.tolist() if is_child else None

    text = json.dumps(value, ensure_ascii=False, default=convert)
    if found and not is_child:
        text = json.dumps(_results.without_arrays(value, _state.arrays), ensure_ascii=False, default=_as_json)
    return {"value": text, "is_text": False, "arrays": _results.spelled(_state.arrays)}


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("it holds a coroutine; is an `await` missing?")
    raise TypeError(f"it holds a {type(value).__name__}")
