"""Work that a peer's user has to build from completions. Each is a whole job, timed by its client."""

import heapq
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from llama_cpp import Llama
from transformers import AutoModelForCausalLM

from benchmarks.peers.bare import BareLoop
from benchmarks.peers.server import Server
from benchmarks.racing import Lap, Rival, Standing, Target
from benchmarks.table.field import DRAW, SERVER_TOP_P, TOP_P, Field, draws, timed
from benchmarks.table.plain import GENERATE
from engine.protocol import events

_TOP, _TOKENS = 10, 32
_BEST_OF, _LONG = 8, 512
_WIDTH, _PROBLEM = 4, 128
_BRANCHES, _THOUGHT = 3, 16
_STEPS = ("\nA plan:", "\nIts first step:", "\nA check of that:")

_FORKS = (
    DRAW
    + b"""
async def main(prompt: list[int], n: int, count: int):
    ctx = inferlet.Context()
    ctx.extend(prompt)
    await asyncio.gather(*(draw(ctx.fork(), count) for _ in range(n)))
"""
)
_BEAMS = b"""
import asyncio, math
import inferlet

async def main(prompt: list[int], width: int, count: int):
    root = inferlet.Context()
    root.extend(prompt)
    beams = [(0.0, root)]
    for _ in range(count):
        tops = await asyncio.gather(*(ctx.distribution(width) for _, ctx in beams))
        options = [
            (score + math.log(p), token, ctx)
            for (score, ctx), top in zip(beams, tops)
            for token, p in zip(top.ids, top.probs)
        ]
        beams = []
        for score, token, parent in sorted(options, key=lambda option: -option[0])[:width]:
            beams.append((score, child := parent.fork()))
            child.append(token)
    return " ".join(str(len(ctx.tokens) - len(prompt)) for _, ctx in beams)
"""
_TREE = (
    DRAW
    + b"""
async def main(prompt: list[int], steps: list[str], branches: int, count: int):
    async def think(ctx, steps):
        await draw(ctx, count)
        await expand(ctx, steps)

    async def expand(ctx, steps):
        if steps:
            ctx.fill(steps[0])
            await asyncio.gather(*(think(ctx.fork(), steps[1:]) for _ in range(branches)))

    root = inferlet.Context()
    root.extend(prompt)
    await expand(root, steps)
"""
)


def probabilities(field: Field) -> Iterator[Standing]:
    """Greedy. The work is the number of probabilities that reach the client."""
    stop_ids = list(filter(field.weights.ends_generation, range(field.weights.vocabulary_size)))

    def ours(number: int) -> Lap:
        run = partial(
            field.run, GENERATE, number, field.prompt(8, number), f"--count={_TOKENS}", "--temperature=0"
        )
        return timed(lambda: sum(len(each.choice.distribution.probs[:_TOP]) for each in draws(run())))

    def bindings(llama: Llama, number: int) -> Lap:
        def job() -> int:
            bias = dict.fromkeys(stop_ids, -np.inf)
            answer: Any = llama.create_completion(
                field.prompt(8, number), max_tokens=_TOKENS, temperature=0, logprobs=_TOP, logit_bias=bias
            )
            return _TOP * len(answer["choices"][0]["logprobs"]["top_logprobs"])

        return timed(job)

    def server(server: Server, number: int) -> Lap:
        options = {"samplers": ["top_k"], "top_k": 1, "n_probs": _TOP, "ignore_eos": True}
        ask = partial(server.complete, [field.prompt(8, number)], _TOKENS, **options)
        return timed(lambda: sum(len(each["top_logprobs"]) for each in ask()[0]["completion_probabilities"]))

    rivals = [
        field.bindings(bindings, Target(5, True), logits_all=True),
        field.server(server, Target(1, True), 1, 256),
    ]
    yield from field.race(f"{_TOKENS} tokens with top-{_TOP} probabilities", ours, rivals, 15)


def best_of(field: Field) -> Iterator[Standing]:
    """The gain over llama-cpp-python comes from batching alone, so the machine's kernels set it.

    It has no target for that reason. The bare loop runs the same batches and nothing else, and shows that limit.
    """

    def ours(number: int) -> Lap:
        run = partial(
            field.run, _FORKS, number, field.prompt(_LONG, number), f"--n={_BEST_OF}", f"--count={_TOKENS}"
        )
        return timed(lambda: len(draws(run())))

    def bindings(llama: Llama, number: int) -> Lap:
        def answer() -> int:  # it keeps the prompt's KV from one call to the next
            tokens = llama.generate(
                field.prompt(_LONG, number), 0, TOP_P["top_p"], 0, temp=TOP_P["temperature"]
            )
            return len(list(zip(range(_TOKENS), tokens, strict=False)))

        return timed(lambda: sum(answer() for _ in range(_BEST_OF)))

    def server(server: Server, number: int) -> Lap:
        ask = partial(
            server.complete, [field.prompt(_LONG, number)], _TOKENS, n_cmpl=_BEST_OF, **SERVER_TOP_P
        )
        return timed(lambda: sum(len(answer["tokens"]) for answer in ask()))

    def bare(loop: BareLoop, number: int) -> Lap:
        seconds = loop.start(prompt := field.prompt(_LONG, number))
        seconds += loop.step(prompt[1:_TOKENS]) * (_TOKENS - 1)  # the first token needs no step
        return Lap(seconds, _BEST_OF * (loop.length - _LONG + 1))

    rivals = [
        field.bare(bare, Target(None, True), 768, _BEST_OF),
        field.bindings(bindings, Target(None, True)),
        field.server(server, Target(1, True), _BEST_OF, 768),
    ]
    yield from field.race(f"Best of {_BEST_OF}, {_LONG} in and {_TOKENS} out", ours, rivals, 7)


