"""Works out how a new context can repeat the one that predicted some tokens."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from engine.protocol.examination import Recipe
from engine.protocol.values import ModelInfo
from workbench.state.analysis.recipes import RecipeBuilder, Unrepeatable
from workbench.state.analysis.token_path import Trail
from workbench.state.spelling import label
from workbench.state.tokens.branches import Pieces, Token

_T = TypeVar("_T")
Span = tuple[int, int]  # This is a range of positions.

_LAID_OUT = "The run laid out this token's passes itself, in a way that a context cannot repeat."


class Setting(NamedTuple):
    """What a context applies to the tokens that it adds."""

    hidden: tuple[Span, ...] = ()
    lora: str | None = None
    steering: tuple[tuple[int, bytes], ...] = ()  # Each is a layer, and its vector as float32.


class Stretch(NamedTuple):
    """Tokens that ran with one setting and one attention kernel."""

    start: int
    end: int
    tiled: bool
    setting: Setting


@dataclass(frozen=True, eq=False)
class Subject:
    """The tokens to explain, which are the `answer`, and all before them, which are the `prompt`.

    `stretches` cover the prompt. If the answer has a setting of its own, an empty stretch at the end holds it.
    """

    model: ModelInfo
    prompt: list[Token]
    answer: tuple[Token, ...]
    stretches: list[Stretch]

    @property
    def pieces(self) -> Pieces:
        return self.answer[0].branch.pieces


def text_of(tokens: Sequence[Token]) -> str:
    return b"".join(token.piece for token in tokens).decode(errors="replace")


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def name_of(tokens: Sequence[Token], most: int = 20) -> str:
    """Spells tokens with marks for their invisible characters, in at most `most` characters."""
    return shortened(label(b"".join(token.piece for token in tokens[: 4 * most])), most)


def subject_of(model: ModelInfo, answer: tuple[Token, ...]) -> Subject:
    """Raises Unrepeatable if no context would predict the answer as its run did. It may take a while."""
    (trail := Trail()).follow(answer[-1])
    start = answer[0].position
    if any(token.id < 0 for token in trail.tokens):
        raise Unrepeatable("This text has inputs that are vectors, so no list of tokens can repeat it.")
    inputs, last = _inputs(model, trail.tokens)
    if answer[1:]:
        later, first = inputs[start][1], _inputs(model, trail.tokens[: start + 1])[1]
        settings = {last._replace(hidden=later.hidden), *(setting for _, setting in inputs[start:])}
        alike = settings == {later} and last.hidden == later.hidden and first == _before(later, start - 1)
        if not alike or any(token.source and token.source.trace.event.aside for token in answer[1:]):
            raise Unrepeatable(
                "Hiding, steering or the adapter changes within this range. Select fewer tokens."
            )
    stretches: list[Stretch] = []
    for (tiled, setting), group in itertools.groupby(inputs[:start]):
        low = stretches[-1].end if stretches else 0
        stretches.append(Stretch(low, low + len(list(group)), tiled, setting))
    if last != stretches[-1].setting:
        stretches.append(Stretch(start, start, False, last))
    return Subject(model, trail.tokens[:start], answer, stretches)


def _before(setting: Setting, end: int) -> Setting:
    hidden = tuple((low, min(high, end)) for low, high in setting.hidden if low < end)
    return setting._replace(hidden=hidden)


def _inputs(model: ModelInfo, path: list[Token]) -> tuple[list[tuple[bool, Setting]], Setting]:
    """Returns the kernel and the setting of each token but the last, and the setting that predicted the last."""
    builder = RecipeBuilder.of_prediction(model.name, path[-1])
    recipe, final = builder.recipe, builder.input
    if any(edges and edges[-1] > first + 1 for first, edges in recipe.flips):
        raise Unrepeatable(_LAID_OUT)
    # A token that ran again for the prediction is among the inputs twice. Its other input is the lasting one.
    index_of = {token: index for index, token in enumerate(builder.tokens(path)) if index != final}
    index_of.setdefault(path[-2], final)
    indices = [index_of.get(token, -1) for token in path[:-1]]
    if -1 in indices or [recipe.positions[index] for index in indices] != list(range(len(indices))):
        raise Unrepeatable(_LAID_OUT)
    tiled = np.zeros(len(recipe.tokens), bool)
    for low, high in recipe.tiled:
        tiled[low:high] = True
    hidden = _Masks(recipe, indices).hidden

    def setting(index: int) -> Setting:
        return Setting(hidden(index), _lora(model, recipe, index), _steering(recipe, index))

    inputs = [(bool(tiled[index]), setting(index)) for index in indices]
    return inputs, _before(setting(final), len(indices) - 1)


class _Masks:
    """Translates a recipe's masks from its inputs to the positions of a text. `indices` has the text's inputs."""

    def __init__(self, recipe: Recipe, indices: list[int]) -> None:
        self._recipe, self._indices = recipe, np.array(indices)
        self._others = np.setdiff1d(np.arange(len(recipe.tokens)), self._indices)
        self._known: dict[tuple[int, ...], tuple[tuple[Span, ...], int]] = {}

    def hidden(self, index: int) -> tuple[Span, ...]:
        edges = tuple(_at(self._recipe.flips, index, []))
        if edges not in self._known:
            unseen = np.searchsorted(edges, self._indices, "right") % 2
            bounds = np.flatnonzero(np.diff(unseen, prepend=0, append=0)).tolist()
            seen = self._others[np.searchsorted(edges, self._others, "right") % 2 == 0]
            spans = tuple(zip(bounds[::2], bounds[1::2], strict=True))
            self._known[edges] = spans, int(seen.min(initial=len(self._recipe.tokens)))
        spans, first_stranger = self._known[edges]
        if first_stranger < index or bisect_right(edges, index) % 2:
            raise Unrepeatable(_LAID_OUT)
        return spans


def _lora(model: ModelInfo, recipe: Recipe, index: int) -> str | None:
    if not (adapter := _at(recipe.adapters, index, None)):
        return None
    if name := next((name for name, revision in model.loras if revision == adapter[0]), None):
        return name
    raise Unrepeatable(
        "This token depends on an adapter that is not among the model's LoRA files, so no new run can apply it."
    )


def _steering(recipe: Recipe, index: int) -> tuple[tuple[int, bytes], ...]:
    edits = _at(recipe.edits, index, ())
    if not all(edit.adds for edit in edits):
        raise Unrepeatable(
            "This token depends on patches. They belong to this very text, so Why cannot change it under them."
        )
    return tuple((edit.layer, edit.values) for edit in edits)


def _at(changes: Sequence[tuple[int, _T]], index: int, initial: _T) -> _T:
    found = bisect_right(changes, index, key=lambda change: change[0])
    return changes[found - 1][1] if found else initial
