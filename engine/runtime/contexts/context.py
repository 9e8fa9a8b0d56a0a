"""Defines a context: a sequence of tokens that may also be a conversation."""

import asyncio
import codecs
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from blake3 import blake3

from engine.backend.sampling.penalties_and_masks import Shaper
from engine.backend.text.chat import Conversation
from engine.backend.text.dialect import Memo, Message
from engine.backend.text.edits import ChatTokens, TokenEdit
from engine.backend.text.template import ChatError
from engine.backend.text.turns.reader import TurnReader
from engine.protocol import events
from engine.protocol.values import check_text
from engine.resources.patches import NO_PATCHES, Values
from engine.resources.pool import Exhausted, Export
from engine.runtime.contexts.history import History
from engine.runtime.contexts.paged_tokens import Computed
from engine.runtime.contexts.patchable import PatchableSequence
from engine.runtime.contexts.relay import Relay
from engine.runtime.contexts.sequence import check_length
from engine.runtime.reporting import tape
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Answered, Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import EMBEDDED, LogitRow

MAX_CONTEXTS = 4096
_ENTRY_BYTES = 64  # So many bytes of an export's patches, vectors and history count as one of its entries.


class _Earlier(NamedTuple):
    """The conversation as it was at `length` tokens. Rewinding walks this linked list, and forks share it."""

    length: int
    conversation: Conversation
    earlier: "_Earlier | None"


class State(NamedTuple):
    """What a fork or an import starts from."""

    conversation: Conversation
    computed: Computed | None = None
    picked: bytes = b""
    earlier: _Earlier | None = None
    clock: int = 0  # This is the pool's clock at that time.


class Reading(NamedTuple):
    """A parser of the open answer, which has read the tokens before `position`."""

    reader: TurnReader
    position: int
    awaits_generation: bool = False  # A generation that begins at `position` goes on with this parser.


