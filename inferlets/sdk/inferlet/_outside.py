"""Stands in for the SDK outside the sandbox, so that a notebook or a script can define an inferlet.

Each public name is an empty class. It serves in annotations and as a base class, and any other use raises.
"""

import functools
import sys
from typing import Any, NoReturn


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(
        f"inferlet.{name} works only inside the sandbox. Pass your function to `engine.run` without "
        "calling it, or start its file with `pie-workbench run FILE`"
    )


class _StandIn(type):
    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse(next(each.__name__ for each in cls.__mro__ if each.__module__ == "inferlet"))

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or cls.__module__ != "inferlet":  # Python and its shells probe for these.
            raise AttributeError(name)
        _refuse(f"{cls.__name__}.{name}")


def __dir__() -> list[str]:
    return list(sys.modules["inferlet"].__all__)


@functools.cache
def __getattr__(name: str) -> type:
    if name not in __dir__():
        raise AttributeError(f"module 'inferlet' has no attribute {name!r}")
    return _StandIn(name, (), {"__module__": "inferlet"})
