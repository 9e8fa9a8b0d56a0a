"""Looks things up in tool definitions and their JSON schemas."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.backend.text.schemas import referred
from engine.backend.text.string_formats import FORMATS

Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None

# These keywords restrict a value. All others only describe it.
_RULES = frozenset(
    """$ref additionalProperties allOf anyOf const contains dependencies dependentRequired dependentSchemas enum
    exclusiveMaximum exclusiveMinimum format if items maxItems maxLength maxProperties maximum minItems minLength
    minProperties minimum multipleOf not oneOf pattern patternProperties prefixItems properties propertyNames
    required unevaluatedItems unevaluatedProperties uniqueItems""".split()  # noqa: SIM905
)
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # These are OpenAI's, Anthropic's and MCP's.
SHORT_TEXT = 24  # llguidance runs out of fuel if it intersects a much longer count with another regex.
_MAX_STEPS = 1024  # References can make a small schema stand for billions of alternatives.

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


def functions_of(tools: Tools) -> list[Schema]:
    """Returns the definitions that have a name. Each may have OpenAI's wrapper or not."""
    functions = (as_schema(tool.get("function", tool)) for tool in map(as_schema, tools or ()))
    return [each for each in functions if isinstance(each.get("name"), str)]


def schemas_of(tools: Tools) -> dict[str, Schema]:
    """Returns the schema of each tool's arguments."""
    return {
        each["name"]: as_schema(next((each[key] for key in _SCHEMA_KEYS if key in each), None))
        for each in functions_of(tools)
    }


def strict_names(tools: Tools) -> set[str]:
    """Returns the tools whose arguments must fit their schemas even where no call is demanded."""
    return {each["name"] for each in functions_of(tools) if each.get("strict") is True}


def as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def rules_of(schema: Schema) -> frozenset[str]:
    """Returns the keywords, other than `type`, with which a schema restricts a value."""
    return _RULES.intersection(schema)


def is_bare_text(choice: Schema) -> bool:
    """Returns whether a choice is a string whose rules a grammar can enforce outside JSON's quotes."""
    rules = rules_of(choice) - ({"format"} if FORMATS.get(str(choice.get("format"))) == {} else set())
    is_plain = rules == {"enum"} or rules <= {"minLength", "maxLength", "pattern"}
    count = choice.get("maxLength" if {"pattern", "maxLength"} <= rules else "minLength")
    is_hard = "(?!" in str(choice.get("pattern")) or (isinstance(count, int) and count > SHORT_TEXT)
    return choice.get("type") == "string" and is_plain and not is_hard


def fits(value: Any, types: Any) -> bool:
    """Returns whether `value` is of a schema's `type`, which may be a name, a list of names or None."""
    names = types if isinstance(types, list) else [types]
    return types is None or type_of(value) in names or (type_of(value) == "integer" and "number" in names)


def choices(schema: Any, root: Schema) -> list[Schema]:
    """Returns a schema's alternatives. References are followed, and each alternative has one type or none.

    Raises ValueError if there are too many, or if a reference leads only to itself.
    """
    found: list[Schema] = []
    pending = [] if schema is False else [dict(as_schema(schema))]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        rest = pending.pop()
        if (parts := _split(rest, root)) is None:
            found += _by_type(rest)
        elif len(pending) + len(parts) > _MAX_STEPS:
            break
        else:
            pending += [_merged(rest, as_schema(part)) for part in reversed(parts) if part is not False]
    raise ValueError("the schema has too many alternatives")


def _split(schema: dict[str, Any], root: Schema) -> list[Any] | None:
    """Takes a reference or a union out of `schema`, and returns its parts. Returns None if there is neither."""
    if (target := referred(dict(root), schema.get("$ref"))) is not None:
        del schema["$ref"]
        return [target]
    if schema.pop("nullable", False):  # OpenAPI and transformers mark an optional value with this.
        parts = [dict(schema), {"type": "null"}]
        schema.clear()
        return parts
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            return list(schema.pop(keyword))
    is_single = isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1
    return list(schema.pop("allOf")) if is_single else None


def _merged(shared: Schema, part: Schema) -> dict[str, Any]:
    """Joins a part to the keywords beside it. Where both give the same rule, the result keeps both whole."""
    clashes = any(
        key in part and shared[key] != part[key] for key in rules_of(shared) | ({"type"} & {*shared})
    )
    return {"type": part.get("type"), "allOf": [shared, part]} if clashes else {**shared, **part}


def _by_type(schema: dict[str, Any]) -> list[Schema]:
    if (types := schema.get("type")) is None:
        schema.pop("type", None)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(values := schema.get("enum"), list):
        return [{**schema, "type": type_of(value), "enum": [value]} for value in values if fits(value, types)]
    return [{**schema, "type": each} for each in types] if isinstance(types, list) else [schema]
