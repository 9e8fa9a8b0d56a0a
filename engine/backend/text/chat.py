"""Keeps a context's tokens in step with its conversation, a message at a time.

Each message renders the conversation again. Only the difference from the last rendering touches the
context, so KV is kept between turns, and a template that rewrites earlier turns rewinds no further than
it must. Tokens that the model picked are not tokenized again.
"""

import itertools
import os
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypedDict

from engine.backend.text.template import ChatError, ChatTemplate, Message
from engine.backend.text.tokenizer import Tokenizer, unguarded, without_last_bytes

MAX_MESSAGES = 4096

_CONTENT = "\ufdd0"  # This noncharacter replaces a message's text, to find what the template puts round it.


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    arguments: Mapping[str, Any] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()
    rendered: str | None = ""  # The template has put this text into the context. None means: render it again.
    answer: str | None = None  # The assistant's open turn began with this. It is None while no turn is open.
    end: int = 0  # The template's text ends at this token index.
    missing: tuple[int, ...] = ()  # A rewind has taken these tokens off the template's text.

    def answer_due(self, tokens: Sequence[int]) -> bool:
        """Returns whether an answer comes next. A message cut by a rewind must first be whole again."""
        whole = not self.missing or tuple(tokens[self.end :]) == self.missing
        return whole and self.awaits_answer

    @property
    def awaits_answer(self) -> bool:
        return self.answer is None and bool(self.messages) and self.messages[-1]["role"] in ("user", "tool")

    def rewound(self, tokens: Sequence[int], length: int) -> "Conversation":
        if length >= self.end:
            return self
        return replace(self, end=length, missing=(*tokens[length : self.end], *self.missing))


class ChatTokens(NamedTuple):
    """A context's tokens. `picked` is 1 for each that was drawn or appended rather than tokenized."""

    tokens: Sequence[int]
    picked: Sequence[int]


class TokenEdit(NamedTuple):
    keep: int
    added: list[int]
    content: tuple[int, int] | None = None  # This range of `added` is the message's own text.

    @property
    def length(self) -> int:
        return self.keep + len(self.added)


