"""Gathers a function, and the imports, helpers and constants that it uses, into one source text."""

import ast
import inspect
import math
import re
import sys
import typing
from collections import Counter, OrderedDict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from types import FunctionType, ModuleType, UnionType
from typing import Any

from engine.protocol.errors import EngineError
from workbench.client.plain_values import is_frame
from workbench.scripting.cells import definitions
from workbench.scripting.cells.definitions import CannotTravel, Definition

_LARGEST_CONSTANT = 1 << 20  # This counts characters. A parameter takes far more, and far sooner.
_BRACKETS = {list: "[{}]", tuple: "({},)", set: "{{{}}}", frozenset: "frozenset({{{}}})"}


class Bundle:
    """Raises EngineError if something that the function uses cannot go into the sandbox."""

    def __init__(self, function: Any) -> None:
        inner = inspect.unwrap(function)
        self._space: dict[str, Any] = inner.__globals__
        self.name: str = inner.__name__ if inner.__name__.isidentifier() else "anonymous"
        file = self._space.get("__file__")
        self.folder = Path(file).resolve().parent if file else Path.cwd()
        self._imports: set[str] = set()
        self._found: dict[str, Definition] = {}
        self._size = 0
        entry = self.name
        while self._space.get(entry, function) is not function:  # The name has since gone to something else.
            entry += "_"
        self.entry: str = entry
        self._add(entry, function, "")
        self._parts = [Definition("\n".join(sorted(self._imports))), *self._ordered()]
        self._parts += [Definition(f"__main__ = {entry}")] * (entry != "main")
        self.source = "".join(part.text + "\n\n" for part in self._parts)

    def locate(self, line: int) -> tuple[str, int] | None:
        """Returns the cell or the file that a line of `source` comes from, and its line there."""
        for part in self._parts:
            if line <= (count := part.text.count("\n") + 2):
                return (part.place, part.line + line - 1) if part.place else None
            line -= count
        return None

    def _add(self, name: str, value: Any, user: str) -> None:
        try:
            self._size = 0
            found = self._define(name, value)
        except (CannotTravel, RecursionError) as error:
            why = error if isinstance(error, CannotTravel) else "holds itself, or is nested too deep"
            raise EngineError(
                f"`{user}` uses `{name}`, which {why}." if user else f"`{name}` {why}."
            ) from None
        if not found:
            return
        self._found[name] = found
        for used in found.names()[1]:
            if used in self._space and used not in self._found and not used.startswith("__"):
                self._add(used, self._space[used], name)
        self._import_submodules(found.text)

    def _define(self, name: str, value: Any) -> Definition | None:
        """Returns None if an import does it."""
        if self._is_own(value):
            if isinstance(value, type):
                return definitions.of_class(name, value, self._space)
            return definitions.of_function(name, value, self._spell)
        if isinstance(value, ModuleType):
            module = getattr(value.__spec__, "name", None) or value.__name__
            self._check(module, f"is the module {module}")
            self._imports.add(f"import {module}" + f" as {name}" * (name != module))
        elif origin := self._origin(value, name):
            self._imports.add("from {} import {}".format(*origin) + f" as {name}" * (name != origin[1]))
        else:
            return Definition(f"{name} = {self._spell(value)}")
        return None

    def _is_own(self, value: Any) -> bool:
        if isinstance(value, type):
            return bool(value.__module__ == self._space.get("__name__"))
        inner = inspect.unwrap(value) if callable(value) and not inspect.ismethod(value) else None
        return isinstance(inner, FunctionType) and inner.__globals__ is self._space

    def _reachable(self, module: str) -> bool:
        """Whether the sandbox can import it: from the standard library, the SDK or the program's folder."""
        top = module.partition(".")[0]
        if top == "inferlet" or top in sys.stdlib_module_names:
            return True
        spec = getattr(sys.modules.get(top), "__spec__", None)
        places = spec and (spec.submodule_search_locations or [spec.origin or ""])
        return any(Path(place).resolve().parent == self.folder for place in places or () if place)

    def _check(self, module: str, what: str) -> None:
        if not self._reachable(module):
            raise CannotTravel(
                f"{what}. The sandbox has only the standard library, `inferlet` and the modules in {self.folder}. "
                f"Use {module.partition('.')[0]} outside the function, and pass the result as a parameter: "
                "a data frame as `list[dict]`, an array as `inferlet.Array`"
            )

    def _origin(self, value: Any, hint: str) -> tuple[str, str] | None:
        """Returns the module and the name under which a function, a class or the like can be imported."""
        if not (callable(value) or type(value).__module__ == "typing") or typing.get_origin(value):
            return None
        name, home = getattr(value, "__name__", hint), getattr(value, "__module__", None)
        home = home or type(getattr(value, "__self__", value)).__module__
        for module in (home.lstrip("_"), home):  # The public module is preferred, as in `random.random`.
            if getattr(sys.modules.get(module), name, None) is value:
                self._check(module, f"comes from {module}")
                return module, name
        return None

    def _spell(self, value: Any) -> str:
        """Returns an expression for a constant."""
        kind: Any = type(value)
        if kind.__module__ == "numpy" and getattr(value, "shape", None) == () and value.dtype.kind in "biufU":
            kind = type(value := value.item())
        self._size += len(value) + 2 if kind in (str, bytes) else 4
        if self._size > _LARGEST_CONSTANT:
            raise CannotTravel("is too large to become part of the program. Pass it as a parameter")
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or kind in (bool, int, float, complex, str, bytes, range, slice):
            return repr(value)
        if kind in _BRACKETS:
            items = [self._spell(each) for each in value]
            items = items if kind in (list, tuple) else sorted(items)
            return _BRACKETS[kind].format(", ".join(items)) if items else repr(value)
        if kind is dict:
            return (
                "{"
                + ", ".join(f"{self._spell(key)}: {self._spell(each)}" for key, each in value.items())
                + "}"
            )
        if kind in (Counter, OrderedDict):
            return f"{self._spell(kind)}({self._spell(dict(value))})"
        if kind is re.Pattern:
            return f"{self._spell(re.compile)}({value.pattern!r}, {value.flags})"
        return self._spell_reference(value)

    def _spell_reference(self, value: Any) -> str:
        """Spells a type, a function or a class."""
        if generic := typing.get_origin(value):
            parts = ["None" if each is type(None) else self._spell(each) for each in typing.get_args(value)]
            if generic in (UnionType, typing.Union):
                return " | ".join(parts)
            return self._spell(generic) + f"[{', '.join(parts)}]" * bool(parts)
        if value is ...:
            return "..."
        if self._is_own(value):
            if name := next(
                (name for name, each in self._space.items() if each is value and name[0] != "_"), None
            ):
                return name
        elif origin := self._origin(value, ""):
            if origin[0] == "builtins":
                return origin[1]
            if getattr(self._space.get(top := origin[0].partition(".")[0]), "__name__", top) == top:
                self._imports.add(f"import {origin[0]}")
                return ".".join(origin)
        kind, advice = type(value).__name__, "Pass it as a parameter"
        if is_frame(value):
            advice += " that is annotated `list[dict]`"
        elif hasattr(type(value), "__array__"):
            advice += " that is annotated `inferlet.Array` or `list`"
        elif callable(value):
            advice = "Define it with `def` at the top level"
        else:
            advice += ", or make it inside the function"
        raise CannotTravel(f"cannot go into the sandbox: it is or holds a value of the type {kind}. {advice}")

    def _import_submodules(self, text: str) -> None:
        """After `import urllib.parse`, the notebook's globals have only `urllib`."""
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute):
                first, _, rest = ast.unparse(node).partition(".")
                if isinstance(package := self._space.get(first), ModuleType):
                    module = f"{package.__name__}.{rest}"
                    if module in sys.modules and self._reachable(module):
                        self._imports.add(
                            f"__import__({module!r})" if first != package.__name__ else f"import {module}"
                        )

    def _ordered(self) -> list[Definition]:
        """A definition follows what it needs at once, such as its decorators and bases.

        Those that need none of the others come first, because a decorator may use any of them.
        """
        needs = {
            name: [n for n in each.names()[0] if n in self._found and n != name]
            for name, each in self._found.items()
        }
        try:
            return [
                self._found[name] for name in TopologicalSorter(dict(reversed(needs.items()))).static_order()
            ]
        except CycleError as error:
            first, second = error.args[1][:2]
            raise EngineError(
                f"`{first}` and `{second}` each need the other to be defined. Run their cells again."
            ) from None
