"""Sends a request to a chat program, as a client does."""

import re

from engine.protocol import commands
from tests.scripted_model import token
from tests.support import ROOT, program
from workbench.client import chat
from workbench.client.chat import Message
from workbench.client.programs import read_program

HI = Message("user", "Hi")
THOUGHT = ["<think>", "\na", "b", "c", "d", "e", "f\n", "</think>", "\n\n"]
IDS = [token(each) for each in (*THOUGHT, "X", "Y", "Z")]
PROMPT_TOKENS = (
    len("user\nHi" + "assistant\n") + 3
)  # The scripted model's template adds three special tokens.
(MANUALS_PROGRAM,) = [
    code
    for code in re.findall(
        r"```py\n(.*?)```", (ROOT / "docs" / "conversations.md").read_text("utf-8"), re.DOTALL
    )
    if "chat_request" in code
]


def answered(engine, request, source=None):
    """Returns the client's answer, with the run's events as its `result`. The request may be JSON text."""
    launch = commands.Launch(program(source) if source else read_program(chat.default_program()), [], 0)
    is_text = isinstance(request, str)
    number, answer = engine.ask(launch), chat.Answer(request=None if is_text else request)
    engine.ask(commands.SendMessage(number, request if is_text else request.input().texts[0]))
    answer.result = engine.finish(number)
    for event in answer.result.events:
        answer.take(event)
    return answer


def whole(answer):
    assert answer.problem == ""
    return answer.reasoning, answer.content, answer.tool_calls, answer.finish_reason, answer.ids
