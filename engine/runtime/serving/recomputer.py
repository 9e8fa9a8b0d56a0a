"""Answers questions about past passes by running them again, chunk by chunk between the runs' batches."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from engine.backend.adapters import checkpoint
from engine.backend.adapters.adapter import AdapterWeights, Lora
from engine.backend.recompute_plan import Plan
from engine.jobs import Report
from engine.protocol.errors import EngineError
from engine.protocol.examination import Attention, Divergence, Recipe, WholeVocabulary
from engine.protocol.features import Feature, refusal
from engine.protocol.values import Choice, ModelOptions
from engine.runtime.serving.adapter_revisions import Revisions
from engine.runtime.serving.loading import Loaded, load_backend
from engine.scheduler.work import EMBEDDED, PAGE_SIZE, Floats

if TYPE_CHECKING:
    from engine.backend.recompute import Probe

_IDLE_SECONDS = 120  # After this long without a question, the bench frees its memory.

Targets = list[tuple[int, int]]  # Each is an input's index, and a token that follows that input.


class Recomputer:
    """It answers one question at a time, in the order in which they came."""

    def __init__(self, loaded: Loaded, revisions: Revisions, limit: int) -> None:
        self._name, self._backend, self._thread = loaded
        self._revisions = revisions
        self._limit = limit  # A recipe can have this many inputs.
        self._turn = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None

    def close(self) -> None:
        if self._idle:
            self._idle.cancel()

    def vocabulary(self) -> WholeVocabulary:
        return WholeVocabulary(self._backend.tokenizer.pieces, sorted(self._backend.tokenizer.special))

    async def adapter(self, revision: int) -> bytes:
        weights, geometry = self._revisions[revision], self._backend.geometry
        assert geometry
        if isinstance(weights, Lora):
            raise EngineError("That adapter is a LoRA file, which has no checkpoint.")
        return await asyncio.to_thread(checkpoint.encode, weights, geometry)

    async def logits(self, recipe: Recipe, index: int) -> bytes:
        return (await self._examine(recipe, index, None))[1].tobytes()

    async def attention(self, recipe: Recipe, index: int) -> Attention:
        seen, weights = await self._examine(recipe, index, "attention")
        return Attention(self._backend.attention_layers, len(weights[0]), seen, weights.tobytes())

    async def lens(self, recipe: Recipe, index: int, token: int) -> list[Choice]:
        async with self._checking():
            self._backend.check_tokens([token])
            _, layers = await self._examine(recipe, index, "lens")
            return await self._thread.call(lambda: [self._backend.score(row, token) for row in layers])

    async def score(self, recipe: Recipe, targets: Targets) -> list[Choice]:
        found: dict[tuple[int, int], Choice] = {}
        asked = _by_input(targets)

        def note(indices: list[int], rows: Floats) -> None:
            for index, row in zip(indices, rows, strict=True):
                found.update(((index, token), self._backend.score(row, token)) for token in asked[index])

        async with self._working(recipe, targets) as job:
            async for step in self._steps(*job, list(asked)):
                await self._thread.call(partial(note, *step))
        return [found[target] for target in targets]

    async def contrast(
        self, recipe: Recipe, targets: Targets, source: str, report: Report
    ) -> list[Divergence]:
        ours = self._backend
        layers = 0 if ours.device == "CPU" else None
        options = ModelOptions(PAGE_SIZE, ours.options.kv_type, ours.options.threads, layers)
        used = {adapter[0] for _, adapter in recipe.adapters if adapter}
        files = [file for file in ours.options.loras if ours.loras[file.name].revision in used]
        options = replace(options, loras=tuple(files))
        loaded = await load_backend(source, options, report)
        other = Recomputer(loaded, self._revisions, self._limit)
        try:
            if loaded.backend.tokenizer.pieces != ours.tokenizer.pieces:
                raise EngineError(f"{loaded.name} has another vocabulary than {self._name}.")
            if recipe.adapters and loaded.backend.geometry != ours.geometry:
                raise EngineError(f"This text was computed with an adapter that does not fit {loaded.name}.")
            return await self._contrast(other, recipe, targets, report)
        finally:
            other.close()
            loaded.close()

    async def _contrast(
        self, other: "Recomputer", recipe: Recipe, targets: Targets, report: Report
    ) -> list[Divergence]:
        found: dict[tuple[int, int], Divergence] = {}
        asked = _by_input(targets)
        async with self._working(recipe, targets) as job, other._working(recipe, targets):
            theirs = other._steps(*job, list(asked))  # From the first target on, both models' chunks match.
            async for indices, rows in self._steps(*job, list(asked)):
                _, other_rows = await anext(theirs)
                for index, *pair in zip(indices, rows, other_rows, strict=True):
                    results = await asyncio.to_thread(_diverge, np.array(pair, np.float64), asked[index])
                    found.update(zip([(index, token) for token in asked[index]], results, strict=True))
                report(f"Comparing {self._name} with {other._name}", len(found), len(targets))
        return [found[target] for target in targets]

    async def _examine(self, recipe: Recipe, index: int, probe: "Probe | None") -> tuple[list[int], Floats]:
        async with self._working(recipe, [(index, 0)]) as (plan, adapters):
            async for _ in self._steps(plan, adapters, [], plan.cut_after(index)):
                pass
            return await self._thread.call(lambda: self._backend.bench.examine(plan, adapters, index, probe))

    async def _steps(
        self, plan: Plan, adapters: dict[int, AdapterWeights | Lora], wanted: list[int], end: int = 0
    ) -> AsyncIterator[tuple[list[int], Floats]]:
        """Computes the plan chunk by chunk, and yields the indices and logits of the wanted inputs."""
        end = end or plan.cut_after(max(wanted, default=0))
        steps = await self._thread.call(lambda: self._backend.bench.compute(plan, adapters, end, wanted))
        while step := await self._thread.call(lambda: next(steps, None)):
            if step[0]:
                yield step

    @asynccontextmanager
    async def _checking(self) -> AsyncIterator[None]:
        try:
            yield
        except (ValueError, ArithmeticError, MemoryError) as error:
            raise EngineError(f"{self._name} cannot compute this again: {error}.") from None

    @asynccontextmanager
    async def _working(
        self, recipe: Recipe, targets: Targets
    ) -> AsyncIterator[tuple[Plan, dict[int, AdapterWeights | Lora]]]:
        if (count := len(recipe.tokens)) > self._limit:
            raise EngineError(
                f"Computing this again takes {count:,} tokens, and the KV pool holds {self._limit:,}. "
                "Raise --kv-tokens."
            )
        backend = self._backend
        async with self._checking(), self._turn:
            plan = Plan(recipe)
            backend.check_tokens([token for token in recipe.tokens if token != EMBEDDED])
            backend.check_tokens([token for _, token in targets])
            backend.check_position(min(recipe.positions))
            backend.check_position(max(recipe.positions))
            if not all(0 <= index < count for index, _ in targets):
                raise ValueError("the recipe has no such input")
            backend.check_edits(tuple(edit for _, edits in recipe.edits for edit in edits))
            for _, vector in recipe.given:
                if (
                    len(vector) != 4 * backend.hidden_size
                    or not np.isfinite(np.frombuffer(vector, "<f4")).all()
                ):
                    raise ValueError("one of its vectors does not fit this model")
            needs: dict[Feature, object] = {
                "embeddings": recipe.vectors or recipe.given,
                "masks": recipe.flips,
            }
            needs["positions"] = recipe.positions != list(range(count))
            if feature := next((each for each in backend.lacks if needs.get(each)), None):
                raise EngineError(f"{refusal(self._name, feature)}.")
            adapters = {adapter[0]: self._revisions[adapter[0]] for _, adapter in recipe.adapters if adapter}
            self.close()
            try:
                yield plan, adapters
            finally:
                self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._rest)

    def _rest(self) -> None:
        self._thread.post(lambda: self._backend.bench.close())


def _by_input(targets: Targets) -> dict[int, list[int]]:
    tokens: dict[int, list[int]] = defaultdict(list)
    for index, token in targets:
        tokens[index].append(token)
    return tokens


def _diverge(logits: np.ndarray, tokens: list[int]) -> list[Divergence]:
    """Compares two rows of logits, and returns their divergence for each token."""
    logits -= logits.max(1, keepdims=True)
    ours, theirs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    possible = np.isfinite(ours)
    kl = max(float((np.exp(ours[possible]) * (ours[possible] - theirs[possible])).sum()), 0.0)
    best = int(ours.argmax()), int(theirs.argmax())
    return [Divergence(kl, best, (ours.item(token), theirs.item(token))) for token in tokens]
