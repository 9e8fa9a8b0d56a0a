"""Runs one loaded model. Create it and run its batches on one thread. Its tokenizer and chat work on any."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from engine.backend import activations
from engine.backend.adapters.adapter import Adapter, FileAdapter
from engine.backend.adapters.lora import read_lora
from engine.backend.adapters.peft_layout import Base
from engine.backend.digest import sampled_digest
from engine.backend.native import devices
from engine.backend.native.decoder import Decoder
from engine.backend.native.weights import OutOfMemory, Weights
from engine.backend.options import pool_tokens, thread_count, usable_cores
from engine.backend.recompute import Bench
from engine.backend.sampling import arithmetic, sampler
from engine.backend.sampling.softmax import Softmax, of_summaries, survey
from engine.backend.text.chat import Chat, Conversation
from engine.backend.text.dialect import Message, Role
from engine.backend.text.edits import ChatTokens
from engine.backend.text.grammar import Grammars
from engine.backend.text.healing import Healer
from engine.backend.text.splitting import split_pattern
from engine.backend.text.template import ChatError, ChatTemplate
from engine.backend.text.tokenizer import Tokenizer
from engine.backend.text.turns import format_of
from engine.backend.workspace import Workspace
from engine.protocol.errors import EngineError
from engine.protocol.features import HYBRID_LACKS, Feature
from engine.protocol.points import Edits
from engine.protocol.values import LoraFile, Mends, ModelOptions, Prompt
from engine.scheduler.work import (
    EMBEDDED,
    PAGE_SIZE,
    Batch,
    Chunk,
    Floats,
    LogitRow,
    Readout,
    pages_for,
)

gc.freeze()  # Otherwise every full collection would walk torch's objects, for a tenth of a second.

_EXACT_TYPES = "Q8_0", "Q4_0"
_NO_GPU = (
    "GPU layers were asked for, but llama.cpp finds no GPU, so the model runs on the CPU. "
    "`pie-workbench doctor` checks the build and the devices."
)
_LOST = "an earlier command, whose result this one needs, has failed"
_Results = dict[Readout, Any]


class Outcome(NamedTuple):
    results: list[Any]  # Each task and then each readout has its result here, or its exception.
    errors: dict[int, Exception]  # The key is the index of a chunk that failed.
    seconds: float
    replayed: int = 0  # So many tokens ran again, to rebuild recurrent states.
    state_pages: list[int] | None = None  # A hybrid model lists the page of each of its states here.


class Backend:
    describe = staticmethod(sampler.describe)
    sample = staticmethod(sampler.sample)
    score = staticmethod(sampler.score)
    answer = staticmethod(sampler.answer)
    combine = staticmethod(arithmetic.answer)

    def __init__(
        self,
        path: Path,
        options: ModelOptions,
        on_progress: Callable[[float], bool] = lambda _: True,
        extra_buffers: bool = True,
        state_bytes: int = 0,
        mends: Mends | None = None,
    ) -> None:
        self._state_bytes = state_bytes
        torch.set_num_threads(1)  # One row is too small to split among threads, and ggml needs the cores.
        weights = Weights(
            path, options.gpu_layers, on_progress, devices.find_for(options), extra_buffers, mends
        )
        self.threads = thread_count(options)
        self.pages = pages_for(pool_tokens(options))
        self.description = weights.description
        self.device = weights.device
        self.trained_context = weights.trained_context
        self.takes_all_cores = self.device == "CPU" and self.threads >= usable_cores()
        self.max_position = 2**31 - 1 if weights.has_rope else weights.trained_context - 1
        self.options = options
        self.digest = sampled_digest(path)
        self._weights = weights
        self.tokenizer = tokenizer = Tokenizer(weights)
        self.loras: dict[str, FileAdapter] = {}
        self._space = self._workspace(self.pages, options.loras)
        self._decoder = self._space.decoder
        self.bench = Bench(self._workspace)
        self._own_templates = weights.chat_template, weights.tool_use_template
        self.named_tokens = weights.named_tokens
        self.template = self._template(options.chat_template)
        self.turns = format_of(self.template.source, tokenizer)
        self.chat = Chat(tokenizer, self.template, self.turns)
        self.grammars = Grammars(tokenizer)
        self.healer = Healer(tokenizer)
        self.split_pattern = split_pattern(weights.pre_tokenizer)
        self.license, self.version = weights.license, weights.version
        self.recommended = weights.recommended
        decoder = self._decoder
        self.copy, self.move, self.head = decoder.copy, decoder.move, decoder.head
        self.layers, self.heads, self.hidden_size = decoder.layers, decoder.heads, decoder.hidden_size
        self.points, self.batch_sizes = decoder.points, decoder.batch_sizes
        self.warning = _NO_GPU if options.gpu_layers and self.device == "CPU" else decoder.warning
        self.attention_layers, self.picks_kernel = decoder.attention_layers, decoder.picks_kernel
        self.states, self.state_bytes = decoder.states.slots if decoder.states else 0, decoder.state_bytes
        # With other weights, ggml's matrix products round differently for one column and for several.
        self.exact = self.picks_kernel and self.description.endswith(_EXACT_TYPES) and decoder.rounds_alike()
        self.geometry = decoder.geometry
        self.original_length = decoder.long_rope.original if decoder.long_rope else 0
        has: dict[Feature, object] = dict.fromkeys(HYBRID_LACKS, not self.states)
        has |= {"layers": self.layers, "attention": decoder.has_attention}
        has |= {"embeddings": decoder.has_embeddings, "adapters": self.geometry}
        self.lacks = tuple(feature for feature, present in has.items() if not present)

    @cached_property
    def vocabulary_digest(self) -> int:
        return hash(tuple(self.tokenizer.pieces))

    def close(self) -> None:
        self.bench.close()
        self._decoder.close()
        del self.bench, self._weights  # The bench refers back to this object, which makes a cycle.

    @property
    def state_pages(self) -> list[int] | None:
        return self._decoder.states.pages if self._decoder.states else None

    def release_memory(self, pages: Sequence[int]) -> None:
        """Gives the system the working memory, and the memory of `pages`, whose contents are lost."""
        self._decoder.release_memory(pages)

    def touch_devices(self) -> None:
        for device in self._weights.places:
            device.free_bytes()

    def _workspace(self, pages: int, files: Sequence[LoraFile] = ()) -> Workspace:
        """Opens a decoder with a pool of `pages`. It holds the LoRAs that were read before, and `files`."""
        decoder = Decoder(self._weights, pages, self.options.kv_type, self.threads, self._state_bytes)
        widths = decoder.geometry.widths if decoder.geometry else ()
        weights, space = self._weights, Workspace(decoder)
        facts = (
            decoder.shapes,
            widths,
            decoder.heads,
            decoder.paired_head,
            weights.query_factor,
            weights.is_rescaled,
        )
        base = Base(weights.architecture, *facts)
        try:
            for file in files:
                if file.name in self.loras:
                    raise EngineError(f"Two LoRAs are called {file.name}. Name one: --lora NAME={file.path}")
                self.loras[file.name] = FileAdapter(read_lora(file, base))
            space.adapters.hold([each.weights for each in self.loras.values()])
        except (EngineError, MemoryError) as error:
            decoder.close()
            raise (
                error if isinstance(error, EngineError) else OutOfMemory(f"Cannot hold the LoRAs: {error}")
            ) from None
        return space

    def _template(self, override: str | None) -> ChatTemplate:
        source, tool_use = (override, None) if override else self._own_templates
        return ChatTemplate(source, tool_use=tool_use, **self.named_tokens)

    def render_chat(self, turns: list[tuple[str, str]], template: str | None) -> Prompt:
        """Renders a chat by the same steps that a context takes. It is safe to call on any thread."""
        chat = Chat(self.tokenizer, self._template(template))
        messages = [Message(cast("Role", role), text) for role, text in turns]
        try:
            conversation, edit = chat.add_messages(Conversation(), ChatTokens([], b""), *messages)
            tokens = edit.added
            _, edit = chat.open_answer(conversation, ChatTokens(tokens, bytes(len(tokens))))
        except ChatError as error:
            reason = str(error).removesuffix("; use fill() for raw text")
            raise EngineError(f"The chat cannot be rendered: {reason}") from None
        tokens[edit.keep :] = edit.added
        return Prompt(self.tokenizer.decode(tokens), len(tokens))

    def check_tokens(self, tokens: list[int]) -> None:
        size = len(self.tokenizer.pieces)
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = next(token for token in tokens if not 0 <= token < size)
            raise ValueError(f"token id {wrong} is not in the vocabulary, whose ids run from 0 to {size - 1}")

    def check_position(self, position: int) -> None:
        if not 0 <= position <= self.max_position:
            raise ValueError(f"position {position} is outside this model's range, 0 to {self.max_position}")

    def check_edits(self, edits: Edits) -> None:
        """Raises ValueError for an edit that does not fit this model. It is safe to call on any thread."""
        activations.check_edits(edits, self.points)

    def embeddings(self, ids: Sequence[int] | None) -> Floats:
        """Returns the vectors that stand for these tokens as inputs, or for all tokens."""
        self.check_tokens(list(ids or ()))
        return self._decoder.embeddings(ids)

    def check(self, chunk: Chunk) -> None:
        """Raises ValueError for a pass that would make ggml abort. It is safe to call on any thread."""
        count, slots = len(chunk.tokens), chunk.start + len(chunk.tokens)
        if (given := len(chunk.positions)) != count or not count:
            raise ValueError(f"a pass needs a position for each token, not {given} for {count}")
        tokens = chunk.tokens.tolist()
        if chunk.vectors:
            pairs = zip(tokens, chunk.vectors, strict=True)
            tokens = [token for token, vector in pairs if not (vector and token == EMBEDDED)]
        self.check_tokens(tokens)
        positions = chunk.positions.tolist()
        self.check_position(min(positions))
        self.check_position(max(positions))
        if chunk.start < 0 or len(chunk.pages) != pages_for(slots):
            raise ValueError(f"{slots} slots do not fill {len(chunk.pages)} pages of {PAGE_SIZE}")
        pages = chunk.pages.tolist()
        if not 1 <= min(pages) <= max(pages) <= self.pages:
            raise ValueError(f"pages are numbered from 1 to {self.pages}")
        if list(chunk.outputs) != sorted({index for index in chunk.outputs if 0 <= index < count}):
            raise ValueError(f"outputs must rise and lie below {count}")

    def run(self, batch: Batch) -> Outcome:
        started = time.perf_counter()
        results = [_attempt(task.compute) for task in batch.tasks]
        errors: dict[int, Exception] = {}
        done: _Results = {}
        states = self._decoder.states
        replayed = states.replayed if states else 0
        replays = bool(states or self.original_length)
        kinds = len(set(map(self._kind, batch.chunks))) if replays else 1
        if kinds > 1 or any(
            chunk.adapter or chunk.vectors or self._runs_alone(chunk) for chunk in batch.chunks
        ):
            for group in self._groups(batch.chunks, errors):
                self._run_group(batch, group, errors)
        elif self._summarizes(batch):
            done = self._run_summarized(batch, errors)
        elif batch.chunks:
            rows, logits = self._run_group(batch, range(len(batch.chunks)), errors, borrow=True)
            done = self._read_together(batch.readouts, rows, logits)
        results += [done[each] if each in done else _attempt(_read, each) for each in batch.readouts]
        replayed = states.replayed - replayed if states else 0
        return Outcome(results, errors, time.perf_counter() - started, replayed, self.state_pages)

    def _kind(self, chunk: Chunk) -> object:
        """Only chunks of one kind can share a decode. Recurrent layers take chunks of one length."""
        long = (rope := self._decoder.long_rope) and rope.is_long(chunk)
        return chunk.tokens[0] == EMBEDDED, long, self.states and (len(chunk.tokens), bool(chunk.outputs))

    def _runs_alone(self, chunk: Chunk) -> bool:
        return self.picks_kernel and chunk.is_tiled

    def _summarizes(self, batch: Batch) -> bool:
        """Returns whether the batch's logits can stay on the device."""
        if not (self._decoder.can_summarize and batch.only_draws()):
            return False
        return not any(readout.row.lasting for readout in batch.readouts)

    def _groups(self, chunks: list[Chunk], errors: dict[int, Exception]) -> Iterator[list[int]]:
        """Yields the indices of chunks that can share one decode.

        A group has chunks of one kind, and its adapters fit into the bank together.
        """
        kinds: dict[object, list[int]] = {}
        for index, chunk in enumerate(chunks):
            lost = any(vector and vector.values is None for vector in chunk.vectors or ())
            if lost or (chunk.adapter and not chunk.adapter[0].weights):
                errors[index] = RuntimeError(_LOST)
            elif self._runs_alone(chunk):
                yield [index]
            else:
                kinds.setdefault(self._kind(chunk), []).append(index)
        for indices in kinds.values():
            adapters = [chunks[index].adapter for index in indices]
            trained = list(dict.fromkeys(each for each in adapters if each and isinstance(each[0], Adapter)))
            ranks = [adapter.weights.settings.rank for adapter, _ in trained]
            size = self._space.adapters.capacity(max(ranks)) if ranks else 1
            groups: dict[object, int] = {variant: place // size for place, variant in enumerate(trained)}
            for group in range(max(groups.values(), default=0) + 1):
                yield [index for index in indices if groups.get(chunks[index].adapter, 0) == group]

    def _run_group(
        self, batch: Batch, group: Sequence[int], errors: dict[int, Exception], borrow: bool = False
    ) -> tuple[list[LogitRow], Floats]:
        """Returns the rows that one decode has filled, and its logits. There are none if the decode failed."""
        chunks = [batch.chunks[index] for index in group]
        adapters = [chunk.adapter for chunk in chunks]
        variants = [(each[0].weights, each[1]) if each else None for each in adapters]
        try:
            logits = self._decoder.forward(chunks, self._space.prepare(chunks, variants))
            return self._store([batch.rows[index] for index in group], logits, borrow), logits
        except (OverflowError, MemoryError) as error:
            if len(group) == 1:
                errors[group[0]] = error
        if len(group) > 1:
            for index in group:  # Each chunk runs again alone, so that only the pass at fault fails.
                self._run_group(batch, [index], errors)
        return [], np.empty((0, 0), np.float32)

    def _run_summarized(self, batch: Batch, errors: dict[int, Exception]) -> _Results:
        """Runs decode steps whose logits stay on the device, unless a draw needs more than the likeliest tokens."""
        chunks, temperatures = batch.chunks, [readout.temperature or 0.0 for readout in batch.readouts]
        try:
            found = self._decoder.summarize(
                chunks, self._space.prepare(chunks, [None] * len(chunks)), temperatures
            )
        except (OverflowError, MemoryError):
            self._run_group(batch, range(len(chunks)), errors)
            return {}
        softmaxes = of_summaries(*found, len(self.tokenizer.pieces), temperatures)
        for index, readout in enumerate(batch.readouts):
            if not softmaxes[index]:  # The row itself then gives the reason.
                readout.row.values = found[1](index)
        return _results(batch.readouts, softmaxes)

    def _store(self, rows: list[list[LogitRow]], logits: Floats, borrow: bool) -> list[LogitRow]:
        """Fills the rows. `borrow` spares copies; it is safe if no decode comes before the readouts."""
        stored = list(itertools.chain.from_iterable(rows))
        for index, row in enumerate(stored):
            row.values = logits[index] if borrow and not row.lasting else logits[index].copy()
            if row.hidden:
                row.hidden.values = self._decoder.hidden(index)
        return stored

    def _read_together(self, readouts: list[Readout], rows: list[LogitRow], logits: Floats) -> _Results:
        """Computes the softmax of all rows at once. Returns the results of the readouts that can use it."""
        readers = {readout.row: readout for readout in readouts if readout.temperature is not None}
        ordered = [readers.get(row) for row in rows]
        if not rows or 2 * ordered.count(None) > len(rows):
            return {}
        temperatures = [(readout and readout.temperature) or 0.0 for readout in ordered]
        return _results(ordered, survey(logits, temperatures, self.threads))


def _results(readouts: Sequence[Readout | None], found: list[Softmax | None]) -> _Results:
    pairs = zip(readouts, found, strict=True)
    return {readout: _attempt(readout.compute, softmax) for readout, softmax in pairs if readout and softmax}


def _read(readout: Readout) -> Any:
    if readout.row.values is None:
        raise RuntimeError(_LOST)
    return readout.compute(readout.row.values)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the function's result or its exception, which must not fail the rest of the batch."""
    try:
        return function(*arguments)
    except Exception as error:
        return error
