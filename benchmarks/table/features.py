"""What a feature costs or gains, against our own decoding without it."""

import json
from collections.abc import Iterator
from functools import partial

from benchmarks.racing import Lap, Rival, Standing, Target
from benchmarks.table.field import DRAW, Field, draws, per_token
from engine.protocol import events
from engine.protocol.commands import Launch, Stop
from engine.protocol.values import Program
from workbench.client.programs import examples

_EDIT = """Add type hints to this function:

```python
def weighted_average(values, weights):
    if len(values) != len(weights):
        raise ValueError("there must be a weight for each value")
    total = 0
    for value, weight in zip(values, weights):
        total += value * weight
    return total / sum(weights)
```"""
_SPECULATING = b"""

async def main(prompt: str, guess: bool):
    ctx = inferlet.Context()
    ctx.user(prompt)
    ctx.assistant("```python\\n", open=True)
    await ctx.generate(128, temperature=0, stop="```", drafter=look_up if guess else None)
"""
_TEXT = {"type": "string", "maxLength": 40}
_PERSON = {
    "name": _TEXT,
    "age": {"type": "integer"},
    "city": _TEXT,
    "pet": {"enum": ["cat", "dog", "parrot"]},
}
_SCHEMA = {
    "type": "array",
    "minItems": 4,
    "items": {"type": "object", "properties": _PERSON, "required": [*_PERSON], "additionalProperties": False},
}
_RECORDS = (
    DRAW
    + b"""
async def main(schema: str = ""):
    ctx = inferlet.Context()
    ctx.user("Invent four people. Give the name, age, city and pet of each as JSON.")
    await (ctx.generate(48, 0.8, top_p=0.95, json_schema=schema) if schema else draw(ctx, 48))
"""
)
_SEEDS = (
    DRAW
    + b"""
async def main(prompt: list[int], adapted: bool):
    adapter, root = inferlet.Adapter(population=32), inferlet.Context()
    root.extend(prompt)
    forks = [root.fork() for _ in range(32)]
    for seed, ctx in enumerate(forks, 1):
        ctx.use_adapter(adapter if adapted else None, seed * adapted)
    await asyncio.gather(*(draw(ctx, 9) for ctx in forks))
"""
)
_URGENT = (
    DRAW
    + b"""
async def main(prompt: list[int]):
    ctx = inferlet.Context()
    ctx.priority = "high"
    ctx.extend(prompt)
    await draw(ctx, 97)
"""
)
_FLOOD = b"""
import asyncio
import inferlet

async def main():
    async def prefills():
        while True:
            with inferlet.Context() as ctx:
                ctx.priority = "low"
                ctx.extend(range(1000, 2024))
                await ctx.distribution()

    await asyncio.gather(*(prefills() for _ in range(8)))
"""


def speculation(field: Field) -> Iterator[Standing]:
    """With the gallery's drafter. The work is the text."""
    source = examples()["ngram_speculation"].read_bytes().partition(b"async def main")[0] + _SPECULATING

    def lap(guess: bool, _: int) -> Lap:
        seen = field.product.run(source, [f"--prompt={_EDIT}", f"--guess={guess}"])
        chosen = draws(seen)
        text = "".join(each.text for each in chosen).partition("```")[0]
        later = [each for each in chosen if each.pass_id != chosen[0].pass_id]
        return Lap((later[-1].time - chosen[0].time) / len(later), text)

    plain = Rival("our plain decoding", {"": partial(lap, False)}, Target(None, True))
    yield from field.race("n-gram speculation, editing code", partial(lap, True), [plain], 9)


def schema(field: Field) -> Iterator[Standing]:
    def lap(text: str, number: int) -> Lap:
        chosen = draws(field.product.run(_RECORDS, [f"--schema={text}"], number))
        return Lap(per_token(chosen), len(chosen))

    free = Rival("our free decoding", {"": partial(lap, "")}, Target(1.10))
    yield from field.race("JSON by schema", partial(lap, json.dumps(_SCHEMA)), [free], 20)


def adapters(field: Field) -> Iterator[Standing]:
    """The first batch, which also perturbs the adapter 32 times, is not timed."""

    def lap(adapted: bool, number: int) -> Lap:
        chosen = draws(field.run(_SEEDS, number, field.prompt(32, number), f"--adapted={adapted}"))
        return Lap((chosen[-1].time - chosen[31].time) / 8, len(chosen))

    plain = Rival("no adapter", {"": partial(lap, False)}, Target(1.20))
    yield from field.race("32 adapter seeds, a batch", partial(lap, True), [plain], 9)


def priority(field: Field) -> Iterator[Standing]:
    """Eight low-priority prompts of 1,024 tokens wait at all times."""
    product, gains = field.product, list[float]()

    def alone(number: int) -> Lap:
        return timed_stream(field.run(_URGENT, number, field.prompt(8, number)))

    def timed_stream(seen: list[events.Event]) -> Lap:
        return Lap(per_token(chosen := draws(seen)), len(chosen))

    def flooded(number: int) -> Lap:
        flood = product.ask(Launch(Program("flood.py", _FLOOD)))
        product.until(events.PassSubmitted, [flood])
        seen = field.run(_URGENT, number, field.prompt(8, number))
        product.ask(Stop(flood))
        chosen = draws(own := [event for event in seen if event.run != flood])
        ours = {event.pass_id for event in own if isinstance(event, events.PassSubmitted)}
        during = [
            e for e in seen if isinstance(e, events.BatchRan) and chosen[0].time < e.time < chosen[-1].time
        ]
        gains.append(
            sum(size for batch in during for id, size in batch.passes if id not in ours) / len(chosen)
        )
        return timed_stream(own)

    (standing,) = field.race("", flooded, [Rival("that stream alone", {"": alone}, Target(3))], 7)
    if not min(gains):
        raise RuntimeError("the flood stood still")
    yield standing._replace(
        work=f"High priority beside a flood, which gains {sum(gains) / len(gains):.1f} tokens a step"
    )
