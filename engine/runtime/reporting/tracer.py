"""Finds the contexts behind a guest's bare passes, so that clients can show them like any other run's.

The tokens of a run form a tree, and a context is a path that only grows or is rewound. A pass joins the
tree by the write id of the slot that it follows, not by its text.
"""

import weakref

from msgspec import Struct

from engine.protocol import events
from engine.protocol.values import Choice, Distribution, Priority, WriteId
from engine.resources.pages import Slots
from engine.runtime.ids import Ids
from engine.runtime.reporting.pass_events import submission
from engine.runtime.reporting.run_events import Caller, RunEvents
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import EMBEDDED, PAGE_SIZE, Pass


class _Context(Struct, eq=False):
    id: int
    last_event: int | None = None
    unsent: list[int] = []  # These tokens go into its next TokensAdded.
    origin: events.Origin = "text"


class _Node(Struct, eq=False, weakref=True):
    token: int
    context: _Context
    length: int  # This is the context's length up to and including this token.
    next: "_Node | None" = None  # This is the next token of the same context.
    forks: "list[_Node] | None" = None
    written: bool = False  # The token is in a slot, and was not only drawn.
    resting: bool = False  # A pass ended here, or asked for this token's logits.
    read: bool = False
    rewound: bool = False

    def children(self, token: int) -> "list[_Node]":
        return [child for child in (self.next, *(self.forks or ())) if child and child.token == token]


class _Write(Struct, eq=False):
    node: _Node
    cell: int
    drawn: _Node | None = None  # The engine drew this token from the write's logits.


def _places(writes: list[_Write]) -> list[tuple[int, int, int]]:
    """Groups the writes into stretches that lie in one context, as (context, first index, count)."""
    places: list[tuple[int, int, int]] = []
    for write in writes:
        context, index, count = write.node.context.id, write.node.length - 1, 0
        if places and places[-1][0] == context and sum(places[-1][1:]) == index:
            _, index, count = places.pop()
        places.append((context, index, count + 1))
    return places


class Places(Struct):
    """Where the inputs of one pass are in the tree."""

    tracer: "Tracer"
    event: events.PassSubmitted
    writes: list[_Write]
    caller: Caller

    def place_of(self, index: int) -> tuple[int, int]:
        """Returns the context of an input, and that context's length up to and including the input."""
        node = self.writes[index].node
        return node.context.id, node.length


