"""Looks things up in tool definitions and their JSON schemas."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def schemas_of(tools: Tools) -> dict[str, Schema]:
    """Returns the schema of each tool's arguments. A definition may have OpenAI's wrapper or not."""
    functions = (as_schema(tool.get("function", tool)) for tool in map(as_schema, tools or ()))
    return {
        each["name"]: as_schema(each.get("parameters"))
        for each in functions
        if isinstance(each.get("name"), str)
    }


def as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def choices(schema: Any, root: Schema, followed: tuple[str, ...] = ()) -> list[Schema]:
    """Returns a schema's alternatives. References are followed, and each alternative has one type or none."""
    rest = dict(as_schema(schema))
    if isinstance(reference := rest.get("$ref"), str) and reference.startswith("#"):
        if reference in followed:
            return []
        target: Any = root
        for step in unquote(reference).split("/")[1:]:
            target = as_schema(target).get(step.replace("~1", "/").replace("~0", "~"))
        if target is not None:
            del rest["$ref"]
            return _merged(rest, [target], root, (*followed, reference))
    if rest.pop("nullable", False):  # OpenAPI and transformers mark an optional value with this.
        return [*choices(rest, root, followed), {"type": "null"}]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(parts := rest.get(keyword), list) and (keyword != "allOf" or len(parts) == 1):
            del rest[keyword]
            return _merged(rest, parts, root, followed)
    if "const" in rest:
        rest["enum"] = [rest.pop("const")]
    types = rest.get("type")
    if isinstance(rest.get("enum"), list):
        return [
            {**rest, "type": type_of(value), "enum": [value]} for value in rest["enum"] if fits(value, types)
        ]
    return [{**rest, "type": each} for each in types] if isinstance(types, list) else [rest]


def fits(value: Any, types: Any) -> bool:
    """Returns whether `value` is of a schema's `type`, which may be a name, a list of names or None."""
    names = types if isinstance(types, list) else [types]
    return types is None or type_of(value) in names or (type_of(value) == "integer" and "number" in names)


def _merged(shared: Schema, parts: list[Any], root: Schema, followed: tuple[str, ...]) -> list[Schema]:
    """Joins each part to the keywords beside it. Where both give a rule, the result keeps both."""
    found = []
    for part in map(as_schema, parts):
        clashes = {key: shared[key] for key in shared if key in part and shared[key] != part[key]}
        rules = {
            key: value for key, value in clashes.items() if key not in ("title", "description", "default")
        }
        joined = choices({**shared, **part}, root, followed)
        found += [{**each, "allOf": [rules, *each.get("allOf", ())]} if rules else each for each in joined]
    return found
