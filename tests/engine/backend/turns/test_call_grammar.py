import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from engine.backend.text.grammar import Grammars
from engine.backend.text.tokenizer import Tokenizer
from engine.backend.text.turns import Turn, format_of
from engine.backend.text.turns.reader import TurnReader
from engine.backend.text.turns.recognition import family_of
from tests.engine.backend.turns.forms import FORMS, SCHEMA, TOOLS

MARKERS = sorted({each for form in FORMS.values() for each in family_of(form.signs).markers})
WORDS = ["</", ">\n", "\n</", '",', '"}', "true", "None", "null", "parameter", "</param", "eter>", "é", "12"]
each_form = pytest.mark.parametrize("name", FORMS)
each_kind = pytest.mark.parametrize("kind", ["special", "added", "text"])

NODE = {
    "type": "object",
    "properties": {"label": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/node"}}},
    "required": ["label"],
}
PROPERTIES = {
    "text": {"type": "string"},
    "short": {"type": "string", "minLength": 2, "maxLength": 4},
    "long": {"type": "string", "minLength": 3, "maxLength": 20_000},
    "code": {"type": "string", "pattern": r"^[A-C]/\d+$"},
    "slug": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 1000},
    "day": {"type": "string", "format": "date"},
    "path": {"type": "string", "format": "path"},
    "price": {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},  # This is pydantic's Decimal.
    "unit": {"enum": ["c", "cm", "1", 2, None]},
    "count": {"type": "integer", "minimum": 5, "maximum": 50},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "mixed": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 100}, NODE]},
    "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
    "tree": {"$ref": "#/$defs/node"},
    "same": {"$ref": "#/properties/count"},
    "map": {"type": "object", "additionalProperties": {"type": "integer"}},
    "anything": {},
}
SCHEMAS = {
    **{
        key: {"type": "object", "properties": {"count": PROPERTIES["count"], key: schema}, "required": [key]}
        for key, schema in PROPERTIES.items()
    },
    "all": {"type": "object", "properties": PROPERTIES},
    "free": {"type": "object", "additionalProperties": {"type": "string"}},
    "none": {},
}
RICH = [{"name": name, "parameters": {**each, "$defs": {"node": NODE}}} for name, each in SCHEMAS.items()]


class Vocabulary:
    """The bytes and a few words. The markers are special tokens, ordinary added ones, or only text."""

    pre_tokenizer = space_prefix = ""
    bos = chat_template = None
    eos, wants_bos = 256, False

    def __init__(self, kind):
        self._kind = kind
        self._texts = ["<stop>", *WORDS, *(MARKERS if kind != "text" else ())]

    def pieces(self):
        return [*(bytes([byte]) for byte in range(256)), *map(str.encode, self._texts)]

    def is_added(self, token):
        return token > self.eos + len(WORDS)

    def is_special(self, token):
        return token == self.eos or (self._kind == "special" and self.is_added(token))

    def swallows_space(self, _):
        return False

    def ends_generation(self, token):
        return token == self.eos

    def tokenize(self, text):
        return list(text.encode())


@cache
def vocabulary(kind):
    tokenizer = Tokenizer(Vocabulary(kind))
    return tokenizer, Grammars(tokenizer)


def admits(name, text, kind="special", tools=TOOLS, **options):
    tokenizer, _ = vocabulary(kind)
    return matches(format_of(FORMS[name].signs, tokenizer).call_grammar(tools, **options), text, kind)


def matches(grammar, text, kind):
    tokenizer, grammars = vocabulary(kind)
    matcher = grammars.matcher("grammar", grammar)
    for token in [*tokenizer.encode(text), tokenizer.eos]:
        if not matcher.allowed()[token]:
            return False
        matcher.consume(token)
    return True


def walk(matcher, tokenizer, rng):
    """Returns random tokens of the grammar, or None if it runs long. It leans towards what ends a value."""
    endings = [b"\n</parameter>", b"</arg_value>", b'<|"|>', "</｜DSML｜".encode(), b'"', b"]", b"}", b")"]
    tokens, planned = [], []
    while len(tokens) < 600:
        allowed = matcher.allowed()
        if allowed.sum() > 150 and tokenizer.to_bytes(tokens[-20:]).rstrip().endswith(b"</arg_value>"):
            allowed[len(WORDS) + 257 :] = (
                False  # GLM's form has no way to quote a marker here, in a JSON string.
            )
        if not planned and rng.random() < 0.15:
            planned = tokenizer.encode(rng.choice([*endings[:4], *endings]).decode())
            planned += tokenizer.encode(rng.choice(["parameter>", " parameter>", ""]))
        if not (planned and allowed[planned[0]]):
            options = np.flatnonzero(allowed).tolist()
            odd = [each for each in options if each > 255 or chr(each) in "\"'\\<>[]{},:\n -1e"]
            planned = [rng.choice(odd if odd and rng.random() < 0.6 else options)]
        if (token := planned.pop(0)) == tokenizer.eos:
            return tokens
        matcher.consume(token)
        tokens.append(token)
    return None


