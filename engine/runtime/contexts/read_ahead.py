"""Computes how a conversation's next request will begin, while its user reads the answer.

The next request holds the answer as text, the end of that turn, and the start of the user's. A template that
drops the thinking of earlier turns changes the whole answer. All that goes into the prefix cache here.
"""

import asyncio
from contextlib import suppress

from engine.backend.text.chat import Conversation
from engine.backend.text.dialect import Message
from engine.backend.text.edits import ChatTokens
from engine.backend.text.template import ChatError
from engine.resources.pool import Exhausted
from engine.runtime.contexts.context import Context, State
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import pages_for

_SPARE_PAGES = 2  # A part of a page is copied, and the turn's end may begin another.
# A program sends its next request sooner than this. One pass for all its new tokens is then quicker than two.
_PAUSE_SECONDS = 0.1


class _Forecast(Context):
    @property
    def _is_answering(self) -> bool:
        return True


class ReadAhead:
    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None

    def follow(self, run: Run) -> None:
        """Does nothing for a first answer, since most have no sequel, or while the model has other work."""
        if not run.answered or run.answered.model.owners or (self._task and not self._task.done()):
            return
        if any(message.role == "assistant" for message in run.answered.chat.messages):
            self._task = asyncio.create_task(_read(run, *run.answered))


async def _read(ended: Run, model: ServedModel, chat: Conversation, transcript: ChatTokens) -> None:
    await asyncio.sleep(_PAUSE_SECONDS)
    if model.owners or any(
        each.answers_request and each.id > ended.id for each in ended.manager.live.values()
    ):
        return
    run = Run(ended.manager, ended.name, ended.program, None, 0, live=False)
    run.sender = ended.sender
    context = _Forecast(run, model, State(Conversation(chat.arguments)))
    context.priority = "low"
    try:
        with suppress(ChatError, ValueError, Exhausted):
            longer, _ = await asyncio.to_thread(
                model.backend.chat.add_messages, chat, transcript, Message("user", "x")
            )
            if longer.messages[-2].tool_calls:  # A tool's result comes next, and soon.
                return
            edit = await context.add_messages(list(longer.messages), Caller())
            is_loaded = ended.engine.models.get(model.name) is model
            has_room = pages_for(edit.length) + _SPARE_PAGES <= model.pool.free
            if edit.contents and is_loaded and has_room and not model.busy:
                context.truncate(edit.contents[-1].start, Caller())
                context.computed(Caller())
    finally:
        context.close()  # Its pass still runs, but no page is held meanwhile.
