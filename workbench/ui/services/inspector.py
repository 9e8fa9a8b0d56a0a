"""Has the engine repeat passes, to get what events do not hold: logits, attention, the lens and scores."""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.protocol import commands
from engine.protocol.debugging import Breakpoints, Step
from engine.protocol.errors import EngineError
from engine.protocol.examination import Divergence, WholeVocabulary
from engine.protocol.features import Feature, refusal
from engine.protocol.values import Choice, ModelInfo, Program
from workbench.state.analysis.recipes import RecipeBuilder, Unrepeatable
from workbench.state.analysis.token_path import Trail
from workbench.state.provenance import Provenance
from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Pieces, Token
from workbench.state.tokens.rivals import Finder, Ranking
from workbench.state.tokens.token_tree import Graft
from workbench.state.why.subject import Subject, subject_of
from workbench.ui.hub import Alert, Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.models import Models
from workbench.ui.services.pending_query import Unavailable
from workbench.ui.services.recordings import Recordings

MOST_EXPLORED = 256
_LONG_STEP, _SHORT_STEP = 256, 8  # A low-priority pass joins other runs' decoding only if it is short.


class Reach(NamedTuple):
    """How far to explore: `depth` levels, with up to `width` rivals a token, or until they cover `mass`."""

    depth: int = 16
    width: int = 1
    mass: float = 1.0


class AttentionMap(NamedTuple):
    """The attention weights of `query`, indexed by place in `layers`, by head and by place in `tokens`."""

    query: Token
    layers: list[int]
    tokens: list[Token]
    weights: NDArray[np.float32]


