"""Compiling components, and linking their imports to host functions."""

import functools
import operator
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import wasmtime
from wasmtime import component as wit

from engine.sandbox.interface import Interface, Trap
from engine.sandbox.native import capi, codecs
from engine.sandbox.native.fiber import EntryPoint, Fiber, Import, drop_resource
from engine.sandbox.replay import Trait

# Address space, not memory. CPython must meet its own recursion guard first, which it can recover from.
_WASM_STACK = 32 << 20
_HOST_STACK = 2 << 20  # host functions, Python included, run on the fiber's stack too
# The memory limit holds for each memory. A component made of several has one for each part.
MAX_MEMORIES = 4
_TABLE_ENTRIES, _TABLES, _INSTANCES = 1 << 20, 32, 1024


class UnusableComponent(Exception):
    pass


@functools.cache
def _engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.epoch_interruption = True
    capi.set_wasm_stack(config.ptr(), _WASM_STACK)
    capi.set_async_stack(config.ptr(), _WASM_STACK + _HOST_STACK)
    return wasmtime.Engine(config)


def preempt() -> None:
    """Suspend the fiber that is running. Safe on any thread."""
    _engine().increment_epoch()


def precompile(component: bytes) -> bytearray:
    try:
        return wit.Component(_engine(), component).serialize()
    except wasmtime.WasmtimeError as error:
        raise UnusableComponent(re.sub(r"^\s*\d+: ", "", str(error).strip().splitlines()[-1])) from None


def _refused(name: str, reason: str) -> Import:
    def trap(*_: Any) -> None:
        raise Trap(f"the inferlet called {name}, {reason}")

    return Import(name, trap, [], None)


def _holds_stream(type_: Any) -> bool:
    """wasmtime's C API aborts on such an argument, before it calls us."""
    match type_:
        case wit.FuncType():
            parts: list[Any] = [each for _, each in type_.params]
        case wit.ListType():
            parts = [type_.element]
        case wit.OptionType():
            parts = [type_.payload]
        case wit.ResultType():
            parts = [type_.ok, type_.err]
        case wit.TupleType():
            parts = [*type_.elements]
        case wit.RecordType():
            parts = [each for _, each in type_.fields]
        case wit.VariantType():
            parts = [each for _, each in type_.cases]
        case _:
            return isinstance(type_, wit.StreamType | wit.FutureType)
    return any(map(_holds_stream, parts))


class Component:
    """A linked component that can be started any number of times.

    Every import links, unless it takes a stream or a future; some trap if called.
    """

    def __init__(self, precompiled: Path, interfaces: Iterable[Interface]) -> None:
        """`precompiled` is native code: it must come from our own `precompile`."""
        try:
            self._component = wit.Component.deserialize_file(_engine(), str(precompiled))
        except wasmtime.WasmtimeError as error:
            raise UnusableComponent(str(error)) from None
        self._linker = wit.Linker(_engine())
        self._callbacks: list[Any] = []  # wasmtime holds only their addresses
        self.traits: dict[str, Trait] = {}  # These are by the labels of the linked host functions.
        self._resources: list[Any] = []
        self._resource_names: list[str] = []
        self._writer = codecs.Writers(lambda resource: self._resources.index(resource) + 1)
        provided = {interface.name: interface for interface in interfaces}
        imports = self._component.type.imports(_engine())
        self.imports = list(imports)
        self.exports = list(self._component.type.exports(_engine()))
        with self._linker.root() as root:
            for name, item in imports.items():
                if isinstance(type_ := item.ty, wit.ComponentInstanceType):
                    with root.add_instance(name) as instance:
                        interface = provided.get(name.split("@")[0]) or Interface(name)
                        for member, export in type_.exports(_engine()).items():
                            self._link(instance, interface, member, export.ty)
                else:
                    self._link(root, Interface(""), name, type_)

    def _link(self, instance: Any, interface: Interface, name: str, member: Any) -> None:
        label = name.encode()
        if isinstance(member, wit.ResourceType) and member not in self._resources:
            self._resources.append(member)  # later interfaces only refer to it
            self._resource_names.append(name)
            host = wit.ResourceType.host(len(self._resources))
            capi.check(
                capi.add_resource(instance.ptr(), label, len(label), host.ptr(), drop_resource, None, None)
            )
        elif isinstance(member, wit.FuncType) and not _holds_stream(member):
            self._callbacks.append(
                callback := capi.ASYNC_CALLBACK(self._import(interface, name, member).on_call)
            )
            capi.check(capi.add_function(instance.ptr(), label, len(label), callback, None, None))

    def _import(self, interface: Interface, name: str, type_: Any) -> Import:
        title = f"{interface.name}#{name}"
        if name not in interface.functions:
            return _refused(title, "which is not supported")
        if wanted := interface.signatures.get(name):
            actual = self._spell(type_)
            if actual not in (wanted, wanted.split(" -> ")[0]):  # a guest may do without the result
                return _refused(title, f"as {actual}, but its type here is {wanted}")
        try:
            readers = [codecs.reader(parameter) for _, parameter in type_.params]
            writer = None if type_.result is None else self._writer(type_.result)
        except NotImplementedError as error:
            return _refused(title, f"with {error}, which is not supported")
        parameters = tuple((each, self._resource_in(parameter)) for each, parameter in type_.params)
        plain = [index for index, (_, resource) in enumerate(parameters, 1) if not resource]
        function, replay, traits = interface.functions[name]
        self.traits[interface.label(name)] = traits
        return Import(
            title,
            function,
            readers,
            writer,
            interface.label(name),
            replay,
            traits,
            replay.taped,
            parameters,
            operator.itemgetter(*plain) if plain else None,
            self._resource_in(type_.result),
        )

    def _resource_in(self, type_: Any) -> str | None:
        return None if (resource := codecs.resource_in(type_)) is None else self._resource_name(resource)

    def _resource_name(self, resource: Any) -> str:
        return self._resource_names[self._resources.index(resource)] if resource in self._resources else "?"

    def _spell(self, type_: Any) -> str:
        return codecs.spell(type_, self._resource_name)

    def entry(self, interface: str | None, signature: str) -> EntryPoint:
        """Its function `run`, in one of its exported interfaces or at the top."""
        exports = self._component.type.exports(_engine())
        if interface:
            type_ = exports[interface].ty
            exports = type_.exports(_engine()) if isinstance(type_, wit.ComponentInstanceType) else {}
        function = exports["run"].ty if "run" in exports else None
        if not isinstance(function, wit.FuncType) or self._spell(function) != signature:
            raise UnusableComponent(f"its {interface} has no function run: {signature}")
        index = self._component.get_export_index(
            "run", self._component.get_export_index(interface) if interface else None
        )
        assert index
        return EntryPoint(index, None if function.result is None else codecs.reader(function.result))

    def start(self, entry: EntryPoint, guest: Any, memory_limit: int) -> Fiber:
        """`guest` is the first argument of every host function that this instance calls."""
        store = wasmtime.Store(_engine())
        store.set_limits(memory_limit, _TABLE_ENTRIES, _INSTANCES, _TABLES, MAX_MEMORIES)
        return Fiber(store, self._linker, self._component, entry, guest)
