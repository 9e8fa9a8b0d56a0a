"""Our side: sandboxed inferlets in the engine's process, with every event delivered to a client."""

import queue
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import wasmtime

from benchmarks.components import WIT, python_component
from engine.protocol import events
from engine.protocol.client import EngineClient
from engine.protocol.commands import Command, Describe, Launch, LoadModel, Result, SendMessage, Stop
from engine.protocol.debugging import Breakpoints
from engine.protocol.values import KvType, ModelOptions, Program, Supplies

Guest = Literal["sdk", "compiled", "componentize-py"]

SAMPLING = b"""
import inferlet

async def main(tokens: int, stream: bool = False):
    ctx = inferlet.Context()
    ctx.fill("Once upon a time, in a village at the edge of a great forest,")
    end = len(ctx.tokens) + tokens
    while left := end - len(ctx.tokens):
        if stream:
            async for _ in ctx.stream(left, temperature=0.8, top_p=0.95):
                pass
        else:
            await ctx.generate(left, temperature=0.8, top_p=0.95)
        if left == end - len(ctx.tokens):  # the model only wants to stop
            ctx.fill(" Then")
"""
CROWD_PROMPT = "Once upon a time, in a village at the edge of a great forest,"  # the components' too
_IN_STEPS = f"""
import inferlet

async def main():
    ctx = inferlet.Context()
    ctx.fill({CROWD_PROMPT!r})
    while True:
        end = len(ctx.tokens) + int(await inferlet.receive())
        while left := end - len(ctx.tokens):
            if (await ctx.generate(left, temperature=0.8, top_p=0.95)).finish_reason == "stop":
                ctx.append(ctx.model.stop_ids[0])
""".encode()
_HELLO = b"async def main():\n    print('hello')\n"
SPINNING = b"async def main():\n    while True:\n        pass\n"


class Decoding(NamedTuple):
    seconds_per_token: float
    prompt: list[int]
    tokens: list[int]  # those that the timed passes took in


class Crowd(NamedTuple):
    seconds_per_batch: float
    tokens: int  # that all drew


class Idling(NamedTuple):
    bytes_each: float
    cores: float  # the share of one core that the engine used


