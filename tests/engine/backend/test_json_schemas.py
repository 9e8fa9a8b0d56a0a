"""Random texts under a schema's grammar, judged by jsonschema and by pydantic."""

import datetime
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Discriminator, Field, Tag, TypeAdapter

from engine.backend.text import lark
from engine.backend.text.grammar import Impasse


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"


class Cat(BaseModel, extra="forbid", frozen=True):
    kind: Literal["cat"] = "cat"
    young: bool


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "hound"] = "dog"
    young: bool


class Fish(BaseModel, extra="forbid"):
    kind: Literal["fish"] = "fish"


class Wide(BaseModel):
    width: bool


class Tall(BaseModel):
    height: bool


class Tree(BaseModel, extra="forbid"):
    marks: set[Colour]
    child: "Tree | None" = None


class Owner(BaseModel, extra="forbid"):
    kind: Literal["owner"] = "owner"
    of: "Annotated[Owner | Fish, Field(discriminator='kind')]"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Digit = Annotated[int, Field(ge=0, le=12)]
Shape = Annotated[Wide, Tag("w")] | Annotated[Tall, Tag("t")]
# Each type has a value that must be allowed.
TYPES = {
    "set[int]": (set[int], [12, 1, 123]),
    "set[str]": (set[str], ["ab", "a", 'a",', "abc", ""]),
    "set[float]": (set[float], [1.5, 1, 1.05]),
    "set of few numbers": (Annotated[set[Digit], Field(min_length=11)], [12, 10, 11, *range(9, -1, -1)]),
    "set of short strings": (set[Annotated[str, Field(pattern="^[ab]{1,2}$")]], ["ab", "aa", "a"]),
    "set of an enum": (frozenset[Colour], ["reddish", "red"]),
    "set of objects": (set[Cat], [{"young": True}, {"young": False}]),
    "set of tuples": (set[tuple[bool, bool]], [[True, True], [True, False]]),
    "list of sets": (list[set[bool]], [[True], [True], [False, True]]),
    "a set beside a list": (tuple[list[bool], set[bool]], [[True, True], [True]]),
    "recursion": (Tree, {"marks": ["red"], "child": {"marks": ["red"]}}),
    "dict of sets": (dict[str, set[bool]], {"a:": [True], "b": [True]}),
    "Literal keys": (dict[Literal["a", "b"], int], {"a": 1, "b": 2}),
    "enum keys": (dict[Colour, bool], {"red": True}),
    "short keys": (dict[Annotated[str, Field(max_length=2)], bool], {"ab": True}),
    "UUID keys": (dict[uuid.UUID, bool], {str(uuid.UUID(int=5)): True}),
    "date keys": (dict[datetime.date, bool], {"2024-02-29": True}),
    "two keys or more": (Annotated[dict[str, bool], Field(min_length=2)], {"a": True, "b": True}),
    "tags with defaults": (Pet, {"kind": "hound", "young": True}),
    "nested tags": (Annotated[Pet | Fish, Field(discriminator="kind")], {"kind": "fish"}),
    "recursive tags": (Owner, {"of": {"kind": "owner", "of": {"kind": "fish"}}}),
    "optional tags": (list[Pet | None], [None, {"kind": "cat", "young": False}]),
    "no tags": (
        Annotated[Shape, Discriminator(lambda value: "w" if "width" in value else "t")],
        {"height": True},
    ),
    "Path": (pathlib.Path, "/a/b"),
    "UUID4": (pydantic.UUID4, "12345678-1234-4234-a234-123456789abc"),
    "UUID1": (pydantic.UUID1, "12345678-1234-1234-8234-123456789abc"),
    "bytes": (bytes, "abc"),
    "Base64Bytes": (pydantic.Base64Bytes, "YWJjZA=="),
    "SecretStr": (pydantic.SecretStr, "abc"),
    "Fraction": (fractions.Fraction, "3/4"),
    "date": (datetime.date, "2000-02-29"),
    "datetime": (datetime.datetime, "2024-12-31T23:59:59.5+01:00"),
    "time": (datetime.time, "23:59:59Z"),
    "IPvAnyAddress": (pydantic.IPvAnyAddress, "::1"),
    "IPv4Interface": (ipaddress.IPv4Interface, "10.0.0.1/24"),
    "IPv4Network": (ipaddress.IPv4Network, "172.16.0.0/12"),
    "Any": (Any, {"a": [1, None]}),
}
ANSWER = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
ANSWER["type"] = "object"
DECIMAL = {
    "type": "string",
    "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
}  # Some releases of pydantic write this.
SCHEMAS = [
    ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True),
    ({"enum": [1, "a", None], "not": {"type": "null"}}, "a"),
    ({"oneOf": [{"const": 1, "title": "one"}, {"const": 2}, {"type": "null"}]}, 2),
    ({"type": "array", "items": {"type": "boolean"}, "uniqueItems": False}, [True, True]),
    ({"type": "array", "items": {"enum": [1, True, "1", [1]]}, "uniqueItems": True}, [1, True, "1", [1]]),
    ({"type": "object", "propertyNames": {"pattern": "^x[ab]$"}, "minProperties": 2}, {"xb": 1, "xa": 1}),
    (DECIMAL, "-1.5"),
    ({"type": "string", "pattern": r"^(?=.*[)a])(?=.*(1|2))[a-c0-9)]{3,5}$"}, "b2a"),
    ({"anyOf": [{"type": "number"}, DECIMAL | {"pattern": DECIMAL["pattern"] + "|(?=x)"}]}, 1.5),
    # These are names of properties and constant values, and no keywords.
    ({"properties": {"uniqueItems": {"const": {"format": "path"}}}}, {"uniqueItems": {"format": "path"}}),
    (TypeAdapter(set[Annotated[float, Field(ge=0, le=1)]]).json_schema(), [1, 0.5, 0]),
]


