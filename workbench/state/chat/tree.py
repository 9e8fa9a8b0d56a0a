"""Defines a chat as a tree of turns, in which the children of a turn are alternatives to each other."""

import secrets
import time
from collections.abc import Container, Iterable
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from workbench.client.chat import Message, Role, ToolCall
from workbench.state.chat.setup import Setup

ROOT = ""  # This is the parent of a chat's first turns.
_TITLE_LENGTH = 60
_NOT_CALLED = "The call was not carried out."

# A turn is `unfinished` while it is being written, and stays so if the window is killed meanwhile.
Ending = Literal["typed", "unfinished", "stop", "length", "tool_calls", "stopped", "failed"]


def new_id() -> str:
    return secrets.token_hex(8)


class Origin(Struct, frozen=True, omit_defaults=True):
    """How an answer was generated."""

    model: str
    digest: str
    settings: dict[str, Any] = {}
    template: dict[str, Any] = {}
    seed: int = 0
    side: int = 0  # This is 1 for the second of a chat's two responders.
    program: str = ""  # This is the name of the user's own program.
    path: str = ""  # That program was read from here.
    given_template: str = ""  # This is a hash of the chat template that took the place of the model's own.

    def shares_tokens_with(self, other: "Origin") -> bool:
        """Returns whether tokens that began an answer of one mean the same in an answer of the other."""
        return (self.digest, self.given_template) == (other.digest, other.given_template)


class Speed(Struct, frozen=True, omit_defaults=True):
    tokens: int = 0  # The run drew so many.
    rate: float = 0  # It is in tokens a second, from the first token on.
    wait: float = 0  # The first token came after so many seconds.
    prompt: int = 0  # So many tokens came before the first that was drawn.
    reused: int = 0  # So many of those came from the prefix cache.
    length: int = 0  # The turn has so many tokens, with those that the run was given.


