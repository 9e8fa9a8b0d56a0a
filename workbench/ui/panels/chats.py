"""The Chats panel lists the saved chats, and searches all their turns."""

import datetime

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QSignalBlocker, QSize, Qt
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import QListWidget, QListWidgetItem, QStyle, QStyledItemDelegate, QStyleOptionViewItem

from workbench.state.chat import export
from workbench.state.chat.store import Entry
from workbench.state.chat.tree import Chat
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import filter_field, stacked
from workbench.ui.panels.panel import Panel
from workbench.ui.services.answers import Answers
from workbench.ui.services.chats import Chats
from workbench.ui.style.theme import GAP, Theme, ink
from workbench.ui.widgets.basic import (
    ask_text,
    column,
    configure,
    confirm,
    placeholder,
    plain_tooltip,
    push,
    single_shot,
)
from workbench.ui.widgets.files import choose_target, save

_DETAIL = Qt.ItemDataRole.UserRole
_TYPING_PAUSE_MS = 150
_UNTITLED = "New chat"


def _when(seconds: float) -> str:
    then = datetime.datetime.fromtimestamp(seconds)
    day = {0: "Today", 1: "Yesterday"}.get((datetime.date.today() - then.date()).days, f"{then:%Y-%m-%d}")
    return f"{day}, {then:%H:%M}"


class _TwoLines(QStyledItemDelegate):
    def __init__(self, theme: Theme, parent: QListWidget) -> None:
        super().__init__(parent)
        self._theme = theme

    def sizeHint(self, option: QStyleOptionViewItem, _: QModelIndex | QPersistentModelIndex) -> QSize:
        return QSize(0, 2 * option.fontMetrics.height() + 3 * GAP)

    def paint(
        self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        colours, metrics = self._theme.colours, option.fontMetrics
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(option.rect, ink(colours.selection))
        box = option.rect.adjusted(2 * GAP + 2, GAP + 1, -GAP, 0)
        for text, colour in ((index.data(), colours.text), (index.data(_DETAIL), colours.muted)):
            painter.setPen(ink(colour))
            text = metrics.elidedText(text, Qt.TextElideMode.ElideRight, box.width())
            painter.drawText(box, Qt.TextFlag.TextSingleLine, text)
            box.translate(0, metrics.height() + 1)


class ChatsPanel(Panel):
    title = "Chats"

    def __init__(self, hub: Hub, chats: Chats, answers: Answers) -> None:
        super().__init__(hub)
        self._chats, self._answers = chats, answers
        self._entries: list[Entry] = []
        self.new_button = push("New chat", "It starts with the settings of this one", self.new)
        self.search = filter_field("Search chats")
        self.list = configure(QListWidget(), accessibleName="Chats", uniformItemSizes=True)
        self.list.setItemDelegate(_TwoLines(hub.theme, self.list))
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        self._nothing = placeholder()
        self._pages = stacked(self._nothing, self.list)
        self.set_content(column(column(self.new_button, self.search, margin=2, spacing=1), self._pages))
        self.show_content()
        self.setFocusProxy(self.list)
        pause = single_shot(self, _TYPING_PAUSE_MS, lambda: hub.spawn(chats.search(self.search.text())))
        self.search.textChanged.connect(lambda _: pause.start())
        self.search.returnPressed.connect(lambda: self._open(0))
        self.list.currentRowChanged.connect(self._open)
        self.list.clicked.connect(lambda index: self._open(index.row()))
        self.list.doubleClicked.connect(lambda _: hub.spawn(self.rename()))
        chats.listed.connect(self._show_entries)
        chats.opened.connect(self._mark_current)
        self._show_entries()

    def new(self) -> None:
        self.search.clear()
        self._chats.new()
        self.hub.layout_requested.emit("Chat")

    async def rename(self) -> None:
        chat = self._chats.current
        title = await ask_text(self.window(), "Rename the chat", "Name", chat.head.title, width=100 * GAP)
        if title and chat is self._chats.current:
            self._chats.rename(title)

    async def export(self) -> None:
        chat, filters = self._chats.current, "Markdown (*.md);;JSON, with all alternatives (*.json)"
        name = "".join(each for each in chat.head.title if each.isalnum() or each in " -_").strip() or "chat"
        if path := await choose_target(self.window(), "Export the chat", f"{name}.md", filters):
            frozen = Chat(chat.head.copy(), chat.turns.values())  # Another thread reads it.
            form = export.as_json if path.suffix.lower() == ".json" else export.as_markdown
            await save(self.hub, path, lambda: form(frozen))

    async def delete(self) -> None:
        chat = self._chats.current
        question = f"Delete “{chat.head.title or _UNTITLED}”? This cannot be undone."
        if (
            await confirm(self.window(), "Delete the chat?", question, "Delete")
            and chat is self._chats.current
        ):
            self._answers.stop(chat)
            await self._chats.delete()

    def _open(self, row: int) -> None:
        if 0 <= row < len(self._entries):
            self.hub.spawn(self._chats.open(self._entries[row]))

    def _show_entries(self) -> None:
        entries, bar = self._chats.entries, self.list.verticalScrollBar()
        if entries != self._entries:
            self._entries, scrolled = entries, bar.value()
            with QSignalBlocker(self.list):
                self.list.clear()
                for entry in entries:
                    item = QListWidgetItem(entry.title or _UNTITLED, self.list)
                    item.setData(_DETAIL, entry.excerpt or _when(entry.changed))
                    item.setToolTip(plain_tooltip("\n".join(filter(None, (entry.title, entry.excerpt)))))
            self.list.doItemsLayout()
            bar.setValue(scrolled)
        self._nothing.setText("No chat has that text." if self._chats.query else "Chats are saved as you go.")
        self._pages.setCurrentIndex(bool(entries))
        self._mark_current()

    def _mark_current(self) -> None:
        rows = (row for row, entry in enumerate(self._entries) if entry.id == self._chats.current.head.id)
        with QSignalBlocker(self.list):
            self.list.setCurrentRow(next(rows, -1))
        self.list.viewport().update()
