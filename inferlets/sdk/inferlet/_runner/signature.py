"""The parameters of `main`, read from the syntax tree without running anything."""

import ast
import math
from dataclasses import dataclass
from typing import Any

from inferlet._runner import shapes

_KINDS = ("str", "int", "float", "bool")
_SUPPORTED = "str, int, float, bool, File, Array, Literal[...], list[T], T | None, or nested lists and dicts"


class SignatureError(Exception):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Parameter:
    """Its fields are those of the engine's `Parameter`."""

    name: str
    kind: str = "str"
    choices: list[Any] | None = None
    many: bool = False
    nullable: bool = False
    required: bool = False
    default: Any = None
    default_code: str | None = None
    shape: str = ""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


def find_main(tree: ast.Module) -> ast.AsyncFunctionDef | ast.FunctionDef:
    """Returns `main`, unless a line such as `__main__ = probe` names another function."""
    name = chosen.id if isinstance(chosen := _top_level_names(tree).get("__main__"), ast.Name) else "main"
    mains = [
        node
        for node in tree.body
        if isinstance(node, ast.AsyncFunctionDef | ast.FunctionDef) and node.name == name
    ]
    if not mains:
        raise SignatureError("an inferlet needs a function `async def main(...)` at its top level", 1)
    return mains[-1]


def read_parameters(tree: ast.Module) -> list[Parameter]:
    main = find_main(tree)
    arguments = main.args
    if arguments.posonlyargs:
        raise SignatureError("main's parameters are passed by name, so remove the `/`", main.lineno)
    names = _top_level_names(tree)
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(arguments.args + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True)
    return [_parameter(argument, default, names) for argument, default in pairs]


def _top_level_names(tree: ast.Module) -> dict[str, ast.expr]:
    """Constants and type aliases, which a signature may refer to."""
    names = {}
    for node in tree.body:
        match node:
            case (
                ast.Assign(targets=[ast.Name(name)], value=value)
                | ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value)
                | ast.TypeAlias(name=ast.Name(name), value=value)
            ):
                names[name] = value
            case ast.ClassDef(name, [ast.Name("TypedDict") | ast.Attribute(attr="TypedDict")]):
                names[name] = ast.Name("dict")
    return names


def _parameter(argument: ast.arg, default: ast.expr | None, names: dict[str, ast.expr]) -> Parameter:
    parameter = Parameter(argument.arg, required=default is None)
    if default is not None:
        try:
            parameter.default = _constant(
                names.get(default.id, default) if isinstance(default, ast.Name) else default
            )
            parameter.nullable = parameter.default is None
        except (ValueError, TypeError):
            parameter.default_code = ast.unparse(default)
    if argument.annotation is None:
        parameter.many = isinstance(parameter.default, list)
        example = parameter.default[0] if parameter.many and parameter.default else parameter.default
        parameter.kind = kind if (kind := type(example).__name__) in _KINDS else "str"
        return parameter
    try:
        _annotate(argument.annotation, parameter, names)
    except (ValueError, TypeError, SyntaxError, RecursionError):
        raise SignatureError(
            f"main's parameter {argument.arg!r} has the type {ast.unparse(argument.annotation)}; use {_SUPPORTED}",
            argument.lineno,
        ) from None
    if parameter.kind == "file" and (parameter.default or parameter.default_code):
        text = (
            f"main's parameter {argument.arg!r} is a file that the user picks, so it can default only to None"
        )
        raise SignatureError(text, argument.lineno)
    if parameter.kind in ("json", "array") and default is not None and parameter.default is not None:
        parameter.default, parameter.default_code = None, ast.unparse(default)
    return parameter


def _annotate(node: ast.expr, parameter: Parameter, names: dict[str, ast.expr]) -> None:
    """A type that flags cannot spell is given as JSON. Raises ValueError if JSON cannot have it either."""
    nullable = parameter.nullable
    try:
        _apply(node, parameter, names)
    except ValueError:
        shape = shapes.read(node, names)
        if not shape.startswith(shapes.CONTAINERS):
            raise
        parameter.kind, parameter.shape, parameter.many = "json", shape.removesuffix(" | None"), False
        parameter.nullable = nullable or shape != parameter.shape


def _constant(node: ast.expr) -> Any:
    """A literal that JSON can carry. Raises ValueError for anything else."""
    value = ast.literal_eval(node)
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str):
            item.encode()
        elif item is not None and not (
            isinstance(item, int | float) and abs(item) < 2**63 and math.isfinite(item)
        ):
            raise ValueError
    return list(value) if isinstance(value, tuple) else value


def _apply(node: ast.expr, parameter: Parameter, names: dict[str, ast.expr]) -> None:
    """Fill in what the annotation `node` says. Raises ValueError if it is not one that we support."""
    match node:
        case ast.Name(name) if name in _KINDS:
            parameter.kind = name
        case ast.Name("File") | ast.Attribute(attr="File"):
            parameter.kind = "file"
        case ast.Name("Array") | ast.Attribute(attr="Array"):
            parameter.kind = "array"
        case ast.Name(name) if name in names:
            _apply(names[name], parameter, names)
        case ast.Constant(str(code)):
            _apply(ast.parse(code, mode="eval").body, parameter, names)
        case ast.BinOp(inner, ast.BitOr(), ast.Constant(None)) | ast.BinOp(
            ast.Constant(None), ast.BitOr(), inner
        ):
            parameter.nullable = True
            _apply(inner, parameter, names)
        case ast.Subscript(ast.Name(generic) | ast.Attribute(attr=generic), inner):
            _apply_generic(generic, inner, parameter, names)
        case _:
            raise ValueError


def _apply_generic(generic: str, inner: ast.expr, parameter: Parameter, names: dict[str, ast.expr]) -> None:
    if generic == "Literal":
        values = _constant(inner)
        parameter.choices = values if isinstance(values, list) else [values]
        return
    if generic == "Optional":
        parameter.nullable = True
    elif generic in ("list", "List") and not parameter.many:
        parameter.many = True
    else:
        raise ValueError
    _apply(inner, parameter, names)
