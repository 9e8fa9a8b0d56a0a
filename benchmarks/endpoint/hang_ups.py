"""Many clients at once, of which every third hangs up."""

import asyncio
import time
from contextlib import closing, suppress
from typing import NamedTuple

from benchmarks.endpoint import prompts
from benchmarks.endpoint.clients import Client, Reply, with_client
from engine.protocol import events
from engine.protocol.commands import ReadStatus
from workbench.remote.addresses import Target
from workbench.remote.client import RemoteClient

_SETTLE_SECONDS = 10


class Aftermath(NamedTuple):
    whole: int  # So many of those who stayed got a whole answer.
    stayed: int
    stopped: int  # So many runs were stopped.
    in_prefill: int  # So many of those had submitted their prompt, and had drawn no token.
    runs: int
    pages: int

    @property
    def is_clean(self) -> bool:
        return self.whole == self.stayed and not self.runs and not self.pages


def storm(url: str, count: int, tokens: int, sentences: int, **settings: object) -> Aftermath:
    """Half of those who leave do so in a long prompt, and the others in their answer. `url` is the ws:// one."""
    seen: list[events.Event] = []
    waiting: dict[int | None, str] = {}
    begun: list[str] = []  # The runs of the requests with these bodies have submitted their prompts.

    def watch(batch: list[events.Event]) -> None:
        seen.extend(batch)
        for event in batch:
            if isinstance(event, events.RunStarted) and event.request:
                waiting[event.run] = event.request.body
            elif isinstance(event, events.PassSubmitted) and event.run in waiting:
                begun.append(waiting.pop(event.run))

    async def visit(client: Client, number: int) -> Reply | None:
        if number % 3:
            return await client.chat(
                prompts.question(number), None, max_tokens=tokens, seed=number, **settings
            )
        if number % 2:
            await client.chat(prompts.question(number), 2, max_tokens=20 * tokens, seed=number, **settings)
        else:
            messages = prompts.long_question(number, sentences)
            asking = asyncio.create_task(client.chat(messages, None, **settings))
            while not (asking.done() or any(messages[0]["content"] in body for body in begun)):
                await asyncio.sleep(0.05)
            asking.cancel()
            with suppress(asyncio.CancelledError):
                await asking
        return None

    async def crowd(client: Client) -> list[Reply]:
        return list(filter(None, await asyncio.gather(*(visit(client, number) for number in range(count)))))

    with closing(RemoteClient(Target(url), watch, print)) as watcher:
        watcher.request(ReadStatus()).result()
        replies = with_client(f"http{url.removeprefix('ws')}/v1", crowd)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            status = watcher.request(ReadStatus()).result()
            pages = sum(pools["pages"][0] for pools in status.pools.values())
            if not (status.runs or pages) or time.monotonic() > deadline:
                break
            time.sleep(0.05)

    def runs_with(kind: type[events.Event]) -> set[int | None]:
        return {event.run for event in seen if isinstance(event, kind)}

    stopped = {each.run for each in seen if isinstance(each, events.RunEnded) and each.status == "stopped"}
    in_prefill = stopped & runs_with(events.PassSubmitted) - runs_with(events.TokenChosen)
    whole = sum(reply.is_whole for reply in replies)
    return Aftermath(whole, len(replies), len(stopped), len(in_prefill), len(status.runs), pages)
