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
from engine.sandbox.native.capi import HALF_WORDS, MEMORY, PAIR, PAYLOAD, REP_INDEX, VALUE_SIZE, WORD, WORDS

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
_Value = ctypes.c_uint64 * (VALUE_SIZE // 8)
_TAGGED = struct.Struct(f"<B{PAYLOAD - 1}x2Q")  # a kind byte and two words of payload


class Handles:
    """The host objects that one guest holds as resources."""

    def __init__(self, store_context: int) -> None:
        self.store_context = store_context
        self.objects: dict[int, Any] = {}
        self.issued = 0


Reader = Callable[[Handles, int], Any]
Writer = Callable[[Handles, int, Any], None]
_Boxer = Callable[[Handles, Any], int]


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
            return _list_reader(reader(type_.element))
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


def _list_reader(element: Reader) -> Reader:
    def read(handles: Handles, address: int) -> list[Any]:
        count, start = PAIR.unpack_from(MEMORY, address + PAYLOAD)
        if count == 1:  # Most lists of a decode step have one item.
            return [element(handles, start)]
        return [element(handles, item) for item in _items(address, VALUE_SIZE)]

    return read


def _fields_reader(types: list[Any], name_size: int) -> Reader:
    fields = [reader(field) for field in types]
    return lambda handles, address: tuple(
        field(handles, item + name_size)
        for field, item in zip(fields, _items(address, name_size + VALUE_SIZE), strict=True)
    )


def _numbers_reader(code: str) -> Reader:
    numbers, size = MEMORY.cast(code), struct.calcsize(code)  # type: ignore[call-overload]
    step = VALUE_SIZE // size

    def read(_: Handles, address: int) -> Any:
        count, start = PAIR.unpack_from(MEMORY, address + PAYLOAD)
        if code == "B":
            return _column(start, count, code, PAYLOAD).tobytes() if count else b""
        first = (start + PAYLOAD) // size
        return [numbers[first]] if count == 1 else numbers[first : first + count * step : step].tolist()

    return read


def _resource_reader(owned: bool) -> Reader:
    out = ctypes.c_void_p()  # every guest runs on one thread
    where = ctypes.addressof(out)

    def read(handles: Handles, address: int) -> Any:
        # Converting also ends a borrow, which wasmtime demands before the call returns.
        if error := capi.resource_to_host(handles.store_context, WORDS[(address + PAYLOAD) >> 3], where):
            capi.check(error)
        host: Any = out.value
        number = HALF_WORDS[(host >> 2) + REP_INDEX]
        capi.resource_delete(host)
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
        match type_:
            case wit.String():
                return _text_writer("STRING")
            case wit.EnumType():
                return _text_writer("ENUM")
            case wit.OwnType():
                return _resource_writer(self._resource_id(type_.ty))
            case wit.ListType() if type(type_.element) in _NUMBERS:
                return _numbers_writer(*_NUMBERS[type(type_.element)])
            case wit.ListType():
                return _items_writer("LIST", [self(type_.element)])
            case wit.TupleType():
                return _items_writer("TUPLE", [self(element) for element in type_.elements])
            case wit.RecordType():
                return _record_writer([(name, self(field)) for name, field in type_.fields])
            case wit.OptionType():
                return _option_writer(self._boxer(type_.payload))
            case wit.ResultType():
                return _result_writer(self._boxer(type_.ok), self._boxer(type_.err))
            case wit.VariantType():
                return _variant_writer({name: self._boxer(payload) for name, payload in type_.cases})
            case _ if type(type_) in _NUMBERS:
                name, code = _NUMBERS[type(type_)]
                kind, pack = capi.kind(name), struct.Struct(f"<B{PAYLOAD - 1}x{code}").pack_into
                return lambda _, address, value: pack(MEMORY, address, kind, value)
        raise NotImplementedError(f"results of type {type(type_).__name__}")

    def _boxer(self, type_: Any) -> _Boxer:
        """Payloads live on wasmtime's heap. A case without one has a null pointer."""
        if type_ is None:
            return lambda *_: 0
        write, scratch = self(type_), _Value()  # One is enough, since no type contains itself.

        def box(handles: Handles, value: Any) -> Any:
            write(handles, address := ctypes.addressof(scratch), value)
            return capi.value_box(address)

        return box


def _text_writer(name: str) -> Writer:
    kind = capi.kind(name)

    def write(_: Handles, address: int, text: str) -> None:
        _write_text(address + PAYLOAD, text)
        MEMORY[address] = kind

    return write


def _option_writer(some: _Boxer) -> Writer:
    kind = capi.kind("OPTION")

    def write(handles: Handles, address: int, value: Any) -> None:
        _TAGGED.pack_into(MEMORY, address, kind, 0 if value is None else some(handles, value), 0)

    return write


def _result_writer(ok: _Boxer, err: _Boxer) -> Writer:
    kind = capi.kind("RESULT")

    def write(handles: Handles, address: int, value: Any) -> None:
        failed = isinstance(value, Refusal)
        box = err(handles, value.payload) if failed else ok(handles, value)
        _TAGGED.pack_into(MEMORY, address, kind, not failed, box)

    return write


def _variant_writer(cases: dict[str, _Boxer]) -> Writer:
    kind = capi.kind("VARIANT")

    def write(handles: Handles, address: int, value: tuple[str, Any]) -> None:
        case, payload = value
        WORD.pack_into(MEMORY, address + PAYLOAD + _NAME_SIZE, cases[case](handles, payload))
        _write_text(address + PAYLOAD, case)
        MEMORY[address] = kind

    return write


def _resource_writer(type_id: int) -> Writer:
    kind = capi.kind("RESOURCE")

    def write(handles: Handles, address: int, value: Any) -> None:
        if len(handles.objects) >= MAX_HANDLES:
            raise Trap(TOO_MANY_HANDLES)
        handles.issued = number = handles.issued + 1
        handles.objects[number] = value
        host = capi.resource_new(True, number, type_id)
        error = capi.resource_to_any(handles.store_context, host, address + PAYLOAD)
        capi.resource_delete(host)
        if error:
            capi.check(error)
        MEMORY[address] = kind

    return write


def _allocate(new: Callable[[int, int], None], address: int, count: int, size: int) -> int:
    """Gives the value at `address` so many zeroed items, and returns where they start."""
    new(address + PAYLOAD, count)
    start: int = PAIR.unpack_from(MEMORY, address + PAYLOAD)[1]
    MEMORY[start : start + count * size] = bytes(count * size)
    return start


def _numbers_writer(name: str, code: str) -> Writer:
    kind, item_kind = capi.kind("LIST"), capi.kind(name)
    kinds = itertools.repeat(item_kind)
    pack = struct.Struct(f"<B{PAYLOAD - 1}x{code}{VALUE_SIZE - PAYLOAD - struct.calcsize(code)}x").pack

    def write(_: Handles, address: int, values: Any) -> None:
        if (count := len(values)) <= _SHORT_LIST:
            items = pack(item_kind, *values) if count == 1 else b"".join(map(pack, kinds, values))
            capi.list_of(address + PAYLOAD, count, items)
        else:
            start = _allocate(capi.list_new, address, count, VALUE_SIZE)
            _column(start, count, code, PAYLOAD)[:] = (
                memoryview(values) if isinstance(values, bytes) else values
            )
            _column(start, count, "B", 0)[:] = item_kind
        MEMORY[address] = kind

    return write


def _items_writer(name: str, writers: list[Writer]) -> Writer:
    kind = capi.kind(name)

    def write(handles: Handles, address: int, values: Any) -> None:
        if not len(values):  # An empty vector has a null pointer.
            _TAGGED.pack_into(MEMORY, address, kind, 0, 0)
            return
        start = _allocate(capi.list_new, address, len(values), VALUE_SIZE)
        for index, (element, value) in enumerate(zip(itertools.cycle(writers), values)):
            element(handles, start + index * VALUE_SIZE, value)
        MEMORY[address] = kind

    return write


def _record_writer(fields: list[tuple[str, Writer]]) -> Writer:
    kind, size = capi.kind("RECORD"), _NAME_SIZE + VALUE_SIZE

    def write(handles: Handles, address: int, values: Any) -> None:
        start = _allocate(capi.record_new, address, len(fields), size)
        for index, ((name, field), value) in enumerate(zip(fields, values, strict=True)):
            _write_text(start + index * size, name)
            field(handles, start + index * size + _NAME_SIZE, value)
        MEMORY[address] = kind

    return write
