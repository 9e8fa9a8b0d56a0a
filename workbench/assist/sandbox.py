"""jedi, set up to see what an inferlet sees: the standard library, the SDK and newer syntax."""

import sysconfig
from pathlib import Path
from typing import Any

import jedi
import parso
from jedi.inference.gradual.annotation import find_unknown_type_vars
from jedi.inference.value.klass import ClassValue

from workbench.assist.modules import SDK, jedi_cache

_STDLIB = Path(sysconfig.get_path("stdlib"))
_PATH = [str(SDK), str(_STDLIB), str(_STDLIB / "lib-dynload"), str(_STDLIB.parent / "DLLs")]


class _Environment(jedi.InterpreterEnvironment):  # type: ignore[misc]
    def get_sys_path(self) -> list[str]:
        return _PATH

    def get_grammar(self) -> Any:
        return parso.load_grammar(version="3.14")


_by_first_use = ClassValue.list_type_vars


def _as_declared(cls: Any) -> Any:
    """A class's type variables, in the order of its `Generic[...]`.

    jedi orders them by first use among the bases. That takes the first argument of `Coroutine[Any, Any, T]`
    for its result, and so loses the type of everything that is awaited.
    """
    bases = cls.tree_node.get_super_arglist()
    for base in getattr(bases, "children", ()):
        if base.get_code(include_prefix=False).startswith("Generic["):
            return find_unknown_type_vars(cls.parent_context, base)
    return _by_first_use(cls)


ClassValue.list_type_vars = _as_declared
jedi.settings.cache_directory = str(jedi_cache())
# By default a call's signature is remembered by position for three seconds, whatever the text has become.
jedi.settings.call_signatures_validity = 0


def script(source: str, folders: tuple[Path, ...], path: str | None = None) -> Any:
    """jedi imports native modules only from the environment's path, so nothing in `folders` is ever run."""
    project = jedi.Project(SDK, sys_path=[*_PATH, *map(str, folders)], smart_sys_path=False)
    return jedi.Script(source, path=path or None, project=project, environment=_Environment())
