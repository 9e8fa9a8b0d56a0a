"""Rewrites a template's outermost loops, so that they report what they read and can begin in the middle.

In Jinja, what an iteration assigns ends with it. Only the attributes of namespaces, and objects such as
generators, take anything to the next iteration. A loop that uses what this file does not follow stays as it is.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from engine.backend.text.resuming.rendering import LOOP_ATTRIBUTES, Input, Loop, Resumable, filter_name
from engine.backend.text.resuming.searches import end_searches

_PREFIX = "_resumed_loop_"
# These run code, or change how text is written, in ways that the source of a loop does not show.
_OPAQUE: Any = (
    nodes.Block,
    nodes.Extends,
    nodes.Include,
    nodes.Import,
    nodes.FromImport,
    nodes.EvalContextModifier,
)


class _NotResumable(Exception):
    pass


def resumable(environment: jinja2.Environment, source: str) -> Resumable:
    """The environment must have `rendering.FILTERS`."""
    tree, loops = environment.parse(source), list[Loop]()
    if not (tree.find(_OPAQUE) or _PREFIX in source or "loop" in _assigned([tree])):
        end_searches(tree)
        tree.body = list(_rewritten(tree.body, _macros_of(tree), loops))
    tree.set_lineno(1).set_environment(environment)
    return Resumable(environment.from_string(tree), loops)


def _rewritten(body: list[Any], macros: dict[str, nodes.Macro], loops: list[Loop]) -> Iterator[nodes.Node]:
    """Only loops that write straight to the output are rewritten. Each of those runs at most once."""
    for node in body:
        if isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = list(_rewritten(branch.body, macros, loops))
            node.else_ = list(_rewritten(node.else_, macros, loops))
        try:
            yield _resumed(node, macros, loops) if isinstance(node, nodes.For) else node
        except _NotResumable:
            yield node


def _resumed(loop: nodes.For, macros: dict[str, nodes.Macro], loops: list[Loop]) -> nodes.If:
    if loop.else_ or loop.test or loop.recursive or any(_within([loop], (nodes.Macro, nodes.CallBlock))):
        raise _NotResumable
    twin = deepcopy(loop, {id(loop.environment): loop.environment})
    watcher = _Watcher(twin, macros)
    body, plan, number = watcher.watched(twin.body), watcher.plan(), nodes.Const(len(loops))
    loops.append(plan)
    # A scope of its own reads the inputs. A new name in another scope could change how Jinja resolves it.
    begin = _call("begin", number, *(nodes.Name(name, "load") for name in plan.names))
    targets = nodes.Tuple(
        [twin.target, *(nodes.Name(_PREFIX + each, "store") for each in LOOP_ATTRIBUTES)], "store"
    )
    resumed = nodes.For(targets, _call("iterate", number), body, [], None, False)
    test, loop.iter = _call("hold", loop.iter), _call("held", nodes.Const(None))
    return nodes.If(test, [nodes.With([], [], [nodes.ExprStmt(begin)]), resumed], [], [loop])


def _call(method: str, first: nodes.Node, *others: nodes.Node) -> nodes.Filter:
    return nodes.Filter(first, filter_name(method), list(others), [], None, None)


def _within(roots: Iterable[nodes.Node], kind: Any) -> Iterator[Any]:
    for root in roots:
        yield from [root] * isinstance(root, kind)
        yield from root.find_all(kind)


def _assigned(roots: Iterable[nodes.Node]) -> set[str]:
    return {each.name for each in _within(roots, nodes.Name) if each.ctx != "load"}


def _macros_of(tree: nodes.Template) -> dict[str, nodes.Macro]:
    """Returns the macros whose names can mean no other macro."""
    every, assigned = list(tree.find_all(nodes.Macro)), _assigned([tree])
    counts = Counter(each.name for each in every)
    return {each.name: each for each in every if counts[each.name] == 1 and each.name not in assigned}


def _reached(body: list[nodes.Node], macros: dict[str, nodes.Macro]) -> dict[str, nodes.Macro]:
    reached: dict[str, nodes.Macro] = {}
    pending = list(body)
    while pending:
        for name in {
            each.name for each in _within([pending.pop()], nodes.Name)
        } & macros.keys() - reached.keys():
            reached[name] = macros[name]
            pending.append(macros[name])
    return reached


class _Watcher(NodeTransformer):
    """Finds a loop's inputs, and has its body report each use of one."""

    def __init__(self, loop: nodes.For, macros: dict[str, nodes.Macro]) -> None:
        self._macros = _reached(loop.body, macros)
        self._written = {each.attr for each in _within([*loop.body, *self._macros.values()], nodes.NSRef)}
        self._inputs: dict[Input, int] = {}
        self._unwatched: set[int] = set()
        self._carried: dict[Input, None] = {}
        self._own = _assigned([loop.target])  # These names never mean anything outside.
        self._unsure = _assigned(loop.body)  # These do until they are assigned.
        self._depth = 0  # So many inner loops stand between the current node and this loop.

    def watched(self, body: list[Any]) -> list[Any]:
        return [self.visit(each) for each in body]

    def plan(self) -> Loop:
        """Call this after `watched`. Macros stay as they are, so all that they read is unwatched."""
        for macro in self._macros.values():
            twin = deepcopy(macro, {id(macro.environment): macro.environment})
            self._own, self._depth = set(), 1
            self._unsure = {each.name for each in twin.find_all(nodes.Name)}
            self.watched(twin.defaults)
            self._own = _assigned(twin.args)
            self.watched(twin.body)
        names = tuple(dict.fromkeys(each.name for each in self._inputs))
        return Loop(
            names, tuple(self._inputs), tuple(self._unwatched), tuple(self._carried), frozenset(self._macros)
        )

    def _input(self, node: nodes.Node) -> Input | None:
        match node:
            case nodes.Name(name=name, ctx="load") if name != "loop" and name not in self._own:
                return Input(name)
            case nodes.Getattr(node=nodes.Name() as holder, attr=attribute) if found := self._input(holder):
                return found._replace(attribute=attribute)
            case nodes.Filter(name="length", args=[], kwargs=[], dyn_args=None, dyn_kwargs=None) if node.node:
                if (
                    (found := self._input(node.node))
                    and not found.is_length
                    and found.attribute not in self._written
                ):
                    return found._replace(is_length=True)
        return None

    def _is_watchable(self, found: Input) -> bool:
        """Returns whether each use has the value that the input had when the loop began."""
        return found.name not in self._unsure and found.attribute not in self._written

    def _number(self, found: Input) -> nodes.Const:
        return nodes.Const(self._inputs.setdefault(found, len(self._inputs)))

    def _keep(self, found: Input) -> None:
        self._unwatched.add(self._number(found).value)
        if found.attribute in self._written:
            self._carried[found] = None

    def _use(self, node: nodes.Node) -> nodes.Node:
        if not (found := self._input(node)):
            return self.generic_visit(node)
        if self._is_watchable(found):
            return _call("read", node, self._number(found))
        self._keep(found)
        return node

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        if node.name == "loop" and not self._depth:
            raise _NotResumable
        return self._use(node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        return self._use(node)

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        match node.node:
            case nodes.Name(name="loop") if not self._depth and node.attr in LOOP_ATTRIBUTES:
                return nodes.Name(_PREFIX + node.attr, "load")
        return self._use(node)

    def visit_NSRef(self, node: nodes.NSRef) -> nodes.Node:
        if node.name not in self._own:
            self._keep(Input(node.name, node.attr))
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        if not isinstance(method := node.node, nodes.Getattr) or method.attr in self._written:
            return self.generic_visit(node)
        holder, node.node = self.visit(method.node), nodes.Const(None)  # A method may use all of its object.
        self.generic_visit(node)
        method.node, node.node = holder, method
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        found = self._input(node.node)
        if found and self._is_watchable(found) and not isinstance(node.arg, nodes.Slice):
            return _call("item", node.node, self.visit(node.arg), self._number(found))
        return self.generic_visit(node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        """Qwen's templates compare each index with that of the last question, which changes at each turn."""
        if len(node.ops) == 1 and (operator := node.ops[0].op) not in ("in", "notin"):
            sides: list[nodes.Node] = [node.expr, node.ops[0].expr]
            for index in (1, 0):
                if (found := self._input(_without_offset(sides[index]))) and self._is_watchable(found):
                    sides[1 - index] = self.visit(sides[1 - index])
                    facts = nodes.Const(operator), self._number(found), nodes.Const(not index)
                    return _call("compare", *sides, *facts)
        return self.generic_visit(node)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """`loop` means the inner loop only in its body."""
        node.iter, node.else_ = self.visit(node.iter), self.watched(node.else_)
        if node.test and any(each.name == "loop" for each in _within([node.test], nodes.Name)):
            raise _NotResumable
        node.test = node.test and self.visit(node.test)
        self._depth += 1
        node.body = self.watched(node.body)
        self._depth -= 1
        return node


def _without_offset(node: nodes.Node) -> nodes.Node:
    match node:
        case nodes.Add(right=nodes.Const(value=int())) | nodes.Sub(right=nodes.Const(value=int())):
            return node.left
    return node
