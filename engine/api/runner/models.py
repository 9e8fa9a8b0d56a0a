"""`workbench:runner/models`: looking up models, and their tokenizers."""

import asyncio
from typing import Any, get_args

from engine.api.runner.refusals import refusable
from engine.backend.text.tokenizer import MID_TEXT
from engine.protocol.features import Feature
from engine.protocol.values import check_text
from engine.runtime.arrays import held
from engine.runtime.contexts.selection import points_of
from engine.runtime.runs.run import Run
from engine.runtime.tokenizing import checked_tokens
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay, Trait
from engine.scheduler.work import PAGE_SIZE

interface = Interface("workbench:runner/models")


@interface.function(Replay.SKIP, Trait.HARMLESS)
def names(run: Run) -> list[str]:
    return list(run.engine.models)


@interface.function(Replay.REPEAT, Trait.HARMLESS)
@refusable
def find(run: Run, name: str | None) -> tuple[Any, ...]:
    model = run.resources.model(name)
    backend, tokenizer = model.backend, model.tokenizer
    by_layer = backend.points.get("z", {})
    shape = backend.layers, backend.heads, backend.hidden_size, by_layer[min(by_layer)][1] if by_layer else 0
    features = [(feature, feature not in backend.lacks) for feature in get_args(Feature)]
    vocabulary = len(tokenizer.pieces), tokenizer.stop_ids
    inside = shape, backend.attention_layers, points_of(model), features
    return model.name, PAGE_SIZE, *vocabulary, list(backend.loras), *inside


@interface.function(Replay.REPEAT, Trait.HARMLESS)
@refusable
async def tokenize(run: Run, model: str, text: str, continues: bool) -> list[int]:
    check_text(text)
    return await asyncio.to_thread(
        run.resources.model(model).tokenizer.encode, text, MID_TEXT if continues else None
    )


@interface.function(Replay.REPEAT, Trait.HARMLESS)
@refusable
def detokenize(run: Run, model: str, tokens: list[int], continues: bool) -> str:
    backend = run.resources.model(model).backend
    return backend.tokenizer.detokenize(checked_tokens(backend, tokens), MID_TEXT if continues else None)


@interface.function(Replay.REPEAT, Trait.HARMLESS)
@refusable
def pieces(run: Run, model: str, tokens: list[int]) -> list[str]:
    backend = run.resources.model(model).backend
    return [backend.tokenizer.pieces[token].decode("latin-1") for token in checked_tokens(backend, tokens)]


@interface.function(Replay.REPEAT)
@refusable
async def embeddings(run: Run, model: str, tokens: list[int] | None) -> held.Described:
    served = run.resources.model(model)
    served.require("embeddings")
    backend = served.backend
    backend.check_tokens(tokens or [])
    array = held.reserve(
        run, [len(backend.tokenizer.pieces if tokens is None else tokens), backend.hidden_size]
    )
    array.values = await served.call(lambda: backend.embeddings(tokens))
    return array.described
