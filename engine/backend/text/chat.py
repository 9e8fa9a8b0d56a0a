"""Keeps a context's tokens in step with its conversation.

New messages render the conversation again. Only the difference from the last rendering touches the
context, so KV is kept between turns, and a template that rewrites earlier turns rewinds no further than
it must. Tokens that the model picked are not tokenized again. A turn that the model generated is parsed,
and the template gets its reasoning, its content and its calls. A long conversation's memo spares each
rendering the work on its old messages.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from msgspec import structs

from engine.backend.text import placing
from engine.backend.text.dialect import Dialect, Memo, Message
from engine.backend.text.edits import ChatTokens, Content, Editor, TokenEdit
from engine.backend.text.template import ChatError, ChatTemplate
from engine.backend.text.tokenizer import MID_TEXT, Tokenizer, unguarded, without_last_bytes
from engine.backend.text.turns import TurnFormat, format_of

MAX_MESSAGES = 4096

_CONTENT = "\ufdd0"  # This noncharacter replaces a message's text, to find what the template puts round it.
_CALL_ID = re.compile(r'(?:\[CALL_ID\]|\}, "id": ")([A-Za-z0-9]{9})\b')  # Mistral's models write these.


@dataclass(frozen=True)
class Conversation:
    arguments: Mapping[str, Any] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()
    rendered: str | None = ""  # The template has put this text into the context. None means: render it again.
    answer: str | None = None  # The assistant's open turn began with this. It is None while no turn is open.
    end: int = 0  # The template's text ends at this token index.
    missing: tuple[int, ...] = ()  # A rewind has taken these tokens off the template's text.
    memo: Memo = field(default_factory=Memo, compare=False, repr=False)

    def answer_due(self, tokens: Sequence[int]) -> bool:
        """Returns whether an answer comes next. A message cut by a rewind must first be whole again."""
        whole = not self.missing or tuple(tokens[self.end :]) == self.missing
        return whole and self.awaits_answer

    @property
    def awaits_answer(self) -> bool:
        roles = (message.role for message in reversed(self.messages) if message.role != "system")
        return self.answer is None and next(roles, None) in ("user", "tool")

    def rewound(self, tokens: Sequence[int], length: int) -> "Conversation":
        if length >= self.end:
            return self
        return replace(self, end=length, missing=(*tokens[length : self.end], *self.missing))


class Chat:
    """Computes the token edits of a chat. It keeps no state, so it is safe to call from any thread."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, turns: TurnFormat | None = None) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._turns = turns or format_of(template.source, tokenizer)
        self._editor = Editor(tokenizer, self._turns.markers)
        self._dialect = lru_cache(16)(self._new_dialect)

    def fill(self, tokens: Sequence[int], text: str) -> list[int]:
        """Returns the tokens that add raw `text` to `tokens`, of which the last two are enough."""
        is_first = not tokens or list(tokens[-2:]) == [self._tokenizer.leading_bos]
        added = self._tokenizer.encode(text, None if is_first else tokens[-1])
        return added if tokens else self._editor.with_bos(added)

    def follow(self, chat: Conversation, tokens: Sequence[int], length: int, text: str) -> list[int]:
        """Returns the tokens in which the model would write `text` after `length` tokens that end in `tokens`.

        Unlike `fill`, it adds the space that some templates, such as Mistral's, put before an answer.
        """
        if chat.answer == "" and length == chat.end and not chat.missing and text[:1].strip():
            text = " " * (self._before_content(chat, self._rendered(chat)) == " ") + text
        return self.fill(tokens, text)

    def add_messages(
        self, chat: Conversation, transcript: ChatTokens, *new: Message
    ) -> tuple[Conversation, TokenEdit]:
        """Adds messages. The template renders twice, however many they are."""
        if len(chat.messages) + len(new) > MAX_MESSAGES:
            raise ValueError(f"a conversation can have at most {MAX_MESSAGES:,} messages")
        chat, old = self._settled(chat, transcript.tokens)
        first = len(chat.messages)
        messages = chat.messages + tuple(self._received(chat, message) for message in new)
        try:
            rendered, memo = self._resumed(chat, messages)
            chat = replace(chat, memo=memo)
        except ChatError:
            if any(message.role != "system" for message in new):
                raise
            # Some templates fail until a user has spoken. If so, this text is added with the user's message.
            self._render(chat, (*messages, Message("user")))
            rendered = old
        render = partial(self._render, chat)
        spans = placing.spans_of(render, messages, first, rendered)
        for index in range(first, len(messages)):
            if index not in spans:
                placing.check_shown(render, messages, index)
        contents = sorted(Content(*span, messages[index].role) for index, span in spans.items())
        drawn = list(placing.drawn_in(self._tokenizer, rendered, messages, first, spans))
        edit = self._editor.edit(transcript, old, rendered, contents, drawn)
        return Conversation(chat.arguments, messages, rendered, None, edit.length, memo=chat.memo), edit

    def open_answer(
        self, chat: Conversation, transcript: ChatTokens, prefix: str = "", reasoning: str = ""
    ) -> tuple[Conversation, TokenEdit]:
        """Opens the assistant's turn. With `reasoning` and no `prefix`, the model goes on thinking."""
        chat, old = self._settled(chat, transcript.tokens)
        head, memo = self._resumed(chat, chat.messages, True)
        answer = self._beginning(chat, head, prefix, reasoning)
        rendered = self._tokenizer.normalized(head + answer) if answer else head
        words = self._tokenizer.guard(prefix or reasoning).strip()
        start = rendered.rfind(words, len(head)) if words else -1
        contents = [Content(start, start + len(words), "assistant")] * (start >= 0)
        edit = self._editor.edit(transcript, old, rendered, contents)
        answer = rendered[len(head) :]
        return Conversation(chat.arguments, chat.messages, rendered, answer, edit.length, memo=memo), edit

    def _new_dialect(self, arguments_json: str) -> Dialect:
        arguments = json.loads(arguments_json)
        if "tools" in arguments:  # A tool's description is that tool's text too.
            arguments["tools"] = self._guarded(arguments["tools"], self._turns.markers)
        return Dialect(self._template, self._turns, arguments)

    def _render(self, chat: Conversation, messages: Sequence[Message], is_open: bool = False) -> str:
        return self._resumed(chat, messages, is_open)[0]

    def _resumed(
        self, chat: Conversation, messages: Sequence[Message], is_open: bool = False
    ) -> tuple[str, Memo]:
        """Renders the messages as the tokenizer reads them, because edits count bytes."""
        text, memo = self._dialect(json.dumps(chat.arguments)).resume(messages, is_open, chat.memo)
        return self._tokenizer.normalized(self._tokenizer.with_guards_unescaped(text)), memo

    def _beginning(self, chat: Conversation, head: str, content: str, reasoning: str) -> str:
        """Returns the text that begins an answer after `head`. The content stands outside the thinking."""
        if not (content or reasoning):
            return ""
        turns, content, reasoning = self._turns, *map(self._tokenizer.guard, (content, reasoning))
        opening, closing = turns.open_thinking or "", turns.close_thinking or ""
        thinking = turns.parser(head).thinking
        if reasoning and turns.may_think(head):
            return opening * (not thinking) + reasoning + closing * bool(content) + content
        if not content:
            raise ChatError("an answer cannot begin with reasoning: this model does not think, or not here")
        if not thinking:
            return self._final_channel(chat, head) + content
        has_markers = content.startswith(opening.strip()) or (turns.end_thinking or "") in content
        return content if has_markers else closing + content

    def _final_channel(self, chat: Conversation, head: str) -> str:
        """Returns the special tokens that stand between `head`, an answer's opening, and its content.

        gpt-oss writes them itself, after its reasoning. Most models have none.
        """
        channel = self._before_content(chat, head)
        return channel if self._tokenizer.ends_special(channel) else ""

    def _before_content(self, chat: Conversation, head: str) -> str:
        """Returns the text that the template puts between `head`, an answer's opening, and its content."""
        try:
            whole = self._render(chat, (*chat.messages, Message("assistant", _CONTENT)))
        except ChatError:
            return ""
        return (
            whole[len(head) :].partition(_CONTENT)[0] if whole.startswith(head) and _CONTENT in whole else ""
        )

    def _guarded(self, value: Any, markers: tuple[str, ...]) -> Any:
        if isinstance(value, dict):
            return {self._guarded(key, markers): self._guarded(each, markers) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._guarded(each, markers) for each in value)
        return self._tokenizer.guard(value, markers) if isinstance(value, str) else value

    def _received(self, chat: Conversation, given: Message) -> Message:
        """Returns a program's message with its text guarded, or as it was generated if its `ids` say the same."""
        parts, markers = (given.content, given.reasoning, given.tool_calls), self._turns.markers
        # The program writes system texts and answers, and may mean a marker there.
        barred = markers if given.role in ("user", "tool") else ()
        content, reasoning, calls = self._guarded(parts, barred)
        message = Message(
            given.role, content, reasoning, calls, given.ids, name=self._guarded(given.name, markers)
        )
        if given.ids and (given.tool_calls or self._guarded(parts, markers) != parts):
            head = self._dialect(json.dumps(chat.arguments)).answer_head
            read = self._generated(chat, head, self._text(given.ids, MID_TEXT))
            said = json.dumps([read.content, read.reasoning, read.tool_calls], ensure_ascii=False)
            if unguarded(said) == json.dumps(parts, ensure_ascii=False):
                return structs.replace(read, ids=given.ids, name=message.name)
        return message

    def _generated(self, chat: Conversation, head: str, body: str) -> Message:
        """Parses the guarded text that the model has written after `head`."""
        turns = self._turns
        turn = turns.parse(head, body, chat.arguments.get("tools"))
        texts = turn.content, turn.reasoning
        # A special token that the model drew stays one. Only gpt-oss's template refuses that.
        message = Message("assistant", *(self._guarded(texts, ()) if turns.open_content else texts))
        if not turn.tool_calls:
            return message
        answer = body.split(turns.end_thinking, 1)[-1].lstrip() if turn.reasoning else body
        ids = tuple(dict.fromkeys(_CALL_ID.findall(answer)))
        return structs.replace(
            message,
            tool_calls=tuple(turn.tool_calls),
            call_ids=ids if len(ids) == len(turn.tool_calls) else (),
            written=answer,
        )

    def _rendered(self, chat: Conversation) -> str:
        if chat.rendered is not None:
            return chat.rendered
        is_open = chat.answer is not None
        try:
            text = self._render(chat, chat.messages, is_open) if chat.messages or is_open else ""
        except ChatError:  # There is only a system message so far, and its text is still to come.
            return ""
        return text + (chat.answer or "")

    def _settled(self, chat: Conversation, tokens: Sequence[int]) -> tuple[Conversation, str]:
        """Reads an open or rewound last message back from the tokens. Also returns the tokens' text."""
        whole = self._rendered(chat)
        if chat.answer is None and not chat.missing:
            return chat, whole
        last = chat.messages[-1] if chat.answer is None else Message("assistant")
        earlier = chat.messages[:-1] if chat.answer is None else chat.messages
        previous = tokens[chat.end - 1] if chat.end else None
        left = without_last_bytes(whole, len(self._tokenizer.text_of(chat.missing, previous)))
        text = left + self._text(tokens[chat.end :], previous)
        if chat.answer is not None:
            heads, tail = [whole[: len(whole) - len(chat.answer)]], ""
        else:
            frame = self._render(chat, (*earlier, Message(last.role, _CONTENT, name=last.name)))
            before, _, tail = frame.rpartition(_CONTENT)
            heads = [self._render(chat, earlier, True), before] if last.reasoning and earlier else [before]
        if (head := next(filter(text.startswith, heads), None)) is None:
            return Conversation(
                chat.arguments, self._remaining(chat, whole, left, earlier), memo=chat.memo
            ), text
        # The template writes the end of the turn itself, also where a hand-written loop has appended it.
        stops = [self._tokenizer.decode([token]) for token in self._tokenizer.stop_ids]
        endings = [*(tail[:size] for size in range(len(tail), 0, -1)), *stops, ""]
        body = text[len(head) :]
        body = body.removesuffix(next(ending for ending in endings if body.endswith(ending)))
        message = self._generated(chat, head, body) if last.role == "assistant" else Message(last.role, body)
        unknown = chat.answer is not None and message.content == body and self._tokenizer.spells_special(body)
        if unknown and (
            channel := self._final_channel(chat, head)
        ):  # The template writes the channel itself.
            message = Message("assistant", body.rpartition(channel)[2])
        messages = (*earlier, structs.replace(message, name=last.name))
        return Conversation(chat.arguments, messages, memo=chat.memo), text

    def _remaining(
        self, chat: Conversation, whole: str, left: str, earlier: tuple[Message, ...]
    ) -> tuple[Message, ...]:
        """Returns the messages that outlast a rewind, which has left too little of the last one to count.

        Messages that were added together can go together, and the last that stays can be cut short.
        """
        render = partial(self._render, chat, is_open=chat.answer is not None)
        spans = placing.spans_of(render, chat.messages, 0, whole)
        cut = next((index for index, (_, end) in sorted(spans.items()) if end > len(left)), len(earlier))
        if cut >= len(earlier):
            return earlier
        rest = left[spans[cut][0] :]
        return (*earlier[:cut], *[Message(earlier[cut].role, rest, name=earlier[cut].name)] * bool(rest))

    def _text(self, tokens: Sequence[int], previous: int | None) -> str:
        """Returns the guarded text of the tokens."""
        tokenizer, parts = self._tokenizer, []
        for special, group in itertools.groupby(tokens, self._editor.borders.__contains__):
            text = tokenizer.text_of(run := list(group), previous).decode(errors="replace")
            parts.append(text if special else tokenizer.guard(text, self._turns.markers))
            previous = run[-1]
        return "".join(parts)
