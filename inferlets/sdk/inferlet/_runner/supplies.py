"""What the launcher gives a run: files, tools, and the modules beside its program."""

import importlib.abc
import json
import linecache
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from wit_world.imports import experiments

from inferlet import _files, _host, _sites, _tools
from inferlet._debugger import guard, server
from inferlet._runner import arguments
from inferlet._runner.signature import Parameter


class _Siblings(importlib.abc.Loader):
    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._names:
            return None
        if guard.mode() == "looking":
            raise ImportError(
                f"importing {name} would change the run, which only the console may do", name=name
            )
        try:
            found = _host.call(experiments.import_module, name)
        except ValueError as error:
            raise ImportError(f"cannot import {name}: {error}", name=name) from None
        if not found:
            return None
        file, source = found
        is_package = file.endswith(("/", "/__init__.py"))
        spec = ModuleSpec(name, self, origin=file, loader_state=source, is_package=is_package)
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        file, source = str(module.__spec__.origin), module.__spec__.loader_state
        _sites.user_files.setdefault(file, file)  # A module may import the program's own file.
        linecache.cache[file] = len(source), None, [line + "\n" for line in source.split("\n")], file
        code = compile(source, file, "exec", dont_inherit=True)
        server.note_module(code, source)
        exec(code, vars(module))


def take(text: str, parameters: list[Parameter], values: dict[str, Any]) -> None:
    """Files take the place of their names in `values`."""
    given = json.loads(text) if text else {"files": [], "modules": [], "tools": []}
    files = {each.pop("argument"): _files.given(**each) for each in given["files"]}

    def find(word: str) -> _files.File:
        if word not in files:
            raise arguments.ArgumentError(f"the file {word!r} was not handed over with the launch")
        return files[word]

    arguments.replace_files(parameters, values, find)
    _tools.given[:] = given["tools"]
    # Subtracting the keys would touch each of them, and so copy its page of the snapshot.
    if names := {name for name in set(given["modules"]) - sys.stdlib_module_names if name not in sys.modules}:
        sys.meta_path.insert(0, _Siblings(names))
