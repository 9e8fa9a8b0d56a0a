"""Ties a run's tokens, contexts and pages to the places on its tape, and notes where the user intervened."""

from typing import NamedTuple

from engine.protocol import events
from engine.protocol.debugging import ContextValue
from workbench.state.tokens.branches import Branch, Token


class _PageChange(NamedTuple):
    moment: int
    keep: int
    added: list[int]


class Moments:
    def __init__(self) -> None:
        self.first_halt: int | None = None  # In a what-if, this is the moment at which it branches off.
        self.remarks: list[str] = []  # These sentences are yet to be shown in the console.
        self.any_forced = False  # It is set once a token of the user's choice has joined a context.
        self._forced: dict[int, events.Intervened] = {}  # The key is the moment of the draw.
        self._tokens: dict[int, Token] = {}
        self._contexts: dict[int, tuple[int, Branch]] = {}  # The key is the guest's handle.
        self._changes: dict[int, list[_PageChange]] = {}  # The key is the context's id.
        # For each fork, this holds its parent and how many page changes the parent had had by then.
        self._inherited: dict[int, tuple[int, int]] = {}

    def open(self, event: events.ContextOpened, branch: Branch) -> None:
        self._contexts[event.handle] = event.context, branch
        if event.parent:
            self._inherited[event.context] = event.parent, len(self._changes.get(event.parent, ()))

    def change_pages(self, event: events.PagesChanged) -> None:
        change = _PageChange(event.moment or 0, event.keep, event.added)
        self._changes.setdefault(event.context, []).append(change)

    def intervene(self, event: events.Intervened) -> None:
        if event.kind == "token":
            self._forced[event.moment] = event

    def place(self, token: Token, joined: int | None) -> None:
        """Notes the moments of a token that has just joined its context."""
        token.joined = joined
        if token.moment is None:
            token.moment = joined
        if token.moment is not None and (token.distribution or token.combination):
            self._tokens.setdefault(token.moment, token)
            if event := self._forced.get(token.moment):
                token.yours = event.token in (None, token.id)
                self.any_forced |= token.yours
                token.intervention = event.text
                if not token.yours:
                    text = token.piece.decode(errors="backslashreplace")
                    self.remarks.append(remark := f"The inferlet picked {text!r} by its own rule.")
                    token.intervention += f" {remark}"

    def token(self, moment: int | None) -> Token | None:
        """Returns the token that was picked at that moment."""
        return None if moment is None else self._tokens.get(moment)

    def token_from(self, moment: int | None) -> Token | None:
        """Returns the first token that was picked at that moment or after it."""
        later = (token for own, token in self._tokens.items() if moment is not None and own >= moment)
        return next(later, None)

    def branch_of(self, handle: int) -> Branch | None:
        found = self._contexts.get(handle)
        return found[1] if found else None

    def tip(self, value: ContextValue, horizon: float) -> Token | None:
        """Returns a context's last token before `horizon`, even if that has been rewound since."""
        branch = self.branch_of(value.handle)
        while branch and value.tokens:
            for token in reversed(branch.tokens):
                same = (token.position, token.id) == (value.length - 1, value.tokens[-1])
                if same and (token.joined or 0) < horizon:
                    return token
            branch = branch.parent
        return None

    def pages(self, value: ContextValue, horizon: float) -> list[int]:
        """Returns the pages that a context held just before `horizon`."""
        if value.closed or value.handle not in self._contexts:
            return []
        context = self._contexts[value.handle][0]
        stretches = [[each for each in self._changes.get(context, ()) if each.moment < horizon]]
        while context in self._inherited:
            context, count = self._inherited[context]
            stretches.append(self._changes.get(context, [])[:count])
        pages: list[int] = []
        for stretch in reversed(stretches):
            for change in stretch:
                pages[change.keep :] = change.added
        return pages
