"""Gives a conversation's messages to a chat template in the shape that the template reads.

Templates agree on little beyond `role` and `content`. So a `Dialect` renders a few sample messages, and sees
which shape the template shows. A template that reads transformers' usual shape gets exactly that.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from engine.backend.text.resuming.rendering import Traces
from engine.backend.text.template import ChatError, ChatTemplate
from engine.backend.text.turns import ToolCall, TurnFormat

Role = Literal["system", "user", "assistant", "tool"]


class Message(Struct, frozen=True, eq=False):
    """It equals only itself, since calls with equal arguments, such as `1` and `1.0`, can print differently."""

    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    ids: tuple[int, ...] = ()  # The model generated these tokens for the turn.
    call_ids: tuple[str, ...] = ()  # The model gave its calls these ids, as Mistral's do.
    written: str = ""  # The model wrote its content and its calls as this text.
    name: str = ""  # Some templates show who has spoken.


class _CallShape(NamedTuple):
    """How a template wants a message with calls."""

    content: Literal["kept", "as reasoning", "dropped"]
    split: bool  # Each call is a message, which its result follows. gpt-oss and Llama need that.
    json_text: bool  # The arguments are JSON text.
    blank: str | None  # This stands for no content. DeepSeek R1's template shows calls only beside None.


class _Shaped(NamedTuple):
    """What the template gets for the messages before `end`."""

    messages: tuple[Message, ...] = ()
    end: int = 0
    entries: list[dict[str, Any]] = []  # noqa: RUF012
    joined: int = 0  # So many messages were left after joining. The ids of later calls count on from here.


class Memo(NamedTuple):
    """What one rendering leaves for the next. Any memo gives the right text, and a recent one gives it quickly."""

    shaped: _Shaped = _Shaped()
    traces: Traces = MappingProxyType({})


_LONG = 16  # A conversation with fewer messages is rendered whole.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SAMPLE = "Xq7"  # No template has this in its own text.
_QUESTION = Message("user", f"{_SAMPLE}question")
_CALLS = tuple(ToolCall(name=f"{_SAMPLE}name{n}", arguments={"key": f"{_SAMPLE}value{n}"}) for n in range(2))


class Dialect:
    """One template with one set of arguments. It is safe to use from any thread."""

    def __init__(self, template: ChatTemplate, turns: TurnFormat, arguments: Mapping[str, Any]) -> None:
        self._template, self._turns, self._arguments = template, turns, arguments
        self._call_shapes: dict[tuple[bool, bool, bool], _CallShape | None] = {}

    def render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        """Returns the conversation's text. `prompt` adds the opening of the assistant's turn."""
        return self._render(self._with_results_joined(messages), prompt)

    def resume(self, messages: Sequence[Message], prompt: bool, memo: Memo) -> tuple[str, Memo]:
        """Returns the text of `render`, without doing again what `memo` holds.

        An answer ends all joining and all waiting for results. So the messages before an answer can be shaped
        apart from the rest.
        """
        if len(messages) < _LONG:
            return self.render(messages, prompt), Memo()
        messages = tuple(messages)
        answers = (at for at in range(len(messages) - 1, 0, -1) if messages[at].role == "assistant")
        shaped, last = memo.shaped, next(answers, 0)
        is_usable = (end := shaped.end) <= last and messages[end].role == "assistant"
        if not (is_usable and (messages is shaped.messages or messages[:end] == shaped.messages[:end])):
            shaped = _Shaped()
        kept, shaped = len(shaped.entries), self._extended(shaped, messages, last)
        entries = self._extended(shaped, messages, len(messages)).entries
        text, traces = self._template.resume(entries, prompt, self._arguments, memo.traces, kept)
        return text, Memo(shaped, traces)

    def _extended(self, shaped: _Shaped, messages: tuple[Message, ...], end: int) -> _Shaped:
        if end == shaped.end:
            return shaped._replace(messages=messages)
        later = self._with_results_joined(messages[shaped.end : end])
        joined = self._with_systems_joined(self._with_tools(later, is_start=not shaped.end))
        entries = [*shaped.entries, *self._entries(joined, self._call_shape, shaped.joined)]
        return _Shaped(messages, end, entries, shaped.joined + len(joined))

    def _render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        entries = self._entries(self._with_systems_joined(self._with_tools(messages)), self._call_shape)
        return self._template.render(list(entries), prompt, self._arguments)

    @cached_property
    def answer_head(self) -> str:
        """This is a sample conversation that ends with the opening of an answer."""
        return self.render([_QUESTION], True)

    def _sample(self, entries: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._template.render(entries, False, self._arguments)
        except ChatError:
            return ""

    def _shows(self, *roles: str) -> bool:
        """Returns whether a conversation with these roles shows all its system and tool messages."""
        text = self._sample([{"role": role, "content": f"{_SAMPLE}{n}"} for n, role in enumerate(roles)])
        return all(f"{_SAMPLE}{n}" in text for n, role in enumerate(roles) if role in ("system", "tool"))

    @cached_property
    def _takes_first_system(self) -> bool:
        return self._shows("system", "user")

    @cached_property
    def _takes_later_system(self) -> bool:
        return self._shows(*["system"] * self._takes_first_system, "user", "assistant", "system", "user")

    @cached_property
    def _takes_results(self) -> bool:
        return self._shows("user", "assistant", "tool")

    @cached_property
    def _refuses_user_after_result(self) -> bool:
        def takes(*later: Message) -> bool:
            call = Message("assistant", tool_calls=_CALLS[:1])
            try:
                return bool(self._render([_QUESTION, call, Message("tool", _SAMPLE), *later]))
            except ChatError:
                return False

        return takes() and not takes(_QUESTION)

    def _with_results_joined(self, messages: Sequence[Message]) -> list[Message]:
        """Joins a user's text to the result before it, for templates such as Mistral's that refuse that order."""
        joined: list[Message] = []
        result: int | None = None  # The result at this index is the latest message, but for system texts.
        for message in messages:
            if message.role == "user" and result is not None and self._refuses_user_after_result:
                text = "\n\n".join(filter(None, [joined[result].content, message.content]))
                joined[result] = replace(joined[result], content=text)
                continue
            if message.role != "system":
                result = len(joined) if message.role == "tool" else None
            joined.append(message)
        return joined

    def _with_tools(self, messages: Sequence[Message], is_start: bool = True) -> Sequence[Message]:
        """Offers the tools in the system text, if the template knows nothing of tools.

        Where such a template has no role for a tool either, the user's turn reports the results.
        """
        if (
            not (tools := self._arguments.get("tools"))
            or self._template.takes_tools
            or not self._turns.is_plain
        ):
            return messages
        told = [Message("system", self._turns.describe_tools(tools))] if is_start else []
        if told and messages and messages[0].role == "system":
            told, messages = (
                [replace(messages[0], content=f"{messages[0].content}\n\n{told[0].content}")],
                messages[1:],
            )
        for role, group in itertools.groupby(messages, lambda message: message.role):
            if role == "tool" and not self._takes_results:
                results = (f"<tool_response>\n{each.content}\n</tool_response>" for each in group)
                told.append(Message("user", "\n".join(results)))
            else:
                told += group
        return told

    def _with_systems_joined(self, messages: Sequence[Message]) -> list[Message]:
        """Joins each system text that the template has no place for to a neighbour.

        That is the user's next message, or else the message before it. After an answer, it is a user's turn.
        """
        joined: list[Message] = []
        pending: list[str] = []
        for index, message in enumerate([*messages, None]):
            if message and message.role == "system":
                if self._takes_later_system if index else self._takes_first_system:
                    joined.append(message)
                elif len(joined) == 1 and joined[0].role == "system":
                    joined[0] = replace(joined[0], content=f"{joined[0].content}\n\n{message.content}")
                else:
                    pending += [message.content] if message.content else []
                continue
            if pending and message and message.role == "user":
                message = replace(message, content="\n\n".join([*pending, message.content]))
            elif pending and joined and joined[-1].role in ("user", "tool"):
                joined[-1] = replace(joined[-1], content="\n\n".join([joined[-1].content, *pending]))
            elif pending and message and message.role == "tool":
                message = replace(message, content="\n\n".join([*pending, message.content]))
            elif pending:
                joined.append(Message("user", "\n\n".join(pending)))
            pending = []
            joined += [message] if message else []
        return joined

    def _entries(
        self, messages: Sequence[Message], shape_of: Callable[[Message], _CallShape | None], start: int = 0
    ) -> Iterator[dict[str, Any]]:
        """Yields the messages as the template gets them. A tool's message answers the first unanswered call."""
        unanswered: list[dict[str, Any]] = []
        held: list[dict[str, Any]] = []  # These calls wait until the call before them has its result.
        for index, message in enumerate(messages, start):
            if message.role == "tool":
                answered = unanswered.pop(0) if unanswered else {}
                yield {"role": "tool", "content": message.content} | answered | _named(message)
                if held:
                    yield held.pop(0)
                continue
            if message.role != "system":
                yield from held
                unanswered, held = [], []
            if not message.tool_calls:
                yield self._entry(message)
                continue
            # Mistral's templates want ids of nine letters and digits.
            ids = message.call_ids or [f"c{index:04}{n:04}" for n in range(len(message.tool_calls))]
            pairs = list(zip(ids, message.tool_calls, strict=True))
            unanswered = [{"tool_call_id": each, "name": call["name"]} for each, call in pairs]
            first, *held = self._call_entries(message, pairs, shape_of(message))
            yield first
        yield from held

    def _entry(self, message: Message) -> dict[str, Any]:
        entry: dict[str, Any] = {"role": message.role, "content": message.content} | _named(message)
        if not message.reasoning:
            return entry
        if self._wants_blocks:
            return entry | {"content": _blocks(message.reasoning, message.content)}
        return entry | dict.fromkeys(_REASONING_KEYS, message.reasoning)

    @cached_property
    def _wants_blocks(self) -> bool:
        """Mistral's templates read the reasoning only as a block of the content."""
        question, reasoning = self._entry(_QUESTION), f"{_SAMPLE}reasoning"
        answer = {"role": "assistant", "content": "a"}
        if reasoning in self._sample([question, answer | dict.fromkeys(_REASONING_KEYS, reasoning)]):
            return False
        text = self._sample([question, answer | {"content": _blocks(reasoning, "a")}])
        return reasoning in text and not re.search(f"['\"]{reasoning}", text)  # Others print the list itself.

    def _call_entries(
        self, message: Message, calls: Sequence[tuple[str, ToolCall]], shape: _CallShape | None
    ) -> list[dict[str, Any]]:
        if shape is None:
            # The templates of LFM2, Granite 3 and SmolLM read no calls. They count on the content to hold them.
            typed = f"{message.content}\n" * bool(message.content) + self._turns.write_calls(
                message.tool_calls
            )
            return [self._entry(replace(message, content=message.written or typed))]
        if shape.content == "as reasoning":
            message = replace(message, reasoning=f"{message.reasoning}\n\n{message.content}")
        first = self._entry(message if shape.content == "kept" else replace(message, content=""))
        listed = [
            {
                "id": each,
                "type": "function",
                "function": call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
                if shape.json_text
                else call,
            }
            for each, call in calls
        ]
        groups = [[call] for call in listed] if shape.split else [listed]
        entries = [first, *[{"role": "assistant", "content": ""} | _named(message)] * (len(groups) - 1)]
        return [
            entry | {"content": entry["content"] or shape.blank, "tool_calls": group}
            for entry, group in zip(entries, groups, strict=True)
        ]

    def _call_shape(self, message: Message) -> _CallShape | None:
        """Returns None if the template shows the calls in no shape."""
        kind = bool(message.content), bool(message.reasoning), len(message.tool_calls) > 1
        if kind not in self._call_shapes:
            self._call_shapes[kind] = self._find_call_shape(*kind)
        return self._call_shapes[kind]

    def _find_call_shape(self, content: bool, reasoning: bool, several: bool) -> _CallShape | None:
        sample = Message("assistant", "a" * content, "b" * reasoning, _CALLS[: 1 + several])
        wanted = [text for call in sample.tool_calls for text in (call["name"], call["arguments"]["key"])]

        def shows(shape: _CallShape) -> bool:
            text = self._sample(list(self._entries([_QUESTION, sample], lambda _: shape)))
            return all(each in text for each in wanted)

        fates: list[Any] = ["kept", *["as reasoning"] * (content and reasoning), *["dropped"] * content]
        choices = itertools.product(fates, (False, True)[: 1 + several], (False, True), ("", None))
        return next(filter(shows, itertools.starmap(_CallShape, choices)), None)


def _named(message: Message) -> dict[str, str]:
    return {"name": message.name} if message.name else {}


def _blocks(reasoning: str, content: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, *[{"type": "text", "text": content}] * bool(content)]
