"""Rewrites a JSON Schema into one that llguidance compiles.

A rewrite may allow fewer values than the schema does, but never more. A keyword that cannot be rewritten
stays as it is, and then llguidance refuses the schema. The exception is uniqueness, which no grammar can
express. `unique_items` enforces it beside the grammar.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import regex
from blake3 import blake3

from engine.backend.text.string_formats import FORMATS

Schema = dict[str, Any]

# If whitespace were free, a small model could go on generating it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_BRANCHES = ("allOf", "anyOf", "oneOf")
_SUBSCHEMAS = (*_BRANCHES, "items", "prefixItems", "additionalItems", "additionalProperties")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_ANNOTATIONS |= {"$schema", "$id", "$comment", "$defs", "definitions", "x-guidance"}
_CONSTRAINTS = {
    *(*_SUBSCHEMAS, "properties", "patternProperties", "type", "enum", "const", "$ref", "not", "if"),
    *("required", "propertyNames", "minProperties", "maxProperties", "minItems", "maxItems", "uniqueItems"),
    *("pattern", "format", "minLength", "maxLength", "multipleOf", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum"),
}
_APPLIED = ("$ref", *_BRANCHES)
_LISTED = {"enum", "const"}
_INNER_RULES = {*_SUBSCHEMAS, *_LISTED, "properties", "patternProperties", "required", "minProperties"}
_INNER_RULES = _INNER_RULES - {*_BRANCHES} | {"propertyNames", "uniqueItems"}
_OTHER_KEYS = {*_APPLIED, *_LISTED, "additionalProperties", "unevaluatedProperties", "propertyNames"}
# These keys constrain nothing, but llguidance refuses them beside a recursive reference.
_HINTS = regex.compile("discriminator|deprecated|nullable|x-(?!guidance).*")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_ALL_TYPES = frozenset([*_TYPES.values(), "number"])
_DECIMAL = "^(?!^[-+.]*$)"  # Pydantic's pattern for a Decimal begins so. llguidance has no lookahead.
# A lookahead at the very start is one more pattern that the string must match.
_LOOKAHEADS = regex.compile(
    r"(?s)\^(?:\(\?=(?P<ahead>(?&inner))\))+(?P<rest>.*)"
    r"(?(DEFINE)(?P<inner>(?:\\.|\[(?:\\.|[^\]\\])*+\]|\((?&inner)\)|[^()\[\\])*+))"
)


class Unenforceable(ValueError):
    """The schema may be valid, but no grammar of ours holds a text to all of it."""


class Rewritten(NamedTuple):
    schema: Schema
    unique: bool  # The schema wants unique items or keys, and the grammar does not see to that.


def unwrapped(given: Any) -> Schema:
    """Returns the schema itself, also if it is inside an API's response format or definition of a tool."""
    if isinstance(given, bool):
        return {"allOf": [given]}
    if not isinstance(given, Mapping):
        raise ValueError(f"a schema must be a JSON object, not {json.dumps(given)[:40]}")
    if given.get("type") == "json_object":
        return unwrapped(given.get("schema", {"type": "object"}))
    constraints = _CONSTRAINTS & set(given)
    if not constraints or given.get("type") in ("json_schema", "function", "custom"):
        for key in ("json_schema", "schema", "function", "parameters", "input_schema", "inputSchema"):
            if key in given:
                return unwrapped(given[key])
    elif constraints == {"format"} and isinstance(given["format"], Mapping):
        return unwrapped(given["format"])
    if not constraints and (unknown := [key for key in given if key not in _ANNOTATIONS]):
        raise ValueError(f"it would allow any JSON, since {unknown[0]!r} is no keyword that can be enforced")
    return dict(given)


