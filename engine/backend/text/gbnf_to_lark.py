"""Writes a GBNF grammar as a Lark grammar that allows exactly the same texts.

GBNF reads a character at a time. llguidance first cuts the text into terminals, and it never ends a terminal
while any terminal could take the next character. So with `[ \\n]*` as a terminal, a newline that must follow
it is never seen. A terminal for each character would be exact, but it makes every mask much slower.

Therefore each part without recursion is one terminal, unless it could take a character that might also begin
the next terminal. Such a part is *split*: it becomes part of a rule, and its own parts are judged in turn.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from engine.backend.text import lark
from engine.backend.text.gbnf import Node, Ranges

# A move has the characters that may come next, and their *joint*: the sequence or repeat that leads to them.
_Move = tuple[Node, frozenset[Node]]

_MOST_STEPS = 1_000_000  # The analysis gives up after about a second. Then every part is split.


def to_lark(rules: dict[str, Node]) -> str:
    regular = _regular(rules)
    if "root" not in regular:
        try:
            analysis = _Analysis(rules, regular)
            return _Writer(rules | analysis.rules, regular, analysis.split()).grammar()
        except (_TooLarge, RecursionError):
            regular = set()
    parts = (node for name in rules.keys() - regular for node in _walk(rules[name]))
    return _Writer(rules, regular, set(parts)).grammar()


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for part in node.parts:
        yield from _walk(part)


def _regular(rules: dict[str, Node]) -> set[str]:
    """Returns the names of the rules that lead to no recursion and to no token."""
    users: dict[str, list[str]] = defaultdict(list)
    waiting = dict.fromkeys(rules, 0)
    for name, body in rules.items():
        for node in _walk(body):
            if node.kind in ("name", "token"):
                users[node.text].append(name)
                waiting[name] += 1
    found = [name for name in rules if not waiting[name]]
    for name in found:
        for user in users[name]:
            waiting[user] -= 1
            found += [user] * (not waiting[user])
    return set(found)


class _TooLarge(Exception):
    pass


class _Ends(NamedTuple):
    """The characters and tokens with which a part can begin and end."""

    first: frozenset[Node] = frozenset()
    last: frozenset[Node] = frozenset()
    empty: bool = False  # The part may match no text.


class _Analysis:
    """Finds the parts to split. It runs an automaton whose states are the moves that can come next.

    The automaton does not count repeats, and a rule may return to any place that uses it. So it allows more
    texts than the grammar does, and it can only split too much.
    """

    def __init__(self, rules: dict[str, Node], regular: set[str]) -> None:
        self._steps = 0
        self._given, self._regular = rules, regular
        self._parents: dict[Node, Node] = {}
        self.rules = {name: self._expanded(body) for name, body in rules.items() if name not in regular}
        self._ends = dict.fromkeys(self.rules, _Ends())
        self._follows: dict[Node, list[_Move]] = defaultdict(list)
        before = None
        while before != self._ends:
            before = dict(self._ends)
            self._follows.clear()
            for name, body in reversed(self.rules.items()):
                self._ends[name] = self._link(body)

    def split(self) -> set[Node]:
        """Returns the parts that cannot be terminals."""
        rivals: dict[Node, list[frozenset[Node]]] = defaultdict(list)
        for group in self._rival_joints():
            for joint in group:
                rivals[joint].append(group)
        nodes = (node for body in self.rules.values() for node in _walk(body))
        pending, split = [node for node in nodes if node.kind in ("name", "token")], set[Node]()
        while pending:
            if (node := pending.pop()) not in split:
                split.add(node)
                pending += [self._parents.get(node, node), *itertools.chain(*rivals[node])]
                self._spend(sum(map(len, rivals[node])))
        return split

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooLarge

    def _expanded(self, node: Node) -> Node:
        """Copies a tree, with each regular rule written out. So every use of it is judged by itself."""
        self._spend(3)
        if node.kind == "name" and node.text in self._regular:
            return self._expanded(self._given[node.text])
        copy = replace(node, parts=list(map(self._expanded, node.parts)))
        self._parents |= dict.fromkeys(copy.parts, copy)
        return copy

    def _link(self, node: Node) -> _Ends:
        """Notes which characters may follow which inside a part."""
        self._spend(1)
        if node.kind == "name":
            return self._ends[node.text]
        if node.kind in ("character", "token"):
            return _Ends(frozenset([node]), frozenset([node]))
        parts = list(map(self._link, node.parts))
        if node.kind == "choice":
            firsts, lasts, empties = zip(*parts, strict=True)
            return _Ends(frozenset().union(*firsts), frozenset().union(*lasts), any(empties))
        if node.kind == "repeat":
            if node.most != 1:
                self._join(parts[0].last, node, parts[0].first)
            return parts[0]._replace(empty=parts[0].empty or not node.least)
        first, last, empty = _Ends(empty=True)
        for part in parts:
            self._join(last, node, part.first)
            first = first | part.first if empty else first
            last = last | part.last if part.empty else part.last
            empty &= part.empty
        return _Ends(first, last, empty)

    def _join(self, last: frozenset[Node], joint: Node, first: frozenset[Node]) -> None:
        self._spend(len(last))
        for node in last:
            self._follows[node].append((joint, first))

    def _rival_joints(self) -> set[frozenset[Node]]:
        """Returns each set of joints through which one text can go on with one character.

        If a terminal ends at one of them, terminals must end at all of them.
        """
        groups, seen = set(), set()
        pending = [frozenset([(self.rules["root"], self._ends["root"].first)])]
        while pending:
            by_ranges: dict[Ranges, list[tuple[Node, Node]]] = defaultdict(list)
            for joint, nodes in pending.pop():
                self._spend(len(nodes))
                for node in nodes:
                    by_ranges[node.ranges or ((-1, -1),)].append((joint, node))  # -1 stands for any token.
            for overlapping in self._overlaps(list(by_ranges)):
                taken = [move for ranges in overlapping for move in by_ranges[ranges]]
                moves = [move for _, node in taken for move in self._follows[node]]
                self._spend(len(taken) + len(moves))
                if len(joints := frozenset(joint for joint, _ in taken)) > 1:
                    groups.add(joints)
                if (state := frozenset(moves)) not in seen:
                    seen.add(state)
                    pending.append(state)
        return groups

    def _overlaps(self, sets: list[Ranges]) -> set[frozenset[Ranges]]:
        """Returns, for every character, the sets that hold it."""
        edges: dict[int, set[Ranges]] = defaultdict(set)
        for ranges in sets:
            for low, high in ranges:
                edges[low] ^= {ranges}
                edges[high + 1] ^= {ranges}
        self._spend(len(edges) * (1 + len(sets) // 32))
        inside = itertools.accumulate((edges[at] for at in sorted(edges)), lambda held, edge: held ^ edge)
        return {frozenset(each) for each in inside if each}


class _Writer:
    """Names are numbered, since GBNF allows names that Lark does not."""

    def __init__(self, rules: dict[str, Node], regular: set[str], split: set[Node]) -> None:
        self._rules, self._regular, self._split = rules, regular, split
        self._names = {name: f"{'R' if name in regular else 'r'}{index}" for index, name in enumerate(rules)}
        self._terminals: dict[str, str] = {}

    def grammar(self) -> str:
        lines = [f"start: {self._names['root']}"]
        for name, body in self._rules.items():
            lines.append(f"{self._names[name]}: {self._written(body, name not in self._regular)}")
        return "\n".join(lines + [f"{name}: {body}" for body, name in self._terminals.items()])

    def _written(self, node: Node, in_rule: bool) -> str:
        if node.kind in ("name", "token"):
            return self._names.get(node.text, node.text)
        if node.kind == "character":
            listed = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges)
            return f"/[{listed}]/" if listed else r"/[^\s\S]/"
        if in_rule and node not in self._split:
            body = self._written(node, False)
            return self._terminals.setdefault(body, f"T{len(self._terminals)}")
        if not node.parts or (node.text and not in_rule):
            return lark.literal(node.text)
        parts = (" | " if node.kind == "choice" else " ").join(self._written(p, in_rule) for p in node.parts)
        if node.kind != "repeat":
            return f"({parts})"
        signs = {(0, None): "*", (1, None): "+", (0, 1): "?"}
        return f"({parts}){signs.get((node.least, node.most), f'{{{node.least},{node.most or str()}}}')}"