class Turn(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Only the window that began a turn ever changes it. An edit is a new turn beside the old one."""

    id: str = field(default_factory=new_id)
    parent: str
    created: float = field(default_factory=time.time)
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tool: str = ""  # A tool's result has the tool's name here.
    ending: Ending = "typed"
    note: str = ""  # This is an error, or a warning of the engine.
    origin: Origin | None = None
    speed: Speed | None = None
    ids: list[int] = []
    picks: bytes = b""  # The tokens with their rivals are packed, because few turns ever show them.

    @property
    def can_continue(self) -> bool:
        return self.role == "assistant" and self.ending not in ("stop", "tool_calls") and not self.tool_calls

    @property
    def empty(self) -> bool:
        return not (self.content or self.reasoning or self.tool_calls or self.ids)

    def message(self, digest: str) -> Message:
        """The tokens go only to the model that has generated them."""
        ids = self.ids if self.ids and self.origin and self.origin.digest == digest else None
        return Message(self.role, self.content, self.reasoning, self.tool_calls, ids)


class Head(Struct, omit_defaults=True):
    """All of a chat but its turns."""

    id: str = field(default_factory=new_id)
    title: str = ""
    changed: float = field(default_factory=time.time)
    setup: Setup = Setup()
    draft: str = ""  # This is the message that the user has yet to send.
    chosen: dict[str, str] = {}  # For a turn, this is the child that the chat goes on with.
    beside: dict[str, str] = {}  # For a turn, this is a second child that is shown next to the chosen one.
    flipped: frozenset[str] = frozenset()  # The chosen child of these turns is the right one of its pair.
    from_request: bool = False  # The setup began as a client's, so new chats do not inherit it.

    def copy(self) -> "Head":
        return replace(self, chosen=dict(self.chosen), beside=dict(self.beside))

    def changes_from(self, before: "Head") -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != getattr(before, name)}


# A row is what stands at one height of the chat. It has one column of turns, or two side by side.
Row = tuple[tuple[str, ...], ...]


class Chat:
    def __init__(self, head: Head | None = None, turns: Iterable[Turn] = ()) -> None:
        self.head = head or Head()
        self.turns: dict[str, Turn] = {}
        self.shape = 0  # This counts the changes that may have changed `rows`.
        self.written: set[str] = set()  # These turns have changed since the last save.
        self.removed: list[str] = []  # These have been removed since then, children before their parents.
        self.stored = self.head.copy()  # This was the head at the last save.
        self._children: dict[str, list[str]] = {}
        self._gone: set[str] = set()
        known, latest = {turn.id: turn for turn in turns}, ROOT
        for turn in sorted(known.values(), key=lambda turn: turn.created):
            lost = (
                turn.parent != ROOT and turn.parent not in known
            )  # Damage to the file has taken the parent.
            self._place(replace(turn, parent=latest) if lost else turn)
            latest = turn.id

    @property
    def unsaved(self) -> bool:
        return bool(self.written or self.removed) or self.head != self.stored

    def merge(self, other: "Chat", busy: Container[str] = ()) -> None:
        """Takes in what another window has stored. This window is still writing the `busy` turns."""
        for turn in self.path():
            self.head.chosen[turn.parent] = turn.id
        for turn in other.turns.values():
            old = self.turns.get(turn.id)
            newer = not old or (
                old.ending == "unfinished" and turn.id not in busy and turn.id not in self.written
            )
            if newer and turn.id not in self._gone and turn.parent not in self._gone:
                self._place(turn)
        own = self.head.changes_from(self.stored)
        for name in other.head.changes_from(self.stored).keys() - {*own, "chosen", "beside", "flipped"}:
            for head in (self.head, self.stored):
                setattr(head, name, getattr(other.head, name))

    def add(self, turn: Turn, beside: bool = False) -> Turn:
        """Adds a turn and shows it: in place of its alternatives, or `beside` the chosen one."""
        self.update(turn)
        (self.head.beside if beside else self.head.chosen)[turn.parent] = turn.id
        if not self.head.title and turn.role == "user":
            words = " ".join(turn.content[: 4 * _TITLE_LENGTH].split())
            self.head.title = words[:_TITLE_LENGTH].rstrip() + "…" * (len(words) > _TITLE_LENGTH)
        self.head.changed = time.time()
        return turn

    def show_instead(self, old: Turn, new: Turn) -> Turn:
        """Adds an alternative to `old`, and shows it in that turn's place."""
        return self.add(new, beside=self.is_aside(old))

    def edit(self, old: Turn, content: str, reasoning: str, keep_rest: bool) -> Turn:
        """Adds the edited turn as an alternative. With `keep_rest`, copies of the later turns follow it."""
        rest = self.path(old.id) if keep_rest else []
        texts = {"content": content, "reasoning": reasoning, "tool_calls": old.tool_calls, "tool": old.tool}
        last = new = self.show_instead(old, replace(Turn(parent=old.parent, role=old.role), **texts))
        for turn in rest:
            last = self.add(replace(turn, id=new_id(), parent=last.id, created=time.time()))
        return new

    def update(self, turn: Turn) -> None:
        self._place(turn)
        self.written.add(turn.id)

    def remove(self, turn: Turn) -> None:
        """Removes a turn with all that follows it."""
        doomed = [turn.id]
        for each in doomed:
            doomed += self._children.pop(each, [])
        self._children[turn.parent].remove(turn.id)
        for each in reversed(doomed):
            del self.turns[each]
            self.written.discard(each)
            self.removed.append(each)
            self._gone.add(each)
        if self.head.chosen.get(turn.parent) == turn.id and turn.parent in self.head.beside:
            self.head.chosen[turn.parent] = self.head.beside.pop(turn.parent)
        for shown in (self.head.chosen, self.head.beside):
            for parent in [parent for parent, child in shown.items() if child not in self.turns]:
                del shown[parent]
        self.shape += 1

    def children(self, parent: str) -> list[str]:
        return self._children.get(parent, [])

    def next_after(self, parent: str) -> Turn | None:
        """Returns the chosen child, or else the newest."""
        children, chosen = self.children(parent), self.head.chosen.get(parent)
        return self.turns[chosen if chosen in children else children[-1]] if children else None

    def partner(self, turn: Turn) -> Turn | None:
        """Returns the alternative that stands side by side with this turn, if any."""
        second, first = self.turns.get(self.head.beside.get(turn.parent, ROOT)), self.next_after(turn.parent)
        if not second or second is first:
            return None
        return first if turn.id == second.id else second

    def is_aside(self, turn: Turn) -> bool:
        """Returns whether the turn is the one of a pair that the chat does not go on with."""
        return self.head.beside.get(turn.parent) == turn.id and self.partner(turn) is not None

    def path(self, start: str = ROOT) -> list[Turn]:
        """Returns the chosen turns that follow `start`."""
        turns = []
        while turn := self.next_after(start):
            turns.append(turn)
            start = turn.id
        return turns

    def lineage(self, last: str) -> list[Turn]:
        """Returns the turns from the first one down to `last`."""
        turns = []
        while turn := self.turns.get(last):
            turns.append(turn)
            last = turn.parent
        return turns[::-1]

    def choose(self, turn: Turn) -> None:
        """Makes the chat go on with this turn. If it stood beside the chosen one, both stay shown."""
        if self.is_aside(turn) and (partner := self.partner(turn)):
            self.head.beside[turn.parent] = partner.id
            self.head.flipped ^= {turn.parent}
        self.head.chosen[turn.parent] = turn.id
        self.shape += 1

    def reveal(self, last: str) -> None:
        for turn in self.lineage(last):
            self.choose(turn)

    def alternative(self, turn: Turn, step: int) -> Turn | None:
        """Returns the next alternative (`step` 1) or the previous one (-1) that is not shown already."""
        siblings, partner = self.children(turn.parent)[::step], self.partner(turn)
        later = (self.turns[each] for each in siblings[siblings.index(turn.id) + 1 :])
        return next((each for each in later if each is not partner), None)

    def turn_to(self, turn: Turn, step: int) -> None:
        """Shows another alternative in this turn's place."""
        if other := self.alternative(turn, step):
            (self.head.beside if self.is_aside(turn) else self.head.chosen)[turn.parent] = other.id
            self.shape += 1

    def toggle_pair(self, turn: Turn) -> None:
        """Puts a neighbouring alternative beside the turn, or leaves only this turn of a pair."""
        other = None if self.partner(turn) else self.alternative(turn, -1) or self.alternative(turn, 1)
        self.choose(turn)
        self.head.beside.pop(turn.parent, None)
        if other:
            self.head.beside[turn.parent] = other.id
            self.put_first(min(turn, other, key=lambda each: self.children(each.parent).index(each.id)))
        self.shape += 1

    def put_first(self, turn: Turn) -> None:
        """Puts one turn of a pair on the left. Whatever later takes the place of either keeps that side."""
        flipped, parent = self.head.flipped, {turn.parent}
        self.head.flipped = flipped | parent if self.is_aside(turn) else flipped - parent
        self.shape += 1

    def rows(self) -> list[Row]:
        """Each column of a pair runs on through its tools' results."""
        rows: list[Row] = []
        turn = self.next_after(ROOT)
        while turn:
            if partner := self.partner(turn):
                pair = (partner, turn) if turn.parent in self.head.flipped else (turn, partner)
                rows.append(tuple(map(self._column, pair)))
                turn = self.next_after(self._column(turn)[-1])
            else:
                rows.append(((turn.id,),))
                turn = self.next_after(turn.id)
        return rows

    def messages(self, last: str, digest: str = "") -> list[Message]:
        """Returns the conversation down to `last`, for the model with that digest."""
        system = self.head.setup.system
        messages, unanswered = [Message("system", system)] if system.strip() else [], 0
        for turn in self.lineage(last):
            if turn.role == "assistant" and turn.empty:
                continue
            if turn.role != "tool":  # Templates refuse a call that has no result.
                messages += [Message("tool", _NOT_CALLED)] * unanswered
            unanswered = unanswered - 1 if turn.role == "tool" else len(turn.tool_calls)
            if turn.role == "user" and messages and messages[-1].role == "user":  # Some refuse two in a row.
                messages[-1] = Message("user", f"{messages[-1].content}\n\n{turn.content}")
            else:
                messages.append(turn.message(digest))
        return messages

    def pending_calls(self, last: str) -> list[ToolCall]:
        """Returns the calls that still need a result, if the conversation ends at `last`."""
        turn, answered = self.turns.get(last), 0
        while turn and turn.role == "tool":
            turn, answered = self.turns.get(turn.parent), answered + 1
        return turn.tool_calls[answered:] if turn else []

    def _column(self, turn: Turn) -> tuple[str, ...]:
        column = [turn.id]
        while (after := self.next_after(column[-1])) and after.role in ("assistant", "tool"):
            column.append(after.id)
        return tuple(column)

    def _place(self, turn: Turn) -> None:
        if turn.id not in self.turns:
            self._children.setdefault(turn.parent, []).append(turn.id)
            self.shape += 1
        self.turns[turn.id] = turn
