"""The prefix cache, a job on a short pool, and how far batching and quantizing move the numbers."""

import json
import random
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.consistency import job
from benchmarks.product import Product
from engine.protocol import events
from engine.protocol.commands import Launch, LoadModel, SendMessage
from engine.protocol.values import Program

_PROMPT, _PREFIX_SHARE = 1500, 0.1
_SHORT, _AMPLE, _ROOM_RATIO = 16_384, 131_072, 1.3
_FIRST_TOKEN = b"""
import inferlet

async def main(tokens: list[int]):
    ctx = inferlet.Context()
    ctx.extend(tokens)
    await ctx.generate(1)
"""
_SCORES = b"""
import inferlet

async def main():
    found = []
    for animal in "owls bees whales foxes ants crows frogs goats".split():
        ours, wide = (inferlet.Context(inferlet.model(name)) for name in inferlet.models())
        for ctx in (ours, wide):
            ctx.user(f"Tell me about {animal}.")
        answer = await ours.fork().generate(32, temperature=0)
        found.append([answer.logprobs, await ours.score(answer.ids), await wide.score(answer.ids)])
    return found
"""
_CHAT = b"""
import inferlet

async def main():
    request = await inferlet.chat_request()
    ctx = request.context()
    answer = await ctx.generate(5, temperature=1.5)
    return {"role": "assistant", "content": answer, "ids": request.finish(ctx)["ids"]}
"""
_CHAT_SIZES, _LINEAR = (4, 100, 400), 6


def measure_chat(product: Product, _: Path, rounds: int | None, __: int) -> bool:
    """Sends a chat whole to a new run at each turn. Copies of its first turn make it long."""

    def turn(messages: list[dict[str, object]]) -> tuple[float, int, int]:
        messages.append({"role": "user", "content": "Go on."})
        run = product.ask(Launch(Program("benchmark.py", _CHAT), [], len(messages)))
        started = time.time()
        product.ask(SendMessage(run, json.dumps({"messages": messages})))
        seen = product.until(events.RunEnded, [run])
        messages.append(json.loads(next(e for e in seen if isinstance(e, events.RunEnded)).value or ""))
        added = [each for each in seen if isinstance(each, events.TokensAdded)]
        reused = sum(len(e.tokens) for e in seen if isinstance(e, events.PassSubmitted) and e.reused)
        prompt = sum(len(each.tokens) for each in added)
        return added[-1].time - started, prompt, prompt - reused

    print("a chat that is sent whole at each turn\n")
    print(
        "| Messages | Prompt | From the request to its context | Tokens computed for the prompt |\n|---|---|---|---|"
    )
    first: list[dict[str, object]] = []
    turn(first)
    times = []
    for size in _CHAT_SIZES:
        messages = first * (size // 2 - 1)
        turn(messages)
        seconds, prompt, computed = map(
            median, zip(*(turn(messages) for _ in range(rounds or 5)), strict=True)
        )
        print(f"| {size} | {prompt:,} | {seconds * 1000:.0f} ms | {computed} |")
        times.append(seconds)
    return bool(times[-1] < _LINEAR * times[-2] and computed < 64)


def measure_prefix(product: Product, _: Path, rounds: int | None, __: int) -> bool:
    """Each round runs a new prompt twice."""

    def first_token(tokens: list[int]) -> float:
        started = time.time()
        seen = product.run(_FIRST_TOKEN, ["--tokens", *map(str, tokens)])
        return next(each.time for each in seen if isinstance(each, events.TokenChosen)) - started

    prompts = (random.Random(n).choices(range(300, 9000), k=_PROMPT) for n in range(rounds or 3))
    pairs = [(first_token(tokens), first_token(tokens)) for tokens in prompts]
    ratio, (first, second) = median(b / a for a, b in pairs), map(median, zip(*pairs, strict=True))
    print(f"the first token after a prompt of {_PROMPT:,}\n")
    print("| First run | Second run | Ratio | Target |\n|---|---|---|---|")
    print(f"| {first:.2f} s | {second:.2f} s | {ratio:.3f} | {_PREFIX_SHARE} |")
    return ratio < _PREFIX_SHARE


def measure_room(product: Product, _: Path, __: int | None, ___: int) -> bool:
    print("16 word problems, with 20 samples of up to 256 tokens\n")
    print("| Pool | Time | Tokens drawn | Evictions | Tokens computed again |\n|---|---|---|---|---|")
    seconds, tables = [], []
    for pool in (_AMPLE, _SHORT):
        with closing(Product(product.model.source, product.model.threads, pool)) as own:
            started, drawn, evictions, again, rows = time.perf_counter(), 0, 0, 0, []
            for event in own.follow(job(own, 16, ["--samples=20", "--max-tokens=256"], 0)):
                drawn += isinstance(event, events.TokenChosen)
                evictions += isinstance(event, events.ContextEvicted)
                again += event.again if isinstance(event, events.PassSubmitted) and not event.reused else 0
                rows += [json.dumps(event.row)] if isinstance(event, events.Logged) else []
        seconds.append(time.perf_counter() - started)
        tables.append((drawn, sorted(rows)))
        print(f"| {pool:,} | {seconds[-1]:.0f} s | {drawn:,} | {evictions:,} | {again:,} |", flush=True)
    ratio, same = seconds[1] / seconds[0], tables[0] == tables[1]
    print(
        f"\nThe ratio is {ratio:.2f}, and the target {_ROOM_RATIO}. The rows {'are equal' if same else 'DIFFER'}."
    )
    return same and ratio <= _ROOM_RATIO


def measure_rounding(product: Product, _: Path, __: int | None, ___: int) -> bool:
    """Compares 8 greedy answers of 32 tokens with their scores from one pass, and with the F32 model's."""
    product.ask(LoadModel("HuggingFaceTB/SmolLM2-135M-Instruct:F32", alias="wide"))
    end = next(each for each in product.run(_SCORES, []) if isinstance(each, events.RunEnded))
    answers = json.loads(end.value or "[]")
    batching = max(abs(a - b) for drawn, scored, _ in answers for a, b in zip(drawn, scored, strict=True))
    quantizing = max(abs(sum(scored) - sum(wide)) for _, scored, wide in answers)
    print("the largest differences, in nats\n")
    print("| A token alone and in a batch | An answer, against F32 |\n|---|---|")
    print(f"| {batching:.2g} | {quantizing:.2g} |")
    return not (product.model.exact and batching)
