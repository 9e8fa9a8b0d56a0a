"""Gives the sizes of C's number types. The rest of `ctypes` needs libffi, which the sandbox lacks."""

import struct
from typing import NoReturn

_LACK = "in the WebAssembly sandbox, ctypes has only sizeof() and the names of C's number types"
_STRUCT_CODES = {
    "bool": "?",
    "char": "c",
    "float": "f",
    "double": "d",
    "size_t": "N",
    "ssize_t": "n",
    "void_p": "P",
    "byte": "b",
    "short": "h",
    "int": "i",
    "long": "l",
    "longlong": "q",
    "ubyte": "B",
    "ushort": "H",
    "uint": "I",
    "ulong": "L",
    "ulonglong": "Q",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
}


class _SimpleCData:
    _type_: str

    def __init__(self, *_: object) -> None:
        raise NotImplementedError(_LACK)


for _name, _code in _STRUCT_CODES.items():
    globals()[f"c_{_name}"] = type(f"c_{_name}", (_SimpleCData,), {"_type_": _code})


def sizeof(kind: type[_SimpleCData]) -> int:
    return struct.calcsize(kind._type_)


def __getattr__(name: str) -> NoReturn:
    """`from ctypes import CDLL` turns this error into an ImportError, which packages are ready for."""
    raise AttributeError(f"module 'ctypes' has no attribute {name!r}: {_LACK}")
