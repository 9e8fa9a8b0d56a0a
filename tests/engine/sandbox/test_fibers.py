"""How guests share the event loop's thread."""

import asyncio

import wasmtime

from engine.sandbox import fibers
from engine.sandbox.interface import Interface, Later
from engine.sandbox.native.component import Component, precompile
from engine.sandbox.replay import Replay

_CALLS_FOR_EVER = """
(component
  (import "test:fibers/host" (instance $host (export "step" (func))))
  (core func $step (canon lower (func $host "step")))
  (core module $Main
    (import "" "step" (func $step))
    (func (export "run") (loop $again (call $step) (br $again))))
  (core instance $main (instantiate $Main (with "" (instance (export "step" (func $step))))))
  (func (export "run") (canon lift (core func $main "run"))))
"""


def test_pre_empting_one_guest_takes_no_turn_from_another(tmp_path, monkeypatch):
    (path := tmp_path / "guest.cwasm").write_bytes(precompile(bytes(wasmtime.wat2wasm(_CALLS_FOR_EVER))))
    host = Interface("test:fibers/host")
    host.add(Replay.UNTAPED, step=lambda step: step())
    component, waits = Component(path, [host]), []

    def wait():
        waits.append(Later())
        return waits[-1]

    def start(scheduler, step):
        fiber, turns = component.start(component.entry(None, "()"), step, 1 << 20), asyncio.Queue()
        fiber.on_turn = lambda _, preempted: turns.put_nowait(preempted)
        scheduler.start(fiber, "a guest", lambda: None)
        return fiber, turns

    async def main():
        scheduler = fibers.Fibers(lambda: False)
        sleeper, sleepers_turns = start(scheduler, wait)
        while await sleepers_turns.get():
            pass
        spinner, spinners_turns = start(scheduler, lambda: None)
        assert await spinners_turns.get()
        scheduler.kill(spinner)
        monkeypatch.setattr(fibers, "SLICE_SECONDS", 60)  # A slow machine must not end the next turn either.
        waits[0].resolve(None)
        assert not await sleepers_turns.get()
        assert len(waits) == 2
        scheduler.kill(sleeper)

    asyncio.run(main())
