"""Holds the request that a run answers for a server's endpoint, with its answer, and names it briefly."""

import re
from typing import Any

import msgspec

from engine.protocol import events
from engine.protocol.values import HttpRequest
from workbench.client.chat import Answer, Request
from workbench.state.spelling import counted, one_line

_WORDS = 120  # So many characters name a request.
# Agents put blocks such as <system-reminder> before what the user has typed.
_PREAMBLE = re.compile(r"\s*<([a-z]{1,20}[_-][\w-]{1,40})>.*?</\1>", re.DOTALL)


class _Said(msgspec.Struct):
    role: str = ""
    content: Any = ""


class _Gist(msgspec.Struct):
    messages: list[_Said] = []
    prompt: str | list[int] | None = None


def first_words(input: str) -> str:
    """Returns the start of the last user message of a chat program's input, or else of its prompt."""
    try:
        gist = msgspec.json.decode(input, type=_Gist)
    except (ValueError, RecursionError):
        return ""
    if isinstance(gist.prompt, list):
        return counted(len(gist.prompt), "token id")
    asked = [each for each in gist.messages if each.role == "user"] or gist.messages
    text, start = gist.prompt or (str(asked[-1].content) if asked else ""), 0
    while (block := _PREAMBLE.match(text, start)) and block.end() < len(text.rstrip()):
        start = block.end()
    return one_line(" ".join(text[start : start + 20 * _WORDS].split())[:_WORDS])


def short_client(agent: str) -> str:
    """Returns a `User-Agent` without versions and comments: `OpenAI/Python 2.1` gives `OpenAI/Python`."""
    if agent.startswith("Mozilla/"):
        return "browser"
    product = agent.strip().partition(" ")[0]
    return one_line(re.sub(r"/v?\d.*", "", product)[:30]) or "unknown client"


def short_route(route: str) -> str:
    return one_line(route.removeprefix("/v1/").replace("chat/completions", "chat")[:60])


def caption(request: HttpRequest) -> str:
    return f"{short_route(request.route)} · {short_client(request.client)}"


class ServedRequest:
    def __init__(self, http: HttpRequest) -> None:
        self.http = http
        self.body = http.body  # The session hands it on to the other answers of the same request.
        self.input: str | None = None  # The chat program has received this.
        self.words = ""
        self.answer = Answer()
        self.hung_up = False
        self.stop_reason = ""

    @property
    def place(self) -> str:
        """Says which of several answers this is, or is empty."""
        return f"{self.http.index + 1} of {self.http.count}" * (self.http.count > 1)

    @property
    def raw(self) -> bool:
        """Whether the model continues a prompt, with no chat template."""
        return short_route(self.http.route) == "completions"

    def asked(self) -> Request | None:
        """Returns the request in the form of the chat contract, once the program has read it."""
        try:
            return msgspec.json.decode(self.input or "", type=Request)
        except (ValueError, RecursionError):
            return None

    def take(self, event: events.Event) -> None:
        self.answer.take(event)
        if type(event) is events.MessageReceived and self.input is None:
            self.input, self.words = event.text, first_words(event.text)
        elif type(event) is events.RunEnded:
            self.hung_up, self.stop_reason = event.hung_up, event.reason
