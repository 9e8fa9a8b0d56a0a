"""Keeps a context's tokens in step with its conversation, a message at a time.

Each message renders the conversation again. Only the difference from the last rendering touches the
context, so KV is kept between turns, and a template that rewrites earlier turns rewinds no further than
it must. Tokens that the model picked stay as it picked them.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from engine.backend.template import ChatError, ChatTemplate, Message
from engine.backend.tokenizer import Tokenizer, unguarded

MAX_MESSAGES = 4096


@dataclass(frozen=True)
class Conversation:
    arguments: Mapping[str, Any] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()
    rendered: str | None = ""  # what the template has put into the context; None: render it again
    answer_start: int | None = None  # the token at which the assistant's open turn goes on
    answer_prefix: str = ""

    @property
    def answer_due(self) -> bool:
        return (
            self.answer_start is None
            and bool(self.messages)
            and self.messages[-1]["role"] in ("user", "tool")
        )


class Transcript(NamedTuple):
    """A context's tokens. `picked` is 1 for each that was drawn or appended rather than tokenized."""

    tokens: Sequence[int]
    picked: Sequence[int]


class Edit(NamedTuple):
    keep: int
    added: list[int]


class Chat:
    """Pure functions of their arguments, safe to call from any thread."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template

    def fill(self, tokens: Sequence[int], text: str) -> list[int]:
        """The tokens that add raw `text` to `tokens`."""
        return self._encode(text, tokens[-1] if tokens else None)

    def add_message(
        self, chat: Conversation, transcript: Transcript, role: str, content: str
    ) -> tuple[Conversation, Edit]:
        if len(chat.messages) >= MAX_MESSAGES:
            raise ValueError(f"a conversation can have at most {MAX_MESSAGES:,} messages")
        chat, old = self._close_answer(chat, transcript.tokens)
        messages = (*chat.messages, {"role": role, "content": self._tokenizer.guard(content)})
        try:
            rendered = self._template.render(messages, False, chat.arguments)
        except ChatError:
            if role != "system":
                raise
            # Some templates render nothing until a user has spoken. If that is all, the text comes then.
            self._template.render((*messages, {"role": "user", "content": ""}), False, chat.arguments)
            rendered = old
        edit = self._edit(transcript, old, rendered)
        return replace(chat, messages=messages, rendered=rendered), edit

    def open_answer(
        self, chat: Conversation, transcript: Transcript, prefix: str = ""
    ) -> tuple[Conversation, Edit]:
        chat, old = self._close_answer(chat, transcript.tokens)
        prefix = self._tokenizer.guard(prefix)
        rendered = self._template.render(chat.messages, True, chat.arguments) + prefix
        edit = self._edit(transcript, old, rendered)
        start = edit.keep + len(edit.added)
        return replace(chat, rendered=rendered, answer_start=start, answer_prefix=prefix), edit

    def _rendered(self, chat: Conversation) -> str:
        if chat.rendered is not None:
            return chat.rendered
        is_open = chat.answer_start is not None
        try:
            text = (
                self._template.render(chat.messages, is_open, chat.arguments)
                if chat.messages or is_open
                else ""
            )
        except ChatError:  # only a system message so far, whose text is still to come
            return ""
        return text + chat.answer_prefix

    def _close_answer(self, chat: Conversation, tokens: Sequence[int]) -> tuple[Conversation, str]:
        """The conversation with any open answer as a message, and the text that the context holds of it."""
        rendered = self._rendered(chat)
        if chat.answer_start is None:
            return chat, rendered
        answer = tokens[chat.answer_start :]
        # A hand-written loop may have appended the stop token, which the template writes itself.
        spoken = answer[:-1] if answer and answer[-1] in self._tokenizer.stop_ids else answer
        message = {"role": "assistant", "content": chat.answer_prefix + self._text(spoken)}
        return Conversation(chat.arguments, (*chat.messages, message)), rendered + self._text(answer)

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.guard(self._tokenizer.decode(tokens))

    def _edit(self, transcript: Transcript, old: str, new: str) -> Edit:
        """Change the end of the tokens as `new` changes the end of `old`."""
        tokenizer, tokens = self._tokenizer, transcript.tokens
        common = len(old) if new.startswith(old) else len(os.path.commonprefix([old, new]))  # noqa: RUF071
        common = min(tokenizer.spelling_start(text, common) for text in (old, new))
        keep, kept_text = self._cut(transcript, len(unguarded(old[common:]).encode()))
        addition = new[common:]
        if tokens and not old and tokenizer.leading_bos is not None:  # raw text came first, and has the BOS
            addition = addition.removeprefix(tokenizer.decode([tokenizer.leading_bos]))
        added = self._encode(tokenizer.guard(kept_text) + addition, tokens[keep - 1] if keep else None)
        same = 0
        while same < len(added) and keep + same < len(tokens) and added[same] == tokens[keep + same]:
            same += 1
        return Edit(keep + same, added[same:])

    def _cut(self, transcript: Transcript, outdated: int) -> tuple[int, str]:
        """Take off the last `outdated` bytes, and the plain text before them, which may merge with new text.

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
            removed += len(tokenizer.pieces[last])
        text = tokenizer.to_bytes(tokens[keep:])[: max(removed - outdated, 0)].decode(errors="replace")
        starts_text = not keep or tokens[keep - 1] in tokenizer.special
        return keep, text.removeprefix(" ") if starts_text and tokenizer.adds_space else text

    def _encode(self, text: str, previous: int | None) -> list[int]:
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(text, continues=previous is not None and previous not in tokenizer.special)
        if previous is None and tokenizer.leading_bos is not None and tokens[:1] != [tokenizer.leading_bos]:
            tokens.insert(0, tokenizer.leading_bos)
        return tokens
