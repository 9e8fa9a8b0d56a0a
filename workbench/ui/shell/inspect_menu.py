"""The Inspect menu. Its commands for the selected token also fill the menu that a right click on a token opens."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QMenu

from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token
from workbench.state.workspace.settings import SavedText
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.debug.intervene import was_picked
from workbench.ui.panels.text import TextPanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.panels.why import WhyPanel
from workbench.ui.shell.command_list import CommandList
from workbench.ui.shell.parts import WindowParts
from workbench.ui.text.menu import add_entry, copy_ids, copy_text


def _has_context(token: Token) -> bool:
    return token.previous is not None


def _has_odds(token: Token) -> bool:
    """Distribution offers to score a token that the model was given, so that one counts too."""
    return bool(token.odds.distribution) or (
        _has_context(token) and token.id >= 0 and token.origin != "draft"
    )


def _has_line(token: Token) -> bool:
    return bool(token.site and not token.branch.run.component)


_WHY = "Inspect: Why this token?"
# The groups of a token's menu. An entry has its text, its command, and the test of whether that applies.
_TOKEN_MENU: list[list[tuple[str, str, Callable[[Token], bool]]]] = [
    [
        ("Why this token?", _WHY, _has_context),
        ("Show its distribution", "Inspect: Show the token's distribution", _has_odds),
        ("Show its attention", "Inspect: Show the token's attention", _has_context),
        ("Show it in the lens", "Inspect: Show the token in the lens", _has_context),
    ],
    [
        ("Expand from here", "Inspect: Expand from the selected token", _has_context),
        ("What if it were another?", "Inspect: What if the token were another?", was_picked),
        (
            "Go to it in the debugger",
            "Debug: Go to the selected token",
            lambda token: token.moment is not None,
        ),
        ("Go to its source line", "Inspect: Go to the token's source line", _has_line),
    ],
]


class InspectMenu(QObject):
    def __init__(self, window: WindowParts, menu: QMenu, commands: CommandList) -> None:
        super().__init__(window)
        self._window, self._hub, self._actions = window, window.hub, commands.actions
        hub, tokens, branches = window.hub, window.panel(TokensPanel), window.panel(BranchesPanel)
        add, focus = partial(commands.add, menu), window.layouts.focus
        add("Continue or score a text", self._open_text, "Ctrl+G")
        menu.addSeparator()
        commands.add_for_run(menu, "Next uncertain token", partial(self._step, 1), "F8")
        commands.add_for_run(menu, "Previous uncertain token", partial(self._step, -1), "Shift+F8")
        commands.add_for_run(menu, "Find in the tokens", self._find)
        commands.add_for_run(menu, "Score the prompt", hub.score_requested.emit)
        menu.addSeparator()
        commands.add_for_run(menu, "Why this token?", self._ask_why, "Ctrl+E")
        self._for_token = [
            add("Show the token's distribution", partial(focus, "Distribution"), "Ctrl+D"),
            add("Show the token's attention", partial(self._focus_inspector, "Attention")),
            add("Show the token in the lens", partial(self._focus_inspector, "Lens")),
            add("Expand from the selected token", branches.expand),
            add("What if the token were another?", partial(focus, "Intervene")),
            add("Go to the token's source line", self._go_to_line),
            add("Copy the selected tokens' text", lambda: copy_text(hub.selected_tokens)),
            add("Copy the selected tokens' ids", lambda: copy_ids(hub.selected_tokens)),
        ]
        self._tokens = tokens
        window.requests.text_opened.connect(self._show_text)
        hub.why_requested.connect(self._ask_why)
        hub.focus_requested.connect(focus)
        hub.token_menu_opening.connect(self._fill_token_menu)
        hub.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        token = self._hub.selection.token
        tests = {self._actions.get(name): applies for group in _TOKEN_MENU for _, name, applies in group}
        for action in self._for_token:
            action.setEnabled(token is not None and tests.get(action, bool)(token))

    def _fill_token_menu(self, menu: QMenu) -> None:
        token, several = self._hub.selection.token, len(self._hub.selected_tokens) > 1
        for group in _TOKEN_MENU:
            for text, name, applies in group:
                action = self._actions[name]
                enabled = bool(token and action.isEnabled() and applies(token))
                text = "Why these tokens?" if several and name == _WHY else text
                add_entry(menu, text, action.trigger, action.shortcut(), enabled)
            menu.addSeparator()

    def _step(self, step: int) -> None:
        """The focus moves last, because a new selection can bring an editor's tab to the front."""
        self._tokens.step_to_uncertain(step)
        self._window.layouts.focus(self._tokens.title)

    def _find(self) -> None:
        self._window.layouts.focus(self._tokens.title)
        self._tokens.search.open()

    def _go_to_line(self) -> None:
        if (token := self._hub.selection.token) and token.site:
            self._window.debugger.sources.go_to(RunState.of(token.branch.run), token.site)

    def _make_room_for(self, title: str) -> None:
        """Of the other layouts, only the chat has enough room for the inspector's panels."""
        if self._window.layouts.docks[title].isHidden() and not self._window.chatting:
            self._window.layouts.switch("Inspect")

    def _focus_inspector(self, title: str) -> None:
        self._make_room_for(title)
        self._window.layouts.focus(title)

    def _ask_why(self) -> None:
        self._make_room_for(WhyPanel.title)
        self._window.layouts.reveal(WhyPanel.title)
        self._window.panel(WhyPanel).explain_selection()

    def _open_text(self) -> None:
        layouts = self._window.layouts
        if layouts.docks[TextPanel.title].isHidden():
            layouts.switch("Inspect")
        layouts.focus(TextPanel.title)

    def _show_text(self, saved: SavedText) -> None:
        self._open_text()
        self._window.panel(TextPanel).show_text(saved)