class Chat:
    """Computes the token edits of a chat. It keeps no state, so it is safe to call from any thread."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template

    def fill(self, tokens: Sequence[int], text: str) -> list[int]:
        """Returns the tokens that add raw `text` to `tokens`, of which the last two are enough."""
        is_first = not tokens or list(tokens[-2:]) == [self._tokenizer.leading_bos]
        added = self._tokenizer.encode(text, None if is_first else tokens[-1])
        return added if tokens else self._with_bos(added)

    def add_message(
        self,
        chat: Conversation,
        transcript: ChatTokens,
        role: str,
        content: str,
        calls: Sequence[ToolCall] = (),
    ) -> tuple[Conversation, TokenEdit]:
        if len(chat.messages) >= MAX_MESSAGES:
            raise ValueError(f"a conversation can have at most {MAX_MESSAGES:,} messages")
        chat, old = self._settled(chat, transcript.tokens)
        messages = (*chat.messages, self._message(chat.messages, role, content, calls))
        try:
            rendered = self._render(messages, False, chat.arguments)
        except ChatError:
            if role != "system":
                raise
            # Some templates fail until a user has spoken. If so, this text is added with the user's message.
            self._render((*messages, {"role": "user", "content": ""}), False, chat.arguments)
            rendered = old
        edit = self._locate(self._edit(transcript, old, rendered), content)
        return Conversation(chat.arguments, messages, rendered, None, edit.length), edit

    def open_answer(
        self, chat: Conversation, transcript: ChatTokens, prefix: str = ""
    ) -> tuple[Conversation, TokenEdit]:
        chat, old = self._settled(chat, transcript.tokens)
        head = self._tokenizer.normalized(
            opening := self._template.render(chat.messages, True, chat.arguments)
        )
        channel = self._final_channel(chat, head) if prefix else ""
        rendered = self._tokenizer.normalized(opening + channel + self._tokenizer.guard(prefix))
        prefix = rendered[len(head) :]
        edit = self._locate(self._edit(transcript, old, rendered), unguarded(prefix[len(channel) :]))
        return Conversation(chat.arguments, chat.messages, rendered, prefix, edit.length), edit

    def _render(self, messages: Sequence[Message], is_open: bool, arguments: Mapping[str, Any]) -> str:
        """Renders the messages as the tokenizer reads them, because edits count bytes."""
        return self._tokenizer.normalized(self._template.render(messages, is_open, arguments))

    def _final_channel(self, chat: Conversation, head: str) -> str:
        """Returns the special tokens that stand between `head`, an answer's opening, and its content.

        gpt-oss writes them itself, after its reasoning. Most models have none.
        """
        try:
            whole = self._render(
                (*chat.messages, {"role": "assistant", "content": _CONTENT}), False, chat.arguments
            )
        except ChatError:
            return ""
        channel = whole[len(head) :].partition(_CONTENT)[0]
        return (
            channel
            if whole.startswith(head) and _CONTENT in whole and self._tokenizer.ends_special(channel)
            else ""
        )

    def _message(
        self, earlier: Sequence[Message], role: str, content: str, calls: Sequence[ToolCall]
    ) -> Message:
        """Builds a message as transformers does. A tool's message answers the first unanswered call."""
        message: dict[str, Any] = {"role": role, "content": self._tokenizer.guard(content)}
        if calls:
            message["tool_calls"] = [
                # Mistral's template wants ids of nine letters and digits.
                {"id": f"c{len(earlier):04}{index:04}", "type": "function", "function": self._guarded(call)}
                for index, call in enumerate(calls)
            ]
        answers = sum(1 for _ in itertools.takewhile(lambda each: each["role"] == "tool", reversed(earlier)))
        asked = earlier[-answers - 1].get("tool_calls", ()) if answers < len(earlier) else ()
        if role == "tool" and answers < len(asked):
            message |= {"tool_call_id": asked[answers]["id"], "name": asked[answers]["function"]["name"]}
        return message

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._guarded, value))
        return self._tokenizer.guard(value) if isinstance(value, str) else value

    def _rendered(self, chat: Conversation) -> str:
        if chat.rendered is not None:
            return chat.rendered
        is_open = chat.answer is not None
        try:
            text = self._render(chat.messages, is_open, chat.arguments) if chat.messages or is_open else ""
        except ChatError:  # There is only a system message so far, and its text is still to come.
            return ""
        return text + (chat.answer or "")

    def _settled(self, chat: Conversation, tokens: Sequence[int]) -> tuple[Conversation, str]:
        """Reads an open or rewound last message back from the tokens. Also returns the tokens' text."""
        text = self._rendered(chat)
        if chat.answer is not None:
            earlier, role, head, tail = chat.messages, "assistant", text[: len(text) - len(chat.answer)], ""
        elif chat.missing:
            earlier, role = chat.messages[:-1], chat.messages[-1]["role"]
            frame = self._render((*earlier, {"role": role, "content": _CONTENT}), False, chat.arguments)
            head, _, tail = frame.rpartition(_CONTENT)
        else:
            return chat, text
        lost = len(self._tokenizer.text_of(chat.missing, tokens[chat.end - 1] if chat.end else None))
        text = without_last_bytes(text, lost) + self._text(tokens, chat.end)
        if not text.startswith(head):  # Too little of the message is left to count as one.
            return Conversation(chat.arguments, earlier), text
        # The template writes the end of the turn itself, also where a hand-written loop has appended it.
        stops = [self._tokenizer.decode([token]) for token in self._tokenizer.stop_ids]
        endings = [*(tail[:size] for size in range(len(tail), 0, -1)), *stops, ""]
        body = text[len(head) :]
        content = body.removesuffix(next(ending for ending in endings if body.endswith(ending)))
        has_channels = chat.answer is not None and self._tokenizer.spells_special(content)
        if has_channels and (channel := self._final_channel(chat, head)):  # The template refuses the others.
            content = content.rpartition(channel)[2] if channel in content else ""
        return Conversation(chat.arguments, (*earlier, {"role": role, "content": content})), text

    def _text(self, tokens: Sequence[int], start: int) -> str:
        """Returns the guarded text of the tokens from `start` on."""
        tokenizer, parts = self._tokenizer, []
        previous = tokens[start - 1] if start else None
        for special, group in itertools.groupby(tokens[start:], tokenizer.special.__contains__):
            text = tokenizer.text_of(run := list(group), previous).decode(errors="replace")
            parts.append(text if special else tokenizer.guard(text))
            previous = run[-1]
        return "".join(parts)

    def _edit(self, transcript: ChatTokens, old: str, new: str) -> TokenEdit:
        """Returns the edit that turns the tokens of the text `old` into those of the text `new`."""
        tokenizer, tokens = self._tokenizer, transcript.tokens
        common = len(old) if new.startswith(old) else len(os.path.commonprefix([old, new]))  # noqa: RUF071
        common = min(tokenizer.spelling_start(text, common) for text in (old, new))
        keep, kept_text = self._cut(transcript, len(unguarded(old[common:]).encode()))
        addition = new[common:]
        if tokens and not old and tokenizer.leading_bos is not None:  # Raw text came first, and has the BOS.
            addition = addition.removeprefix(tokenizer.decode([tokenizer.leading_bos]))
        added = tokenizer.spell(tokenizer.guard(kept_text) + addition, tokens[keep - 1] if keep else None)
        added = added if keep else self._with_bos(added)
        same = 0
        while same < len(added) and keep + same < len(tokens) and added[same] == tokens[keep + same]:
            same += 1
        return TokenEdit(keep + same, added[same:])

    def _locate(self, edit: TokenEdit, content: str) -> TokenEdit:
        tokenizer, wanted = self._tokenizer, content.strip().encode()  # Templates may trim the content.
        pieces = [b"\xff" if token in tokenizer.special else tokenizer.pieces[token] for token in edit.added]
        if not wanted or (start := b"".join(pieces).rfind(wanted)) < 0:
            return edit
        ends = list(itertools.accumulate(map(len, pieces)))
        return edit._replace(content=(bisect_right(ends, start), bisect_left(ends, start + len(wanted)) + 1))

    def _cut(self, transcript: ChatTokens, outdated: int) -> tuple[int, str]:
        """Takes off the last `outdated` bytes, and the plain text before them, which may merge with new text.

        Returns how many tokens are left, and the text to write again.
        """
        tokenizer, (tokens, picked) = self._tokenizer, transcript
        keep, removed = len(tokens), 0
        while keep:
            last = tokens[keep - 1]
            mid_character = outdated and keep < len(tokens) and tokenizer.continues_character(tokens[keep])
            if removed >= outdated and not mid_character and (last in tokenizer.special or picked[keep - 1]):
                break
            keep -= 1
            removed += len(tokenizer.covered(last, tokens[keep - 1] if keep else None))
        data = tokenizer.text_of(tokens[keep:], tokens[keep - 1] if keep else None)
        return keep, data[: max(removed - outdated, 0)].decode(errors="replace")

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._tokenizer.leading_bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]
