"""`inferlet:core/tokenize`."""

import asyncio
from typing import Any

from engine.backend.text.tokenizer import MID_TEXT
from engine.protocol.values import check_text
from engine.runtime.contexts.paged_tokens import MAX_TOKENS
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay, Trait

_SHORT_TEXT = 256  # quicker to tokenize than to hand to a thread
# Under these names, Pie gives the vocabulary in GPT-2's printable alphabet, and guests undo that.
_SPELLED = ("qwen-3", "deepseek-r1-distill-qwen-2")
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_ALPHABET = {byte: 256 + index for index, byte in enumerate(_HIDDEN_BYTES)}

methods = Interface("what both worlds have of tokenizers, which are simply their models")


@methods.method("tokenizer.tokenize", Replay.REPEAT, Trait.HARMLESS)
def _tokenize(_: Run, model: ServedModel, text: str) -> Any:
    check_text(text)
    encode = model.tokenizer.encode
    return encode(text) if len(text) <= _SHORT_TEXT else asyncio.to_thread(encode, text)


@methods.method("tokenizer.detokenize", Replay.REPEAT, Trait.HARMLESS)
def _detokenize(_: Run, model: ServedModel, tokens: list[int]) -> str:
    if len(tokens) > MAX_TOKENS:
        raise ValueError(f"{len(tokens):,} tokens are more than the limit of {MAX_TOKENS:,}")
    model.backend.check_tokens(tokens)
    # Guests stream their text a token at a time, so a lone token keeps its space.
    return model.tokenizer.detokenize(tokens, MID_TEXT if len(tokens) == 1 else None)


@methods.method("tokenizer.get-vocabs", Replay.REPEAT)
def _vocabulary(_: Run, model: ServedModel) -> tuple[list[int], list[bytes]]:
    ids, pieces = model.tokenizer.vocabulary(special=False)
    if model.name.startswith(_SPELLED):
        pieces = [piece.decode("latin-1").translate(_ALPHABET).encode() for piece in pieces]
    return ids, pieces


interface = Interface("inferlet:core/tokenize", methods)
interface.getters(
    "tokenizer",
    Replay.REPEAT,
    get_split_regex=lambda model: model.backend.split_pattern,
    get_special_tokens=lambda model: model.tokenizer.vocabulary(special=True),
)
interface.add(Replay.REPEAT, get_tokenizer=lambda _, model: model)
