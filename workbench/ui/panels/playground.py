"""The Playground panel generates from a typed prompt or chat, so that the user need not write code."""

from collections.abc import Callable
from typing import get_args

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QFormLayout, QPlainTextEdit, QPushButton, QScrollArea, QWidget

from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import Program
from workbench.state.session.run_state import RunState
from workbench.state.workspace.playground import source_of
from workbench.state.workspace.settings import Role
from workbench.ui.hub import Hub
from workbench.ui.panels.controls import stacked
from workbench.ui.panels.panel import Panel
from workbench.ui.services.inspector import Inspector
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import (
    IconButton,
    TextField,
    button,
    choices,
    column,
    configure,
    exact_text,
    plain_label,
    row,
    spinner,
)

_ROLES: tuple[Role, ...] = get_args(Role)


def _answer_of(run: RunState) -> str:
    """As far as it got, if it was stopped."""
    drawn = (
        token.piece
        for branch in run.tree.branches
        for token in branch.tokens
        if token.origin == "generated" and not token.rewound
    )
    return b"".join(drawn).decode(errors="ignore") if run.value is None else run.value


class _Turn(QWidget):
    def __init__(
        self, hub: Hub, role: Role, text: str, changed: Callable[[], None], remove: Callable[["_Turn"], None]
    ) -> None:
        super().__init__()
        self.role = choices("Who speaks", _ROLES, changed)
        self.role.setCurrentText(role)
        self.field = configure(TextField(most_lines=40), accessibleName="Message", plainText=text)
        self.field.textChanged.connect(changed)
        remove_button = IconButton(hub.theme, "close", "Remove", lambda: remove(self))
        self.setLayout(layout := row(self.role, self.field, remove_button, spacing=1))
        layout.setAlignment(self.role, Qt.AlignmentFlag.AlignTop)


class PlaygroundPanel(Panel):
    title = "Playground"

    def __init__(self, hub: Hub, inspector: Inspector) -> None:
        super().__init__(hub)
        self._inspector = inspector
        self._play = play = hub.settings.playground
        self._answering: RunState | None = None  # the last run, until it ends
        self._chatting = False  # its answer joins the chat
        self.turns: list[_Turn] = []
        self.mode = choices("Raw text, or a chat in the model's template", ("Text", "Chat"), self._store)
        self.mode.setCurrentIndex(play.chat)
        self.prompt = configure(QPlainTextEdit(play.text), objectName="field", accessibleName="Prompt")
        self.prompt.setTabChangesFocus(True)
        self.prompt.setPlaceholderText("Text for the model to continue")
        more = button("Add a message", "", lambda: self._add("user", "").field.setFocus())
        self._chat = column(more, spacing=1)
        self._chat.setAlignment(more, Qt.AlignmentFlag.AlignLeft)
        self._chat.addStretch()
        sheet = configure(QWidget(), objectName="sheet")
        sheet.setLayout(self._chat)
        scroller = QScrollArea(widgetResizable=True)
        scroller.setWidget(sheet)
        bar = scroller.verticalScrollBar()
        bar.rangeChanged.connect(
            lambda _, end: bar.setValue(end) if self.turns and self.turns[-1].field.hasFocus() else None
        )
        self._pages = stacked(self.prompt, scroller)
        self.max_tokens = spinner("Tokens", 1, 32768, play.max_tokens)
        self.temperature = spinner("Temperature", 0, 5, play.temperature, 0.1)
        self.top_p = spinner("Top-p", 0.01, 1, play.top_p, 0.05)
        self.seed = spinner("Seed", 0, 999_999, play.seed, zero="random")
        form = QFormLayout()
        form.setVerticalSpacing(GAP)
        form.addRow(plain_label("Prompt", "muted"), self.mode)
        for box in (self.max_tokens, self.temperature, self.top_p, self.seed):
            form.addRow(plain_label(box.accessibleName(), "muted"), box)
            box.valueChanged.connect(lambda _: self._store())
        self.run_button = configure(QPushButton("Generate"), objectName="primary", toolTip="Ctrl+Enter")
        self.open_button = configure(
            QPushButton("Open as inferlet"), toolTip="The very program that Generate runs"
        )
        side = column(self.run_button, self.open_button, spacing=1)
        side.insertLayout(0, form)
        side.addStretch()
        self.set_content(layout := row(self._pages, side, margin=2))
        layout.setStretch(0, 1)
        for turn in play.turns:
            self._add(*turn)
        self._store()
        self.show_content("Generate from a prompt or a chat, and inspect the answer")
        self.prompt.textChanged.connect(self._store)
        self.run_button.clicked.connect(self.generate)
        self.open_button.clicked.connect(self._open)
        keys = QShortcut(QKeySequence("Ctrl+Return"), self, self.generate)
        keys.setKeys([QKeySequence("Ctrl+Return"), QKeySequence("Ctrl+Enter")])
        keys.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
        hub.changed.connect(self._take_answer)

    def focus(self) -> None:
        (self.turns[-1].field if self._play.chat and self.turns else self.prompt).setFocus()

    def generate(self) -> None:
        """Or stop doing so."""
        if self._answering:
            self.hub.stop_requested.emit(self._answering)
        elif self.run_button.isEnabled() and (source := self._source()):
            self.hub.spawn(self._run(source))

    def _open(self) -> None:
        if source := self._source():
            self.hub.source_requested.emit(source)

    def _source(self) -> str | None:
        self.hub.notice_ended.emit("run")
        try:
            return source_of(self._play)
        except ValueError as error:
            self.hub.complain("run", str(error))
            return None

    async def _run(self, source: str) -> None:
        chat = self._play.chat
        self.run_button.setEnabled(False)
        try:
            if await self._inspector.models.ensure():
                run = await self._inspector.launch(Program("playground.py", source.encode()), [])
                self._answering, self._chatting = run, chat
                self.run_button.setText("Stop")
                self.hub.select(run)
        except EngineDied:
            pass
        except EngineError as error:
            self.hub.complain("run", str(error))
        finally:
            self.run_button.setEnabled(True)

    def _take_answer(self) -> None:
        if not (run := self._answering) or run.live:
            return
        self._answering = None
        self.run_button.setText("Generate")
        if run.failure:
            self.hub.complain("run", run.failure.message)
        elif self._chatting and (answer := _answer_of(run)):
            for turn in [turn for turn in self.turns if not exact_text(turn.field)]:
                self._remove(turn)
            if self.turns and self.turns[-1].role.currentText() == "assistant":
                self.turns[-1].field.setPlainText(exact_text(self.turns[-1].field) + answer)
            else:
                self._add("assistant", answer)
            reply = self._add("user", "")
            self._store()
            if self.isAncestorOf(self.window().focusWidget() or self):
                reply.field.setFocus()

    def _add(self, role: Role, text: str) -> _Turn:
        turn = _Turn(self.hub, role, text, self._store, self._remove)
        self._chat.insertWidget(len(self.turns), turn)
        self.turns.append(turn)
        return turn

    def _remove(self, turn: _Turn) -> None:
        self.turns.remove(turn)
        self._chat.removeWidget(turn)
        turn.deleteLater()
        self._store()

    def _store(self) -> None:
        play = self._play
        play.chat, play.text = bool(self.mode.currentIndex()), exact_text(self.prompt)
        play.turns = [(_ROLES[turn.role.currentIndex()], exact_text(turn.field)) for turn in self.turns]
        play.max_tokens, play.seed = int(self.max_tokens.value()), int(self.seed.value())
        play.temperature, play.top_p = self.temperature.value(), self.top_p.value()
        self._pages.setCurrentIndex(play.chat)
        self.hub.touch()
