"""Left alone, the scripted model calls `tide` for Brest. Here that tool's schema allows only another port."""

import datetime
import enum
import json
import uuid
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.scripted_model import STOP, token, without

HELLO = [{"role": "user", "content": "Hello"}]
CALLING = {"logit_bias": without("X")}
CORK = {"type": "object", "properties": {"port": {"const": "Cork"}}, "required": ["port"]}
UNIQUE = {"type": "object", "properties": {"ports": {"type": "array", "uniqueItems": True}}}


@pytest.fixture(params=["chat", "responses", "messages"])
def ask(request, client, claude):
    """Returns the answer's text, and the arguments of its calls."""

    def ask(schema, strict, **more):
        tool, options = {"name": "tide", "strict": strict}, {"model": "scripted", "extra_body": more}
        if request.param == "chat":
            tools = [{"type": "function", "function": tool | {"parameters": schema}}]
            message = (
                client.chat.completions.create(messages=HELLO, tools=tools, **options).choices[0].message
            )
            return message.content or "", [
                json.loads(each.function.arguments) for each in message.tool_calls or ()
            ]
        if request.param == "responses":
            tools = [tool | {"type": "function", "parameters": schema}]
            response = client.responses.create(input=HELLO, tools=tools, **options)
            calls = [each for each in response.output if each.type == "function_call"]
            return response.output_text, [json.loads(each.arguments) for each in calls]
        tools, thinking = [tool | {"input_schema": schema}], {"type": "enabled", "budget_tokens": 50}
        answer = claude.messages.create(
            messages=HELLO, tools=tools, max_tokens=200, thinking=thinking, **options
        )
        text = "".join(each.text for each in answer.content if each.type == "text")
        return text, [each.input for each in answer.content if each.type == "tool_use"]

    return ask


def test_a_strict_tools_call_fits_its_schema_and_the_model_need_not_call(ask):
    assert ask(CORK, False, **CALLING) == ("", [{"port": "Brest"}])
    assert ask(CORK, True, **CALLING) == ("", [{"port": "Cork"}])
    assert ask(CORK, True) == ("XYZ", [])


def test_a_strict_schema_that_cannot_be_enforced_is_refused_with_the_tools_name(ask):
    assert ask(UNIQUE, False) == ("XYZ", [])
    with pytest.raises(
        (openai.BadRequestError, anthropic.BadRequestError), match=r"tool .{1,2}tide.*uniqueItems"
    ):
        ask(UNIQUE, True)


def test_a_real_model_whose_marker_is_only_text_is_held_too(client):
    tools = [{"type": "function", "function": {"name": "tide", "parameters": CORK, "strict": True}}]
    messages = [
        {"role": "user", "content": "The tide in Brest?"},
        {"role": "assistant", "content": "<tool_call"},
    ]
    answer = client.chat.completions.create(
        model="smol", messages=messages, tools=tools, temperature=0, max_tokens=40
    )
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"port": "Cork"})


class Unit(enum.Enum):
    METRES, FEET = "m", "ft"


class Port(pydantic.BaseModel):
    name: str = pydantic.Field(description="As on the chart.", pattern="^[A-Z][a-z]+$", max_length=40)
    neighbours: list["Port"]


class Tide(pydantic.BaseModel):
    """The height of the tide."""

    port: Port = pydantic.Field(description="Where.")
    unit: Unit = Unit.METRES
    kind: Literal["high", "low"]
    when: datetime.datetime | datetime.date | None
    gauge: uuid.UUID | None = None
    days: int = pydantic.Field(ge=1, le=7)
    heights: list[float] = pydantic.Field(max_length=2)
    pair: tuple[int, bool]


def test_the_tool_that_openais_package_makes_of_a_class_is_enforced(client):
    closers = {token(each): 4 for each in ('"', "]", "}", ",", STOP)}  # These keep the values short.
    answer = client.chat.completions.parse(
        model="scripted",
        messages=HELLO,
        tools=[openai.pydantic_function_tool(Tide)],
        seed=1,
        logit_bias=without("X") | closers,
    )
    (call,) = answer.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Tide)