def beam_search(field: Field) -> Iterator[Standing]:
    """No side treats a stop token as special. The work is the length of each beam."""

    def ours(number: int) -> Lap:
        def job() -> list[int]:
            seen = field.run(
                _BEAMS, number, field.prompt(_PROBLEM, number), f"--width={_WIDTH}", f"--count={_TOKENS}"
            )
            value = next(event.value for event in seen if isinstance(event, events.RunEnded))
            return list(map(int, (value or "").split()))

        return timed(job)

    def transformers(model: Any, number: int) -> Lap:
        prompt = torch.tensor([field.prompt(_PROBLEM, number)])
        options = {"num_beams": _WIDTH, "num_return_sequences": _WIDTH, "do_sample": False}
        lengths = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS}
        search = partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options, **lengths)
        return timed(lambda: [len(beam) - _PROBLEM for beam in search()])

    def server(copies: bool, server: Server, number: int) -> Lap:
        search = partial(_served_beams, server, field.prompt(_PROBLEM, number), copies)
        return timed(lambda: [len(beam) for beam in search()])

    torch.set_num_threads(field.threads)
    source = field.product.model.source.partition(":")[0]
    models = {
        kind: partial(transformers, AutoModelForCausalLM.from_pretrained(source, dtype=kind))
        for kind in ("float32", "bfloat16")
    }
    rivals = [
        Rival("transformers", models, Target(2, True)),
        field.forking_server(server, Target(1.5, True), _WIDTH, 256),
    ]
    yield from field.race(f"Beam search, width {_WIDTH}, {_PROBLEM} in and {_TOKENS} out", ours, rivals, 9)


def _served_beams(server: Server, prompt: list[int], copies: bool) -> list[list[int]]:
    """Each beam finds the slot that is most like it. Without `copies`, it computes again what that slot lacks."""
    beams: list[tuple[float, list[int], int]] = [(0.0, [], 0)]  # Each has its parent's slot.
    options: dict[str, Any] = {"samplers": ["top_k"], "top_k": 1, "n_probs": _WIDTH}
    options["response_fields"] = ["completion_probabilities", "id_slot"]
    for step in range(_TOKENS):
        if copies and step:
            server.fork([slot for _, _, slot in beams])
        prompts = [prompt + tokens for _, tokens, _ in beams]
        answers = server.complete(prompts, 1, n_cmpl=1 if step or copies else _WIDTH, **options)
        beams = heapq.nlargest(
            _WIDTH,
            (
                (score + each["logprob"], [*tokens, each["id"]], answer["id_slot"])
                for (score, tokens, _), answer in zip(beams, answers, strict=False)
                for each in answer["completion_probabilities"][0]["top_logprobs"]
            ),
        )
    return [tokens for _, tokens, _ in beams]


def tree_of_thought(field: Field) -> Iterator[Standing]:
    """Three thoughts follow each thought, three deep: 39 in all."""

    def ours(number: int) -> Lap:
        flags = ["--steps", *_STEPS, f"--branches={_BRANCHES}", f"--count={_THOUGHT}"]
        return timed(lambda: len(draws(field.run(_TREE, number, field.prompt(_PROBLEM, number), *flags))))

    def server(copies: bool, server: Server, number: int) -> Lap:
        def job() -> int:
            paths, drawn = [field.prompt(_PROBLEM, number)], 0
            for step in steps:
                parents = [path + step for path in paths]
                prompts = [parent for parent in parents for _ in range(_BRANCHES)]
                if copies:
                    read = server.complete(parents, 0, response_fields=["id_slot"])
                    server.fork([each["id_slot"] for each in read] * _BRANCHES)
                    answers = server.complete(prompts, _THOUGHT, **SERVER_TOP_P)
                else:
                    answers = server.complete(parents, _THOUGHT, n_cmpl=_BRANCHES, **SERVER_TOP_P)
                paths = [prompt + each["tokens"] for prompt, each in zip(prompts, answers, strict=True)]
                drawn += sum(len(each["tokens"]) for each in answers)
            return drawn

        return timed(job)

    steps = [field.weights.tokenize(step) for step in _STEPS]
    rival = field.forking_server(server, Target(1.3, True), _BRANCHES ** len(_STEPS), 256)
    yield from field.race(f"Tree of thought, {_BRANCHES} by {len(_STEPS)}", ours, [rival], 7)