class Tracer:
    def __init__(self, run: RunEvents, model: ServedModel, ids: Ids) -> None:
        self._events = run
        self._ids = ids
        self._model = model
        self._writes: dict[WriteId, _Write] = {}
        self._prune_at = 1024
        self._roots: weakref.WeakValueDictionary[int, _Node] = weakref.WeakValueDictionary()
        self._adding: _Context | None = None
        self._overwritten: set[_Node] = set()  # The pass that is being followed overwrites these.

    def follow(
        self, work: Pass, slots: Slots, follows: list[int] | None, priority: Priority, caller: Caller
    ) -> Places:
        """Adds a pass's inputs to the tree, and emits its events.

        `slots` are the pass's slots as they were before it. `follows` gives the slot that each input follows.
        It is None if each input follows the slot right before it.
        """
        inputs, start = work.inputs, work.inputs.start
        tokens, pages = inputs.tokens.tolist(), inputs.pages.tolist()
        self._events.spell_out(self._model, tokens)
        befores = follows or range(start - 1, start + len(tokens) - 1)
        anchors = {slot: self._anchor(slots, slot, pages, caller) for slot in befores if slot < start}
        breaks = (index for index, slot in enumerate(befores) if index and slot != start + index - 1)
        chain = next(breaks, len(tokens))
        known = self._repeated(anchors[befores[0]], tokens[: min(chain, PAGE_SIZE + 1)], len(tokens))
        replaced = (self._writes.get(slot[2:4]) for slot in slots[start:].tolist())
        self._overwritten = {write.node for write in replaced if write}
        writes: list[_Write] = []
        for index, (token, slot) in enumerate(zip(tokens, befores, strict=True)):
            before = anchors[slot] if slot < start else writes[slot - start]
            node = known[index] if index < len(known) else self._add(before, token, None, caller)
            page, offset = divmod(start + index, PAGE_SIZE)
            node.written = True
            writes.append(_Write(node, pages[page] * PAGE_SIZE + offset))
            self._writes[work.id, index] = writes[-1]
        self._flush(caller)
        self._overwritten.clear()
        for index in (*inputs.outputs, -1):
            writes[index].node.resting = True
        return self._submitted(work, slots, writes, priority, caller)

    def knows(self, write: WriteId) -> bool:
        return write in self._writes and not self._writes[write].node.rewound

    def follow_step(self, work: Pass, after: WriteId, priority: Priority, caller: Caller) -> Places:
        """Is a fast `follow` for one input that goes into a fresh slot after a known write."""
        inputs, before = work.inputs, self._writes[after]
        token, node = inputs.tokens.item(), before.drawn
        if not (node and node.token == token and not node.written and not node.rewound):
            self._events.spell_out(self._model, [token])
            (node,) = self._repeated(before, [token], 1) or [self._add(before, token, None, caller)]
            self._flush(caller)
        node.written = node.resting = True
        cell = inputs.pages.item(-1) * PAGE_SIZE + inputs.start % PAGE_SIZE
        write = self._writes[work.id, 0] = _Write(node, cell)
        return self._submitted(work, after, [write], priority, caller)

    def note(
        self, places: Places, index: int, distribution: Distribution, choices: list[Choice], moment: int
    ) -> None:
        """Emits the events for the logits of one input.

        The first draw after a pass's last input joins the context, since the guest will most likely keep it.
        """
        write, caller, pass_id = places.writes[index], places.caller, places.event.pass_id
        node = write.node
        if node.rewound:
            return
        node.read = True
        named = (choices[0] if choices else distribution).ids
        if len(choices) > 1:
            named = named + [choice.token for choice in choices[1:]]
        self._events.spell_out(self._model, named)
        joins = bool(choices) and index == len(places.writes) - 1
        if not joins or len(choices) > 1:
            drawn = tuple(choice.token for choice in choices[joins:])
            read = events.DistributionRead(node.context.id, distribution, pass_id, caller.site, node.length)
            read.drawn, read.row, read.moment = drawn, index, moment
            self._emit(node.context, read, caller)
        if joins:
            choice = choices[0]
            write.drawn = chosen = self._grow(write, choice.token, caller)
            chosen.resting = True
            text = self._model.tokenizer.pieces[choice.token].decode(errors="backslashreplace")
            event = events.TokenChosen(chosen.context.id, text, choice, pass_id, caller.site, index, moment)
            self._emit(chosen.context, event, caller)

    def _submitted(
        self, work: Pass, cache: Slots | WriteId, writes: list[_Write], priority: Priority, caller: Caller
    ) -> Places:
        last = writes[-1].node
        event = submission(work, self._model.name, last.context.id, cache, priority, caller.site)
        event.moment = self._events.note_pass(caller)
        if len(writes) > 1 or last.length != event.position + 1:
            places = _places(writes)
            event.places = None if places == [(last.context.id, event.position, len(writes))] else places
        self._emit(last.context, event, caller)
        if len(self._writes) > self._prune_at:
            self._prune()
        return Places(self, event, writes, caller)

    def _anchor(self, cached: Slots, slot: int, pages: list[int], caller: Caller) -> _Write | None:
        """Returns the write at `slot`. It first adds slots that the run did not write, such as imports."""
        first, before = slot + 1, None
        while first and before is None:
            before = self._writes.get(cached.item(first - 1)[2:4])
            if before is None or before.node.rewound:
                first, before = first - 1, None
        new = [(index, *cached.item(index)[:4]) for index in range(first, slot + 1)]
        self._events.spell_out(self._model, [token for _, token, _, pass_id, _ in new if pass_id])
        for index, token, _, pass_id, row in new:
            if pass_id:
                node = self._add(before, token, "imported", caller)
                node.written, cell = True, pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE
                before = self._writes[pass_id, row] = _Write(node, cell)
        return before

    def _repeated(self, before: _Write | None, tokens: list[int], total: int) -> list[_Node]:
        """Returns the nodes of the first inputs, if the tree has them already.

        They are the token just drawn, or the partly filled page that Pie's SDKs compute again after a fork.
        """

        def longest(candidates: list[_Node], index: int, after_read: bool) -> list[_Node]:
            best: list[_Node] = []
            for node in candidates:
                # The guest's own choice is never merged: two forks that choose alike are still two.
                if node.rewound or (after_read and node.written and index == total - 1):
                    continue
                more = node.children(tokens[index + 1]) if index + 1 < len(tokens) else []
                rest = longest(more, index + 1, node.read)
                if (rest or node.resting) and len(rest) >= len(best):
                    best = [node, *rest]
            return best

        if before is None:
            return longest(list(filter(None, [self._roots.get(tokens[0])])), 0, False)
        if before.drawn and before.drawn.token == tokens[0]:
            return longest([before.drawn], 0, False)
        return longest(before.node.children(tokens[0]), 0, before.node.read)

    def _add(self, before: _Write | None, token: int, origin: events.Origin | None, caller: Caller) -> _Node:
        node = self._grow(before, token, caller)
        origin = origin or ("appended" if before and before.node.read and token != EMBEDDED else "text")
        if self._adding is not node.context or node.context.origin != origin:
            self._flush(caller)
        self._adding, node.context.origin = node.context, origin
        node.context.unsent.append(token)
        return node

    def _grow(self, before: _Write | None, token: int, caller: Caller) -> _Node:
        if before is None:
            node = self._roots[token] = _Node(token, self._open(None, caller), 1)
            return node
        parent = before.node
        if parent.next and (gone := self._abandoned(before)):
            self._flush(caller)
            rewound = events.Rewound(parent.context.id, len(gone), self._events.tape.length)
            self._emit(parent.context, rewound, caller)
            for node in gone:
                node.rewound = True
            parent.next = None
        if parent.next is None:
            node = parent.next = _Node(token, parent.context, parent.length + 1)
        else:
            node = _Node(token, self._open(parent, caller), parent.length + 1)
            parent.forks = [*(parent.forks or ())[-PAGE_SIZE:], node]
        return node

    def _abandoned(self, before: _Write) -> list[_Node]:
        """Returns the nodes after `before`, if the guest has overwritten them or has ignored that draw."""
        node, gone = before.node.next, []
        if node in self._overwritten or (node and node is before.drawn and not node.written):
            while node:
                gone.append(node)
                node = node.next
        return gone

    def _open(self, parent: _Node | None, caller: Caller) -> _Context:
        self._flush(caller)
        context = _Context(next(self._ids.contexts), parent.context.last_event if parent else None)
        origin, length = (parent.context.id, parent.length) if parent else (None, 0)
        opened = events.ContextOpened(context.id, self._model.name, origin, length, caller.site)
        self._emit(context, opened, caller)
        return context

    def _flush(self, caller: Caller) -> None:
        if context := self._adding:
            self._adding, moment = None, self._events.tape.length
            added = events.TokensAdded(context.id, context.unsent, context.origin, caller.site, None, moment)
            self._emit(context, added, caller)
            context.unsent = []

    def _emit(self, context: _Context, event: events.Event, caller: Caller) -> None:
        context.last_event = self._events.emit(event, caller, context.last_event)

    def _prune(self) -> None:
        """Forgets the writes that have left their cells. A copy of such a write then counts as imported."""
        contains = self._model.pool.contains
        self._writes = {key: write for key, write in self._writes.items() if contains(write.cell, key)}
        self._prune_at = 2 * len(self._writes) + 1024
