"""The chat as a whole: its transcript, the field for the next message, and what the user can do with a turn."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from PySide6.QtCore import QEvent, QObject, QPoint, QSize, Qt
from PySide6.QtGui import QKeyEvent, QResizeEvent
from PySide6.QtWidgets import QApplication, QCheckBox, QMenu, QWidget

from engine.protocol.errors import EngineError
from workbench.state.chat import export
from workbench.state.chat.picks import Candidate
from workbench.state.chat.tree import Chat, Turn
from workbench.state.spelling import counted
from workbench.state.tokens.branches import Token
from workbench.state.tokens.rivals import recorded
from workbench.ui.chat.fields import MessageField
from workbench.ui.chat.painting import RAREST
from workbench.ui.chat.scroller import MARGIN, WIDEST
from workbench.ui.chat.transcript import Transcript
from workbench.ui.editor.editors import Editors
from workbench.ui.hub import Alert, Hub
from workbench.ui.panels.controls import stacked
from workbench.ui.services.answers import Answers
from workbench.ui.services.chats import Chats
from workbench.ui.services.inspector import Inspector
from workbench.ui.style.theme import GAP
from workbench.ui.text.legend import ScaleLegend
from workbench.ui.text.menu import add_copy_entries, add_entry, add_token_entries, popup_menu
from workbench.ui.widgets.basic import (
    ElidedLabel,
    button,
    column,
    configure,
    confirm,
    exact_text,
    placeholder,
    push,
    row,
)

_WELCOME = (
    "Ask the model anything.\n\n"
    "Then turn on Colour tokens to see how sure it was of each word. "
    "Click one to see what else it might have said, and pick that to go on from there."
)
_NO_RUN = (
    "Why needs the run that wrote this answer, and the window no longer has it. "
    "Regenerate the answer, or open its recording under File > Earlier runs."
)


class ChatView(QWidget):
    def __init__(
        self, hub: Hub, chats: Chats, answers: Answers, editors: Editors, inspector: Inspector
    ) -> None:
        super().__init__()
        configure(self, objectName="sheet", accessibleName="Chat")
        self.setAttribute(Qt.WidgetAttribute.WA_StyledBackground)
        self._hub, self._chats, self._answers, self._editors = hub, chats, answers, editors
        self.transcript = transcript = Transcript(hub.theme, answers)
        self.field = MessageField("Message", 10)
        self.field.setPlaceholderText("Send a message")
        self.send_button = configure(push("Send", "", self._send_or_stop), objectName="primary")
        self.send_button.setFixedSize(18 * GAP, self.field.height())
        self.colour = configure(QCheckBox("Colour tokens"), checked=hub.settings.chat_colours)
        self.colour.setToolTip("Colour each token by the model's surprise. Click one to see its rivals.")
        self.usage = ElidedLabel("muted")
        self.usage.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        self.to_end = button("↓ Latest", "", transcript.go_to_end)
        self.to_end.hide()
        self._legend = ScaleLegend(hub.theme.surprise_shade)
        self._legend.set_ends(f"1 in {RAREST:,}", "certain")
        self._welcome = placeholder(_WELCOME)
        self._pages = stacked(self._welcome, transcript)
        entry = row(self.field, self.send_button, grow=self.field)
        entry.setAlignment(self.send_button, Qt.AlignmentFlag.AlignBottom)
        options = row(self.colour, self._legend, self.usage, self.to_end, spacing=3, grow=self.usage)
        options.addStrut(self.to_end.sizeHint().height())
        self._foot = column(entry, options, spacing=1)
        self.setLayout(column(self._pages, self._foot, grow=self._pages))
        self.setFocusProxy(self.field)
        self.field.installEventFilter(self)
        self.field.entered.connect(self.send)
        self.field.escaped.connect(self.stop)
        self.field.textChanged.connect(self._keep_draft)
        self.colour.toggled.connect(self._choose_colours)
        transcript.pressed.connect(self.act)
        transcript.menu_wanted.connect(self._show_menu)
        transcript.tokens_selected.connect(self._select_tokens)
        transcript.rival_picked.connect(lambda *pick: answers.go_on_from(self.chat, *pick))
        transcript.edited.connect(self._take_edit)
        transcript.typed.connect(self._type)
        transcript.arranged.connect(self._offer_end)
        chats.opened.connect(self._show_chat)
        chats.changed.connect(self._refresh)
        chats.found.connect(lambda turn: transcript.point_out(turn, chats.query.strip()))
        inspector.rival_takers.append(self._take_rival)
        self._choose_colours(self.colour.isChecked())
        self._show_chat()

    @property
    def chat(self) -> Chat:
        return self.transcript.chat

    @property
    def busy(self) -> bool:
        return self._answers.busy(self.chat)

    def last(self, role: str = "") -> Turn | None:
        """Returns the last turn that is shown, or the last of one role."""
        return next((turn for turn in reversed(self.chat.path()) if role in ("", turn.role)), None)

    def send(self, debug: bool = False) -> None:
        if (text := exact_text(self.field)).strip() and not self.busy:
            self._answers.send(self.chat, text, debug)
            self.field.clear()
            self.transcript.deselect()
            self.transcript.go_to_end()

    def run(self, debug: bool = False) -> None:
        """Sends the message that is typed. Without one, it has the last question answered again."""
        if exact_text(self.field).strip():
            self.send(debug)
        elif last := self.last():
            (self._answers.regenerate if last.role == "assistant" else self._answers.answer)(
                self.chat, last, debug
            )
            self.transcript.go_to_end()

    def stop(self) -> None:
        self._answers.stop(self.chat)

    def act(self, deed: str, turn: Turn) -> None:
        """Does what one of a turn's buttons stands for."""
        chat, answers = self.chat, self._answers
        if deed == "edit":
            answers.stop(chat, turn)
            self.transcript.edit(chat.turns[turn.id])
        elif deed == "regenerate":
            answers.regenerate(chat, turn)
        elif deed == "continue":
            resumes = turn.role == "assistant" and not turn.tool_calls
            (answers.resume if resumes else answers.answer)(chat, turn)
        elif deed == "pair":
            chat.toggle_pair(turn)
        elif deed == "choose":
            chat.choose(turn)
        else:
            self.transcript.following = False  # The arrows stay under the pointer.
            chat.turn_to(turn, -1 if deed == "previous" else 1)
        if deed in ("regenerate", "continue") and not chat.children(turn.id) and not chat.partner(turn):
            self.transcript.following = True
        self._chats.note()
        self._hub.touch()

    def show_run(self, turn: Turn, layout: str) -> None:
        if run := self._answers.run_of(turn):
            if self._hub.selection.run is not run:
                self._hub.select(run)
            self._hub.layout_requested.emit(layout)

    def open_as_inferlet(self, turn: Turn) -> None:
        """Opens a program that asks for this answer again, with the seed and the tools in its launch form."""
        setup, origin = self.chat.head.setup, turn.origin
        messages = self.chat.messages(turn.parent if turn.role == "assistant" else turn.id)
        model = self._answers.programs.loaded(setup.first)
        settings = (
            origin.settings
            if origin
            else setup.settings(setup.first, model.recommended if model else {}) | setup.tool_choice(messages)
        )
        template = origin.template if origin else setup.template(setup.first)
        default = next(iter(self._hub.session.models), None)
        name = origin.model if origin and origin.model != default else None
        tab = self._editors.new(
            export.as_inferlet(
                messages, settings, template, name, setup.imported_tools or bool(setup.tools.strip())
            )
        )
        form = tab.launch_form
        form.seed, form.tools = str(origin.seed) if origin else "", setup.tools
        form.tools_approved = setup.tools.strip() in self._answers.programs.approved
        self._editors.current_changed.emit()

    async def open_program(self, name: str = "") -> None:
        """Opens the program with that name, or else the chat's."""
        setup = self.chat.head.setup
        try:
            self._hub.open_requested.emit(
                await self._answers.programs.path(replace(setup, program=name or setup.program))
            )
        except EngineError as error:
            self._hub.complain("file", str(error))

    async def delete(self, turn: Turn) -> None:
        chat, later = self.chat, bool(self.chat.children(turn.id))
        question = "Delete this turn" + " and all that follow it" * later + "? This cannot be undone."
        if await confirm(self, "Delete the turn?", question, "Delete") and turn.id in chat.turns:
            self._answers.stop(chat, turn)
            chat.remove(turn)
            self._chats.note()
            self._hub.touch()

    def _show_menu(self, turn: Turn, point: QPoint, token: int | None) -> None:
        menu = popup_menu(self, "Turn" if token is None else "Token")
        if token is not None:
            self._add_token_entries(menu, turn, token)
            menu.addSeparator()
        if selected := self.transcript.selected_text:
            add_entry(
                menu, "Copy the selection", partial(QApplication.clipboard().setText, selected), "Ctrl+C"
            )
        self._add_turn_entries(menu if token is None else menu.addMenu("This answer"), turn)
        menu.popup(point)

    def _add_token_entries(self, menu: QMenu, turn: Turn, token: int) -> None:
        add_entry(menu, "Show this token's rivals", partial(self.transcript.select_token, turn, token))
        asked = self.transcript.tokens_in_selection(turn)
        asked = asked if token in asked else range(token, token + 1)
        self._select_tokens(turn, asked)
        if self._drawn_tokens(turn, asked):
            add_token_entries(self._hub, menu)
            return
        why = "Why these tokens?" if len(asked) > 1 else "Why this token?"
        add_entry(menu, why, partial(self._hub.noticed.emit, Alert("why", _NO_RUN, brief=True)))
        add_copy_entries(menu, self._answers.picks(turn)[asked.start : asked.stop])

    def _add_turn_entries(self, menu: QMenu, turn: Turn) -> None:
        spawn, copy = self._hub.spawn, QApplication.clipboard().setText
        answer, has_run = turn.role == "assistant", bool(self._answers.run_of(turn))

        def add(text: str, act: Callable[[], object], enabled: bool = True) -> None:
            menu.addAction(text, act).setEnabled(enabled)

        add("Copy", partial(copy, turn.content))
        add("Edit", partial(self.act, "edit", turn))
        if answer:
            raw = menu.addAction("Show the raw text", partial(self.transcript.toggle_raw, turn))
            raw.setCheckable(True)
            raw.setChecked(turn.id in self.transcript.raw)
            add("Regenerate", partial(self.act, "regenerate", turn))
            add("Continue", partial(self.act, "continue", turn), turn.can_continue and not self.busy)
            menu.addSeparator()
            add("Inspect its run", partial(self.show_run, turn, "Inspect"), has_run)
            add("Traffic of its run", partial(self.show_run, turn, "Traffic"), has_run)
            add("Regenerate in the debugger", partial(self._answers.regenerate, self.chat, turn, True))
        if own := turn.origin.path if turn.origin else self.chat.head.setup.program.strip():
            add("Open its program", lambda: spawn(self.open_program(own)))
        else:
            add("Open as inferlet", partial(self.open_as_inferlet, turn))
        menu.addSeparator()
        add("Delete…", lambda: spawn(self.delete(turn)))

    def _drawn_tokens(self, turn: Turn, indices: range) -> list[Token]:
        """Returns some tokens of an answer, if the window still has the run that drew them."""
        tokens = reply.tokens if (reply := self._answers.replies.get(turn.id)) else []
        return tokens[indices.start : indices.stop] if self._answers.run_of(turn) else []

    def _select_tokens(self, turn: Turn, indices: range) -> None:
        if tokens := self._drawn_tokens(turn, indices):
            self._hub.select_token(tokens[-1], tokens[0] if tokens[1:] else None)
        elif indices and self._hub.selection.token:  # The panels must not stay on another answer's token.
            self._hub.select(self._hub.selection.run)

    def _take_rival(self, token: Token, rival: int) -> bool:
        """Takes a rival that the user has clicked in the Distribution panel."""
        for key, reply in self._answers.replies.items() if self.isVisible() else ():
            if key in self.chat.turns and token in reply.tokens:
                known = (Candidate.of(each) for each in recorded(token) if each.id == rival)
                candidate = next(known, Candidate(rival, token.branch.pieces[rival], 0))
                self._answers.go_on_from(
                    self.chat, self.chat.turns[key], reply.tokens.index(token), candidate
                )
                return True
        return False

    def _take_edit(self, turn: Turn, content: str, reasoning: str, go_on: bool) -> None:
        chat = self.chat
        if turn.id in chat.turns:
            self._answers.stop(chat, turn)
            if (content, reasoning) != (turn.content, turn.reasoning):
                turn = chat.edit(turn, content, reasoning, keep_rest=not go_on)
            if go_on:
                self.act("continue", turn)
            self._chats.note()

    def _send_or_stop(self) -> None:
        (self.stop if self.busy else self.send)()
        self.field.setFocus()

    def _type(self, event: QKeyEvent) -> None:
        self.field.setFocus()
        self.field.keyPressEvent(event)

    def _keep_draft(self) -> None:
        if (text := exact_text(self.field)) != self.chat.head.draft:
            self.chat.head.draft = text
            self._chats.note(turns=False)

    def _choose_colours(self, coloured: bool) -> None:
        self.transcript.coloured = self._hub.settings.chat_colours = coloured
        self._legend.setVisible(coloured)
        self.transcript.deselect()
        self._hub.touch()

    def _show_chat(self) -> None:
        if self._chats.current is not self.chat:
            self.transcript.show_chat(self._chats.current)
        self.field.show_text(self.chat.head.draft)
        self._refresh()

    def _refresh(self) -> None:
        self._pages.setCurrentIndex(bool(self.chat.turns))
        self.transcript.arrange()
        self._offer_end()
        self.send_button.setText("Stop" if self.busy else "Send")
        self.send_button.setToolTip("Esc" if self.busy else "Enter. Shift+Enter breaks the line.")
        speeds = (turn.speed for turn in reversed(self.chat.path()) if turn.speed)
        used = next((speed.prompt + speed.tokens for speed in speeds), 0)
        text = f"Context: {counted(used, 'token')}"
        if model := self._answers.programs.loaded(self.chat.head.setup.first):
            text = f"Context: {used:,} of {min(model.trained_context, (model.pages - 1) * model.page_size):,} tokens"
        self.usage.setText(text * bool(used))

    def _offer_end(self) -> None:
        bar = self.transcript.verticalScrollBar()
        self.to_end.setVisible(bool(self.chat.turns) and bar.maximum() - bar.value() > MARGIN)

    def eventFilter(self, _: QObject, event: QEvent) -> bool:
        """Page Up and Page Down scroll the transcript while the user types."""
        pages = Qt.Key.Key_PageUp, Qt.Key.Key_PageDown
        if event.type() == QEvent.Type.KeyPress and isinstance(event, QKeyEvent) and event.key() in pages:
            self.transcript.keyPressEvent(event)
            return True
        return False

    def minimumSizeHint(self) -> QSize:
        """The margins follow the width, so they must not count towards the least width."""
        return QSize(80 * GAP, 40 * GAP)

    def resizeEvent(self, event: QResizeEvent) -> None:
        bar = self.transcript.verticalScrollBar().sizeHint().width()
        side = max((self.width() - bar - WIDEST) // 2, MARGIN)
        self._foot.setContentsMargins(side, 2 * GAP, side + bar, GAP)
        self._welcome.setContentsMargins(*[max(self.width() - 120 * GAP, 0) // 2, 0] * 2)
