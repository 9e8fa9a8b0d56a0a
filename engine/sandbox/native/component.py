"""Compiling components, and linking their imports to host functions."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import wasmtime
from wasmtime import component as wit

from engine.sandbox.interface import HostFunction, Interface, Trap
from engine.sandbox.native import capi, codecs
from engine.sandbox.native.fiber import Fiber, Import, drop_resource

# Address space, not memory. CPython must meet its own recursion guard first, which it can recover from.
_WASM_STACK = 32 << 20
_HOST_STACK = 2 << 20  # host functions, Python included, run on the fiber's stack too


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
    return wit.Component(_engine(), component).serialize()


def _unsupported(name: str) -> HostFunction:
    def trap(*_: Any) -> None:
        raise Trap(f"the inferlet called {name}, which the sandbox does not provide")

    return trap


class Component:
    """A linked component whose `run` export can be started any number of times."""

    def __init__(self, precompiled: Path, interfaces: Iterable[Interface]) -> None:
        """`precompiled` is native code: it must come from our own `precompile`."""
        try:
            self._component = wit.Component.deserialize_file(_engine(), str(precompiled))
        except wasmtime.WasmtimeError as error:
            raise UnusableComponent(str(error)) from None
        self._linker = wit.Linker(_engine())
        self._callbacks: list[Any] = []  # wasmtime holds only their addresses
        self._resources: list[Any] = []
        self._writer = codecs.Writers(lambda resource: self._resources.index(resource) + 1)
        provided = {interface.name: interface.functions for interface in interfaces}
        with self._linker.root() as root:
            for name, item in self._component.type.imports(_engine()).items():
                if isinstance(type_ := item.ty, wit.ComponentInstanceType):
                    with root.add_instance(name) as instance:
                        self._link(instance, name, type_, provided.get(name.split("@")[0], {}))

    def _link(self, instance: Any, interface: str, type_: Any, functions: dict[str, HostFunction]) -> None:
        for name, item in type_.exports(_engine()).items():
            label, member = name.encode(), item.ty
            if isinstance(member, wit.ResourceType) and member not in self._resources:
                self._resources.append(member)  # later interfaces only refer to it
                host = wit.ResourceType.host(len(self._resources))
                capi.check(
                    capi.add_resource(
                        instance.ptr(), label, len(label), host.ptr(), drop_resource, None, None
                    )
                )
            elif isinstance(member, wit.FuncType):
                import_ = self._import(f"{interface}#{name}", member, functions.get(name))
                self._callbacks.append(callback := capi.ASYNC_CALLBACK(import_.on_call))
                capi.check(capi.add_function(instance.ptr(), label, len(label), callback, None, None))

    def _import(self, name: str, type_: Any, function: HostFunction | None) -> Import:
        if function is None:
            return Import(name, _unsupported(name), [], None)
        readers = [codecs.reader(parameter) for _, parameter in type_.params]
        return Import(name, function, readers, None if type_.result is None else self._writer(type_.result))

    def start(self, guest: Any, memory_limit: int) -> Fiber:
        """`guest` is the first argument of every host function that this instance calls."""
        store = wasmtime.Store(_engine())
        store.set_limits(memory_size=memory_limit)
        return Fiber(store, self._linker, self._component, guest)
