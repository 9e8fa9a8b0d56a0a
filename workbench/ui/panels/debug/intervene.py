"""The Intervene panel lets the user force another token than the one drawn, or edit or drop a message."""

from PySide6.QtCore import QModelIndex
from PySide6.QtWidgets import QCheckBox, QLineEdit, QPlainTextEdit, QWidget

from engine.protocol.debugging import Candidate, HeldMessage, Step
from engine.protocol.errors import EngineError
from workbench.state.session.run_state import HaltedRun
from workbench.state.spelling import bits, label
from workbench.state.tokens.branches import Pieces, Token
from workbench.state.tokens.rivals import Rival, recorded, rivals_in, token_named
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Alert, Hub
from workbench.ui.panels.debug.halted import HaltedPanel, when
from workbench.ui.panels.distribution.columns import RivalTable
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Unavailable
from workbench.ui.style.theme import GAP, code_font
from workbench.ui.widgets.basic import (
    ElidedLabel,
    button,
    column,
    configure,
    exact_text,
    plain_label,
    plain_tooltip,
    strip,
)


def _route(message: HeldMessage) -> str:
    if message.topic is None:
        return "The run is about to receive:" if message.incoming else "The run is about to send:"
    return f"The run is about to {'get from' if message.incoming else 'broadcast on'} {message.topic!r}:"


def was_picked(token: Token) -> bool:
    picked = token.kind in ("generated", "forced") and token.origin not in ("scored", "draft")
    return picked and token.source is not None and token.moment is not None


def _place(halted: HaltedRun) -> str:
    if not (candidate := halted.halt.candidate):
        return "message"
    branch = halted.run.tree.by_id.get(candidate.context)
    return f"token {candidate.length}" + (f" of context {branch.number}" if branch else "")


class IntervenePanel(HaltedPanel):
    title = "Intervene"

    def __init__(self, hub: Hub, debugger: Debugger, inspector: Inspector) -> None:
        super().__init__(hub, debugger)
        self._inspector = inspector
        self._shown: HaltedRun | Token | None = None
        self._pieces = Pieces()
        self.summary = ElidedLabel()
        self.table = RivalTable(hub.theme, "force it")
        self.table.setAccessibleName("Tokens that can be forced")
        self.other = configure(QLineEdit(), placeholderText="Another token", accessibleName="Another token")
        self.other.setToolTip(
            "Any token of the vocabulary: its exact text, or # and its id. Enter forces it."
        )
        self.other.setFixedWidth(27 * GAP)
        self.advice = plain_label(role="muted", wrap=True)
        self.stepping = configure(QCheckBox("Then stop"), toolTip="At the next token, or the next message")
        self.message = configure(QPlainTextEdit(), objectName="field", accessibleName="The held message")
        self.message.setTabChangesFocus(True)
        self.message.setFont(code_font())
        self.deliver_button = button("Let it through", "With the text as it is here", self._deliver)
        self.drop_button = button("Drop it", "Go on as if there had been no message", self._drop)
        self._message_pane = QWidget()
        self._message_pane.setLayout(strip(self.message))
        heading = strip(self.summary, self.other)
        footing = strip(self.advice, self.stepping, self.drop_button, self.deliver_button)
        for layout in (heading, footing):
            layout.setStretch(0, 1)
        self.set_content(column(heading, self.table, self._message_pane, footing))
        self.table.clicked.connect(self._on_click)
        self.table.entered_row.connect(lambda rival: self._force(rival.id))
        self.other.returnPressed.connect(lambda: hub.spawn(self._force_named(self.other.text())))

    def refresh(self) -> None:
        halted, (run, token) = self._debugger.halted, self.hub.selection
        if halted and (halted.halt.candidate or halted.halt.message):
            if self._shown is not halted and halted.halt.candidate:
                self._show_candidate(halted, halted.halt.candidate)
            elif self._shown is not halted and halted.halt.message:
                self._show_message(halted.halt.message)
            self._shown = halted
            self.show_content(f"{when(halted)} · {_place(halted)}")
        elif token and was_picked(token):
            if self._shown is not token:
                self._shown = token
                self._show_past(token)
            self.show_content(f"what if · token {token.position} of #{token.branch.run.number}")
        else:
            self._shown = None
            if halted or not (run and run.live and self.hold_still()):
                self.show_empty(
                    "A held token or message appears here, for you to change. Step by token (F7), or select a "
                    "generated token to ask what would have come of another."
                )

    def _show_candidate(self, halted: HaltedRun, candidate: Candidate) -> None:
        self._pieces, choice = halted.run.tree.pieces(candidate.model), candidate.choice
        drawn = f"Drew “{label(self._pieces[choice.token])}”" if choice else "The inferlet will pick"
        summary = f"{drawn} · {bits(candidate.distribution.entropy):.2f} bits of entropy"
        rivals = rivals_in(candidate.distribution, choice, self._pieces)
        self._show_chart(summary, rivals, choice.token if choice else -1, bool(choice and choice.sampler))
        self.advice.setText("Click or Enter forces a token.")

    def _show_past(self, token: Token) -> None:
        _, distribution, choice = token.odds
        assert distribution
        self._pieces = token.branch.pieces
        summary = f"Was “{label(token.piece)}” · {bits(distribution.entropy):.2f} bits of entropy"
        self._show_chart(summary, recorded(token), token.id, bool(choice and choice.sampler))
        self.advice.setText("What if? Click or Enter starts a new run.")

    def _show_chart(self, summary: str, rivals: list[Rival], chosen: int, sampled: bool) -> None:
        self._arrange(summary, for_message=False)
        self.table.show_rivals(rivals, chosen, sampled)
        self.table.reveal_marked()

    def _show_message(self, message: HeldMessage) -> None:
        self._arrange(_route(message), for_message=True)
        self.message.setPlainText(message.text)
        self.message.document().setModified(False)
        self.advice.setText("You can edit it.")

    def _arrange(self, summary: str, for_message: bool) -> None:
        self.summary.setText(summary)
        self.summary.setToolTip(plain_tooltip(summary))
        self.other.clear()
        self.setFocusProxy(self.message if for_message else self.table)
        for widget in (self._message_pane, self.deliver_button, self.drop_button):
            widget.setVisible(for_message)
        for widget in (self.table, self.other):
            widget.setVisible(not for_message)

    def _then(self, step: Step) -> Step:
        return step if self.stepping.isChecked() else "continue"

    def _on_click(self, index: QModelIndex) -> None:
        if self.table.columns[index.column()].title == "Token":
            self._force(self.table.rows[index.row()].id)

    def _force(self, token_id: int) -> None:
        debugger = self._debugger
        if isinstance(self._shown, Token):
            if not debugger.seeking:  # the second half of a double click
                debugger.what_if(self._shown, token_id, self._then("token"))
        elif self._shown and self._shown is debugger.halted:
            debugger.resume(self._then("token"), force=token_id)

    async def _force_named(self, name: str) -> None:
        shown = self._shown
        try:
            token_id = token_named(name, (await self._inspector.vocabulary(self._pieces)).pieces)
        except (Unavailable, EngineError, ValueError) as error:
            self.hub.noticed.emit(Alert("debug", str(error), True, getattr(error, "action", None)))
            return
        if shown is self._shown:
            self._force(token_id)

    def _deliver(self) -> None:
        if self._shown is self._debugger.halted:
            edited = exact_text(self.message) if self.message.document().isModified() else None
            self._debugger.resume(self._then("message"), message=edited)

    def _drop(self) -> None:
        if self._shown is self._debugger.halted:
            self._debugger.resume(self._then("message"), drop=True)
