"""What a hybrid model pays for its recurrent state: at a rewind, and in a conversation that is sent whole."""

import json
import shutil
from pathlib import Path
from statistics import median

from benchmarks.product import Product
from engine.models.fetch_and_convert import prepare
from engine.protocol import events
from engine.protocol.home import cache_dir

_VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHAPE = {  # These are Qwen3.5-0.8B's layers.
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_SHORT_PREFILL, _TURNS, _TURN_RATIO = 64, 10, 1.25
_REWINDS = f"""
import random, time
import inferlet

async def main():
    async def timed(ctx, back, count):
        started = time.perf_counter()
        ctx.rewind(back)
        ctx.extend(random.choices(range(300, 9000), k=count))
        await ctx.distribution()
        return time.perf_counter() - started

    ctx = inferlet.Context()
    await timed(ctx, 0, random.randint(500, 600))
    after_prompt = await timed(ctx, 4, 1)
    await ctx.generate(random.randint(40, 72), allowed=range(300, 9000))
    return after_prompt, await timed(ctx, 4, 1), await timed(ctx, 0, {_SHORT_PREFILL})
""".encode()
_TURN = b"""
import inferlet

async def main(messages: list[str]):
    ctx = inferlet.Context()
    for index, text in enumerate(messages):
        (ctx.assistant if index % 2 else ctx.user)(text)
    words = ctx.model.tokenize(" one two three four five six seven")
    return await ctx.generate(60, allowed=words)
"""


def random_model() -> Path:
    """Returns a Q8_0 file of a realistic hybrid, with random weights and SmolLM2's vocabulary."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    folder = cache_dir() / "benchmark-hybrid"
    if not (path := folder.with_suffix(".gguf")).exists():
        tokenizer = AutoTokenizer.from_pretrained(_VOCABULARY)
        config = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **_SHAPE)
        model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")  # type: ignore[no-untyped-call]
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        shutil.move(prepare(str(folder), lambda *_, **__: None), path)
        shutil.rmtree(folder)
    return path


def _value(seen: list[events.Event]) -> str:
    return next(each.value or "" for each in seen if isinstance(each, events.RunEnded))


def measure_rewind(product: Product, _: Path, rounds: int | None, __: int) -> bool:
    """Each round takes back 4 tokens and predicts after a new one, and then times a short prefill."""
    laps = [json.loads(_value(product.run(_REWINDS, [], seed))) for seed in range(rounds or 6)]
    print(f"a rewind of 4 tokens, against a prefill of {_SHORT_PREFILL}\n")
    print("| After | Rewind | Prefill | Ratio | Highest | Target |\n|---|---|---|---|---|---|")
    medians: list[float] = []
    for index, name in enumerate(("A prompt of 500 to 600 tokens", "A generation")):
        ratios = [lap[index] / lap[2] for lap in laps]
        rewind, prefill = (median(lap[column] for lap in laps) * 1000 for column in (index, 2))
        medians.append(median(ratios))
        print(f"| {name} | {rewind:.0f} ms | {prefill:.0f} ms | {medians[-1]:.2f} | {max(ratios):.2f} | 1 |")
    return max(medians) <= 1


def measure_turns(product: Product, _: Path, __: int | None, ___: int) -> bool:
    """Each turn is a new run that gets all the messages as text."""
    messages: list[str] = []
    lengths: list[int] = []
    computed = 0
    for turn in range(_TURNS):
        messages.append(f"Question {turn}: " + "what would you count next, and why that? " * 8)
        seen = product.run(_TURN, ["--messages", *messages], turn)
        first = next(each for each in seen if isinstance(each, events.TokenChosen))
        before = [each for each in seen if each.seq < first.seq]
        lengths.append(sum(len(each.tokens) for each in before if isinstance(each, events.PassSubmitted)))
        batches = [each for each in before if isinstance(each, events.BatchRan)]
        computed = sum(each.replayed + sum(size for _, size in each.passes) for each in batches)
        messages.append(_value(seen))
    new = lengths[-1] - lengths[-2]
    print(f"the prompt of turn {_TURNS}\n")
    print(
        "| Its tokens | Its last two messages | Computed, with replays | Ratio | Target |\n|---|---|---|---|---|"
    )
    print(f"| {lengths[-1]:,} | {new} | {computed} | {computed / new:.2f} | {_TURN_RATIO} |")
    return computed <= _TURN_RATIO * new