def closed(given: Schema, is_function: bool = False) -> Schema:
    """Returns a copy in which an object with `properties` has no other keys, unless it may need them.

    An object stays open if a second schema describes the same value, since that one may ask for more keys.
    With `is_function`, a root without properties has no keys at all.
    """
    root: Schema = json.loads(json.dumps(given))
    try:
        every = _within(root, [root])
        if any("$ref" in each and referred(root, each["$ref"]) is None for each in every):
            return root
        overlaid = [inner for each in every if _overlays(root, each) for inner in _inner(root, each)]
        kept = set(map(id, _within(root, overlaid)))
        for each in every:
            named, required = each.get("properties", {}), set(each.get("required", ()))
            has_enough = required <= set(named) and each.get("minProperties", 0) <= len(required)
            is_whole = (named or (is_function and each is root)) and not _OTHER_KEYS & set(each)
            if is_whole and has_enough and id(each) not in kept:
                each["additionalProperties"] = False
    except (TypeError, AttributeError):
        pass  # A keyword has a value of the wrong type, and compiling the schema reports that.
    return root


def _inner(root: Schema, schema: Schema) -> list[Any]:
    """Returns the schemas that this one applies to its value, or to a part of that."""
    found = [referred(root, schema.get("$ref"))]
    for value in map(schema.get, _SUBSCHEMAS):
        found += value if isinstance(value, list) else [value]
    return [*found, *schema.get("properties", {}).values(), *schema.get("patternProperties", {}).values()]


def _within(root: Schema, schemas: list[Any]) -> list[Schema]:
    """Returns the schemas, and their inner ones at any depth."""
    found: dict[int, Schema] = {}
    pending = schemas[:]
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += _inner(root, schema)
    return list(found.values())


