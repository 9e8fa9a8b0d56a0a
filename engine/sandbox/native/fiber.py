"""One instance of a component, on a stack of its own that can be suspended."""

import asyncio
import ctypes
import enum
from collections.abc import Callable
from dataclasses import dataclass
from types import CoroutineType
from typing import Any, NamedTuple

import wasmtime
from wasmtime import _bindings
from wasmtime import component as wit

from engine.sandbox.interface import HostFunction, Later, Refusal, Resource, Trap
from engine.sandbox.native import capi
from engine.sandbox.native.capi import MEMORY, TRIPLE, VALUE_SIZE
from engine.sandbox.native.codecs import TOO_MANY_HANDLES, Handles, Reader, Writer
from engine.sandbox.replay import Replay, Trait

_fibers: dict[int, "Fiber"] = {}  # by the address of their store's context, which callbacks receive


class FiberState(enum.Enum):
    BLOCKED = enum.auto()  # in a host call; `on_wake` is called when it can go on
    PREEMPTED = enum.auto()
    ENDED = enum.auto()


@dataclass(frozen=True, eq=False, slots=True)
class Import:
    name: str
    function: HostFunction
    readers: list[Reader]
    writer: Writer | None
    label: str = ""  # as users see it, such as `contexts.fork`
    replay: Replay = Replay.UNTAPED
    traits: Trait = Trait.NONE
    taped: bool = False  # It equals `replay.taped`, and is read on every call.
    parameters: tuple[tuple[str, str | None], ...] = ()  # their names; for a resource, also its type's
    plain: Callable[[list[Any]], Any] | None = None  # picks out the arguments that are not resources
    makes: str | None = None  # the type of resource in its result

    @property
    def interruptible(self) -> bool:
        """A Python guest can leave this call to answer the debugger, and then come back to it."""
        return self.replay in (Replay.WAIT, Replay.DRAW)

    def on_call(
        self,
        _data: int,
        store: int,
        _type: int,
        arguments: int,
        _count: int,
        result: int,
        _result_count: int,
        _error: int,
        continuation: int,
    ) -> None:
        fiber = _fibers[store]
        if fiber.call(self, arguments, result):
            MEMORY[continuation : continuation + _CONTINUATION_SIZE] = capi.FINISHED
        else:
            TRIPLE.pack_into(MEMORY, continuation, _CONTINUE, store, 0)


_ANSWERED = Import("", lambda: None, [], None)  # stands for a call whose result the guest has yet to read


class EntryPoint(NamedTuple):
    """The function that starts a component."""

    export: wit.ExportIndex
    result: Reader | None


def _finish_call(store: int) -> bool:
    return _fibers[store].finish_call()


def _drop_resource(_data: int, store: int, number: int) -> int:
    fiber = _fibers[store]
    try:
        if isinstance(target := fiber.handles.objects.pop(number, None), Resource):
            target.dropped()
    except BaseException as error:
        fiber.error = error  # it ends at its next call or tick
    return 0


_continuation = capi.CONTINUATION(_finish_call)
_CONTINUE, _CONTINUATION_SIZE = capi.address(_continuation), TRIPLE.size
drop_resource = capi.DESTRUCTOR(_drop_resource)


