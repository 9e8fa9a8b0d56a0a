"""Turns the user's functions into tools, and checks the arguments of each call."""

import importlib.util
import inspect
import sys
import traceback
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import msgspec

from engine.protocol.errors import EngineError
from engine.protocol.values import Tool

Function = Callable[..., Any]


def _parameters(name: str, function: Function) -> type[msgspec.Struct]:
    fields: list[Any] = []
    hints = typing.get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
    for each in inspect.signature(function).parameters.values():
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            field = each.name, hints.get(each.name, Any)
            fields.append(field if each.default is each.empty else (*field, each.default))
    return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)


def _inlined(schema: Any, definitions: Mapping[str, Any], depth: int = 0) -> Any:
    """Replaces a schema's references with their targets, because chat templates cannot follow them."""
    if depth > 64:
        raise TypeError("a parameter's type refers to itself")
    if isinstance(schema, list):
        return [_inlined(each, definitions, depth + 1) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        target = {key: value for key, value in definitions[reference].items() if key != "title"}
        schema = target | {key: value for key, value in schema.items() if key != "$ref"}
    return {key: _inlined(value, definitions, depth + 1) for key, value in schema.items()}


def _convert(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and torch have this method.
        return value.tolist()
    raise TypeError(f"its result holds a {type(value).__name__}, which is not JSON")


def _instructions(value: Any) -> Any:
    """Spells out a function's code, without its file and line numbers."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, list(map(_instructions, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


class Toolbox:
    """A tool's docstring is its description, and its annotations give its schema."""

    def __init__(self, functions: Mapping[str, Function] | Iterable[Function] = ()) -> None:
        named: Iterable[tuple[str, Function]]
        if isinstance(functions, Mapping):
            named = functions.items()
        else:
            named = [(getattr(each, "__name__", ""), each) for each in functions]
        self.definitions: list[Tool] = []
        self.path: Path | None = None
        self._tools: dict[str, tuple[Function, type[msgspec.Struct]]] = {}
        for name, function in named:
            if not (callable(function) and str(name).isidentifier()) or name in self._tools:
                raise EngineError(
                    f"A tool must be a function with a name of its own, and {function!r} is not."
                )
            try:
                parameters = _parameters(name, function)
                (schema,), definitions = msgspec.json.schema_components([parameters], ref_template="{name}")
                description = inspect.getdoc(function) or ""
                self.definitions.append(Tool(name, description, _inlined(schema, definitions)))
            except (TypeError, ValueError, NameError) as error:
                raise EngineError(f"The parameters of the tool {name} must be JSON values: {error}") from None
            self._tools[name] = function, parameters

    def code(self) -> list[Any]:
        """Returns what changes when a tool is edited: its file's bytes, or else each function's instructions."""
        if self.path:
            with suppress(OSError):
                return [self.path.read_bytes()]
        functions = (inspect.unwrap(function) for function, _ in self._tools.values())
        return [_instructions(getattr(function, "__code__", None)) for function in functions]

    @classmethod
    def from_file(cls, path: Path) -> "Toolbox":
        """Runs a Python file. Its tools are the names in `__all__`, or else its own public functions."""
        name = f"_pie_tools_{path.stem}"
        loader = SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if (folder := str(path.absolute().parent)) not in sys.path:
            sys.path.append(folder)  # The file's imports need this. It comes last, to shadow nothing of ours.
        try:
            exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
        except BaseException as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(path)]
            reason = getattr(error, "strerror", None) if not lines else None
            place = f", line {lines[-1]}" if lines else ""
            raise EngineError(f"Cannot load the tools of {path}{place}: {reason or repr(error)}") from None
        defined = vars(module)
        own = [key for key, each in defined.items() if inspect.isfunction(each) and each.__module__ == name]
        names = defined.get("__all__", [key for key in own if not key.startswith("_")])
        if not names:
            raise EngineError(f"{path} defines no function that could be a tool.")
        toolbox = cls({key: defined.get(key) for key in names})
        toolbox.path = path
        return toolbox

    def call(self, name: str, arguments: str) -> Any:
        function, parameters = self._tools[name]
        try:
            values = msgspec.structs.asdict(msgspec.json.decode(arguments, type=parameters))
        except msgspec.DecodeError as error:
            raise TypeError(f"the arguments do not fit: {error}") from None
        return function(**values)

    @staticmethod
    def encode(result: Any) -> str:
        return msgspec.json.encode(result, enc_hook=_convert).decode()