class Inspector:
    """Its methods raise Unavailable, Unrepeatable or EngineError when they have no answer."""

    def __init__(self, hub: Hub, link: EngineLink, models: Models, recordings: Recordings) -> None:
        self.models = models
        # A view that can go on from a rival in its own text adds a function here. It returns whether it did so.
        self.rival_takers: list[Callable[[Token, int], bool]] = []
        self._hub = hub
        self._link, self._recordings = link, recordings
        self._finder: tuple[list[bytes], Finder] | None = None
        self._vocabularies: dict[tuple[str, str], WholeVocabulary] = {}  # by a model's name and digest

    async def ranking(self, token: Token) -> Ranking:
        builder = await self._build_recipe(token)
        logits = await self._link.request(commands.ReadLogits(builder.recipe, builder.input))
        assert token.branch.pieces.whole
        ranking = await asyncio.to_thread(Ranking, logits, token.branch.pieces.whole.pieces)
        record = None if token.rescored else token.distribution
        ranking.exact = self._is_exact(token, measured=bool(record)) and (
            not record or ranking.matches(record)
        )
        return ranking

    async def searchable_ranking(self, token: Token) -> tuple[Ranking, Finder]:
        ranking = await self.ranking(token)
        if not self._finder or self._finder[0] is not ranking.pieces:
            self._finder = ranking.pieces, await asyncio.to_thread(Finder, ranking.pieces)
        return ranking, self._finder[1]

    async def lens(self, token: Token) -> list[Choice]:
        if token.id < 0:
            raise Unavailable("This input is an embedding, which no layer predicts.")
        _require(token, "layers")
        builder = await self._build_recipe(token)
        return await self._link.request(commands.ReadLens(builder.recipe, builder.input, token.id))

    async def attention_map(self, token: Token, predicting: bool) -> AttentionMap:
        """Returns the attention of the token or, with `predicting`, of the input that predicted it."""
        _require(token, "attention")
        builder = await self._build_recipe(token, predicting)
        found = await self._link.request(commands.ReadAttention(builder.recipe, builder.input))
        (trail := Trail()).follow(token)
        inputs = builder.tokens(trail.tokens)
        shown = {each: column for column, index in enumerate(found.inputs) if (each := inputs[index])}
        weights = np.frombuffer(found.weights, np.float32).reshape(len(found.layers), found.heads, -1)
        return AttentionMap(
            inputs[builder.input] or token, found.layers, list(shown), weights[..., list(shown.values())]
        )

    async def subject(self, answer: tuple[Token, ...]) -> Subject:
        """Works out how a new context can repeat the one that predicted these tokens."""
        pieces = answer[0].branch.pieces
        await self.vocabulary(pieces)
        return await asyncio.to_thread(subject_of, self.loaded(pieces.model), answer)

    async def tokenize(self, pieces: Pieces, text: str) -> list[int]:
        """Returns tokens that have exactly the text's bytes."""
        return await self._link.request(
            commands.Tokenize(self.loaded(pieces.model).name, text, verbatim=True)
        )

    async def score(self, run: RunState) -> None:
        """Computes the log-probability and the distribution of each token of the run that lacks them."""
        for branch in run.tree.branches[:]:
            left = [
                each for each in branch.tokens if each.own.logprob is None and each.previous and each.id >= 0
            ]
            while left:
                builder = await self._build_recipe(left[-1])
                targets = _targets(builder, left)
                choices = await self._link.request(commands.Score(builder.recipe, list(targets.values())))
                for token, choice in zip(targets, choices, strict=True):
                    token.choice, token.distribution, token.rescored = choice, choice.distribution, True
                    token.exact = self._is_exact(token, measured=False)
                left = [token for token in left[:-1] if token not in targets]
                run.tree.note_scores()
                self._hub.touch()

    async def contrast(self, tokens: list[Token], source: str) -> dict[Token, Divergence]:
        builder = await self._build_recipe(tokens[-1])
        targets = _targets(builder, tokens)
        found = await self._link.request(commands.Contrast(builder.recipe, list(targets.values()), source))
        return dict(zip(targets, found, strict=True))

    def go_on_from(self, token: Token, rival: int) -> None:
        """Continues the text that shows the token with `rival` in its place. If there is none, it explores."""
        if not any(take(token, rival) for take in self.rival_takers):
            self.explore(token, Reach(), rival)

    def explore(self, token: Token, reach: Reach, rival: int | None = None) -> None:
        """Grows a tree of continuations in a token's place, from `rival` or from the likeliest rivals."""
        self._hub.spawn(self._explore(token.original, reach, rival))

    async def launch(
        self, program: Program, arguments: list[str], debug: Breakpoints | None = None, summary: bool = False
    ) -> RunState:
        """Launches a program that the window itself supplies, and marks its run as built in.

        With `debug`, the run pauses at its first line, and the editor shows its source like any other.
        With `summary`, the window keeps the run's rows and output, but not its tokens.
        """
        step: Step = "into" if debug else "continue"
        launch = commands.Launch(program, arguments, debug=debug, step=step, id=secrets.randbits(53))
        self._hub.session.expected[launch.id] = Provenance(summary=summary)
        try:
            number = await self._link.request(launch)
        finally:
            del self._hub.session.expected[launch.id]
        run = next(run for run in reversed(self._hub.session.runs) if run.id == number)
        run.built_in = not debug
        if summary:
            self._recordings.annotate(run)
        return run

    async def _explore(self, token: Token, reach: Reach, rival: int | None) -> None:
        self._hub.notice_ended.emit("explore")
        try:
            builder = await self._build_recipe(token)
            recipe = builder.recipe
            if any(edges and edges[-1] > first + 1 for first, edges in recipe.flips):
                raise Unavailable("This context has inputs that see later ones, so it cannot be explored.")
            model = self._hub.session.models.get(recipe.model)
            loras = dict(model.loras if model else ())
            revisions = list({adapter[0] for _, adapter in recipe.adapters if adapter} - set(loras.values()))
            given = {"recipe": recipe, "unseen": builder.unseen, "revisions": revisions, "loras": loras}
            blobs = [msgspec.json.encode(given | {"later": builder.later})]
            for revision in revisions:
                blobs.append(await self._link.request(commands.ReadAdapter(recipe.model, revision)))
            most = min(sum(reach.width**level for level in range(1, reach.depth + 1)), MOST_EXPLORED)
            busy = any(run.status == "running" for run in self._hub.session.live.values())
            step = _SHORT_STEP if busy else _LONG_STEP
            values = {**reach._asdict(), "most": most, "step": step, "rival": rival}
            source = await asyncio.to_thread((resources.files("inferlets") / "_explore.py").read_bytes)
            arguments = [f"--{name}={value}" for name, value in values.items() if value is not None]
            run = await self.launch(Program("explore.py", source), arguments)
            assert token.previous
            run.tree.graft = Graft(token.previous)
            self._hub.explored.emit(run)
            for blob in blobs:
                await self._link.request(commands.SendBlob(run.id, blob))
        except (Unavailable, Unrepeatable, EngineError) as problem:
            self._hub.noticed.emit(Alert("explore", str(problem), True, getattr(problem, "action", None)))

    def _is_exact(self, token: Token, measured: bool) -> bool:
        """Returns whether this engine should predict a token with the same bits as its run did.

        A recording may come from another machine, so it counts only if the result is `measured` against it.
        """
        then = token.branch.pieces.model
        now = self.loaded(then)
        alike = then and then.exact and now.exact and then.options.kv_type == now.options.kv_type
        write = token.source or (token.previous and token.previous.write)
        plain = write.trace.plain if write else token.branch.plain
        return bool(alike and plain and (measured or not token.branch.run.recording))

    async def _build_recipe(self, token: Token, predicting: bool = True) -> RecipeBuilder:
        """Also loads the model's whole vocabulary, because an answer may name any token."""
        model = self.loaded(token.branch.pieces.model)
        await self.vocabulary(token.branch.pieces)
        build = RecipeBuilder.of_prediction if predicting else RecipeBuilder.of_input
        return await asyncio.to_thread(build, model.name, token)

    async def vocabulary(self, pieces: Pieces) -> WholeVocabulary:
        model = self.loaded(pieces.model)
        if (key := (model.name, model.digest)) not in self._vocabularies:
            self._vocabularies[key] = await self._link.request(commands.ReadVocabulary(model.name))
        pieces.whole = self._vocabularies[key]
        return pieces.whole

    def loaded(self, wanted: ModelInfo | None) -> ModelInfo:
        if wanted is None:
            raise Unavailable("The window has missed which model this run used.")
        for model in self._hub.session.models.values():
            if model.digest == wanted.digest:
                return model
        action = f"Load {wanted.name}", partial(self.models.load, wanted.source)
        text = f"This needs {wanted.name}, which is not loaded."
        if reason := self._link.refusal("load it"):
            raise Unavailable(f"{text} {reason}")
        raise Unavailable(text, action)


def _require(token: Token, feature: Feature) -> None:
    if (model := token.branch.pieces.model) and feature in model.lacks:
        raise Unavailable(f"{refusal(model.name, feature)}.")


def _targets(builder: RecipeBuilder, tokens: list[Token]) -> dict[Token, tuple[int, int]]:
    inputs = zip(tokens, map(builder.predictor, tokens), strict=True)
    return {token: (index, token.id) for token, index in inputs if index is not None and token.id >= 0}
