"""Finds the source text of a function or a class, in its file or its notebook cell."""

import ast
import inspect
import linecache
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Node = _Function | ast.ClassDef

_texts = WeakKeyDictionary[FunctionType, tuple[CodeType, list[str]]]()


class CannotTravel(ValueError):
    """The message goes on from a name, as in "`df` is a DataFrame, …"."""


class Definition(NamedTuple):
    """A statement that defines one name at the top level of a program."""

    text: str
    place: str = ""  # This is the file or the cell of the text. It is empty if we wrote the text.
    line: int = 0

    def names(self) -> tuple[list[str], list[str]]:
        """Returns the globals that the statement needs to be executed, and all that it ever uses."""
        at_once: set[str] = set()
        ever: set[str] = set()
        pending = [(symtable.symtable(self.text, "<cell>", "exec"), True)]
        while pending:
            table, now = pending.pop()
            used = {
                each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
            }
            ever |= used
            at_once |= used if now else set()
            pending += [(each, now and not _is_body(each)) for each in table.get_children()]
        return sorted(at_once), sorted(ever)


def _is_body(table: symtable.SymbolTable) -> bool:
    comprehensions = "listcomp", "setcomp", "dictcomp", "genexpr"
    return table.get_type() == "function" and table.get_name() not in comprehensions


def of_function(name: str, value: Any, spell: Callable[[Any], str]) -> Definition:
    """Defines the function under `name`. `spell` gives the code of a default value."""
    function = inspect.unwrap(value)
    code = function.__code__
    if code.co_freevars:
        raise CannotTravel(
            f"is a closure: it uses `{code.co_freevars[0]}` of the function around it. "
            "Pass that as a parameter, or define it at the top level"
        )
    lines = _lines(function)
    nodes = [node for node in _nodes(lines) if isinstance(node, _Function) and _compiles_to(node, code)]
    if len(nodes) > 1:
        raise CannotTravel("is one of several lambdas on its line. Define it with `def`")
    if not nodes:
        raise CannotTravel(
            "has no source text that Python can find, as under `%%time` or `exec`. "
            "Define it in a plain cell or a file, or give the program as text"
        )
    if function is not value and not getattr(nodes[0], "decorator_list", None):
        raise CannotTravel("is wrapped by a call. Write the wrapper as a decorator above its `def`")
    return _cut(name, nodes[0], lines, _place(code.co_filename), list(_defaults(nodes[0], function, spell)))


def of_class(name: str, value: type, space: dict[str, Any]) -> Definition:
    """Python does not note a class's cell. So it is that of a method, or else the last to define the name."""
    methods = [each for each in vars(value).values() if isinstance(each, FunctionType)]
    sources = [(_place(each.__code__.co_filename), _lines(each), each.__code__) for each in methods]
    cells = [(f"Cell In[{n}]", cell.splitlines(True), None) for n, cell in enumerate(space.get("_ih", ()))]
    file = space.get("__file__", "")
    for place, lines, code in [*sources, *reversed(cells), (file, linecache.getlines(file), None)]:
        nodes = (
            each for each in _nodes(lines) if isinstance(each, ast.ClassDef) and each.name == value.__name__
        )
        for node in sorted(nodes, key=lambda node: (node.col_offset, -node.lineno)):
            if code is None or node.lineno <= code.co_firstlineno <= (node.end_lineno or 0):
                return _cut(name, node, lines, place, [])
    raise CannotTravel("is a class without source text. Define it with a `class` statement")


def _lines(function: FunctionType) -> list[str]:
    """Returns the lines of its cell or file. They are read again only once the function has new code.

    So a reloaded module gives its new text, and a script that is edited while it runs keeps its old one.
    """
    if function not in _texts or _texts[function][0] is not function.__code__:
        try:
            _texts[function] = function.__code__, inspect.findsource(function)[0]
        except (OSError, TypeError):
            return []
    return _texts[function][1]


def _place(file: str) -> str:
    """Names a cell as IPython's own tracebacks do."""
    with suppress(KeyError, AttributeError, TypeError):
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(file))
    return file


def _nodes(lines: list[str]) -> Iterator[ast.AST]:
    with suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse("".join(lines)))


def _first_line(node: _Node) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])


def _compiles_to(node: _Function, code: CodeType) -> bool:
    return (getattr(node, "name", "<lambda>"), _first_line(node)) == (code.co_name, code.co_firstlineno)


def _defaults(
    node: _Function, function: FunctionType, spell: Callable[[Any], str]
) -> Iterator[tuple[ast.expr, str]]:
    """A default keeps the value that it had at the `def`, even if a later cell has changed what it names."""
    keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    pairs = [(each, (function.__kwdefaults__ or {})[arg.arg]) for arg, each in keywords if each]
    for default, value in [*zip(node.args.defaults, function.__defaults__ or (), strict=False), *pairs]:
        if any(isinstance(each, ast.Name) for each in ast.walk(default)):
            with suppress(CannotTravel):  # Its names must then come along themselves.
                yield default, spell(value)


def _cut(
    name: str, node: _Node, lines: list[str], place: str, changes: list[tuple[ast.expr, str]]
) -> Definition:
    """Takes the node's lines, with the same line breaks, and moves them to the left margin."""
    first, rows = _first_line(node), [line.encode() for line in lines]  # Columns count bytes.
    rows = rows[: node.end_lineno]
    rows[-1] = rows[-1].rstrip(b"\n")
    if isinstance(node, ast.Lambda):
        rows[-1] = rows[-1][: node.end_col_offset]
    for old, new in sorted(
        changes, key=lambda change: (change[0].lineno, change[0].col_offset), reverse=True
    ):
        start, end = old.lineno - 1, (old.end_lineno or 0) - 1
        head, tail = rows[start][: old.col_offset], rows[end][old.end_col_offset :]
        rows[start : end + 1] = [head + new.encode(), *[b""] * (end - start)]
        rows[start:end] = [row + b"\n" for row in rows[start:end]]
        rows[end] += tail
    if isinstance(node, ast.Lambda):
        text = b"".join(rows[first - 1 :])[node.col_offset :].decode()
        return Definition(f"{name} = ({text})" if "\n" in text else f"{name} = {text}", place, first)
    margin, texts = rows[node.lineno - 1][: node.col_offset], (ast.Constant, ast.JoinedStr)
    strings = (each for each in ast.walk(node) if isinstance(each, texts))
    inside = {number for each in strings for number in range(each.lineno, each.end_lineno or 0)}
    kept = [row if n in inside else row.removeprefix(margin) for n, row in enumerate(rows)]
    keyword = "class" if isinstance(node, ast.ClassDef) else "def"
    if name != node.name:
        before, _, after = kept[node.lineno - 1].decode().partition(keyword)
        kept[node.lineno - 1] = (before + keyword + after.replace(node.name, name, 1)).encode()
    return Definition(b"".join(kept[first - 1 :]).decode(), place, first)
