"""`Queue`: forward passes on pages that the program manages itself."""

import asyncio
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from wit_world.imports import queues, types

from inferlet import _checks, _host, _loop, _sites
from inferlet._adapter import Adapter, checked_lora, checked_seed
from inferlet._arrays import Array
from inferlet._model import Distribution, Model, checked_model
from inferlet._options import checked_sampler
from inferlet._resources import Embedding, Page
from inferlet._vectors import Vector, checked_steering, operand

Priority = Literal["low", "normal", "high"]

_MOST_INPUTS = 32_768


def checked_priority(priority: Any) -> types.Priority:
    return types.Priority[_checks.one_of("priority", priority, ("low", "normal", "high")).upper()]


@dataclass(frozen=True)
class Output:
    """What a pass gave: a token for each index in `sample`, and a distribution for each in `distributions`."""

    tokens: list[int]
    distributions: list[Distribution]


class Queue:
    """Commands for one model, which take effect in order.

    Whatever its queue, a command sees every earlier write to the pages, embeddings and adapter that it uses.
    """

    __module__ = "inferlet"

    def __init__(self, model: Model | None = None, priority: Priority = "normal") -> None:
        self.model = checked_model(model)
        self._queue = queues.open(self.model.name)
        self._patches: list[Any] = []  # The window's explorer gives the passes a recipe's patches here.
        self.priority = priority

    @property
    def priority(self) -> Priority:
        """Of the commands that follow. A lower one gets only the room that is left in a batch."""
        return self._priority

    @priority.setter
    def priority(self, priority: Priority) -> None:
        queues.set_priority(self._queue, checked_priority(priority))
        self._priority = priority

    def forward(
        self,
        inputs: Iterable[int | Embedding | Array],
        pages: Iterable[Page] | None = None,
        start: int = 0,
        *,
        positions: Iterable[int] | None = None,
        mask: Iterable[Iterable[bool]] | None = None,
        distributions: Iterable[int] = (),
        top: int = 32,
        sample: Iterable[int] = (),
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        typical_p: float | None = None,
        top_n_sigma: float | None = None,
        xtc_probability: float | None = None,
        xtc_threshold: float | None = None,
        allowed: Iterable[int] | None = None,
        hidden: Mapping[int, Embedding] | None = None,
        adapter: Adapter | str | None = None,
        seed: int = 0,
        steer: Mapping[int, Vector] | None = None,
    ) -> asyncio.Future[Output]:
        """Submit a pass at once. Await the result only if you need it.

        Input `i` goes to slot `start + i` of `pages`, and sees the slots before it; without pages, nothing is
        kept. `positions` default to the slots. `mask[i][j]` is false to hide slot `j` from input `i`.

        Outputs are asked for by the index of the input that they follow, where -1 is the last:
        `distributions` of the `top` tokens, a token for each index in `sample`, and `hidden` states.
        """
        sampler, model, caller = checked_sampler(locals()), self.model, _sites.caller()
        listed, start = _checks.items("inputs", inputs), _checks.integer("start", start)
        if not 1 <= (count := len(listed)) <= _MOST_INPUTS:
            raise ValueError(f"inputs must have from 1 to {_MOST_INPUTS} items, not {count}")
        if not isinstance(hidden := {} if hidden is None else hidden, Mapping):
            raise TypeError(f"hidden must map indices to embeddings, not be a {type(hidden).__name__}")

        def indices(name: str, values: Any) -> list[int]:
            return [
                _checks.integer(f"an index in {name}", value, -count, count - 1) % count
                for value in _checks.items(name, values)
            ]

        description = {
            "inputs": self._inputs(listed, range(start, start + count) if positions is None else positions),
            "pages": self._pages(pages, start, count),
            "last_length": (start + count - 1) % model.page_size + 1,
            "mask": []
            if mask is None
            else [_runs(_checks.items("a row of mask", row)) for row in _checks.items("mask", mask)],
            "allowed": [] if allowed is None else _allowed_runs(allowed, model.vocab_size),
            "sample": indices("sample", sample),
            "sampler": sampler,
            "distributions": indices("distributions", distributions),
            "top": _checks.integer("top", top, 1, 64),
            "hidden": (
                [Embedding._pointer_of("a value of hidden", each, model) for each in hidden.values()],
                indices("hidden", hidden),
            ),
            "adapter": None
            if adapter is None
            else checked_lora(adapter, seed)
            if isinstance(adapter, str)
            else (Adapter._pointer_of("adapter", adapter, model), checked_seed(seed)),
            "steer": checked_steering({} if steer is None else steer),
            "patches": self._patches,
        }
        return _loop.promise(
            lambda: _host.patiently(queues.forward, self._queue, json.dumps(description), caller), _output
        )

    def copy(
        self, source: Page, target: Page, count: int, source_offset: int = 0, target_offset: int = 0
    ) -> None:
        """Copy `count` slots. Their keys keep the positions that they were computed at."""
        _host.call(
            queues.copy,
            self._queue,
            Page._pointer_of("source", source, self.model),
            Page._pointer_of("target", target, self.model),
            _checks.integer("source_offset", source_offset),
            _checks.integer("target_offset", target_offset),
            _checks.integer("count", count),
        )

    def synchronize(self) -> asyncio.Future[None]:
        """Done once the commands so far have finished."""
        return _loop.promise(lambda: queues.synchronize(self._queue), lambda _: None)

    def _inputs(self, inputs: list[Any], positions: Any) -> list[tuple[str, list[int], list[int]]]:
        positions = [_checks.integer("a position", each) for each in _checks.items("positions", positions)]
        if len(positions) != len(inputs):
            raise ValueError(f"positions has {len(positions)} items for {len(inputs)} inputs")
        groups, first = [], 0
        for kind, group in itertools.groupby(inputs, _kind):
            if kind == "embeddings":
                ids = [Embedding._pointer_of("an input", each, self.model) for each in group]
            elif kind == "vectors":
                ids = [operand("an input", each)[0] for each in group]
            else:
                ids = _checks.tokens("inputs", group, self.model.vocab_size)
            groups.append((kind, ids, positions[first : (first := first + len(ids))]))
        return groups

    def _pages(self, pages: Any, start: int, count: int) -> list[int]:
        if pages is None and not start:
            return []
        listed, needed = _checks.items("pages", pages), -(-(start + count) // self.model.page_size)
        if len(listed) < needed:
            raise ValueError(f"pages has {len(listed)} items, but {start + count} slots take {needed}")
        return [Page._pointer_of("an item of pages", page, self.model) for page in listed[:needed]]


def _kind(given: Any) -> str:
    if isinstance(given, Array) and given.ndim:
        return "vectors"
    return "embeddings" if isinstance(given, Embedding) else "tokens"


def _runs(flags: Sequence[Any]) -> list[int]:
    """Lengths of the runs of true and false, starting with true."""
    return [0] * bool(flags and not flags[0]) + [len(list(run)) for _, run in itertools.groupby(flags, bool)]


def _allowed_runs(allowed: Any, size: int) -> list[int]:
    runs, end = [0], 0
    for token in sorted(set(_checks.tokens("allowed", allowed, size))):
        if token > end:
            runs += [token - end, 0]
        runs[-1], end = runs[-1] + 1, token + 1
    return [*runs, size - end]


def _output(outcome: Any) -> Output:
    tokens, tops, entropies = outcome
    return Output(
        tokens,
        [Distribution(ids, probs, entropy) for (ids, probs), entropy in zip(tops, entropies, strict=True)],
    )
