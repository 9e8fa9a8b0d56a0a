"""Our time per token on today's vocabularies, against llama.cpp with its own sampler.

The models have one narrow layer and random weights, so that a decode is about as short as on a GPU.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from benchmarks.peers.bare import BareLoop, Sampling
from benchmarks.product import Product
from benchmarks.racing import HEADER, Lap, Standing, Target
from benchmarks.table.field import Field
from engine.protocol.home import cache_dir

_SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95)
_WIDTH, _PROMPT = 64, [300 + 7 * index for index in range(16)]
_SPREAD = 3.0  # The logits have this standard deviation, which is like that of a trained model.
_SIZES = {"GPT-2": 50_257, "Qwen 3.5": 248_320, "Gemma 4": 262_144}
_TARGETS = {("Qwen 3.5", 1): 1.15, ("Qwen 3.5", 32): 1.0}
_STEPS = {1: 128, 32: 12}
_PROGRAM = f"""
import inferlet

async def main():
    ctx = inferlet.Context()
    ctx.extend({_PROMPT})
    while True:
        end = len(ctx.tokens) + int(await inferlet.receive())
        while left := end - len(ctx.tokens):
            if (await ctx.generate(left, **{_SAMPLING._asdict()})).finish_reason == "stop":
                ctx.append(ctx.model.stop_ids[0])
        ctx.rewind(end - {len(_PROMPT)} - 1)
""".encode()


def model_of(size: int) -> Path:
    """Returns a Q8_0 model with so many tokens."""
    path = cache_dir() / "benchmark-vocabularies" / f"one-layer-{size}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(draft := path.with_suffix(".part"), size)
        draft.replace(path)
    return path


def _write(path: Path, size: int) -> None:
    writer, random, kinds = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), gguf.TokenType
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(4096)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"▁w{number}": kinds.NORMAL for number in range(size - len(tokens))}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    matrices = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    shapes = {"token_embd": (size, 1.0), "output": (size, _SPREAD)}
    for name, (rows, spread) in (shapes | {f"blk.0.{each}": (_WIDTH, 1.0) for each in matrices}).items():
        values = random.standard_normal((rows, _WIDTH), np.float32) * np.float32(spread / _WIDTH**0.5)
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _race(field: Field, name: str, streams: int) -> Iterator[Standing]:
    steps, product = _STEPS[streams], field.product
    runs = product.start_waiting(_PROGRAM, streams)

    def ours(_: int) -> Lap:
        seconds, drawn = product.advance(runs, steps)
        return Lap(seconds / streams, drawn)

    def theirs(sampling: Sampling | None, bare: BareLoop, _: int) -> Lap:
        bare.start(_PROMPT)
        seconds = bare.generate(steps, sampling) if sampling else bare.step(_PROMPT[:1] * steps)
        return Lap(seconds / streams, streams * steps)

    with_sampler = field.bare(partial(theirs, _SAMPLING), Target(_TARGETS.get((name, streams))), 256, streams)
    rivals = [
        with_sampler._replace(name="with its sampler"),
        field.bare(partial(theirs, None), Target(None), 256, streams),
    ]
    work = f"{_SIZES[name]:,} tokens, as {name}; {streams} {'stream' if streams == 1 else 'streams'}"
    yield from field.race(work, ours, rivals, 9)
    product.stop(runs)


def measure(usual: Product, _: Path, rounds: int | None, __: int) -> bool:
    print(f"the time per token on one-layer models\n\n{HEADER}")
    met = True
    for name, size in _SIZES.items():
        path = model_of(size)
        with closing(Product(str(path), usual.model.threads)) as product:
            for streams in _STEPS:
                with Field(product, path, rounds) as field:
                    for standing in _race(field, name, streams):
                        print(standing, flush=True)
                        met &= standing.met
    return met
