"""What a turn costs the engine late in a long chat, against what it costs early.

The model has one small layer and random weights, and the chat template of the benchmark's model. Its one head
is narrow, so that attention over a long chat does not drive the engine's data out of the processor's cache.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from tokenizers import AddedToken

from benchmarks.product import Product
from benchmarks.racing import Lap, Rival, Standing, Target
from benchmarks.table.field import Field, draws
from engine.backend.text.tokenizer import Tokenizer
from engine.protocol import events
from engine.protocol.commands import Launch
from engine.protocol.values import Program

_EARLY, _LATE, _TIMED, _ANSWER = 20, 600, 10, 8
_ROOM = 1 << 16
_CHAT = b"""
import inferlet

async def main(turns: int, answer: int):
    async def talk(ctx, turns):
        for turn in range(turns):
            ctx.user(f"And the other fox, number {turn % 10}?")
            left = answer
            while left:  # A stop token counts as a draw, and the answer goes on.
                made = await ctx.generate(left, 0.8, top_p=0.95)
                left -= len(made.ids) + (made.finish_reason == "stop")

    ctx = inferlet.Context()
    await talk(ctx, turns)
    while more := int(await inferlet.receive()):
        with ctx.fork() as twin:
            await talk(twin, more)
"""


def late_turn(field: Field) -> Iterator[Standing]:
    yield from race_turns(field, field.weights.chat_template or "")


def race_turns(field: Field, template: str) -> Iterator[Standing]:
    """Each lap goes on from a fork, so that all laps time the same turns."""
    from tests import tiny_models

    theirs, vocabulary = Tokenizer(field.weights), tiny_models.byte_level()
    spellings = (theirs.decode([token]) for token in sorted(theirs.special))
    vocabulary.add_special_tokens(
        [AddedToken(text, normalized=False) for text in spellings if text in template]
    )
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    shape |= {"vocab_size": vocabulary.get_vocab_size(), "max_position_embeddings": _ROOM}
    with tempfile.TemporaryDirectory() as folder:
        saved = tiny_models.save(Path(folder), vocabulary, **shape)
        saved.chat_template = template
        saved.save_pretrained(folder)
        with closing(Product(folder, 1, _ROOM)) as product:
            early, late = (partial(_lap, product, _chat_before(product, turn)) for turn in (_EARLY, _LATE))
            rival = Rival(f"turn {_EARLY}", {"": early}, Target(1.2))
            yield from field.race(f"Turn {_LATE} of a chat, without its batches", late, [rival], 31)


def _chat_before(product: Product, turn: int) -> int:
    """Returns a run whose next timed turns lie round `turn`."""
    arguments = [f"--turns={turn - _TIMED // 2 - 1}", f"--answer={_ANSWER}"]
    run = product.ask(Launch(Program("benchmark.py", _CHAT), arguments, turn))
    product.until(events.RunWaiting, [run])
    return run


def _lap(product: Product, run: int, _: int) -> Lap:
    """The first turn is not timed, since it copies the pages that the fork shares."""
    seen = product.take_turn([run], _TIMED + 1)
    timed = (chosen := draws(seen))[_ANSWER:]
    start, end = chosen[_ANSWER - 1].time, timed[-1].time
    batches = sum(
        each.seconds for each in seen if isinstance(each, events.BatchRan) and start < each.time <= end
    )
    return Lap((end - start - batches) / _TIMED, len(timed))