class Product:
    def __init__(
        self, model: str, threads: int | None, kv_tokens: int | None = None, kv_type: KvType = "f16"
    ) -> None:
        self._batches: queue.SimpleQueue[list[events.Event]] = queue.SimpleQueue()
        self._components: dict[Guest, Program] = {}
        self._client = EngineClient(self._batches.put, print)
        self.model = self.ask(LoadModel(model, ModelOptions(kv_tokens, kv_type, threads)))

    def _program(self, guest: Guest) -> Program:
        if guest == "sdk":
            return Program("benchmark.py", _IN_STEPS)
        if guest not in self._components:
            folder = Path(__file__).with_name("guest")
            if guest == "compiled":
                data = bytes(wasmtime.wat2wasm((folder / "sampling.wat").read_text()))
            else:
                data = python_component(folder, "sampling", WIT / "pie-0.2", "exec").read_bytes()
            found = self.ask(Describe(Program("sampling.wasm", data))).component
            assert found
            self._components[guest] = Program("sampling.wasm", b"", found.digest)
        return self._components[guest]

    def close(self) -> None:
        self._client.close()

    def ask(self, command: Command[Result]) -> Result:
        return self._client.request(command).result()

    def tell(self, command: Command[None]) -> None:
        """Sends a command without waiting for its reply."""
        self._client.request(command)

    def run(
        self, source: bytes, arguments: list[str], seed: int = 0, debug: Breakpoints | None = None
    ) -> list[events.Event]:
        """Every event from its launch to its end."""
        run = self.ask(Launch(Program("benchmark.py", source), arguments, seed, debug))
        seen = self.until(events.RunEnded, [run])
        end = next(
            event for event in reversed(seen) if isinstance(event, events.RunEnded) and event.run == run
        )
        if end.status != "finished":
            raise RuntimeError(end.failure)
        return seen

    def run_together(self, source: bytes, arguments: list[list[str]], seed: int) -> list[events.Event]:
        program = Program("benchmark.py", source)
        launches = [self._client.request(Launch(program, own, seed + n)) for n, own in enumerate(arguments)]
        return self.until(events.RunEnded, [each.result() for each in launches])

    def launch(self, program: Program, arguments: list[str], seed: int, supplies: Supplies) -> int:
        return self.ask(Launch(program, arguments, seed, supplies=supplies))

    def follow(self, run: int) -> Iterator[events.Event]:
        """Its events as they come, to its end."""
        while True:
            for event in self._batches.get():
                if isinstance(event, events.RunEnded) and event.run == run:
                    if event.failure:
                        raise RuntimeError(event.failure)
                    return
                if event.run == run:
                    yield event

    @property
    def resident_bytes(self) -> int:
        return psutil.Process(self._client.pid).memory_info().rss

    @property
    def own_bytes(self) -> int:
        """The engine's memory, on Linux without the pages of files, which come and go."""
        memory = psutil.Process(self._client.pid).memory_info()
        return memory.rss - int(getattr(memory, "shared", 0))

    def decode(self, count: int, seed: int) -> Decoding:
        seen = self.run(SAMPLING, ["--tokens", str(count)], seed)
        chosen = [event for event in seen if isinstance(event, events.TokenChosen)]
        prompt, *steps = [event.tokens for event in seen if isinstance(event, events.PassSubmitted)]
        tokens = [token for step in steps for token in step]
        return Decoding((chosen[-1].time - chosen[0].time) / len(tokens), prompt, tokens)

    def start_crowd(self, count: int, guest: Guest, seed: int = 0) -> list[int]:
        """Runs that generate as many tokens as each message says."""
        program = self._program(guest)
        runs = [self.ask(Launch(program, [], seed * count + n)) for n in range(count)]
        self.until(events.RunWaiting, runs)
        return runs

    def start_waiting(self, source: bytes, count: int, *arguments: str) -> list[int]:
        """Launches so many runs of a program, and returns them once each waits for a message."""
        runs = [self.ask(Launch(Program("benchmark.py", source), list(arguments), n)) for n in range(count)]
        self.until(events.RunWaiting, runs)
        return runs

    def until(self, kind: type[events.Event], runs: list[int]) -> list[events.Event]:
        """All events until each of the runs has had one of this kind."""
        seen: list[events.Event] = []
        left = set(runs)
        while left:
            seen += (batch := self._batches.get())
            for event in batch:
                if isinstance(event, events.RunEnded) and event.run in left and event.failure:
                    raise RuntimeError(event.failure)
                if isinstance(event, kind) and getattr(event, "waiting", True):
                    left.discard(event.run or 0)
        return seen

    def take_turn(self, runs: list[int], tokens: int) -> list[events.Event]:
        for request in [self._client.request(SendMessage(run, str(tokens))) for run in runs]:
            request.result()
        return self.until(events.RunWaiting, runs)

    def advance(self, runs: list[int], tokens: int) -> Crowd:
        """A turn, timed from when the last run has its first token until the first run has its last."""
        own: dict[int | None, list[events.Event]] = {run: [] for run in runs}
        seen = self.take_turn(runs, tokens)
        for event in seen:
            own.get(event.run, []).append(event)
        chosen = [[e.time for e in each if isinstance(e, events.TokenChosen)] for each in own.values()]
        start, end = max(times[0] for times in chosen), min(times[-1] for times in chosen)
        marks = [event for event in seen if isinstance(event, events.BatchRan) and start < event.time < end]
        timed = sum(size for batch in marks[1:] for _, size in batch.passes)
        return Crowd((marks[-1].time - marks[0].time) * len(runs) / timed, sum(map(len, chosen)))

    def answer_seconds(self, runs: list[int], text: str) -> float:
        """From sending each run a message until all have sent one back."""
        started = time.perf_counter()
        for run in runs:
            self._client.request(SendMessage(run, text))
        self.until(events.MessageSent, runs)
        return time.perf_counter() - started

    def idle(self, count: int, guest: Guest, seconds: float) -> Idling:
        engine = psutil.Process(self._client.pid)
        self.stop(self.start_crowd(1, guest))  # so that loading the program is not counted
        before = self.own_bytes
        runs = self.start_crowd(count, guest)
        time.sleep(0.5)
        grown = self.own_bytes - before
        time.sleep(5)  # The engine gives memory back once, within 4 s of the last launch.
        used = sum(engine.cpu_times()[:2])
        time.sleep(seconds)
        used = sum(engine.cpu_times()[:2]) - used
        self.stop(runs)
        return Idling(grown / count, used / seconds)

    def stop(self, runs: list[int]) -> None:
        for run in runs:
            self.ask(Stop(run))
        self.until(events.RunEnded, runs)

    def launch_seconds(self) -> float:
        """From sending the launch until the client has seen a small inferlet end."""
        started = time.perf_counter()
        self.run(_HELLO, [])
        return time.perf_counter() - started
