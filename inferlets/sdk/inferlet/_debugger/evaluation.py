"""Expressions and statements in a frame of the program."""

import ast
import functools
import sys
from types import CodeType, FrameType
from typing import Any, Literal

from inferlet._debugger import guard, ticks

BUDGET = 500_000

_FILE = "<debugger>"
_HARMLESS = "abs all any bool chr dict dir float format getattr hasattr id int isinstance len max min ord range repr round sorted str sum type vars"
_CHANGING = "add append appendleft clear close delattr discard exec extend insert next pop popitem popleft remove reverse send setattr setdefault shuffle sort update"


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "id", "") or getattr(call.func, "attr", "")


def classify(source: str) -> Literal["harmless", "expression", "statement"]:
    """What does not parse is harmless, since it never runs."""
    try:
        body = ast.parse(source.strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return "harmless"
    nodes = [node for statement in body for node in ast.walk(statement)]
    if (
        len(body) > 1
        or (body and not isinstance(body[0], ast.Expr))
        or any(isinstance(node, ast.NamedExpr) for node in nodes)
    ):
        return "statement"
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    harmless = all(isinstance(call.func, ast.Name) and _callee(call) in _HARMLESS.split() for call in calls)
    return "harmless" if harmless else "expression"


def is_target(source: str) -> bool:
    try:
        return isinstance(
            ast.parse(source.strip(), mode="eval").body, ast.Name | ast.Attribute | ast.Subscript
        )
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _compiled(tree: ast.Module | ast.Expression) -> CodeType:
    code = compile(tree, _FILE, "eval" if isinstance(tree, ast.Expression) else "exec", dont_inherit=True)
    ticks.watch(code)
    return code


@functools.lru_cache(256)
def _expression(source: str) -> CodeType:
    tree = ast.parse(source.strip(), _FILE, "eval")
    for node in ast.walk(tree):
        name = (
            ":=" if isinstance(node, ast.NamedExpr) else _callee(node) if isinstance(node, ast.Call) else ""
        )
        if name == ":=" or name in _CHANGING.split():
            raise ValueError(f"{name} would change the run, which only the console may do")
    return _compiled(tree)


def _globals(frame: FrameType | None) -> dict[str, Any]:
    return frame.f_globals if frame else vars(sys.modules.get("__inferlet__", sys))


def _scope(frame: FrameType | None) -> dict[str, Any]:
    """One dictionary, or a comprehension in the expression would not see the locals."""
    return {**_globals(frame), **(frame.f_locals if frame else {})}


def evaluate(frame: FrameType | None, source: str) -> Any:
    """Raises guard.Failed."""
    return guard.attempt(source, BUDGET, lambda: eval(_expression(source), _scope(frame)))


def execute(frame: FrameType | None, source: str) -> list[Any]:
    """Returns the value of its last statement, if that is an expression. Raises guard.Failed."""
    scope = _scope(frame)
    before = dict(scope)

    def run() -> list[Any]:
        tree = ast.parse(source.strip(), _FILE)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            del tree.body[-1]
        final = _compiled(ast.Expression(last.value)) if isinstance(last, ast.Expr) else None
        exec(_compiled(tree), scope)
        return [eval(final, scope)] if final else []

    try:
        return list(guard.attempt(source, BUDGET, run))
    finally:
        code, outer = frame and frame.f_code, _globals(frame)
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} if code else set()
        for name, value in scope.items():
            if name not in before or before[name] is not value:
                (frame.f_locals if frame and (name in own or name not in outer) else outer)[name] = value
