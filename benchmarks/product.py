"""Our side: sandboxed inferlets in the engine's process, with every event delivered to a client."""

import queue
import time
from typing import NamedTuple

from engine.protocol import events
from engine.protocol.client import EngineClient
from engine.protocol.commands import Launch, LoadModel, Stop
from engine.protocol.values import ModelOptions, Program

_SAMPLING = b"""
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
"""
_HELLO = b"async def main():\n    print('hello')\n"
_SPINNING = b"async def main():\n    while True:\n        pass\n"


class Decoding(NamedTuple):
    seconds_per_token: float
    prompt: list[int]
    tokens: list[int]  # those that the timed passes took in


class Product:
    def __init__(self, model: str, threads: int | None) -> None:
        self._batches: queue.SimpleQueue[list[events.Event]] = queue.SimpleQueue()
        self._client = EngineClient(self._batches.put, print)
        self.model = self._client.request(LoadModel(model, ModelOptions(threads=threads))).result()

    def close(self) -> None:
        self._client.close()

    def _run(self, source: bytes, arguments: list[str], seed: int = 0) -> list[events.Event]:
        run = self._client.request(Launch(Program("benchmark.py", source), arguments, seed)).result()
        seen: list[events.Event] = []
        while not (seen and isinstance(end := seen[-1], events.RunEnded)):
            seen += [event for event in self._batches.get() if event.run == run]
        if end.status != "finished":
            raise RuntimeError(end.failure)
        return seen

    def decode(self, count: int, seed: int, stream: bool = False) -> Decoding:
        seen = self._run(_SAMPLING, ["--tokens", str(count), f"--stream={stream}"], seed)
        chosen = [event for event in seen if isinstance(event, events.TokenChosen)]
        prompt, *steps = [event.tokens for event in seen if isinstance(event, events.PassSubmitted)]
        tokens = [token for step in steps for token in step]
        return Decoding((chosen[-1].time - chosen[0].time) / len(tokens), prompt, tokens)

    def decode_beside_spinner(self, count: int, seed: int) -> Decoding:
        spinner = self._client.request(Launch(Program("spin.py", _SPINNING))).result()
        try:
            return self.decode(count, seed)
        finally:
            self._client.request(Stop(spinner)).result()

    def launch_seconds(self) -> float:
        """From sending the launch until the client has seen a small inferlet end."""
        started = time.perf_counter()
        self._run(_HELLO, [])
        return time.perf_counter() - started
