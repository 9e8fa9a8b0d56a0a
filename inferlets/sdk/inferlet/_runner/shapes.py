"""The types of parameters that hold nested data. A *shape* is such a type as text, as in `list[dict]`."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_SCALARS = {"str": "a text", "int": "a whole number", "float": "a number", "bool": "true or false"}
_SYNONYMS = {"List": "list", "Sequence": "list", "Dict": "dict", "Mapping": "dict", "Tuple": "tuple"}
_SYNONYMS |= {"object": "Any"}
CONTAINERS = "list", "dict", "tuple"

_Fit = Callable[[Any], Any]


class Misfit(ValueError):
    """`place` leads from the parameter to the value, as in `[3]['score']`."""

    def __init__(self, wanted: str, value: Any) -> None:
        super().__init__(f"must be {wanted}, not {json.dumps(value, ensure_ascii=False):.80}")
        self.wanted, self.place = wanted, ""


def read(node: ast.expr, names: dict[str, ast.expr]) -> str:
    """Returns an annotation's shape, without aliases. Raises ValueError if JSON cannot have that type."""
    match node:
        case ast.Constant(None):
            return "None"
        case ast.Constant(str(code)):
            return read(ast.parse(code, mode="eval").body, names)
        case ast.BinOp(left, ast.BitOr(), right):
            return " | ".join(sorted([read(left, names), read(right, names)], key="None".__eq__))
        case ast.Name(name) if name in names:
            return read(names[name], names)
        case ast.Name(name) | ast.Attribute(attr=name):
            if (name := _SYNONYMS.get(name, name)) in (*_SCALARS, *CONTAINERS, "Any"):
                return name
        case ast.Subscript(ast.Name(name) | ast.Attribute(attr=name), inner):
            parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            match _SYNONYMS.get(name, name), parts:
                case "Literal", _:
                    return f"Literal[{', '.join(repr(ast.literal_eval(each)) for each in parts)}]"
                case "Optional", [item]:
                    return f"{read(item, names)} | None"
                case "list", [item]:
                    return f"list[{read(item, names)}]"
                case "dict", [key, item] if read(key, names) in ("str", "int", "Any"):
                    return f"dict[{read(key, names)}, {read(item, names)}]"
                case "tuple", [item, ast.Constant(rest)] if rest is ...:
                    return f"tuple[{read(item, names)}, ...]"
                case "tuple", _:
                    return f"tuple[{', '.join(read(each, names) for each in parts)}]"
    raise ValueError


def fit(shape: str, value: Any, from_text: bool = False) -> Any:
    """Returns a JSON value as that shape has it. With `from_text`, a text can spell a number. Raises Misfit."""
    return _fitter(ast.parse(shape, mode="eval").body, from_text)(value)


def _fitter(node: ast.expr, from_text: bool) -> _Fit:
    match node:
        case ast.BinOp(left, _, right):
            return _either(_fitter(left, from_text), _fitter(right, from_text))
        case ast.Constant(None):
            return lambda value: _one_of([None], None if from_text and value == "" else value)
        case ast.Name("Any"):
            return lambda value: value
        case ast.Name(name) if name in _SCALARS:
            return lambda value: _scalar(name, value, from_text)
        case ast.Name(name):
            return lambda value: _container(name, value)
    assert isinstance(node, ast.Subscript)
    name = ast.unparse(node.value)
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if name == "Literal":
        choices = list(map(ast.literal_eval, parts))
        return lambda value: _one_of(choices, value)
    if name == "dict":
        key, item = _fitter(parts[0], True), _fitter(parts[1], from_text)
        return lambda value: {
            _at(at, key, at): _at(at, item, each) for at, each in _container(name, value).items()
        }
    fits = [_fitter(each, from_text) for each in parts if ast.unparse(each) != "..."]
    any_length = name == "list" or len(fits) < len(parts)

    def sequence(value: Any) -> Any:
        items = _container("list", value)
        if not any_length and len(items) != len(fits):
            raise Misfit(f"a list of {len(fits)}", value)
        return _container(
            name, [_at(at, fits[0 if any_length else at], each) for at, each in enumerate(items)]
        )

    return sequence


def _at(place: int | str, fit: _Fit, value: Any) -> Any:
    try:
        return fit(value)
    except Misfit as misfit:
        misfit.place = f"[{place!r}]{misfit.place}"
        raise


def _either(first: _Fit, second: _Fit) -> _Fit:
    def either(value: Any) -> Any:
        try:
            return first(value)
        except Misfit as one:
            try:
                return second(value)
            except Misfit as other:
                inner = one if one.place else other if other.place else None
                raise inner or Misfit(f"{one.wanted} or {other.wanted}", value) from None

    return either


def _one_of(choices: list[Any], value: Any) -> Any:
    if value not in choices:
        raise Misfit(" or ".join(map(json.dumps, choices)), value)
    return choices[choices.index(value)]


def _container(name: str, value: Any) -> Any:
    if not isinstance(value, dict if name == "dict" else list):
        raise Misfit("a dict" if name == "dict" else "a list", value)
    return tuple(value) if name == "tuple" else value


def _scalar(name: str, value: Any, from_text: bool) -> Any:
    kind = type(value).__name__
    if kind == name:
        return value
    with suppress(ValueError, KeyError, OverflowError):
        if name == "float" and (kind == "int" or (kind == "str" and from_text)):
            return float(value)
        if name == "int" and ((kind == "float" and value % 1 == 0) or (kind == "str" and from_text)):
            return int(value)
        if name == "bool" and kind == "str" and from_text:
            return {"true": True, "false": False}[value.lower()]
    raise Misfit(_SCALARS[name], value)