def texts(words, schema, count=12):
    """Walks at random, but prefers a few characters, so that texts repeat themselves and end."""
    rng, pieces = random.Random(0), words.tokenizer.pieces
    liked = {b'"': 300, b",": 300, b"]": 60, b"}": 100, b"a": 100, b"1": 60, b"0": 40, b"2": 20, b"9": 20}
    weights = np.array([liked.get(piece, 310 / len(pieces)) for piece in pieces])
    weights[words.tokenizer.stop_ids] = 100
    found = [words.walk("json_schema", json.dumps(schema), rng, weights) for _ in range(count)]
    assert found.count(None) < count / 2
    return [text for text in found if text is not None]


def check(words, schema, example):
    assert words.accepts("json_schema", json.dumps(schema), json.dumps(example))
    judge, found = jsonschema.Draft202012Validator(schema), texts(words, schema)
    assert [text for text in found if not judge.is_valid(json.loads(text))] == []
    return found


@pytest.mark.parametrize("name", TYPES)
def test_json_under_the_schema_of_a_pydantic_type_is_valid(words, name):
    adapter = TypeAdapter(TYPES[name][0])
    for text in check(words, adapter.json_schema(), TYPES[name][1]):
        adapter.validate_json(text)


@pytest.mark.parametrize(("schema", "example"), SCHEMAS, ids=range(len(SCHEMAS)))
def test_json_under_other_schemas_is_valid(words, schema, example):
    check(words, schema, example)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (set[int], "[1, 2, 1]"),
        (set[float], "[1, 1.0]"),
        (set[float], "[100, 1e2]"),
        (set[str], r'["\n", "\u000a"]'),
        (set[Any], '[{"a": 1, "b": 2}, {"b": 2, "a": 1}]'),
        (Tree, '{"marks": [], "child": {"marks": ["red", "red"]}}'),
        (TYPES["two keys or more"][0], '{"a": true, "a": false}'),
        (TYPES["no tags"][0], '{"width": true, "height": true}'),
        (datetime.date, '"1900-02-29"'),
        (datetime.time, '"23:59:60Z"'),
    ],
    ids=range(10),
)
def test_a_near_miss_is_barred(words, kind, text):
    assert not words.accepts("json_schema", json.dumps(TypeAdapter(kind).json_schema()), text)


def test_items_stay_unique_after_a_lead(words):
    schema = json.dumps(TypeAdapter(set[bool]).json_schema())
    verdicts = [
        words.accepts("json_schema", schema, f'["[true, {it}]', lead='["') for it in ("false", "true")
    ]
    assert verdicts == [True, False]


def test_too_few_values_for_unique_items_is_an_error_and_no_repeat(words):
    with pytest.raises(Impasse, match="needs another unique item"):
        texts(words, {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3})


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "answer", "strict": True, "schema": ANSWER},
        {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}},
        {"format": {"type": "json_schema", "name": "answer", "schema": ANSWER}},
        {"type": "json_object", "schema": ANSWER},
        {"type": "function", "function": {"name": "answer", "description": "", "parameters": ANSWER}},
        {"name": "answer", "description": "", "input_schema": ANSWER},
    ],
    ids=range(6),
)
def test_the_schema_inside_a_wrapper_is_enforced(words, wrapper):
    assert set(texts(words, wrapper)) == {'{"n": 1}', '{"n": 2}'}


def test_json_object_allows_any_object(words):
    verdicts = [words.accepts("json_schema", '{"type": "json_object"}', text) for text in ('{"a": 1}', "1")]
    assert verdicts == [True, False]


UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "string", "age": "integer"}, "is not valid: it would allow any JSON, since 'name'"),
        ([1], "is not valid: a schema must be a JSON object"),
        ({"type": "object", "minProperties": "2"}, "is not valid"),
        ({"oneOf": 3}, "is not valid"),
        ({"$ref": "#/$defs/Missing"}, "is not valid"),
        ({"type": "string", "pattern": "^(?!a)"}, "cannot be enforced"),
        ({"type": "string", "format": "isbn"}, 'cannot be enforced: .* format "isbn"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "cannot be enforced: .* oneOf may overlap"),
        ({"type": "array", "contains": {"const": 1}}, 'cannot be enforced: .* "contains"'),
        ({"type": "integer", "not": {"const": 1}}, 'cannot be enforced: .* "not"'),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, 'cannot be enforced: .* "dependentRequired"'),
        ({"type": "object", "dependencies": {"a": ["b"]}}, 'cannot be enforced: .* "dependencies"'),
        ({"if": {"type": "string"}, "then": {"maxLength": 1}}, 'cannot be enforced: .* "if"'),
        ({"type": "object", "propertyNames": {"format": "email"}}, 'cannot be enforced: .* "propertyNames"'),
        ({"$ref": "#a", "$defs": {"a": UNIQUE | {"$anchor": "a"}}}, r"cannot be enforced: .* \$ref"),
    ],
    ids=range(15),
)
def test_a_schema_that_would_not_be_enforced_is_refused(words, schema, message):
    with pytest.raises(ValueError, match=f"^json_schema {message}"):
        words.grammars.matcher("json_schema", json.dumps(schema))


def test_json_inside_a_lark_grammar_is_rewritten_or_refused_in_the_same_way(words):
    schema = TypeAdapter(Pet).json_schema()
    for value in (lark.json_value(schema), f"%json {json.dumps(schema)}"):
        samples = ['={"kind": "cat", "young": true}', '={"young": true}']
        assert [words.accepts("grammar", f'start: "=" {value}', text) for text in samples] == [True, False]
    recursive = lark.json_value(TypeAdapter(Owner).json_schema())
    assert words.accepts("grammar", f"start: {recursive}", json.dumps(TYPES["recursive tags"][1]))
    with pytest.raises(ValueError, match="only json_schema enforces uniqueItems"):
        lark.json_value(UNIQUE)
    with pytest.raises(ValueError, match="cannot be enforced: only json_schema enforces uniqueItems"):
        words.grammars.matcher("grammar", f"start: %json {json.dumps(UNIQUE)}")


class Room(BaseModel):
    floor: Wide | None
    walls: list[Tall]


A, B = ({"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab")


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (Room.model_json_schema(), '{"floor": null, "walls": []$}'),
        (Room.model_json_schema(), '{"floor": {"width": true$}, "walls": []}'),
        (Room.model_json_schema(), '{"floor": null, "walls": [{"height": true$}]}'),
        (TypeAdapter(TYPES["no tags"][0]).json_schema(), '{"width": true$}'),
        ({"allOf": [A]}, '{"a": 1$}'),
        (A | {"minProperties": 1}, '{"a": 1$}'),
        (A | {"patternProperties": {"^x": {}}}, '{"a": 1, "x1": 1$}'),
    ],
    ids=range(7),
)
def test_an_object_gets_only_the_keys_that_it_names(words, schema, text):
    samples = [text.replace("$", more) for more in ("", ', "z": 1')]
    assert [words.accepts("json_schema", json.dumps(schema), each) for each in samples] == [True, False]


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        ({"type": "object", "properties": {}}, {"a": 1}),
        (A | {"additionalProperties": True}, {"a": 1, "b": 1}),
        (A | {"required": ["a", "b"]}, {"a": 1, "b": 1}),
        (A | {"minProperties": 2}, {"a": 1, "b": 1}),
        ({"allOf": [A, B]}, {"a": 1, "b": 1}),
        (A | {"anyOf": [B]}, {"a": 1, "b": 1}),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, {"a": 1, "b": 1}),
        (A | {"const": {"a": 1, "b": 1}}, {"a": 1, "b": 1}),
        ({"allOf": [{"properties": {"x": each}} for each in (A, B)]}, {"x": {"a": 1, "b": 1}}),
        ({"type": "array", "items": A, "minItems": 2, "uniqueItems": True}, [{"a": 1}, {"a": 1, "b": 1}]),
    ],
    ids=range(10),
)
def test_an_object_that_may_need_other_keys_stays_open(words, schema, example):
    jsonschema.validate(example, schema)
    assert words.accepts("json_schema", json.dumps(schema), json.dumps(example))


def test_closing_does_not_hide_that_the_options_of_a_one_of_overlap(words):
    with pytest.raises(ValueError, match="oneOf may overlap"):
        words.grammars.matcher("json_schema", json.dumps({"oneOf": [A, B | {"required": []}]}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("time", "10:00:00.{}Z"),
        ("date-time", "2024-03-05T10:00:00.{}Z"),
        ("duration", "P{}W"),
        ("duration", "P1Y2M3DT4H5M{}S"),
        ("duration", "PT{}M"),
    ],
)
def test_the_digits_of_a_time_end_after_nine(words, name, text):
    schema = json.dumps({"type": "string", "format": name})
    samples = [json.dumps(text.format("1" * count)) for count in (1, 9, 10)]
    assert [words.accepts("json_schema", schema, each) for each in samples] == [True, True, False]
