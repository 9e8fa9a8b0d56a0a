"""Keeps the standard library, whose files exist only while the runner is being built."""

import importlib
import importlib.abc
import sys
import zlib
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_ROOT = Path("/python")
_STAND_INS = Path(__file__).with_name("stand_ins")
# Imported into the snapshot, where they cost a run nothing. Others are compiled when first imported.
_COMMON = """
    _colorize _strptime _suggestions abc annotationlib argparse array ast asyncio base64 bisect cmath
    collections contextlib copy csv dataclasses datetime decimal difflib encodings.ascii encodings.latin_1
    encodings.unicode_escape encodings.utf_16 enum fractions functools hashlib heapq html inspect itertools
    json keyword linecache logging math operator pathlib pprint queue random re reprlib statistics string
    struct textwrap time tokenize traceback types typing unicodedata urllib.parse uuid warnings weakref
"""
_USELESS = {"ensurepip", "idlelib", "pydoc_data", "site-packages", "test", "tkinter", "turtledemo", "venv"}


_NATIVE = """
    PIL cv2 jax lxml matplotlib numba numpy orjson pandas polars pyarrow pydantic pydantic_core regex
    safetensors scipy sentencepiece sklearn tensorflow tiktoken tokenizers torch transformers yaml
"""


def _why_missing(name: str) -> str:
    if name in sys.stdlib_module_names:
        return "This part of the standard library needs native code or a system, which the WebAssembly sandbox lacks"
    what = (
        "It needs native code, which"
        if name in _NATIVE.split()
        else "Installed packages are out of reach, and native ones"
    )
    return f"{what} cannot run in the WebAssembly sandbox. An inferlet has the standard library, `inferlet` and the modules beside it"


class _Finder(importlib.abc.Loader):
    def __init__(self, sources: dict[str, tuple[str, bytes]]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._sources:
            # Only an import gets the reason. To `importlib.util.find_spec`, the module is simply not there.
            if "." not in name and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
                raise ModuleNotFoundError(f"No module named {name!r}. {_why_missing(name)}", name=name)
            return None
        path = self._sources[name][0]
        spec = ModuleSpec(name, self, origin=path, is_package=path.endswith("__init__.py"))
        spec.has_location = True
        return spec

    def get_source(self, name: str) -> str:
        return zlib.decompress(self._sources[name][1]).decode()

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        path, packed = self._sources[module.__spec__.name]
        exec(compile(zlib.decompress(packed), path, "exec"), vars(module))


def preserve() -> None:
    for name in _COMMON.split():
        importlib.import_module(name)
    sources = {}
    for file in _ROOT.rglob("*.py"):
        parts = file.relative_to(_ROOT).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        if name not in sys.modules and not _USELESS.intersection(parts):
            sources[name] = str(file), zlib.compress(file.read_bytes())
    sources = {name: source for name, source in sources.items() if name.partition(".")[0] != "ctypes"}
    for name in ("_bz2", "_lzma", "ctypes"):
        sources[name] = f"{_ROOT}/{name}.py", zlib.compress((_STAND_INS / f"{name}.py").read_bytes())
    sys.meta_path.append(_Finder(sources))
