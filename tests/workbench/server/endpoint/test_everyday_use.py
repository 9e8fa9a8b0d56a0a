"""Answers at their limits, vLLM's constraints, and the small slips that clients make."""

import codecs
import json
import urllib.error
import urllib.request
from typing import Literal

import openai
import pydantic
import pytest

from tests.scripted_model import CALL, TOOLS, without
from tests.support import EXACT_MODEL, PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


def post(root, body, path=CHAT):
    data = body if isinstance(body, bytes) else json.dumps({"messages": HELLO} | body).encode()
    try:
        with urllib.request.urlopen(root + path, data, PATIENCE) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error)["error"]


def outcome(root, body):
    (choice,) = post(root, body)["choices"]
    return choice["message"]["content"], choice["finish_reason"]


@pytest.mark.parametrize(
    ("constraint", "text", "reason"),
    [
        ({"grammar": 'root ::= "XY" | "no"'}, "XY", "stop"),
        ({"grammar": 'root ::= "XY" "Z"?'}, "XY", "length"),
        ({"grammar": 'root ::= "XYZ"'}, "XY", "length"),
        ({"guided_choice": ["XY", "no"]}, "XY", "stop"),
        ({"guided_regex": "[U-Y]{2}"}, "XY", "stop"),
        ({"guided_grammar": 'start: "ok"'}, "ok", "stop"),
        ({"guided_json": '{"const": 42}'}, "42", "stop"),
        ({"structured_outputs": {"choice": ["no"]}}, "no", "stop"),
        ({"structured_outputs": {"regex": "7{2}"}}, "77", "stop"),
        ({"structured_outputs": {"grammar": 'root ::= "ok"'}}, "ok", "stop"),
        ({"structured_outputs": {"json": {"const": 42}}}, "42", "stop"),
        ({"structured_outputs": {"json_object": True}, "logit_bias": without('"')}, "{}", "stop"),
    ],
)
def test_a_constrained_answer_at_its_limit_has_stopped_if_nothing_more_can_follow(
    root, constraint, text, reason
):
    body = {
        "model": "scripted",
        "prompt": "]",
        "temperature": 0,
        "max_tokens": 2,
        "logit_bias": without("[TH"),
    }
    (choice,) = post(root, body | constraint, "/v1/completions")["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)


def test_a_classifier_needs_only_one_token(root):
    body = {"model": "smol", "guided_choice": ["yes", "no"], "max_tokens": 1}
    assert outcome(root, body) in [("yes", "stop"), ("no", "stop")]


@pytest.mark.parametrize(("stop", "text"), [("ris", " Pa"), ("aris", " P"), ("s", " Pari")])
def test_a_token_that_a_stop_string_cuts_is_reported_as_it_was_drawn(client, stop, text):
    ask = {"model": "smol", "prompt": "The capital of France is", "temperature": 0, "logprobs": 1}
    whole = client.completions.create(max_tokens=1, **ask).choices[0].logprobs
    assert whole.tokens == [" Paris"]
    cut = client.completions.create(max_tokens=5, stop=stop, **ask)
    assert (cut.choices[0].text, cut.usage.completion_tokens) == (text, 1)
    chunks = client.completions.create(max_tokens=5, stop=stop, stream=True, **ask)
    (streamed,) = [each.choices[0].logprobs for each in chunks if each.choices[0].logprobs.tokens]
    for listed in (cut.choices[0].logprobs, streamed):
        assert listed.tokens == whole.tokens
        assert listed.token_logprobs == pytest.approx(whole.token_logprobs, abs=1e-4)


def test_a_body_may_begin_with_a_bom_and_a_whole_number_may_have_a_point(root):
    body = json.dumps({"messages": HELLO, "max_tokens": 2.0, "model": "smol"}).encode()
    assert post(root, codecs.BOM_UTF8 + body)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_body_in_a_wider_encoding_is_told_so(root, encoding):
    message = post(root, json.dumps({"messages": HELLO}).encode(encoding))["message"]
    assert f"it is {encoding[:6].upper()}, and must be UTF-8" in message


@pytest.mark.parametrize("name", [str(EXACT_MODEL), str(EXACT_MODEL).lower(), "Smol", f"hf.co/{EXACT_MODEL}"])
def test_a_model_goes_by_its_source_and_in_any_case(client, name):
    assert client.models.retrieve(name).id == "smol"


@pytest.mark.parametrize(
    ("body", "path", "words"),
    [
        ({"messages": [{"role": "User"}]}, CHAT, "'User'; the values are 'assistant', 'developer',"),
        ({"tool_choice": "any"}, CHAT, "the values are 'auto', 'none', 'required'."),
        ({"tool_choice": {"type": "required"}}, "/v1/messages", "'any', 'auto'"),
        ({"max_tokens": 2.5}, CHAT, "`max_tokens` is wrong: expected `int`"),
        ({"logit_bias": {"billing": 5}}, CHAT, "`logit_bias` must have token ids as its keys"),
        ({"prompt": ""}, "/v1/completions", "`prompt` must not be empty."),
        ({"guided_regex": "("}, CHAT, "`guided_regex` is not valid"),
        ({"guided_choice": []}, CHAT, "`guided_choice` must hold at least one string"),
        ({"guided_json": "{"}, CHAT, "`guided_json` is not valid JSON"),
        ({"guided_regex": "a", "grammar": "b"}, CHAT, "`guided_regex` cannot stand beside `grammar`"),
        ({"structured_outputs": {"structural_tag": "{}"}}, CHAT, "structural_tag` is not supported"),
        ({}, f"{CHAT}/", f"a slash too many: use {CHAT}."),
        ({}, "/v1//chat/completions", f"a slash too many: use {CHAT}."),
    ],
)
def test_an_error_says_what_to_send(root, body, path, words):
    assert words in post(root, body, path)["message"]


class Inner(pydantic.BaseModel):
    tags: set[Literal["a", "b"]]


class Nested(pydantic.BaseModel):
    title: str
    labels: list[Inner]


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        (Inner.model_json_schema(), "tags"),
        (Nested.model_json_schema(), "labels"),
        ({"properties": {"n": {"type": "integer"}, "book": {"type": "string", "format": "isbn"}}}, "book"),
    ],
)
def test_a_schema_that_cannot_be_enforced_fails_only_a_demanded_call(client, schema, name):
    tools = [*TOOLS, {"type": "function", "function": {"name": "zone", "parameters": schema}}]
    ask = {"model": "scripted", "messages": HELLO, "tools": tools, "temperature": 0}
    for more in ({}, {"response_format": {"type": "json_object"}}):
        completion = client.chat.completions.create(logit_bias=without("X"), **ask, **more)
        (call,) = completion.choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == CALL["arguments"]
    with pytest.raises(openai.BadRequestError, match=f"because of its property .?'{name}"):
        client.chat.completions.create(tool_choice="required", **ask)
