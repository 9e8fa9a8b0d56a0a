"""Gives the text of the token ids among a halted run's values."""

from collections.abc import Callable
from contextlib import suppress

from engine.protocol.debugging import Variable
from engine.protocol.errors import EngineError
from workbench.state.session.run_state import RunState
from workbench.state.spelling import label
from workbench.state.tokens.branches import Pieces
from workbench.state.tokens.token_ids import are_token_ids, name_in
from workbench.ui.hub import Hub
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Unavailable


class TokenTexts:
    def __init__(self, hub: Hub, inspector: Inspector, on_change: Callable[[], None]) -> None:
        self._hub, self._inspector, self._on_change = hub, inspector, on_change
        self._chosen: dict[
            str, bool
        ] = {}  # The user has said whether the values of these names are token ids.
        self._unused: dict[str, Pieces] = {}  # The key is a model's digest.
        self._fetching: set[int] = set()  # This has the `id` of each `Pieces` whose vocabulary is on its way.

    def are_tokens(self, run: RunState, expression: str, variable: Variable) -> bool:
        if not variable.ids:
            return False
        if (chosen := self._chosen.get(name_in(expression))) is not None:
            return chosen
        return are_token_ids(expression, variable, self._pieces(run, variable).known)

    def choose(self, expression: str, as_tokens: bool) -> None:
        self._chosen[name_in(expression)] = as_tokens
        self._on_change()

    def text(self, run: RunState, variable: Variable) -> str:
        """Returns the tokens of `variable.ids`. It is empty if one is unknown, or is not in the vocabulary."""
        pieces = self._pieces(run, variable)
        if not pieces.known.keys() >= set(variable.ids):
            if not pieces.whole:
                self._fetch(pieces)
            if not pieces.whole or max(variable.ids) >= len(pieces.whole.pieces):
                return ""
        more = " …" * (variable.children > len(variable.ids))
        return f"“{' '.join(label(pieces[each]) for each in variable.ids)}{more}”"

    def beside(self, run: RunState, expression: str, variable: Variable) -> str:
        """Returns a value's text, followed by its tokens if it holds token ids."""
        tokens = self.text(run, variable) if self.are_tokens(run, expression, variable) else ""
        return f"{variable.text}  {tokens}" if tokens else variable.text

    def _pieces(self, run: RunState, variable: Variable) -> Pieces:
        """An id names no model. This takes the vocabulary in which the run has met most of the ids."""
        vocabularies = list(run.tree.vocabularies.values())
        if not vocabularies and run.models:  # The run has only tokenized so far.
            return self._unused.setdefault(run.models[0].digest, Pieces(run.models[0]))
        return max(vocabularies, key=lambda each: len(each.known.keys() & variable.ids), default=Pieces())

    def _fetch(self, pieces: Pieces) -> None:
        async def fetch() -> None:
            try:
                with suppress(Unavailable, EngineError):  # Without the model, the ids stay bare.
                    await self._inspector.vocabulary(pieces)
                    self._on_change()
            finally:
                self._fetching.discard(id(pieces))

        if pieces.model and id(pieces) not in self._fetching:
            self._fetching.add(id(pieces))
            self._hub.spawn(fetch())
