"""What the routes share: decoding a body, and matching results to calls."""

from typing import Any

import pytest
from msgspec import Struct

from workbench.client.chat import Message, ToolCall
from workbench.server.endpoint.bodies import decode
from workbench.server.endpoint.errors import ApiError
from workbench.server.endpoint.settings import Sampling
from workbench.server.endpoint.tools import Conversation


class Item(Struct):
    name: str
    size: int = 1
    schema: dict[str, Any] = {}


class Body(Struct):
    items: str | list[Item] = ""
    weight: float = 0


def test_null_is_absent_except_in_the_clients_own_objects():
    body = b'{"weight": null, "other": 1, "items": [{"name": "a", "size": null, "schema": {"const": null}}]}'
    assert decode(body, Body) == Body([Item("a", 1, {"const": None})])


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        (b"", None, "not valid JSON"),
        (b"[]", None, "must be a JSON object"),
        (b'{"weight": NaN}', None, "no NaN or Infinity"),
        (b'{"weight": -Infinity}', None, "no NaN or Infinity"),
        (b'{"weight": 1e999}', None, "out of range"),
        (rb'{"items": "\ud83d and more"}', None, "lone surrogate"),
        (rb'{"items": "\ud83d"}', None, "lone surrogate"),
        (rb'{"items": "\ude00"}', None, "lone surrogate"),
        (b'{"items": "\xff"}', None, "not UTF-8"),
        (b'{"items": [{"name": null}]}', "items[0].name", "is required"),
        (b'{"items": [{"name": "a", "size": "big"}]}', "items[0].size", "expected `int`, got `str`"),
    ],
)
def test_a_wrong_body_gets_a_clear_error(body, field, words):
    with pytest.raises(ApiError, match=words) as caught:
        decode(body, Body)
    assert (caught.value.status, caught.value.field) == (400, field)


def test_the_other_servers_spellings_of_samplers_are_understood():
    body = decode(b'{"top_k": -1, "repeat_penalty": 1.1, "min_p": 0.1, "logit_bias": {"5": -100}}', Sampling)
    expected = {"top_k": None, "repetition_penalty": 1.1, "min_p": 0.1, "logit_bias": {5: -100}}
    assert body.settings(None) == expected


def answered(call_ids, result_ids):
    conversation = Conversation()
    conversation.add(Message("assistant", "", tool_calls=[ToolCall("f")] * len(call_ids)), call_ids)
    conversation.add(Message("user", "Go on."))
    for place, each in enumerate(result_ids):
        conversation.add_result(each, str(place), f"results[{place}]")
    return [message.content for message in conversation.messages()[1:]]


@pytest.mark.parametrize(
    ("call_ids", "result_ids", "order"),
    [("abc", "cab", "120"), ("aa", "aa", "01"), ("ab", ["b", ""], "10"), ("ab", "a", "0")],
)
def test_results_follow_their_calls_in_the_calls_order(call_ids, result_ids, order):
    assert answered(call_ids, result_ids) == [*order, "Go on."]


@pytest.mark.parametrize(
    ("result_ids", "field"), [("c", "results[0]"), ("aa", "results[1]"), ("b", "results[0]")]
)
def test_a_result_that_would_answer_the_wrong_call_is_refused(result_ids, field):
    with pytest.raises(ApiError) as caught:
        answered("ab", result_ids)
    assert caught.value.field == field
