"""A chat program gives Messages and Responses the answers that the test models never would."""

import json

import anthropic
import openai
import pytest

from tests.workbench.server.endpoint import test_messages, test_responses
from tests.workbench.server.support import Server

# It sends the parts that the last message lists, or else the conversation as it has got it.
PUPPET = """
import json

import inferlet


async def main():
    request = await inferlet.chat_request()
    ctx = request.context()
    if len(request.messages) > 1:
        request.send("content", json.dumps(request.messages[1]))
    else:
        for kind, value in json.loads(request.messages[0]["content"]):
            if kind == "wait":
                await ctx.generate(value, logit_bias={88: 1000})
            else:
                request.send(kind, value)
    return request.finish(ctx)
"""
CALLS = [{"name": "patch", "arguments": {"input": '+"é"\n'}}, {"name": "tide", "arguments": {"port": None}}]
MIXED = [
    *(("reasoning", piece) for piece in ("Hm", "m.")),
    *(("content", piece) for piece in ("One", " ")),
    *(("tool_call", call) for call in CALLS),
    ("content", "two"),
]
TURN = {"role": "assistant", "content": "One two", "reasoning": "Hmm.", "tool_calls": CALLS}
BROKEN = [("content", "One"), ("wait", 100), ("nonsense", "")]


@pytest.fixture(scope="module")
def server(shared_home, scripted):
    (program := scripted.with_name("puppet.py")).write_text(PUPPET)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIE_WORKBENCH_HOME", str(shared_home))
        started = Server("--model", scripted, "--program", f"puppet={program}", "--threads", 1)
    with started:
        yield started


def asking(parts):
    return {"role": "user", "content": json.dumps(parts)}


@pytest.mark.parametrize("ask", [test_messages.whole, test_messages.streamed])
def test_a_message_of_many_blocks_returns_as_the_same_turn(claude, ask):
    first = ask(claude, model="puppet", max_tokens=9, messages=[asking(MIXED)])
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use", "text"]
    results = [test_messages.result(block.id, "Done") for block in first.content[2:4]]
    history = [asking(MIXED), test_messages.assistant(*first.content), test_messages.user(*results)]
    assert json.loads(ask(claude, model="puppet", max_tokens=9, messages=history).content[0].text) == TURN


@pytest.mark.parametrize("ask", [test_responses.whole, test_responses.streamed])
def test_a_response_of_many_items_returns_as_the_same_turn(client, ask):
    tools = [{"type": "custom", "name": "patch"}, test_responses.TIDE]
    items = ask(client, model="puppet", input=[asking(MIXED)], tools=tools).output
    kinds = ["reasoning", "message", "custom_tool_call", "function_call", "message"]
    assert ([item.type for item in items], items[2].input) == (kinds, '+"é"\n')
    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": "Done"} for item in items[2:4]
    ]
    history = [asking(MIXED), *items, *results]
    assert json.loads(ask(client, model="puppet", input=history, tools=tools).output_text) == TURN


def test_a_failure_in_mid_stream_raises_in_both_packages(claude, client):
    with pytest.raises(anthropic.APIStatusError, match="nonsense") as caught:
        test_messages.streamed(claude, model="puppet", max_tokens=9, messages=[asking(BROKEN)])
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "api_error")
    stream = client.responses.create(model="puppet", input=[asking(BROKEN)], stream=True)
    with stream, pytest.raises(openai.APIError, match="nonsense"):
        list(stream)
    *_, error, failed = test_responses.events_of(client, model="puppet", input=[asking(BROKEN)])
    assert (error.type, failed.response.status, failed.response.error.code) == (
        "error",
        "failed",
        "server_error",
    )
