"""Finds calls whose result must be awaited and never can be.

The syntax shows which results are only used as plain values. ty then tells which of those are awaitable.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import parso

from workbench.assist.messages import Problem
from workbench.assist.type_checker import Diagnostic, line_starts

AWAITABLE = re.compile(r"`(?:types\.)?(Coroutine|CoroutineType|Future)\[")
_PROBE = "reveal_type("
_PLAIN_FUNCTIONS = {"print", "str", "repr", "format", "len", "int", "float", "sum", "list", "sorted", "send"}
_PLAIN_PLACES = {"fstring_expr", "arith_expr", "term", "factor", "for_stmt", "sync_comp_for", "with_item"}
_CONDITIONS = {"if_stmt", "while_stmt", "not_test", "assert_stmt"}
_STATEMENTS = {"simple_stmt", "suite", "file_input"}


class Call(NamedTuple):
    start: int
    end: int
    uses: list[Any]  # These nodes have the call's value: the call itself, or the reads of its variable.
    function: Any  # This function or module holds the call.


def _walk(node: Any) -> Iterator[Any]:
    yield node
    for child in getattr(node, "children", ()):
        yield from _walk(child)


def _is_call(node: Any) -> bool:
    if node.type not in ("atom_expr", "power") or node.children[0] == "await":
        return False
    return bool(node.children[-1].type == "trailer" and node.children[-1].children[0] == "(")


def _is_async(function: Any) -> bool:
    return bool(function.type == "funcdef" and function.parent.type.startswith("async"))


def _is_plain(use: Any) -> bool:
    """Returns whether the value is printed, computed with or returned from a coroutine, and so not awaited."""
    parent = use.parent
    if parent.type == "return_stmt":
        return _is_async(use.search_ancestor("funcdef", "lambdef") or parent)
    if parent.type == "comparison":
        return not any(each.get_code(False) in ("is", "is not", "in", "not in") for each in parent.children)
    brackets = parent.parent if parent.type == "arglist" else parent
    if brackets.type == "trailer" and brackets.children[0] == "(":
        return bool(brackets.get_previous_leaf().value in _PLAIN_FUNCTIONS)
    return parent.type in _PLAIN_PLACES


def _is_handed_on(use: Any) -> bool:
    """Returns whether a function other than `main` returns the value, for its caller to await."""
    function = use.search_ancestor("funcdef")
    return bool(use.parent.type == "return_stmt" and function and function.name.value != "main")


class Calls:
    """The calls in a source that are not awaited on the spot."""

    def __init__(self, source: str) -> None:
        self._source, self._starts = source, line_starts(source)
        nodes = list(_walk(parso.parse(source, version="3.14")))
        self._names: dict[str, list[Any]] = {}
        for node in nodes:
            if node.type == "name" and node.get_previous_leaf() != ".":
                self._names.setdefault(node.value, []).append(node)
        self._calls = [self._call(node) for node in nodes if _is_call(node)]
        self._probed: dict[int, Call] = {}  # The key is where the call starts in the probed source.

    def probed_source(self) -> str:
        """Returns the source with `reveal_type` around each call, so that ty reports the call's type."""
        edges = [(call.start, True, call) for call in self._calls]
        edges += [(call.end, False, call) for call in self._calls]
        pieces, done, added = [], 0, 0
        for offset, opens, call in sorted(edges, key=lambda edge: edge[:2]):
            pieces += [self._source[done:offset], _PROBE if opens else ")"]
            done, added = offset, added + len(pieces[-1])
            if opens:
                self._probed[offset + added] = call
        return "".join(pieces) + self._source[done:]

    def unawaited(self, diagnostics: list[Diagnostic], probes: list[Diagnostic]) -> Iterator[Problem]:
        """`diagnostics` are those of the source, and `probes` are those of the probed source."""
        misuses = [each for each in diagnostics if _is_misuse(each)]
        misused = {each.start for each in misuses}
        explained = set()
        for probe in probes:
            kind = AWAITABLE.match(probe.message.removeprefix("Revealed type: "))
            call = self._probed.get(probe.start)
            if probe.rule == "revealed-type" and kind and call and self._is_lost(call, kind[1], misused):
                explained |= {self._offset(use.start_pos) for use in call.uses}
                advice = "" if _is_async(call.function) else ", in an async function"
                yield Problem(call.start, call.end, f"This call needs await{advice}")
        for each in misuses:
            if each.start not in explained:
                yield Problem(each.start, each.end, "This value has not been awaited")

    def _is_lost(self, call: Call, kind: str, misused: set[int]) -> bool:
        # The work of a future goes on without `await`, so a program may drop one or test whether it has one.
        idle = set() if kind == "Future" else _STATEMENTS | _CONDITIONS
        if kind == "Future" and any(map(_is_handed_on, call.uses)):
            return False
        return bool(call.uses or idle) and all(
            _is_plain(use) or use.parent.type in idle or self._offset(use.start_pos) in misused
            for use in call.uses
        )

    def _offset(self, position: tuple[int, int]) -> int:
        return self._starts[position[0] - 1] + position[1]

    def _call(self, node: Any) -> Call:
        function = node.search_ancestor("funcdef", "lambdef", "classdef", "file_input")
        uses, statement = [node], node.parent
        if statement.type == "expr_stmt" and statement.children[1:] == ["=", node]:
            variable = statement.children[0]
            names = self._names.get(variable.value, []) if variable.type == "name" else []
            local = [name for name in names if function.start_pos <= name.start_pos < function.end_pos]
            if local and function.type == "funcdef":
                uses = [name for name in local if not name.is_definition()]
        return Call(self._offset(node.start_pos), self._offset(node.end_pos), uses, function)


def _is_misuse(diagnostic: Diagnostic) -> bool:
    """Returns whether ty says that an awaitable lacks what is asked of it."""
    if diagnostic.rule == "invalid-argument-type":
        expected, _, found = diagnostic.message.partition(", found ")
        return bool(AWAITABLE.match(found)) and not re.search("Coroutine|Future|Awaitable|Task", expected)
    rules = "missing-attribute", "not-subscriptable", "not-iterable"
    return diagnostic.rule in rules and bool(AWAITABLE.search(diagnostic.message))
