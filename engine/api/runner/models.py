"""`workbench:runner/models`: looking up models, and their tokenizers."""

import asyncio
from typing import Any

from engine.api.runner.refusals import refusable
from engine.protocol.values import check_text
from engine.runtime.run import Run
from engine.runtime.sequence import MAX_TOKENS
from engine.sandbox.interface import Interface
from engine.scheduler.work import PAGE_SIZE

interface = Interface("workbench:runner/models")


@interface.function
def names(run: Run) -> list[str]:
    return list(run.commons.models)


@interface.function
@refusable
def find(run: Run, name: str | None) -> tuple[Any, ...]:
    model = run.model(name)
    backend, tokenizer = model.backend, model.tokenizer
    shape = backend.layers, backend.heads, backend.hidden_size
    return model.name, PAGE_SIZE, len(tokenizer.pieces), tokenizer.stop_ids, list(backend.loras), shape


@interface.function
@refusable
async def tokenize(run: Run, model: str, text: str) -> list[int]:
    check_text(text)
    return await asyncio.to_thread(run.model(model).tokenizer.encode, text)


@interface.function
@refusable
def detokenize(run: Run, model: str, tokens: list[int]) -> str:
    if len(tokens) > MAX_TOKENS:
        raise ValueError(f"{len(tokens):,} tokens are more than the limit of {MAX_TOKENS:,}")
    served = run.model(model)
    served.backend.check_tokens(tokens)
    return served.tokenizer.decode(tokens)
