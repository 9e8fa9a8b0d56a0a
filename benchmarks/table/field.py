"""What the sides of a row share, and the peers that it opens."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeVar

from llama_cpp import Llama

from benchmarks.peers.bare import BareLoop
from benchmarks.peers.server import Server
from benchmarks.product import Product
from benchmarks.racing import Lap, Rival, Side, Standing, Target, race
from engine.backend.native.weights import Weights
from engine.protocol import events
from engine.protocol.commands import ForgetPrefixes

TOP_P = {"temperature": 0.8, "top_p": 0.95}
SERVER_TOP_P = {"samplers": ["temperature", "top_p"], "ignore_eos": True, **TOP_P}
# For inferlets: draws exactly `count` tokens, by going on past a stop token as the peers do.
DRAW = b"""
import asyncio
import inferlet

async def draw(ctx, count, temperature=0.8):
    while count:
        made = await ctx.generate(count, temperature, top_p=0.95)
        count -= len(made.ids)
        if made.finish_reason == "stop":
            ctx.append(ctx.model.stop_ids[0])
            count -= 1
"""
_FLASH = {"flash attention": True, "plain attention": False}
_Peer = TypeVar("_Peer")


def timed(job: Callable[[], object]) -> Lap:
    """`job` returns the work that it did."""
    started = time.perf_counter()
    work = job()
    return Lap(time.perf_counter() - started, work)


def draws(seen: list[events.Event]) -> list[events.TokenChosen]:
    return [event for event in seen if isinstance(event, events.TokenChosen)]


def per_token(chosen: list[events.TokenChosen]) -> float:
    """From the first token, which waits for the prompt, to the last."""
    return (chosen[-1].time - chosen[0].time) / (len(chosen) - 1)


class Field(ExitStack):
    """Leaving it closes the peers."""

    def __init__(self, product: Product, path: Path, rounds: int | None) -> None:
        super().__init__()
        self.product, self.path, self.threads = product, path, product.model.threads
        self._rounds = rounds

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.path)

    @cached_property
    def _corpus(self) -> list[int]:
        return self.weights.tokenize(" ".join(" ".join(sorted(set(topics.values()))).split()))

    def prompt(self, length: int, number: int) -> list[int]:
        """A stretch of Python's reference manual. Each number has its own, so no cache knows it."""
        start = number * 1009 % (len(self._corpus) - length)
        return self._corpus[start : start + length]

    def run(self, source: bytes, number: int, prompt: list[int], *arguments: str) -> list[events.Event]:
        self.product.ask(ForgetPrefixes())  # Two sides of a row can both be ours, with the same prompt.
        return self.product.run(source, [f"--prompt={','.join(map(str, prompt))}", *arguments], number)

    def race(self, work: str, ours: Side, rivals: list[Rival], rounds: int) -> Iterator[Standing]:
        return race(work, ours, rivals, self._rounds or rounds)

    def bare(
        self,
        lap: Callable[[BareLoop, int], Lap],
        target: Target,
        length: int,
        sequences: int = 1,
        chunks: tuple[int, ...] = (512,),
    ) -> Rival:
        loops = {
            name + f", chunks of {chunk}" * (len(chunks) > 1): BareLoop(
                self.weights, self.threads, flash, length, sequences, chunk
            )
            for name, flash in _FLASH.items()
            for chunk in chunks
        }
        return self._rival("bare", loops, lap, target)

    def bindings(self, lap: Callable[[Llama, int], Lap], target: Target, logits_all: bool = False) -> Rival:
        new = partial(
            Llama, str(self.path), n_ctx=1024, n_gpu_layers=-1, logits_all=logits_all, verbose=False
        )
        peers = {
            name: new(flash_attn=flash, n_threads=self.threads, n_threads_batch=self.threads)
            for name, flash in _FLASH.items()
        }
        return self._rival("llama-cpp-python", peers, lap, target)

    def server(self, lap: Callable[[Server, int], Lap], target: Target, slots: int, length: int) -> Rival:
        sides = {name: partial(lap, each) for name, each in self._servers(slots, length).items()}
        return Rival("llama-server", sides, target)

    def forking_server(
        self, lap: Callable[[bool, Server, int], Lap], target: Target, slots: int, length: int
    ) -> Rival:
        """The lap's first argument says whether the client copies slots. The trial tries both ways."""

        def side(copies: bool, server: Server, number: int) -> Lap:
            server.erase_slots()  # The other way has just run the same prompt.
            return lap(copies, server, number)

        sides = {
            f"{way}, {name}": partial(side, copies, each)
            for name, each in self._servers(slots, length).items()
            for way, copies in (("copying slots", True), ("with `n_cmpl`", False))
        }
        return Rival("llama-server", sides, target)

    def _servers(self, slots: int, length: int) -> dict[str, Server]:
        settings = [f"-fa {flash}{unified}" for flash in ("on", "off") for unified in ("", " -kvu")[:slots]]
        servers = {}
        # Idle slots keep their tokens, which is quicker than saving and restoring them.
        for flags in settings:
            server = Server(self.path, self.threads, slots, length, f"{flags} --no-cache-idle-slots")
            servers[f"`{flags}`"] = self.enter_context(closing(server))
        return servers

    def _rival(
        self, name: str, peers: Mapping[str, _Peer], lap: Callable[[_Peer, int], Lap], target: Target
    ) -> Rival:
        for peer in peers.values():
            self.callback(peer.close)  # type: ignore[attr-defined]
        return Rival(name, {setting: partial(lap, peer) for setting, peer in peers.items()}, target)
