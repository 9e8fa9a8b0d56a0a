"""The Chat menu. Its commands for a turn act on the last one, so that the keyboard reaches them."""

from collections.abc import Callable
from functools import partial

from PySide6.QtGui import QAction
from PySide6.QtWidgets import QMenu

from workbench.state.chat.tree import Turn
from workbench.ui.panels.chats import ChatsPanel
from workbench.ui.shell.debug_menu import Add
from workbench.ui.shell.parts import WindowParts


class ChatMenu:
    def __init__(self, window: WindowParts, menu: QMenu, add: Add) -> None:
        self._window = window
        view, panel = window.chat, window.panel(ChatsPanel)
        self._needs: dict[QAction, Callable[[], object]] = {}

        def for_turn(
            text: str,
            role: str,
            act: Callable[[Turn], object],
            keys: str = "",
            can: Callable[[Turn], object] = bool,
        ) -> None:
            action = add(menu, text, lambda: (turn := view.last(role)) and act(turn), keys)
            self._needs[action] = lambda: (turn := view.last(role)) and can(turn)

        add(menu, "New chat", panel.new, "Ctrl+Shift+N")
        add(menu, "Search chats", self._search, "Ctrl+Shift+F")
        own = [add(menu, "Rename…", panel.rename, ""), add(menu, "Export…", panel.export, "")]
        own.append(add(menu, "Delete…", panel.delete, ""))
        panel.list.addActions(own)
        menu.addSeparator()
        for_turn("Regenerate", "assistant", partial(view.act, "regenerate"), "Ctrl+Shift+R")
        for_turn("Continue", "", partial(view.act, "continue"), "Ctrl+Shift+Return", self._can_continue)
        for_turn("Edit the last question", "user", partial(view.act, "edit"), "Alt+Up")
        for_turn("Previous alternative", "assistant", partial(view.act, "previous"), "Ctrl+[")
        for_turn("Next alternative", "assistant", partial(view.act, "next"), "Ctrl+]")
        menu.addSeparator()
        self._colour = add(menu, "Colour tokens", view.colour.toggle, "Ctrl+T")
        self._colour.setCheckable(True)
        for_turn(
            "Select the answer's last token",
            "assistant",
            self._select_last,
            "Ctrl+Shift+T",
            lambda t: t.picks,
        )
        menu.addSeparator()
        for_turn("Open as inferlet", "", view.open_as_inferlet)
        add(menu, "Open the chat's program", view.open_program, "")

    def refresh(self) -> None:
        view, shown = self._window.chat, self._window.chatting
        for action, need in self._needs.items():
            action.setEnabled(shown and bool(need()))
        self._colour.setEnabled(shown)
        self._colour.setChecked(view.colour.isChecked())

    def _can_continue(self, turn: Turn) -> bool:
        unfinished = turn.can_continue or turn.role != "assistant" or bool(turn.tool_calls)
        return unfinished and not self._window.chat.busy

    def _search(self) -> None:
        self._window.hub.layout_requested.emit("Chat")
        self._window.layouts.reveal(ChatsPanel.title)
        self._window.panel(ChatsPanel).search.setFocus()

    def _select_last(self, turn: Turn) -> None:
        transcript = self._window.chat.transcript
        transcript.go_to_end()
        transcript.select_token(turn, len(turn.ids) - 1)
