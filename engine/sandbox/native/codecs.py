"""Readers and writers of component values, built once per import from the component's own types.

A writer sets the kind byte last. Until then the slot is a harmless `bool`, which wasmtime can free if the
conversion fails half way.
"""

import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from wasmtime.component import _types as wit

from engine.sandbox.interface import Refusal, Trap
from engine.sandbox.native import capi
from engine.sandbox.native.capi import MEMORY, PAIR, PAYLOAD, VALUE_SIZE, WORD

MAX_HANDLES = 100_000  # wasmtime's own limit too
TOO_MANY_HANDLES = (
    f"the inferlet passed the limit of {MAX_HANDLES:,} handles; drop those that it is done with"
)

_NUMBERS = {
    wit.Bool: ("BOOL", "?"),
    wit.U8: ("U8", "B"),
    wit.S8: ("S8", "b"),
    wit.U16: ("U16", "H"),
    wit.S16: ("S16", "h"),
    wit.U32: ("U32", "I"),
    wit.S32: ("S32", "i"),
    wit.U64: ("U64", "Q"),
    wit.S64: ("S64", "q"),
    wit.F32: ("F32", "f"),
    wit.F64: ("F64", "d"),
}
_SHORT_LIST = 64  # up to this length, setting up NumPy costs more than it saves
_NAME_SIZE = 16  # a wasm_name_t: length, then pointer. It leads a record's field and a variant
_Value = ctypes.c_char * VALUE_SIZE


class Handles:
    """The host objects that one guest holds as resources."""

    def __init__(self, store_context: int) -> None:
        self.store_context = store_context
        self.objects: dict[int, Any] = {}
        self._numbers = itertools.count(1)

    def add(self, value: Any) -> int:
        if len(self.objects) >= MAX_HANDLES:
            raise Trap(TOO_MANY_HANDLES)
        number = next(self._numbers)
        self.objects[number] = value
        return number


Reader = Callable[[Handles, int], Any]
Writer = Callable[[Handles, int, Any], None]


def _read_text(address: int) -> str:
    length, start = PAIR.unpack_from(MEMORY, address)
    return str(MEMORY[start : start + length], "utf-8")


def _write_text(address: int, text: str) -> None:
    data = text.encode()
    capi.bytes_new(address, len(data), data)


def _column(start: int, count: int, code: str, offset: int) -> np.ndarray:
    """One field of each of `count` consecutive values, as an array over their memory."""
    return np.ndarray(count, code, MEMORY[start : start + count * VALUE_SIZE], offset, (VALUE_SIZE,))


def reader(type_: Any) -> Reader:
    """Raises NotImplementedError for a type that no host function takes."""
    match type_:
        case wit.String() | wit.EnumType():
            return lambda _, address: _read_text(address + PAYLOAD)
        case wit.OwnType() | wit.BorrowType():
            return _resource_reader(owned=isinstance(type_, wit.OwnType))
        case wit.ListType() if type(type_.element) in _NUMBERS:
            return _numbers_reader(_NUMBERS[type(type_.element)][1])
        case wit.ListType():
            element = reader(type_.element)
            return lambda handles, address: [element(handles, item) for item in _items(address, VALUE_SIZE)]
        case wit.TupleType():
            return _fields_reader(type_.elements, 0)
        case wit.RecordType():
            return _fields_reader([field for _, field in type_.fields], _NAME_SIZE)
        case wit.OptionType():
            payload = reader(type_.payload)
            return lambda handles, address: (
                payload(handles, box) if (box := WORD.unpack_from(MEMORY, address + PAYLOAD)[0]) else None
            )
        case wit.ResultType() if type_.ok is None and type_.err is None:
            return lambda _, address: bool(MEMORY[address + PAYLOAD])
        case wit.ResultType() if type_.ok is None:  # what `run` returns: None, or its error
            error = reader(type_.err)
            return lambda handles, address: (
                None
                if MEMORY[address + PAYLOAD]
                else error(handles, PAIR.unpack_from(MEMORY, address + PAYLOAD)[1])
            )
        case _ if type(type_) in _NUMBERS:
            unpack = struct.Struct(f"<{PAYLOAD}x{_NUMBERS[type(type_)][1]}").unpack_from
            return lambda _, address: unpack(MEMORY, address)[0]
    raise NotImplementedError(f"arguments of type {type(type_).__name__}")


