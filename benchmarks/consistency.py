"""The gallery's self-consistency job against transformers' batched `generate`, and a long job's memory."""

import csv
import io
import itertools
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.product import Product
from benchmarks.racing import SETTLE_SECONDS
from engine.protocol import events
from engine.protocol.values import InputFile, Supplies
from workbench.client.programs import examples, read_program

_SHARE = 0.5
_WHOLE, _CUT_OFF = (8, 192), (16, 64)  # questions, and the most tokens of an answer
_SETTINGS = list(itertools.product((0.5, 1.0), (3, 6)))  # temperature, samples
_SYSTEM = "Work it out briefly, and end with the number."  # as in the example
_ROWS, _GROWTH = 1000, 1.05


def _questions(count: int) -> list[tuple[str, int]]:
    goods = itertools.cycle(("apples", "pencils", "stamps", "marbles", "books"))
    return [
        (
            f"Ana has {a} {what}. She buys {b} more, and then gives {a % 3 + 1} away. How many {what} does she have now?",
            a + b - a % 3 - 1,
        )
        for a, b, what in zip(range(4, 4 + count), itertools.cycle((7, 2, 9, 5)), goods)
    ]


def job(product: Product, count: int, flags: list[str], seed: int) -> int:
    csv.writer(table := io.StringIO()).writerows([("question", "answer"), *_questions(count)])
    supplies = Supplies(files=[InputFile("q", "questions.csv", table.getvalue().encode())])
    return product.launch(
        read_program(examples()["self_consistency"]), ["--questions=q", *flags], seed, supplies
    )


def _ours(
    product: Product, count: int, tokens: int, temperature: float, samples: int, seed: int
) -> tuple[float, int]:
    """Seconds, and the tokens that were drawn."""
    flags = [f"--temperature={temperature}", f"--samples={samples}", f"--max-tokens={tokens}"]
    started = time.perf_counter()
    drawn = sum(
        isinstance(each, events.TokenChosen) for each in product.follow(job(product, count, flags, seed))
    )
    return time.perf_counter() - started, drawn


class _Transformers:
    def __init__(self, name: str, precision: torch.dtype) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
        self._model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=precision)

    def answer(
        self, count: int, tokens: int, temperature: float, samples: int, batch: int
    ) -> tuple[float, int]:
        """With `batch` questions, each times `samples`, in one call."""
        started, drawn, stop = time.perf_counter(), 0, self._tokenizer.eos_token_id
        chats = [
            [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": q}]
            for q, _ in _questions(count)
        ]
        for low in range(0, count, batch):
            inputs = self._tokenizer.apply_chat_template(
                chats[low : low + batch], add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
            new = self._model.generate(
                **inputs, **sampling, num_return_sequences=samples, max_new_tokens=tokens
            )
            new = new[:, inputs.input_ids.shape[1] :]
            self._tokenizer.batch_decode(new, skip_special_tokens=True)
            drawn += sum(row.index(stop) + 1 if stop in row else len(row) for row in new.tolist())
        return time.perf_counter() - started, drawn


def measure(product: Product, _: Path, rounds: int | None, __: int, work: tuple[int, int] = _WHOLE) -> bool:
    torch.set_num_threads(product.model.threads)
    torch.manual_seed(0)
    name, (count, most), rounds = product.model.source.partition(":")[0], work, rounds or 1
    peers = {kind: _Transformers(name, kind) for kind in (torch.float32, torch.bfloat16)}
    trials = itertools.product(peers, (count // 2, count))
    kind, batch = min(trials, key=lambda trial: peers[trial[0]].answer(count, 4, 0.7, 1, trial[1])[0])
    print(
        f"{rounds} rounds of {count} questions at {len(_SETTINGS)} settings, up to {most} tokens an answer\n"
    )
    pairs = []
    list(
        product.follow(job(product, 1, ["--max-tokens=1"], 0))
    )  # the sandbox is ready before the clock starts
    for seed, setting in itertools.product(range(rounds), _SETTINGS):
        time.sleep(SETTLE_SECONDS)
        ours = _ours(product, *work, *setting, seed)
        time.sleep(SETTLE_SECONDS)
        pairs.append((ours, peers[kind].answer(*work, *setting, batch)))
    print("| Side | Precision | Seconds a sweep | Tokens a sweep |\n|---|---|---|---|")
    sides = [
        ("Pie Workbench", f"{product.model.description}, f16 pool"),
        ("transformers", f"{kind}, {batch} questions a call"),
    ]
    for (side, precision), results in zip(sides, zip(*pairs, strict=True), strict=True):
        seconds, tokens = (sum(each) / rounds for each in zip(*results, strict=True))
        print(f"| {side} | {precision} | {seconds:.1f} | {tokens:,.0f} |")
    ratios = [ours[0] / theirs[0] for ours, theirs in pairs]
    share = sum(ours[0] for ours, _ in pairs) / sum(theirs[0] for _, theirs in pairs)
    verdict = f"target {_SHARE}{', MISSED' * (share > _SHARE)}"
    print(f"\nTime, as a share: {share:.2f} (by setting {min(ratios):.2f} to {max(ratios):.2f}); {verdict}")
    return share <= _SHARE


measure_cut_off = partial(measure, work=_CUT_OFF)


def measure_memory(product: Product, *_: object) -> bool:
    samples: list[tuple[int, int]] = []  # at each row
    pages = 0
    for event in product.follow(job(product, _ROWS, ["--samples=2", "--max-tokens=4"], 0)):
        if isinstance(event, events.PagesChanged):
            pages = event.used
        elif isinstance(event, events.Logged):
            samples.append((product.resident_bytes, pages))
    print(
        f"{_ROWS:,} questions, with 2 samples of 4 tokens\n\n| Rows | Engine's memory | Most pages in use |\n|---|---|---|"
    )
    stretches = []
    for low in (_ROWS // 10, _ROWS // 2, _ROWS * 9 // 10):
        memory, used = zip(*samples[low : low + _ROWS // 10], strict=True)
        stretches.append((median(memory), max(used)))
        print(f"| {low} to {low + _ROWS // 10} | {median(memory) / 1e6:.0f} MB | {max(used)} |")
    print(f"\nPages in use at the end: {pages}")
    return (
        not pages
        and stretches[-1][0] <= _GROWTH * stretches[0][0]
        and stretches[-1][1] <= 1.5 * stretches[0][1]
    )