def check_walks(name, kind, count):
    tokenizer, grammars = vocabulary(kind)
    turns, rng, checked = format_of(FORMS[name].signs, tokenizer), random.Random(name + kind), 0
    for tool in RICH:
        grammar = turns.call_grammar(RICH, [tool["name"]])
        schema = jsonschema.Draft202012Validator(tool["parameters"])
        for tokens in filter(
            None, (walk(grammars.matcher("grammar", grammar), tokenizer, rng) for _ in range(count))
        ):
            text, turn = (
                tokenizer.decode(tokens),
                Turn.of(TurnReader(turns, tokenizer, RICH, []).read(tokens, True)),
            )
            assert (turn.reasoning, turn.content) == ("", ""), text
            assert {call["name"] for call in turn.tool_calls} == {tool["name"]}, text
            for call in turn.tool_calls:
                assert schema.is_valid(call["arguments"]), text
            checked += 1
    assert checked > len(RICH) * count / 2


@each_form
def test_whatever_the_grammar_admits_parses_as_calls_that_fit_the_schema(name):
    check_walks(name, "special", 1)


@pytest.mark.slow
@each_form
@each_kind
def test_many_more_walks_parse_as_calls_that_fit_the_schema(name, kind):
    check_walks(name, kind, 20)


@each_form
@each_kind
def test_the_grammar_admits_the_text_that_the_family_writes(name, kind):
    assert admits(name, FORMS[name].text, kind)


@each_form
def test_the_grammar_admits_each_kind_of_value(name):
    arguments = {
        "text": "a </ b > c\n",
        "short": "éa",
        "long": "<b>é</b>",
        "code": "B/12",
        "path": "/tmp/a b",
        "unit": "cm",
        "count": 7,
        "ratio": -0.5,
        "flag": False,
        "maybe": None,
        "mixed": {"label": "x"},
        "pair": [True, False],
        "tree": {"label": "a", "kids": [{"label": "b"}]},
        "map": {"x": 1},
        "anything": "so",
    }
    calls, turns = [{"name": "all", "arguments": arguments}], format_of(FORMS[name].signs, None)
    assert admits(name, turns.write_calls(calls), tools=RICH)
    assert turns.parse("", turns.write_calls(calls), RICH).tool_calls == calls


@each_form
def test_the_grammar_refuses_other_tools_other_arguments_and_further_calls(name):
    form, write = FORMS[name], format_of(FORMS[name].signs, None).write_calls
    for arguments in ({}, {"code": "", "modes": [0.5]}, {"code": "", "other": 1}):
        assert not admits(name, write([{"name": "fs.write-file", "arguments": arguments}]))
    assert not admits(name, form.text, names=["now"])
    assert admits(name, form.text, several=False) == (form.count == 1)


@pytest.mark.parametrize(
    ("name", "tools", "names", "reason"),
    [
        ("hermes", [], None, "no tool to call"),
        ("hermes", TOOLS, ["then"], "no tool 'then'"),
        ("hermes", [{"name": "a b"}], None, "'a b' cannot be enforced: its name"),
        (
            "gemma",
            [{"name": "f", "parameters": {"properties": {"a": {"type": "text"}}}}],
            None,
            "'f' cannot be",
        ),
        ("qwen xml", [{"name": "f", "parameters": {"minProperties": 1}}], None, "express minProperties"),
        ("lfm", [{"name": "f", "parameters": {"properties": {"a b": {}}}}], None, "the key 'a b'"),
    ],
)
def test_what_cannot_be_enforced_is_refused(name, tools, names, reason):
    with pytest.raises(ValueError, match=reason):
        format_of(FORMS[name].signs, None).call_grammar(tools, names)


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
def test_a_tool_may_be_defined_as_anthropic_and_mcp_do(key):
    tools = [{"name": "fs.write-file", key: SCHEMA}, {"name": "now"}]
    assert admits("qwen xml", FORMS["qwen xml"].text, tools=tools)


def admits_as_text(name, text, kind, is_first=True):
    return matches(format_of(FORMS[name].signs, vocabulary(kind)[0]).text_grammar(is_first), text, kind)


@each_form
@each_kind
def test_the_grammar_without_calls_admits_words_and_no_call(name, kind):
    assert admits_as_text(name, 'If a < b, write {"name": "x"} or [f(1)].', kind)
    assert not admits_as_text(name, FORMS[name].text, kind)


@pytest.mark.parametrize(
    ("name", "kind", "text", "verdicts"),
    [
        ("plain", "text", " <toolcall>", [False, True]),
        ("plain", "text", "So <tool_call_2>", [False, False]),
        ("hermes", "added", "<b>So</b> <tool_call_2>", [True, True]),
        ("llama 3", "special", '{"name": "x"}', [False, True]),
        ("llama 3", "special", "<function f>", [True, True]),
    ],
)
def test_the_grammar_without_calls_bars_near_misses_only_of_an_opening_in_plain_text(
    name, kind, text, verdicts
):
    assert [admits_as_text(name, text, kind, is_first) for is_first in (True, False)] == verdicts


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "gemma"])
def test_an_object_among_the_arguments_gets_only_its_own_keys(name):
    turns = format_of(FORMS[name].signs, None)
    trees = [{"label": "a"}, {"label": "a", "more": 1}]
    texts = [turns.write_calls([{"name": "tree", "arguments": {"tree": tree}}]) for tree in trees]
    assert [admits(name, text, tools=RICH) for text in texts] == [True, False]
