"""The HTTP endpoint of `serve`, against llama-server with equal flags."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks import racing
from benchmarks.endpoint import prompts
from benchmarks.endpoint.clients import Client, Message, Reply, with_client
from benchmarks.endpoint.hang_ups import storm
from benchmarks.peers.server import Server
from benchmarks.product import Product
from benchmarks.racing import Lap, Rival, Standing, Target, race
from benchmarks.serving import served

CLIENTS, KV_TOKENS = 32, 16384
SAMPLING = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
}  # These are llama-server's defaults.
_STREAMED, _ANSWER, _STORM, _TIMED_TURN = 128, 96, 200, 10
_PAUSE_SECONDS = 1  # The user reads an answer and types for at least this long.
_EQUAL = "-fa on -ctk f16 -ctv f16 --no-cache-idle-slots"


def streams(base_url: str, number: int) -> Lap:
    """Gives the time for each token, from the first request to the last answer's end."""

    async def ask(client: Client) -> Lap:
        started, numbers = time.perf_counter(), range(number * CLIENTS, (number + 1) * CLIENTS)
        settings = {"max_tokens": _STREAMED, **SAMPLING}
        replies = await asyncio.gather(
            *(client.chat(prompts.question(each), None, seed=each, **settings) for each in numbers)
        )
        tokens = sum(reply.usage["completion_tokens"] for reply in replies)
        return Lap(
            (time.perf_counter() - started) / tokens, sum(reply.usage["prompt_tokens"] for reply in replies)
        )

    return with_client(base_url, ask)


class Talker:
    """Holds conversations with one server, and sends back that server's own answers as text."""

    def __init__(self, base_url: str) -> None:
        self.last_turns: list[Reply] = []
        self.hurried: list[float] = []  # These are the times to the first token of turns without a pause.
        self._base_url = base_url
        self._number = -1
        self._messages: list[Message] = []

    def lead_up(self, number: int) -> None:
        if number != self._number:
            self._number, self._messages = number, []
            for _ in range(_TIMED_TURN - 1):
                self.say(_ANSWER)

    def say(self, tokens: int) -> Reply:
        self._messages.append(prompts.turn(self._number, len(self._messages) // 2))
        settings = {"max_tokens": tokens, "temperature": 0}
        reply = with_client(self._base_url, lambda client: client.chat(self._messages, None, **settings))
        self._messages.append({"role": "assistant", "content": reply.text})
        return reply


def _later_turns(ours: Talker, theirs: Talker, rounds: int) -> Iterator[Standing]:
    """Times turn 10 after a pause, as a person sends it, and turn 11 at once, as a program does."""

    def lap(talker: Talker, number: int) -> Lap:
        for each in (ours, theirs):  # The two timed turns then come close together.
            each.lead_up(number)
        time.sleep(_PAUSE_SECONDS)
        talker.last_turns.append(reply := talker.say(_ANSWER))
        talker.hurried.append(talker.say(1).first_seconds)
        return Lap(reply.first_seconds)

    rival = Rival("llama-server", {"": partial(lap, theirs)}, Target(1))
    yield from race("Turn 10, the first token", partial(lap, ours), [rival], rounds)
    times = ours.hurried[-rounds:], theirs.hurried[-rounds:]
    yield Standing("Turn 11, sent without a pause", rival.name, *times, rival.target)


def measure(product: Product, model: Path, rounds: int | None, _: int) -> bool:
    threads, met = product.model.threads, True
    print(f"\n\n{racing.HEADER}")
    with ExitStack() as stack:

        def peer(slots: int, flags: str) -> str:
            server = Server(model, threads, slots, KV_TOKENS // slots, f"{_EQUAL} {flags}")
            return stack.enter_context(closing(server)).base_url

        url = stack.enter_context(served(model, threads, "--kv-tokens", str(KV_TOKENS), "--kv-type", "f16"))
        base_url = f"http{url.removeprefix('ws')}/v1"
        settings = {f"`{flag}`": partial(streams, peer(CLIENTS, flag)) for flag in ("-no-kvu", "-kvu")}
        rival = Rival("llama-server", settings, Target(0.95, speed=True))
        talkers = Talker(base_url), Talker(peer(2, "-no-kvu"))
        for standings in (
            race(f"{CLIENTS} streaming clients, a token", partial(streams, base_url), [rival], rounds or 7),
            _later_turns(*talkers, rounds or 11),
        ):
            for standing in standings:
                print(standing, flush=True)
                met &= standing.met
        for name, talker in zip(("ours", "theirs"), talkers, strict=True):
            usages = [reply.usage for reply in talker.last_turns]
            whole = mean(usage["prompt_tokens"] for usage in usages)
            cached = mean(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
            print(
                f"\nTurn 10, {name}: {whole:,.0f} tokens of prompt, of which {whole - cached:.1f} were computed",
                end="",
            )
        after = storm(url, _STORM, 32, 40, **SAMPLING)
    print(
        f"\n\n{_STORM} clients at once: {after.whole} of the {after.stayed} who stayed got a whole answer. "
        f"{after.stopped} runs were stopped, {after.in_prefill} of them in prefill. "
        f"{after.runs} runs and {after.pages} pages were left.{'' if after.is_clean else ' MISSED'}"
    )
    return met and after.is_clean
