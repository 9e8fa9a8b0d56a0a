"""The Inspect menu."""

from functools import partial

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QMenu

from workbench.state.workspace.settings import SavedText
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.text import TextPanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.panels.why import WhyPanel
from workbench.ui.shell.command_list import CommandList
from workbench.ui.shell.parts import WindowParts


class InspectMenu(QObject):
    def __init__(self, window: WindowParts, menu: QMenu, commands: CommandList) -> None:
        super().__init__(window)
        self._window, self._hub = window, window.hub
        window.requests.text_opened.connect(self._show_text)
        tokens, branches = self._window.panel(TokensPanel), self._window.panel(BranchesPanel)
        commands.add(menu, "Continue or score a text", self._open_text, "Ctrl+G")
        menu.addSeparator()
        commands.add_for_run(menu, "Why this token?", self._ask_why, "Ctrl+E")
        self._hub.why_requested.connect(self._ask_why)
        commands.add_for_run(menu, "Next uncertain token", partial(tokens.step_to_uncertain, 1), "F8")
        commands.add_for_run(
            menu, "Previous uncertain token", partial(tokens.step_to_uncertain, -1), "Shift+F8"
        )
        commands.add_for_run(menu, "Find in the tokens", tokens.search.open)
        commands.add_for_run(menu, "Score the prompt", self._hub.score_requested.emit)
        commands.add_for_run(menu, "Expand from the selected token", branches.expand)

    def _ask_why(self) -> None:
        """Of the other layouts, only the chat has enough room for the panel."""
        layouts, why = self._window.layouts, self._window.panel(WhyPanel)
        if layouts.docks[why.title].isHidden() and not self._window.chatting:
            layouts.switch("Inspect")
        layouts.reveal(why.title)
        why.explain_selection()

    def _open_text(self) -> None:
        layouts, text = self._window.layouts, self._window.panel(TextPanel)
        if layouts.docks[text.title].isHidden():
            layouts.switch("Inspect")
        layouts.reveal(text.title)
        text.focus()

    def _show_text(self, saved: SavedText) -> None:
        self._open_text()
        self._window.panel(TextPanel).show_text(saved)
