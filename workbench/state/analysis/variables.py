"""Builds the tree of a frame's variables, and marks those that changed since the run's last pause."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from engine.protocol.debugging import ContextValue, DistributionValue, Variable
from engine.protocol.values import Distribution
from workbench.state.session.run_state import RunState
from workbench.state.spelling import label, one_line, percent
from workbench.state.tokens.branches import Pieces
from workbench.state.tokens.rivals import Rival, rivals_in

Path = tuple[str, ...]  # A path is a section, followed by the names that lead down from it.

WATCHES, LOCALS, GLOBALS = "Watches", "Locals", "Globals"
_GLIMPSE = 14  # A context's preview shows this many of its last characters.


def text_of(run: RunState, value: ContextValue) -> str:
    pieces = run.tree.pieces(value.model)
    text = b"".join(pieces[each] for each in value.tokens).decode(errors="backslashreplace")
    return "…" * (value.length > len(value.tokens)) + text


def rivals_of(run: RunState, value: DistributionValue) -> list[Rival]:
    """Returns a distribution's tokens. It names no model, so the best-matching vocabulary is used."""
    pieces = max(
        run.tree.vocabularies.values(), key=lambda each: len(each.known.keys() & value.ids), default=Pieces()
    )
    return rivals_in(Distribution(value.ids, value.probs, value.entropy), None, pieces)


def glimpse(run: RunState, variable: Variable) -> str:
    """Returns a one-line preview. It shows tokens as text, where a `repr` has only a count or ids."""
    if variable.context:
        text = text_of(run, variable.context)
        return f"Context “{'…' * (len(text) > _GLIMPSE)}{one_line(text[-_GLIMPSE:])}”"
    if variable.distribution and (rivals := rivals_of(run, variable.distribution)[:3]):
        return "  ".join(f"{label(rival.piece)} {percent(rival.probability)}" for rival in rivals)
    return one_line(variable.text)


@dataclass(eq=False)
class VariableNode:
    path: Path
    variable: Variable
    changed: bool = False
    children: "list[VariableNode]" = field(default_factory=list)  # Only these have been read so far.

    @property
    def unread(self) -> int:
        return max(self.variable.children - len(self.children), 0)


class Memory:
    """Remembers the values that each frame showed. It compares their text, since the window has no more."""

    def __init__(self) -> None:
        self._before: dict[Hashable, dict[Path, object]] = {}
        self._now: dict[Hashable, dict[Path, object]] = {}

    def advance(self) -> None:
        self._before.update(self._now)
        self._now = {}

    def node(self, frame: Hashable, path: Path, variable: Variable) -> VariableNode:
        look = variable.text, variable.context
        self._now.setdefault(frame, {})[path] = look
        before = self._before.get(frame)
        if before is None:
            return VariableNode(path, variable)
        fresh = path[:-1] == (LOCALS,)  # A new child or watch may have existed before without being shown.
        return VariableNode(path, variable, before[path] != look if path in before else fresh)