class Context(PatchableSequence):
    def __init__(self, run: Run, model: ServedModel, state: State) -> None:
        super().__init__(run, model, state.computed)
        self.shaper: Shaper | None = None  # It holds the rules of the current generation.
        self.reading: Reading | None = None
        self.relay: Relay | None = None  # While it is set, the engine sends the text of each drawn token.
        self.top_logprobs: int | None = None  # That generation reports so many rivals with each token.
        self.sample_again: Callable[[list[float]], int] | None = None  # It repeats the last `sample`.
        self._conversation, self._earlier = state.conversation, state.earlier
        self._picked = bytearray(state.picked)
        self.handle = run.keep(self)
        run.resources.contexts[self.id] = self

    @classmethod
    def of_handle(cls, run: Run, handle: int) -> "Context":
        return run.lookup(handle, cls, "context")

    @classmethod
    def open(cls, run: Run, model: ServedModel, conversation: Conversation, caller: Caller) -> "Context":
        backend = model.backend
        if isinstance(tools := conversation.arguments.get("tools"), int | float) and tools:
            raise ValueError("tools must be a list of definitions")
        if tools and not (backend.template.takes_tools or backend.turns.is_plain):
            text = f"The chat template of {model.name} ignores tools, so the model will not see them."
            run.events.warn_once(f"tools on {model.name}", text)
        return cls._opened(run, model, State(conversation), caller)

    @classmethod
    def from_export(cls, run: Run, model: ServedModel, name: str, caller: Caller) -> "Context":
        if not isinstance(state := model.pool.exported(run.space, name).state, State):
            raise ValueError(f"the export {name!r} holds bare pages, not a context")
        if (computed := state.computed) and not model.pool.is_unchanged(computed.pages.tolist(), state.clock):
            history = History(computed.filled, "a guest has written to the pages of its export")
            state = state._replace(computed=(computed := computed._replace(plain_end=0, history=history)))
        context = cls._opened(run, model, state, caller)
        tokens, hidden = context.tokens.tolist(), computed.view.hidden if computed else ()
        given = [(index, run.events.definitions.of_values(each)) for index, each in context._vectors.items()]
        facts = tokens, hidden, given, [each.name for each in context.patches]
        run.events.witness("export", name, blake3(repr(facts).encode()).hexdigest(8))
        run.events.spell_out(model, tokens)
        added = events.TokensAdded(context.id, tokens, "imported", caller.site, None, run.tape.length, given)
        context.emit(added, caller)
        context._tell_patches(NO_PATCHES, context.patches, len(tokens), caller)
        context.note_pages(0, caller)
        for start, end in hidden:
            context.emit(events.VisibilityChanged(context.id, start, end, True), caller)
        return context

    @classmethod
    def _opened(cls, run: Run, model: ServedModel, state: State, caller: Caller) -> "Context":
        _check_room(run)
        context = cls(run, model, state)
        opened = events.ContextOpened(context.id, model.name, None, 0, caller.site, context.handle)
        context.emit(opened, caller)
        return context

    @property
    def conversation(self) -> Conversation:
        return self._conversation

    @property
    def awaits_answer(self) -> bool:
        return self._conversation.awaits_answer

    @property
    def _transcript(self) -> ChatTokens:
        picked, end = self._picked[:], self.pinned_end
        picked[:end] = b"\1" * end  # Tokens that are tokenized again would lose their hiding and patches.
        return ChatTokens(self.tokens[:], picked)

    @property
    def _is_answering(self) -> bool:
        return self._conversation.answer is not None

    def fork(self, caller: Caller) -> "Context":
        _check_room(self.run)
        twin = Context(self.run, self.model, self._state(self.computed(caller, True)))
        length = len(self.tokens)
        twin.inherit(self)
        opened = events.ContextOpened(twin.id, self.model.name, self.id, length, caller.site, twin.handle)
        twin.emit(opened, caller)
        return twin

    def export(self, name: str, caller: Caller) -> None:
        """Replaces any export of that name. The export shares the pages, so nobody writes to them."""
        computed = self.computed(caller)
        state = self._state(computed._replace(view=computed.view._replace(adapter=None, steering=None)))
        pages = computed.pages.tolist()
        self.model.pool.of_exported_contexts.update(pages)
        held = {*computed.vectors.values(), *(each.values for each in computed.patches)}
        size = computed.history.size * (not self.plain) + sum(len(each.data) for each in held)
        export = Export(pages, None, state, len(self.tokens) + size // _ENTRY_BYTES)
        self.run.resources.holdings(self.model, "pages").put(name, export)

    def close(self) -> None:
        del self.run.resources.contexts[self.id], self.run.handles[self.handle]
        self.sample_again = None  # The function refers back to the context, which makes a cycle.
        self._offer_end()
        if self.run.answers_request and self._is_answering and len(self.tokens) < self._cacheable_end:
            self.run.answered = Answered(self.model, self._conversation, self._transcript)
        self.release()
        self.emit(events.ContextClosed(self.id), Caller())

    async def add_messages(self, messages: list[Message], caller: Caller) -> TokenEdit:
        for message in messages:
            self._check(message)
        edit = await self._converse(caller, self.model.backend.chat.add_messages, *messages)
        for index, (start, end, role) in enumerate(edit.contents):
            # An answer takes the kernel that it would have been generated with, and so gets the same KV.
            if role != "assistant":
                if not (edit.keep or index):
                    self.mark_tiled(0, start)  # A template may put long definitions of tools first.
                self.mark_tiled(edit.keep + start, edit.keep + end)
        return edit

    async def open_answer(self, prefix: str | None, caller: Caller, reasoning: str = "") -> TokenEdit:
        if prefix is None and not self._conversation.answer_due(self.tokens):
            return TokenEdit(len(self.tokens), [])
        self._check(Message("assistant", prefix or "", reasoning))
        return await self._converse(caller, self.model.backend.chat.open_answer, prefix or "", reasoning)

    async def tokenize_next(self, text: str) -> list[int]:
        check_text(text)
        end = self.tokens[-2:], len(self.tokens)
        return await asyncio.to_thread(self.model.backend.chat.follow, self._conversation, *end, text)

    async def fill(self, text: str, caller: Caller) -> TokenEdit:
        check_text(text)
        tokens = await asyncio.to_thread(self.model.backend.chat.fill, self.tokens[-2:], text)
        edit = TokenEdit(len(self.tokens), tokens)
        check_length(edit.length)
        self._add(tokens, "text", caller)
        self.mark_tiled(edit.keep, edit.length)
        return edit

    def append(self, tokens: list[int], caller: Caller) -> None:
        self.model.backend.check_tokens(tokens)
        check_length(len(self.tokens) + len(tokens))
        if len(tokens) == 1:
            self.run.tape.add(tape.Appended(self.handle, tokens[0]))
        self._add(tokens, "appended", caller)
        self.mark_tiled(len(self.tokens) - len(tokens), len(self.tokens))

    def append_vector(self, vector: Values, caller: Caller) -> None:
        check_length(len(self.tokens) + 1)
        self._vectors[len(self.tokens)] = vector
        self._add([EMBEDDED], "appended", caller, given=[(0, self.run.events.definitions.of_values(vector))])

    def next_logits(self, caller: Caller, lasting: bool = True) -> LogitRow:
        if debugger := self.run.events.debugger:
            return self.logits_ahead(caller, partial(debugger.foresee, self.handle))
        return self.step(caller, lasting)

    def add_chosen(self, token: int) -> None:
        """Adds a drawn or scored token. The caller must emit its event."""
        self.tokens.append(token)
        self._picked.append(True)

    def truncate(self, length: int, caller: Caller) -> None:
        if length >= len(self.tokens):
            return
        while self._earlier and self._earlier.length >= length:
            _, earlier, self._earlier = self._earlier
            self._conversation = replace(earlier, memo=self._conversation.memo)
        self._conversation = self._conversation.rewound(self.tokens, length)
        self._rewind(length, caller)

    def unfinished_character(self) -> bytes:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(self.model.tokenizer.to_bytes(self.tokens[-3:]))
        return decoder.getstate()[0]

    def _check(self, message: Message) -> None:
        check_text(message.content)
        check_text(message.reasoning, "reasoning")
        check_text(message.name, "name")
        self.model.backend.check_tokens(list(message.ids))

    def _state(self, computed: Computed) -> State:
        return State(self._conversation, computed, bytes(self._picked), self._earlier, self.model.pool.clock)

    async def _converse(
        self, caller: Caller, step: Callable[..., tuple[Conversation, TokenEdit]], *arguments: object
    ) -> TokenEdit:
        conversation, edit = await asyncio.to_thread(step, self._conversation, self._transcript, *arguments)
        check_length(edit.length)
        if edit.keep < self.pinned_end:
            raise ChatError(
                "the model's chat template rewrites earlier text, of which some is hidden, patched or a vector"
            )
        # The rendered text and the memo are left out, since keeping each version would take quadratic memory.
        self._earlier = _Earlier(
            edit.keep, replace(self._conversation, rendered=None, memo=Memo()), self._earlier
        )
        self._conversation = conversation
        if edit.keep < len(self.tokens):
            self._rewind(edit.keep, caller)
        done = 0  # An event has room for one message's text.
        for index, (start, end, _) in enumerate(edit.contents, 1):
            stop = end if index < len(edit.contents) else len(edit.added)
            self._add(edit.added[done:stop], "template", caller, (start - done, end - done))
            done = stop
        self._add(edit.added[done:], "template", caller)
        for start, end in edit.picked:
            self._picked[edit.keep + start : edit.keep + end] = b"\1" * (end - start)
        return edit

    def _add(
        self,
        tokens: list[int],
        origin: events.Origin,
        caller: Caller,
        content: tuple[int, int] | None = None,
        given: list[tuple[int, int]] | None = None,
    ) -> None:
        if tokens:
            self.tokens.extend(tokens)
            self._picked += bytes([origin == "appended"]) * len(tokens)
            self.run.events.spell_out(self.model, tokens)
            added = events.TokensAdded(self.id, tokens, origin, caller.site, content, self.run.tape.length)
            added.given = given or []
            self.emit(added, caller)

    def _rewind(self, length: int, caller: Caller) -> None:
        self.emit(events.Rewound(self.id, len(self.tokens) - length, self.run.tape.length), caller)
        del self._picked[length:]
        self.cut(length, caller)


def _check_room(run: Run) -> None:
    if len(run.resources.contexts) >= MAX_CONTEXTS:
        raise Exhausted(f"a run can have {MAX_CONTEXTS:,} contexts open at once; close those that are done")
