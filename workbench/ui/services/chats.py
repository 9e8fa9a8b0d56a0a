"""Keeps the user's chats: which one is open, their list, and their saving."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from PySide6.QtCore import QObject, QTimer, Signal

from workbench.state.chat.carry_over import playground_chat
from workbench.state.chat.setup import Setup
from workbench.state.chat.store import Change, ChatStore, Damaged, Entry, StoreError
from workbench.state.chat.tree import Chat, Head
from workbench.ui.hub import Alert, Hub

_T = TypeVar("_T")
_SAVE_MS = 500


class Chats(QObject):
    opened = Signal()  # Another chat is the current one, or another window has changed it.
    changed = Signal()  # The turns of a chat have changed.
    listed = Signal()
    saving = Signal()  # The changes are about to be written.
    found = Signal(str)  # A search has led to this turn.
    _repaired = Signal(str)

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._own_setup = Setup()
        self.current = Chat()
        self.entries: list[Entry] = []
        self.query = ""
        self.busy: set[str] = set()  # This window is writing these turns.
        self._hub = hub
        self._store = ChatStore()
        self._open = {self.current.head.id: self.current}  # These are unsaved, being answered, or current.
        self._disk = ThreadPoolExecutor(1, "chats")  # A single thread keeps reads and writes in order.
        self._saving: list[tuple[Chat, Change]] = []
        self._turn = asyncio.Lock()
        self._failing = False
        self._timer = QTimer(self, singleShot=True, interval=_SAVE_MS)
        self._timer.timeout.connect(lambda: hub.spawn(self.save()))
        self._repaired.connect(self._report_repair)

    async def start(self) -> None:
        """Carries the Playground's rows over, and opens the chat that was open last."""
        settings, blank = self._hub.settings, self.current
        if carried := playground_chat(settings.playground):
            self._open[carried.head.id] = carried
            if await self.save():
                settings.playground.turns, settings.chat = [], carried.head.id
                self._hub.touch()
        await self._list()
        chat = await self._read(settings.chat) if settings.chat else None
        if chat and self.current is blank and not (blank.turns or blank.head.draft):
            self._show(chat)
        settings.chat = self.current.head.id

    def note(self, turns: bool = True) -> None:
        """Call this after a change to any chat. `turns` says whether the transcript has changed."""
        if not self._timer.isActive():  # Restarting it would let steady typing delay the save for ever.
            self._timer.start()
        if turns:
            self.changed.emit()

    def new(self) -> None:
        """Opens an empty chat with the settings of the last one that did not come from a request."""
        self._note_own_setup()
        self._show(Chat(Head(setup=self._own_setup)) if self.current.turns else self.current)

    def _note_own_setup(self) -> None:
        if not self.current.head.from_request:
            self._own_setup = self.current.head.setup

    def add(self, chat: Chat) -> None:
        """Opens a chat that is new, and saves it."""
        self._show(chat)
        self.note()

    async def open(self, entry: Entry) -> None:
        if chat := self._open.get(entry.id) or await self._read(entry.id):
            chat = self._open.get(entry.id, chat)
            if chat is not self.current:
                self._show(chat)
            if entry.turn in chat.turns:
                chat.reveal(entry.turn)
                self.note()
                self.found.emit(entry.turn)
        else:
            await self._list()

    def rename(self, title: str) -> None:
        self.current.head.title = title
        self._hub.spawn(self.save())

    async def delete(self) -> None:
        """Deletes the current chat."""
        chat = self.current
        async with self._turn:
            try:
                await self._on_disk(partial(self._store.delete, chat.head.id))
            except StoreError as error:
                self._hub.complain("chats", f"The chat cannot be deleted. {error}")
                return
            self._open.pop(chat.head.id, None)
        if chat is self.current:
            self._show(Chat(Head(setup=chat.head.setup)))
        await self._list()

    async def search(self, query: str) -> None:
        self.query = query
        await self._list()

    async def reload(self) -> None:
        """Takes in what other windows have saved."""
        async with self._turn:
            chat = self.current
            if (stored := await self._read(chat.head.id)) and (stored.turns, stored.head) != (
                chat.turns,
                chat.head,
            ):
                head = chat.head.setup, chat.head.draft
                chat.merge(stored, self.busy)
                (self.changed if head == (chat.head.setup, chat.head.draft) else self.opened).emit()
        await self._list()

    async def save(self) -> bool:
        """Returns whether all chats are on disk."""
        async with self._turn:
            self.saving.emit()
            self._saving = [(chat, Change.take(chat)) for chat in self._open.values() if chat.unsaved]
            if not self._saving:
                return True
            try:
                await self._on_disk(partial(self._write, self._saving))
            except StoreError as error:
                self._fail(error)
                return False
            saved, self._saving, self._failing = self._saving, [], False
        self._hub.notice_ended.emit("chats")
        self._open = {
            key: chat
            for key, chat in self._open.items()
            if chat is self.current or chat.unsaved or not self.busy.isdisjoint(chat.turns)
        }
        listed = {entry[:3] for entry in self.entries}
        if self.query or any((head.id, head.title, head.changed) not in listed for _, (_, head, *_) in saved):
            await self._list()
        return True

    def save_now(self) -> bool:
        """Saves before the window closes, and returns whether that worked."""
        self._take_back()  # Nobody will hear how a save that is under way ends.
        self._saving = [(chat, Change.take(chat)) for chat in self._open.values() if chat.unsaved]
        try:
            self._disk.submit(self._mending, partial(self._write, self._saving)).result()
        except StoreError as error:
            self._fail(error)
            return False
        return True

    def close(self) -> None:
        self._timer.stop()
        self._timer.blockSignals(True)
        self._disk.shutdown()

    def _show(self, chat: Chat) -> None:
        self._note_own_setup()
        self.current = self._open[chat.head.id] = chat
        self._hub.settings.chat = chat.head.id
        self._hub.touch()
        self.opened.emit()

    def _write(self, changes: list[tuple[Chat, Change]]) -> None:
        for _, change in changes:
            self._store.write(change)

    def _take_back(self) -> None:
        while self._saving:
            chat, change = self._saving.pop()
            change.give_back(chat)

    def _fail(self, error: StoreError) -> None:
        self._take_back()
        if not self._failing:
            self._hub.complain("chats", f"Chats cannot be saved, but Chat > Export still works. {error}")
        self._failing = True
        self.note(turns=False)  # The disk may have room again before the next change.

    async def _read(self, chat: str) -> Chat | None:
        try:
            return await self._on_disk(partial(self._store.read, chat))
        except StoreError as error:
            self._hub.complain("chats", f"The chat cannot be read. {error}")
            return None

    async def _list(self) -> None:
        query = self.query
        try:
            entries = await self._on_disk(partial(self._store.entries, query))
        except StoreError as error:
            self._hub.complain("chats", f"The saved chats cannot be read. {error}")
            return
        if query == self.query:
            self.entries = entries
            self.listed.emit()

    async def _on_disk(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._disk.submit(self._mending, work))

    def _mending(self, work: Callable[[], _T]) -> _T:
        try:
            return work()
        except Damaged:
            if kept := self._store.repair():
                self._repaired.emit(str(kept))
            return work()

    def _report_repair(self, kept: str) -> None:
        for chat in self._open.values():
            chat.written |= chat.turns.keys()
        self.note(turns=False)
        text = f"The file of chats was damaged. All that could be read is kept, and the old file is {kept}."
        self._hub.noticed.emit(Alert("damaged chats", text, error=True))