def single_properties(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Yields each property's name, with a schema that has only that property and the definitions that it uses."""
    for name, schema in root.get("properties", {}).items():
        used = set(map(id, _within(root, [schema])))
        definitions = {
            place: {key: each for key, each in root.get(place, {}).items() if id(each) in used}
            for place in ("$defs", "definitions")
        }
        yield name, {"type": "object", "properties": {name: schema}, **definitions}


def _overlays(root: Schema, schema: Schema) -> bool:
    """Returns whether a value of an inner schema must also satisfy some other rule about its keys."""
    applied = len(schema.get("allOf", ())) + sum(key in schema for key in _APPLIED if key != "allOf")
    return bool(
        applied + bool(_INNER_RULES & set(schema)) > 1
        or _LISTED & set(schema)
        or len(schema.get("patternProperties", ())) + ("properties" in schema) > 1
        or (schema.get("uniqueItems") and schema.get("minItems", 0) > 1)
        or ("oneOf" in schema and not _Rewriter(root).exclusive(schema["oneOf"]))
    )


def rewritten(given: Schema) -> Rewritten:
    rewriter = _Rewriter(root := closed(given))
    try:
        schema = rewriter.rewrite(root)
        if rewriter.copies:
            schema["$defs"] = schema.get("$defs", {}) | rewriter.copies
    except (TypeError, AttributeError) as error:
        raise ValueError(f"a keyword has a value of the wrong type: {error}") from None
    if rewriter.unique and rewriter.has_other_references:
        raise Unenforceable("with uniqueItems, each $ref must be a JSON pointer such as #/$defs/Name")
    return Rewritten(schema, rewriter.unique)


def on_one_line(schema: Schema) -> Schema:
    options = schema.get("x-guidance")
    return schema | {"x-guidance": _ONE_LINE | (options if isinstance(options, dict) else {})}


def refusal(message: str) -> ValueError:
    """Returns the error for one of llguidance's. Its advice to ignore the keyword is left out."""
    if found := regex.search(r"Unimplemented keys: \[(.*?)\]", message):
        return Unenforceable(f"no grammar is known for the keyword {found[1]} as it is used here")
    if found := regex.search(r"Unknown format: (\S+)", message):
        return Unenforceable(f'no grammar is known for the format "{found[1]}"; give a pattern in its place')
    if "oneOf constraints are not supported" in message:
        return Unenforceable("the options of a oneOf may overlap; use anyOf, or give each a constant tag")
    return Unenforceable(message) if "not supported" in message else ValueError(message)


def referred(root: Schema, reference: Any) -> Any:
    """Returns what a `$ref` points at, or None if it is no JSON pointer into the schema."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        places = {str(at): each for at, each in enumerate(found)} if isinstance(found, list) else found
        found = places.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(places, dict) else None
    return found


def applying(root: Schema, schemas: list[Any], through: tuple[str, ...] = _BRANCHES) -> list[Schema]:
    """Returns the schemas, and all that they apply to the same value by `$ref` or these keywords."""
    found: dict[int, Schema] = {}
    pending = schemas[::-1]
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [referred(root, schema.get("$ref"))]
            pending += [each for key in through for each in schema.get(key, ())]
    return list(found.values())


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self.copies: dict[str, Schema] = {}  # These are to join the root's `$defs`.
        self.unique = self.has_other_references = False

    def rewrite(self, given: Any) -> Any:
        if isinstance(given, list):
            return list(map(self.rewrite, given))
        if not isinstance(given, dict):
            return given
        schema = {key: value for key, value in given.items() if not _HINTS.fullmatch(key)}
        for key, value in given.items():
            if key in _SUBSCHEMAS:
                schema[key] = self.rewrite(value)
            elif key in _NAMED_SUBSCHEMAS and isinstance(value, dict):
                schema[key] = {name: self.rewrite(each) for name, each in value.items()}
        self.unique |= bool(schema.pop("uniqueItems", False)) or schema.get("minProperties", 0) > 1
        self.has_other_references |= "$ref" in given and referred(self._root, given["$ref"]) is None
        self.has_other_references |= "$id" in given and given is not self._root
        if any(map(_is_decimal, given.get("anyOf", ()))):
            options = zip(given["anyOf"], schema["anyOf"], strict=True)
            if any(self._types(each) == {"number"} for each in given["anyOf"]):  # Only that has the bounds.
                schema["anyOf"] = [new for old, new in options if not _is_decimal(old)]
        if replacements := dict(self._replacements(given, schema)):
            schema = {key: value for key, value in schema.items() if key not in replacements}
            schema["allOf"] = [*schema.get("allOf", ()), *replacements.values()]
        return schema

    def _replacements(self, given: Schema, schema: Schema) -> Iterator[tuple[str, Any]]:
        """Yields each keyword that llguidance lacks, with a schema to take its place."""
        if isinstance(name := given.get("format"), str) and name in FORMATS:
            yield "format", FORMATS[name]
        if _is_decimal(given):
            rest = {"pattern": "^" + given["pattern"].removeprefix(_DECIMAL)}
            yield "pattern", {"allOf": [rest, {"pattern": "[^-+.]"}]}
        elif found := _LOOKAHEADS.fullmatch(str(given.get("pattern"))):
            patterns = [*found.captures("ahead"), found["rest"]]
            yield "pattern", {"allOf": [{"pattern": f"^(?:{each})"} for each in patterns]}
        if "propertyNames" in given and (keys := self._keys(given["propertyNames"])) is not None:
            yield "propertyNames", keys
        if "oneOf" in given and (marks := self.exclusive(given["oneOf"])):
            yield "oneOf", {"anyOf": list(map(self._narrowed, schema["oneOf"], marks))}
        if "not" in given and (given["not"] is True or given["not"] == {}):
            yield "not", False
        elif isinstance(given.get("not"), dict) and set(given["not"]) == {"type"}:
            yield "not", {"type": sorted(_ALL_TYPES - self._types(given["not"]))}

    def _narrowed(self, option: Any, marks: list[Schema]) -> Any:
        """llguidance cannot add to a reference that is recursive, so a reference gets a narrowed copy."""
        is_reference = isinstance(option, dict) and _CONSTRAINTS & set(option) == {"$ref"}
        target = referred(self._root, option["$ref"]) if is_reference else None
        if not marks or target is None:
            return {"allOf": [option, *marks]} if marks else option
        name = "narrowed-" + blake3(json.dumps([option["$ref"], marks]).encode()).hexdigest(8)
        if name not in self.copies:
            self.copies[name] = {}
            self.copies[name] = {"allOf": [self.rewrite(target), *marks]}
        return option | {"$ref": f"#/$defs/{name}"}

    def _keys(self, names: Any) -> Schema | None:
        """Returns a schema for objects whose keys all fit `names`."""
        parts = applying(self._root, [names], ("allOf",))
        limits = [(key, value) for part in parts for key, value in part.items() if key in _CONSTRAINTS]
        limits = [each for each in limits if each[0] not in ("$ref", "allOf") and each != ("type", "string")]
        bounds = dict(limits)
        if names is False or len(bounds) < len(limits) or self._is_unknown(parts):
            return None
        if not bounds:
            return {}
        if set(bounds) in ({"enum"}, {"const"}):
            listed = [each for each in self._values(names) or () if isinstance(each, str)]
            return {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
        pattern: str | None
        if set(bounds) <= {"minLength", "maxLength"}:
            pattern = rf"^[\s\S]{{{bounds.get('minLength', 0)},{bounds.get('maxLength', '')}}}$"
        else:
            pattern = (
                FORMATS.get(bounds.get("format", ""), bounds).get("pattern") if len(bounds) == 1 else None
            )
        return {"patternProperties": {pattern: True}, "additionalProperties": False} if pattern else None

    def _is_unknown(self, parts: list[Schema]) -> bool:
        """Returns whether a part refers to a schema that cannot be looked at."""
        references = (referred(self._root, part["$ref"]) for part in parts if "$ref" in part)
        return not all(isinstance(each, dict) for each in references)

    def exclusive(self, options: list[Any]) -> list[list[Schema]] | None:
        """Returns, for each option of a `oneOf`, further schemas that keep its values out of the others."""
        marks: list[list[Schema]] = [[] for _ in options]
        types, values = list(map(self._types, options)), list(map(self._values, options))
        for at, other in itertools.permutations(range(len(options)), 2):
            if not types[at] & types[other] or _differ(values[at], values[other]):
                continue
            if (mark := self._apart(options[at], options[other])) is None:
                return None
            marks[at] += [mark] * (mark not in marks[at])
        return marks

    def _apart(self, own: Any, other: Any) -> Schema | None:
        """Returns a schema for objects that, together with `own`, allows no value of `other`."""
        parts, others = (applying(self._root, [each], ("allOf",)) for each in (own, other))
        names = [name for part in applying(self._root, [own]) for name in part.get("properties", ())]
        if not names and not any("required" in part for part in parts):
            return None
        for name in names:  # A tag tells two objects apart, but pydantic does not require one with a default.
            if _differ(self._values(own, name), self._values(other, name)):
                return {"type": "object", "required": [name]}
        names += [name for part in parts for name in part.get("required", ())]
        foreign = (name for part in others for name in part.get("required", ()) if name not in names)
        return next(({"type": "object", "properties": {name: False}} for name in foreign), None)

    def _types(self, schema: Any) -> frozenset[str]:
        """Returns the types that a value of the schema may have. Integers count as numbers."""
        types = _ALL_TYPES
        for part in applying(self._root, [schema], ("allOf",)):
            listed = part.get("type", _ALL_TYPES)
            types &= {
                each.replace("integer", "number")
                for each in ([listed] if isinstance(listed, str) else listed)
            }
        values = self._values(schema)
        return types if values is None else types & {_TYPES.get(type(each), "number") for each in values}

    def _values(self, schema: Any, name: str | None = None) -> list[Any] | None:
        """Returns the values that the schema, or its property `name`, can have. None means: too many."""
        for part in applying(self._root, [schema], ("allOf",)):
            if name is None and ("enum" in part or "const" in part):
                return list(part.get("enum", [part.get("const")]))
            if name in part.get("properties", ()) and (found := self._values(part["properties"][name])):
                return found
            lists = [self._values(each, name) for each in part.get("oneOf") or part.get("anyOf") or ()]
            if lists and None not in lists:
                return [value for each in lists for value in each or ()]
        return None


def _differ(ours: list[Any] | None, theirs: list[Any] | None) -> bool:
    return ours is not None and theirs is not None and not any(value in theirs for value in ours)


def _is_decimal(schema: Any) -> bool:
    return isinstance(schema, dict) and str(schema.get("pattern")).startswith(_DECIMAL)