class Fiber:
    """Errors never travel through wasmtime, which ignores them once a call has been suspended.

    A failed host call records `error` and stays pending, and `resume` then ends the fiber.
    """

    def __init__(
        self,
        store: wasmtime.Store,
        linker: wit.Linker,
        component: wit.Component,
        entry: EntryPoint,
        guest: Any,
    ) -> None:
        self.guest = guest
        self.error: BaseException | None = None
        self.result: Any = None  # what its entry returned
        self.failed_call: str | None = None  # the import that `error` came from
        self.on_wake: Callable[[Fiber], None] = lambda _: None
        self.on_turn: Callable[[float, bool], None] = lambda *_: (
            None
        )  # its seconds; whether it was pre-empted
        self.intercept: Callable[[Import, list[Any]], Any] | None = None  # makes calls in the guest's place
        self.on_result: Callable[[Import, list[Any], Any], None] = lambda *_: None  # or its exception
        self._frozen: set[str] = set()  # the reasons
        self._missed_turn = False
        self._store = store
        self._component = component
        self._context = capi.address(store._context())
        self.handles = Handles(self._context)
        # What was called, with which values, its outcome, and where that goes.
        self._call: tuple[Import, list[Any], Any, int] | None = None
        self.host_work: Later | None = None  # The last host function that was a coroutine ends this.
        self.preemptions = 0  # Its scheduler notes here how many there had been at `renew_deadline`.
        self.renew_deadline()
        capi.yield_at_deadline(self._context, 1)
        _fibers[self._context] = self
        # wasmtime writes to these when a future completes, so they must outlive it.
        self._instance = _bindings.wasmtime_component_instance_t()
        self._failure = ctypes.c_void_p()
        self._returned = ctypes.create_string_buffer(VALUE_SIZE)
        self._entry = entry
        self._function: wit.Func | None = None
        self._future: int | None = capi.instantiate(
            linker.ptr(),
            self._context,
            component.ptr(),
            ctypes.byref(self._instance),
            ctypes.byref(self._failure),
        )

    @property
    def ended(self) -> bool:
        return self._future is None

    @property
    def blocked_in(self) -> Import | None:
        return self._call[0] if self._call else None

    def freeze(self, reason: str, on: bool) -> None:
        """It gets no turn, and sees no result, while there is any reason."""
        (self._frozen.add if on else self._frozen.discard)(reason)
        if self._missed_turn and not self._frozen:
            self._missed_turn = False
            self.on_wake(self)

    def sits_out(self) -> bool:
        if self._frozen:
            self._missed_turn = True
        return bool(self._frozen)

    def interrupt(self, outcome: Any) -> tuple[Import, list[Any], Any]:
        """End the call that it is blocked in with `outcome`. Returns that call, with its own outcome."""
        assert self._call
        import_, values, own, result = self._call
        self._call = import_, values, outcome, result
        if type(own) is Later and not own.done:
            own.on_done = lambda: None
            self.on_wake(self)
        return import_, values, own

    def renew_deadline(self) -> None:
        """Forgets the pre-emptions so far. Each reaches all fibers, though it is meant for the running one."""
        self._store.set_epoch_deadline(1)

    def resume(self) -> FiberState:
        """Run until the guest blocks, is pre-empted or ends."""
        while capi.future_poll(self._future):
            try:
                capi.check(self._failure.value)
            except wasmtime.WasmtimeError as trap:
                self.error = Trap(_reason(str(trap)))
            if self.error or self._function:
                break
            self._call_entry()
        else:
            if not self.error:
                return FiberState.BLOCKED if self._call else FiberState.PREEMPTED
        if self.error:
            self.failed_call = self._call[0].name if self._call else None
        elif self._entry.result:
            self.result = self._entry.result(self.handles, ctypes.addressof(self._returned))
            capi.value_delete(self._returned)
        self.close()
        return FiberState.ENDED

    def _call_entry(self) -> None:
        capi.future_delete(self._future)
        self._function = wit.Instance._from_raw(self._instance).get_func(self._store, self._entry.export)
        assert self._function
        function, count = ctypes.byref(self._function._func), int(self._entry.result is not None)
        self._future = capi.call(
            function, self._context, None, 0, self._returned, count, ctypes.byref(self._failure)
        )

    def close(self) -> None:
        """End the fiber wherever it is. Never call this from one of its own host calls."""
        if self._future is None:
            return
        if self._call and isinstance(outcome := self._call[2], Later):
            outcome.cancel()
        capi.future_delete(self._future)  # first: it unwinds a stack that points into the store
        self._future = self._call = None
        del _fibers[self._context]
        # Unmapping a Python guest's memory takes a millisecond, so the news of its end goes out first.
        asyncio.get_running_loop().call_soon(self._store.close)

    def call(self, import_: Import, arguments: int, result: int) -> bool:
        """Makes a host call for the guest. Returns False if the guest has to wait."""
        handles, values = self.handles, [self.guest]
        try:
            for read in import_.readers:
                values.append(read(handles, arguments))
                arguments += VALUE_SIZE
            outcome = self.intercept(import_, values) if self.intercept else import_.function(*values)
            if type(outcome) is CoroutineType:
                self.host_work = outcome = Later.of(outcome)
            if type(outcome) is Later:
                outcome.on_done = self._wake
        except BaseException as error:  # ctypes would swallow it
            outcome = error
        self._call = import_, values, outcome, result
        return self.finish_call()

    def _wake(self) -> None:
        self.on_wake(self)

    def finish_call(self) -> bool:
        """Gives the guest a host result, which reaches it nowhere else. Returns False if it has to wait."""
        if self.error or not self._call:
            return False
        import_, values, outcome, result = self._call
        try:
            if type(outcome) is Later:
                if not outcome.done:
                    return False
                outcome = outcome.outcome
            if import_.taped and len(values) > len(import_.readers):
                self.on_result(import_, values, outcome)
            if isinstance(outcome, BaseException) and not isinstance(outcome, Refusal):
                raise outcome
            if import_.writer:
                import_.writer(self.handles, result, outcome)
        except BaseException as error:
            self.error = error
            return False
        if self._frozen:
            self._call, self._missed_turn = (_ANSWERED, [], None, 0), True
            return False
        self._call = None
        return True


def _reason(report: str) -> str:
    """The cause of a trap. The frames above it belong to the interpreter and mean nothing to users."""
    cause = report.strip().splitlines()[-1].strip().split("wasm trap: ")[-1]
    if "handle limit exceeded" in cause:
        return TOO_MANY_HANDLES
    if "implementation is missing" in cause:  # the report names the interface, and then the function
        name = "#".join(report.split("`")[1::2])
        return f"the inferlet imports {name}; streams and futures are not supported"
    if "fuel allocated for hostcalls" in cause:
        return "the inferlet passed too much to one call; the limit is about 3 million list items or 128 MiB of text"
    return f"the inferlet crashed in the sandbox: {cause}"