def _items(address: int, size: int) -> range:
    count, start = PAIR.unpack_from(MEMORY, address + PAYLOAD)
    return range(start, start + count * size, size)


def _fields_reader(types: list[Any], name_size: int) -> Reader:
    fields = [reader(field) for field in types]
    return lambda handles, address: tuple(
        field(handles, item + name_size)
        for field, item in zip(fields, _items(address, name_size + VALUE_SIZE), strict=True)
    )


def _numbers_reader(code: str) -> Reader:
    size = struct.calcsize(code)
    payloads = slice(PAYLOAD // size, None, VALUE_SIZE // size)

    def read(_: Handles, address: int) -> Any:
        count, start = PAIR.unpack_from(MEMORY, address + PAYLOAD)
        if code == "B":
            return _column(start, count, code, PAYLOAD).tobytes() if count else b""
        return MEMORY[start : start + count * VALUE_SIZE].cast(code)[payloads].tolist() if count else []  # type: ignore[call-overload]

    return read


def _resource_reader(owned: bool) -> Reader:
    out = ctypes.c_void_p()  # every guest runs on one thread
    where = ctypes.addressof(out)

    def read(handles: Handles, address: int) -> Any:
        # Converting also ends a borrow, which wasmtime demands before the call returns.
        (resource,) = WORD.unpack_from(MEMORY, address + PAYLOAD)
        if error := capi.resource_to_host(handles.store_context, resource, where):
            capi.check(error)
        number = capi.resource_rep(out)
        capi.resource_delete(out)
        return handles.objects.pop(number) if owned else handles.objects[number]

    return read


def spell(type_: Any, resource_name: Callable[[Any], str]) -> str:
    """A type as `signatures` writes it."""
    parts: list[Any]
    match type_:
        case wit.FuncType():
            parameters = ", ".join(spell(parameter, resource_name) for _, parameter in type_.params)
            return f"({parameters})" + (
                "" if type_.result is None else f" -> {spell(type_.result, resource_name)}"
            )
        case wit.OwnType():
            return resource_name(type_.ty)
        case wit.BorrowType():
            return f"borrow<{resource_name(type_.ty)}>"
        case wit.EnumType():
            return f"enum({', '.join(type_.names)})"
        case wit.ListType():
            name, parts = "list", [type_.element]
        case wit.OptionType():
            name, parts = "option", [type_.payload]
        case wit.TupleType():
            name, parts = "tuple", type_.elements
        case wit.ResultType():
            name, parts = "result", [type_.ok, type_.err]
        case _:
            return "_" if type_ is None else type(type_).__name__.lower().removesuffix("type")
    return f"{name}<{', '.join(spell(part, resource_name) for part in parts)}>"


def resource_in(type_: Any) -> Any:
    """The type of the resource that a value is, or holds."""
    match type_:
        case wit.OwnType() | wit.BorrowType():
            return type_.ty
        case wit.ListType():
            return resource_in(type_.element)
        case wit.OptionType():
            return resource_in(type_.payload)
        case wit.ResultType():
            return resource_in(type_.ok)
        case wit.TupleType():
            return resource_in(type_.elements[0])
    return None


class Writers:
    """`resource_id` gives the number under which the linker defined a resource type."""

    def __init__(self, resource_id: Callable[[Any], int]) -> None:
        self._resource_id = resource_id

    def __call__(self, type_: Any) -> Writer:
        name, fill = self._payload_writer(type_)
        kind = capi.kind(name)

        def write(handles: Handles, address: int, value: Any) -> None:
            fill(handles, address + PAYLOAD, value)
            MEMORY[address] = kind

        return write

    def _payload_writer(self, type_: Any) -> tuple[str, Writer]:
        match type_:
            case wit.String():
                return "STRING", lambda _, address, text: _write_text(address, text)
            case wit.EnumType():
                return "ENUM", lambda _, address, text: _write_text(address, text)
            case wit.OwnType():
                return "RESOURCE", _resource_writer(self._resource_id(type_.ty))
            case wit.ListType() if type(type_.element) in _NUMBERS:
                return "LIST", _numbers_writer(*_NUMBERS[type(type_.element)])
            case wit.ListType():
                return "LIST", _items_writer([self(type_.element)])
            case wit.TupleType():
                return "TUPLE", _items_writer([self(element) for element in type_.elements])
            case wit.RecordType():
                return "RECORD", _record_writer([(name, self(field)) for name, field in type_.fields])
            case wit.OptionType():
                some = self._boxer(type_.payload)
                return "OPTION", lambda handles, address, value: WORD.pack_into(
                    MEMORY, address, 0 if value is None else some(handles, value)
                )
            case wit.ResultType():
                return "RESULT", self._result_writer(type_)
            case wit.VariantType():
                return "VARIANT", self._variant_writer(type_)
            case _ if type(type_) in _NUMBERS:
                name, code = _NUMBERS[type(type_)]
                pack = struct.Struct("<" + code).pack_into
                return name, lambda _, address, value: pack(MEMORY, address, value)
        raise NotImplementedError(f"results of type {type(type_).__name__}")

    def _boxer(self, type_: Any) -> Callable[[Handles, Any], int]:
        """Payloads live on wasmtime's heap. A case without one has a null pointer."""
        if type_ is None:
            return lambda *_: 0
        write = self(type_)

        def box(handles: Handles, value: Any) -> int:
            scratch = _Value()
            write(handles, ctypes.addressof(scratch), value)
            return int(capi.value_box(scratch))

        return box

    def _result_writer(self, type_: Any) -> Writer:
        ok, err = self._boxer(type_.ok), self._boxer(type_.err)

        def write(handles: Handles, address: int, value: Any) -> None:
            failed = isinstance(value, Refusal)
            PAIR.pack_into(
                MEMORY, address, not failed, err(handles, value.payload) if failed else ok(handles, value)
            )

        return write

    def _variant_writer(self, type_: Any) -> Writer:
        cases = {name: self._boxer(payload) for name, payload in type_.cases}

        def write(handles: Handles, address: int, value: tuple[str, Any]) -> None:
            case, payload = value
            WORD.pack_into(MEMORY, address + _NAME_SIZE, cases[case](handles, payload))
            _write_text(address, case)

        return write


def _resource_writer(type_id: int) -> Writer:
    def write(handles: Handles, address: int, value: Any) -> None:
        host = capi.resource_new(True, handles.add(value), type_id)
        error = capi.resource_to_any(handles.store_context, host, address)
        capi.resource_delete(host)
        if error:
            capi.check(error)

    return write


def _allocate(new: Callable[[int, int], None], address: int, count: int, size: int) -> int:
    new(address, count)
    start: int = PAIR.unpack_from(MEMORY, address)[1]
    MEMORY[start : start + count * size] = bytes(count * size)
    return start


def _numbers_writer(name: str, code: str) -> Writer:
    kind = capi.kind(name)
    kinds = itertools.repeat(kind)
    pack = struct.Struct(f"<B{PAYLOAD - 1}x{code}{VALUE_SIZE - PAYLOAD - struct.calcsize(code)}x").pack

    def write(_: Handles, address: int, values: Any) -> None:
        if (count := len(values)) <= _SHORT_LIST:
            capi.list_of(address, count, b"".join(map(pack, kinds, values)))
        else:
            start = _allocate(capi.list_new, address, count, VALUE_SIZE)
            _column(start, count, code, PAYLOAD)[:] = (
                memoryview(values) if isinstance(values, bytes) else values
            )
            _column(start, count, "B", 0)[:] = kind

    return write


def _items_writer(writers: list[Writer]) -> Writer:
    def write(handles: Handles, address: int, values: Any) -> None:
        start = _allocate(capi.list_new, address, len(values), VALUE_SIZE)
        for index, (element, value) in enumerate(zip(itertools.cycle(writers), values)):
            element(handles, start + index * VALUE_SIZE, value)

    return write


def _record_writer(fields: list[tuple[str, Writer]]) -> Writer:
    size = _NAME_SIZE + VALUE_SIZE

    def write(handles: Handles, address: int, values: Any) -> None:
        start = _allocate(capi.record_new, address, len(fields), size)
        for index, ((name, field), value) in enumerate(zip(fields, values, strict=True)):
            _write_text(start + index * size, name)
            field(handles, start + index * size + _NAME_SIZE, value)

    return write
