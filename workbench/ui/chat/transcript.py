"""Shows a chat's turns, and lets the user press their buttons and select their text and tokens."""

import math

from PySide6.QtCore import QEvent, QPoint, QPointF, QRect, QRectF, Qt, Signal
from PySide6.QtGui import (
    QContextMenuEvent,
    QFocusEvent,
    QHelpEvent,
    QKeyEvent,
    QKeySequence,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QShowEvent,
)
from PySide6.QtWidgets import QApplication, QToolTip

from workbench.state.chat.picks import Candidate
from workbench.state.chat.tree import Chat, Turn
from workbench.state.spelling import label, percent
from workbench.ui.chat import painting
from workbench.ui.chat.card import Deed, Facts, Item
from workbench.ui.chat.cursor import Cursor
from workbench.ui.chat.fields import TurnEditor
from workbench.ui.chat.painting import Caret, Marks
from workbench.ui.chat.rivals import RivalsBox
from workbench.ui.chat.scroller import MARGIN, Scroller, Shown
from workbench.ui.services.answers import Answers
from workbench.ui.style.theme import GAP, Theme, ink
from workbench.ui.text.menu import by_key
from workbench.ui.widgets.basic import configure, plain_tooltip, single_shot

_COPIED_MS = 1200
_LEFT = Qt.MouseButton.LeftButton
_Key = Qt.Key
_SPOKEN = 500  # A screen reader is given so many characters of a turn.


class Transcript(Scroller):
    pressed = Signal(str, Turn)  # The user has pressed a turn's button, whose deed this names.
    menu_wanted = Signal(Turn, QPoint, object)  # The last is the index of the token at that point, or None.
    tokens_selected = Signal(Turn, object)  # The last is a range of indices.
    rival_picked = Signal(Turn, int, Candidate)
    edited = Signal(Turn, str, str, bool)  # These are its content, its reasoning, and whether to go on.
    typed = Signal(QKeyEvent)  # The key is meant for the next message.

    def __init__(self, theme: Theme, answers: Answers) -> None:
        super().__init__(theme, self._facts, answers.picks)
        configure(self, accessibleName="Chat")
        self.coloured = False
        self.raw: set[str] = set()  # These answers are shown as they were written.
        self.token: tuple[str, int] | None = None  # This is a turn, and the index of its selected token.
        self.editor: TurnEditor | None = None
        self.rivals = RivalsBox(theme, self.viewport())
        self.cursor_ = Cursor(self)
        self._answers = answers
        self._unfolded: set[str] = set()
        self._text: tuple[str, Caret, Caret] | None = None  # The selected text is in this turn.
        self._pointer: QPointF | None = None
        self._press: QPointF | None = None
        self._copied: Item | None = None
        self._uncopy = single_shot(self, _COPIED_MS, self._forget_copy)
        self.viewport().setMouseTracking(True)
        self.rivals.picked.connect(self._pick)
        self.rivals.stepped.connect(self._step)
        self.rivals.dismissed.connect(self.deselect)
        self.rivals.menu_wanted.connect(self._ask_for_menu)
        self.arranged.connect(self._place_boxes)

    def show_chat(self, chat: Chat) -> None:
        self.keep_edit()
        self.token = self._text = None
        super().show_chat(chat)

    def showEvent(self, _: QShowEvent) -> None:
        self.arrange()

    @property
    def selected_text(self) -> str:
        shown = self._text and self.card_of(self._text[0])
        ends = shown and self._marks(shown).text
        return painting.text_between(shown.card, ends) if shown and ends else ""

    def tokens_in_selection(self, turn: Turn) -> range:
        """Returns the indices of an answer's tokens that its selected text touches."""
        shown = self.card_of(turn.id) if turn.role == "assistant" else None
        ends = shown and self._marks(shown).text
        return painting.tokens_between(shown.card, ends) if shown and ends else range(0)

    def rect_of(self, turn: Turn, target: Deed | int) -> QRect:
        """Returns where a button or a token is in the viewport. The rectangle is null if it is not shown."""
        if not (shown := self.card_of(turn.id)):
            return QRect()
        if isinstance(target, int):
            boxes = painting.token_boxes(shown.card, -shown.rect.top(), self.height() - shown.rect.top())
            found = (box for box, token in boxes if token == target)
        else:
            found = (item.rect for item in shown.card.items if item.deed == target)
        return next((box.translated(shown.rect.topLeft()).toRect() for box in found), QRect())

    def select_token(self, turn: Turn, index: int) -> None:
        if not ((shown := self.card_of(turn.id)) and 0 <= index < len(shown.card.picks)):
            return
        self.token, self._text, self.following = (turn.id, index), None, False
        self.cursor_.put(turn.id if self.cursor_.turn else None)
        self.rivals.show_pick(shown.card.picks[index])
        self.arrange()
        self._scroll_to_token(turn, index)
        self.rivals.setFocus()
        self.rivals.table.setFocus()
        self.tokens_selected.emit(turn, range(index, index + 1))

    def _scroll_to_token(self, turn: Turn, index: int) -> None:
        if not (shown := self.card_of(turn.id)) or self.viewport().rect().contains(self.rect_of(turn, index)):
            return
        boxes = painting.token_boxes(shown.card, 0, shown.rect.height())
        if box := next(
            (box.translated(shown.rect.topLeft()) for box, token in boxes if token == index), None
        ):
            bar, below = self.verticalScrollBar(), box.bottom() - self.viewport().height()
            bar.setValue(bar.value() + round(min(max(below, 0), box.top())))

    def toggle_raw(self, turn: Turn) -> None:
        self.raw ^= {turn.id}
        self._text = None
        self.arrange()

    def point_out(self, turn: str, words: str) -> None:
        """Selects some words of a turn, and scrolls to them. If a fold or Markdown hides them, that is undone."""
        for revealing in (set(), self._unfolded, self.raw):
            revealing.add(turn)
            self.reveal(turn)
            if (shown := self.card_of(turn)) and (ends := painting.find(shown.card, words)):
                part, bar = shown.card.parts[ends[0].part], self.verticalScrollBar()
                placed, room = part.prose.lines[ends[0].line], self.viewport().height()
                top = shown.rect.top() + part.corner.y() + placed.y + placed.line.top_of(ends[0].position)
                self._text = turn, *ends
                if not 0 <= top <= room - 2 * MARGIN:
                    bar.setValue(bar.value() + round(top - room / 3))
                return

    def deselect(self) -> None:
        if self.rivals.isAncestorOf(QApplication.focusWidget() or self) or self.rivals.hasFocus():
            self.setFocus()
        self.token = None
        self.arrange()

    def edit(self, turn: Turn) -> None:
        self.keep_edit()
        self.editor, self.token = TurnEditor(turn, self._finish_edit, self.viewport()), None
        self.editor.resized.connect(self.arrange)
        self.editor.show()
        self.reveal(turn.id)
        self.following = False
        self.arrange()  # The fields know their heights only now that they have their width.
        bar = self.verticalScrollBar()
        below = self.editor.geometry().bottom() + MARGIN - self.viewport().height()
        bar.setValue(bar.value() + min(max(below, 0), self.editor.y() - GAP))
        self.editor.content.setFocus()

    def keep_edit(self) -> None:
        """Saves an edit that is under way, so that turning to something else does not lose it."""
        self._finish_edit(True, False)

    def _finish_edit(self, save: bool, go_on: bool) -> None:
        if editor := self.editor:
            self.editor, turn = None, editor.turn
            self.setFocus()
            editor.hide()
            editor.deleteLater()
            if save and (go_on or editor.texts != (turn.content, turn.reasoning)):
                self.edited.emit(turn, *editor.texts, go_on)
            self.arrange()

    def _facts(self, turn: Turn, width: int) -> Facts:
        chat, editor = self.chat, self.editor
        siblings, parent, partner = (
            chat.children(turn.parent),
            chat.turns.get(turn.parent),
            chat.partner(turn),
        )
        waiting = ""
        if not chat.children(turn.id) and (turn.role != "assistant" or turn.tool_calls):
            waiting = "Call the tools" if chat.pending_calls(turn.id) else "Answer"
        return Facts(
            turn,
            width,
            (siblings.index(turn.id) + 1, len(siblings)),
            (bool(chat.alternative(turn, -1)), bool(chat.alternative(turn, 1))),
            partner,
            chat.is_aside(turn),
            bool(parent and parent.role == "tool" and turn.origin and not partner),
            self._answers.status(turn),
            waiting,
            turn.id in self._unfolded,
            editor.sizeHint().height() if editor and editor.turn.id == turn.id else 0,
            turn.id in self.raw,
        )

    def _place_boxes(self) -> None:
        if editor := self.editor:  # Out of view, it is moved away. Hiding it would take its focus.
            shown = self.card_of(editor.turn.id)
            away = QRect(0, self.height(), editor.width(), editor.height())
            editor.setGeometry(shown.rect.toRect().adjusted(0, 0, 0, -3 * GAP) if shown else away)
        shown = self.card_of(self.token[0]) if self.token else None
        if self.token and shown:
            box, rivals, room = (
                self.rect_of(shown.card.turn, self.token[1]),
                self.rivals,
                self.viewport().rect(),
            )
            if not box.isNull():  # The box stays where it is for a token that Markdown does not show.
                below, above = box.bottom() + GAP, box.top() - GAP - rivals.height()
                x, y = box.left() - 2 * GAP, below if below + rivals.height() <= room.height() else above
                if y < 0 <= box.top():  # It fits neither below nor above, so it stands beside the token.
                    right = box.right() + 2 * GAP
                    x = (
                        right
                        if right + rivals.width() < room.width()
                        else box.left() - 2 * GAP - rivals.width()
                    )
                    y = 0
                rivals.move(max(min(x, room.width() - rivals.width() - GAP), 0), max(y, 0))
        self.rivals.setVisible(bool(shown))

    def _step(self, step: int) -> None:
        if self.token:
            self.select_token(self.chat.turns[self.token[0]], self.token[1] + step)

    def _pick(self, rival: Candidate) -> None:
        if token := self.token:
            self.deselect()
            self.rival_picked.emit(self.chat.turns[token[0]], token[1], rival)

    def _activate(self, turn: Turn, item: Item) -> None:
        if item.deed in ("copy", "copy code"):
            QApplication.clipboard().setText(item.code if item.deed == "copy code" else turn.content)
            self._copied = item
            self._uncopy.start()
        elif item.deed == "more":
            self.menu_wanted.emit(
                turn, self.viewport().mapToGlobal(self.rect_of(turn, "more").bottomLeft()), None
            )
        elif item.deed == "fold":
            self._unfolded ^= {turn.id}
            self.following &= bool(self._answers.status(turn))
        else:
            self.pressed.emit(item.deed, turn)
        self.arrange()

    def _forget_copy(self) -> None:
        self._copied = None
        self.viewport().update()

    def _marks(self, shown: Shown) -> Marks:
        turn, pointer, text = shown.card.turn.id, self._pointer, self._text
        pointed = pointer is not None and self.card_at(pointer) is shown
        return Marks(
            self.coloured,
            self.token[1] if self.token and self.token[0] == turn else None,
            (min(text[1:]), max(text[1:])) if text and text[0] == turn and text[1] != text[2] else None,
            pointer - shown.rect.topLeft() if pointer is not None and pointed else None,
            self._copied,
            self._focus_box(shown) if self.hasFocus() and self.cursor_.turn == turn else None,
        )

    def _focus_box(self, shown: Shown) -> QRectF:
        button = self.cursor_.button
        return (
            button.rect
            if button
            else QRectF(-2 * GAP, -GAP, shown.rect.width() + 4 * GAP, shown.rect.height())
        )

    def _under(self, point: QPointF, any_token: bool = False) -> tuple[Shown | None, Item | None, int | None]:
        """Returns the card, the item and the token at a point. Tokens count only while they are coloured."""
        if not (shown := self.card_at(point)):
            return None, None, None
        card, inside = shown.card, point - shown.rect.topLeft()
        tokens = card.turn.role == "assistant" and (self.coloured or any_token)
        return shown, painting.item_at(card, inside), painting.token_at(card, inside) if tokens else None

    def paintEvent(self, _: QPaintEvent) -> None:
        with QPainter(self.viewport()) as painter:
            painter.fillRect(self.viewport().rect(), ink(self._theme.colours.base))
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for shown in self.shown:
                card, rect = shown
                if card.facts and card.facts.partner and rect.center().x() > self.viewport().width() / 2:
                    rule = QRectF(rect.left() - 4 * GAP, rect.top(), 1, rect.height() - 3 * GAP)
                    painter.fillRect(rule, ink(self._theme.colours.border))
                painter.resetTransform()
                painter.translate(rect.topLeft())
                painting.paint(
                    painter, self._theme, card, -rect.top(), self.height() - rect.top(), self._marks(shown)
                )
                painter.resetTransform()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() != _LEFT:
            return
        self.cursor_.put(None)
        shown, item, _ = self._under(point := event.position())
        caret = painting.caret_at(shown.card, point - shown.rect.topLeft()) if shown else None
        self._text = (
            (shown.card.turn.id, caret, caret) if shown and caret and not (item and item.deed) else None
        )
        self._press = point
        self.viewport().update()

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)
        if self._text and (shown := self.card_of(self._text[0])) and not self.token:
            turn, caret, _ = self._text
            start, end = shown.card.parts[caret.part].prose.lines[caret.line].line.word_at(caret.position)
            self._text, self._press = (
                (turn, caret._replace(position=start), caret._replace(position=end)),
                None,
            )

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._pointer = point = event.position()
        if self._press is not None and self._text and (shown := self.card_of(self._text[0])):
            if (point - self._press).manhattanLength() >= GAP and (
                caret := painting.caret_at(shown.card, point - shown.rect.topLeft())
            ):
                self._text = self._text[0], self._text[1], caret
            beyond = min(point.y(), 0) + max(point.y() - self.viewport().height(), 0)
            self.verticalScrollBar().setValue(self.verticalScrollBar().value() + round(beyond))
        shown, item, token = self._under(point)
        shape = Qt.CursorShape.IBeamCursor if shown and not item else Qt.CursorShape.ArrowCursor
        clickable = token is not None or (item and item.deed)
        self.viewport().setCursor(Qt.CursorShape.PointingHandCursor if clickable else shape)
        self.viewport().update()

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        press, self._press = self._press, None
        if event.button() != _LEFT:
            return
        if self._text and self._text[1] != self._text[2]:
            if turn := self.chat.turns.get(self._text[0]):
                self.tokens_selected.emit(turn, self.tokens_in_selection(turn))
            return
        if press is None:
            return
        shown, item, token = self._under(event.position())
        if shown and token is not None:
            self.select_token(shown.card.turn, token)
            return
        self.deselect()
        if shown and item and item.deed and item.rect.contains(press - shown.rect.topLeft()):
            self._activate(shown.card.turn, item)

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        shown, _, token = self._under(QPointF(event.pos()), any_token=True)
        if by_key(event):
            self._ask_for_menu()
        elif shown:
            self.menu_wanted.emit(shown.card.turn, event.globalPos(), token)

    def _ask_for_menu(self) -> None:
        """Asks for the menu of the selected token, or else of the turn that has the keyboard's cursor."""
        self.cursor_.enter()
        turn, token = self.token or (self.cursor_.turn or "", None)
        if shown := self.card_of(turn):
            box = self.rect_of(shown.card.turn, token) if token is not None else QRect()
            corner = (
                (shown.rect.toRect() & self.viewport().rect()).topLeft() if box.isNull() else box.bottomLeft()
            )
            self.menu_wanted.emit(shown.card.turn, self.viewport().mapToGlobal(corner), token)

    def focusInEvent(self, event: QFocusEvent) -> None:
        super().focusInEvent(event)
        if event.reason() in (Qt.FocusReason.TabFocusReason, Qt.FocusReason.BacktabFocusReason):
            self.cursor_.enter()
            self._announce()

    def focusOutEvent(self, event: QFocusEvent) -> None:
        super().focusOutEvent(event)
        self.viewport().update()

    def _announce(self) -> None:
        if button := self.cursor_.button:
            self.setAccessibleDescription(f"Button: {button.text or button.tip}")
        elif shown := self.cursor_.shown:
            self.setAccessibleDescription(f"{shown.card.turn.role}: {shown.card.turn.content[:_SPOKEN]}")
        self.viewport().update()

    def _press_enter(self) -> None:
        """Presses the cursor's button. On an answer itself, it selects the first token."""
        if self.cursor_.enter() or not (shown := self.cursor_.shown):
            return
        if button := self.cursor_.button:
            before = [each.card.turn.id for each in self.shown]
            self._activate(shown.card.turn, button)
            self.cursor_.follow(button, before)
        elif shown.card.turn.role == "assistant":
            boxes = painting.token_boxes(shown.card, -shown.rect.top(), self.height() - shown.rect.top())
            self.select_token(shown.card.turn, next((token for _, token in boxes), 0))

    def keyPressEvent(self, event: QKeyEvent) -> None:
        bar, key = self.verticalScrollBar(), event.key()
        if event.matches(QKeySequence.StandardKey.Copy):
            if text := self.selected_text:
                QApplication.clipboard().setText(text)
        elif event.key() in (Qt.Key.Key_Home, Qt.Key.Key_End):
            bar.setValue(0 if event.key() == Qt.Key.Key_Home else bar.maximum())
        elif key in (_Key.Key_Up, _Key.Key_Down):
            self.cursor_.step_turn(1 if key == _Key.Key_Down else -1)
        elif key in (_Key.Key_Left, _Key.Key_Right):
            self.cursor_.step_button(1 if key == _Key.Key_Right else -1)
        elif key in (_Key.Key_Return, _Key.Key_Enter):
            self._press_enter()
        elif event.text() and (event.text().isprintable() or event.key() == Qt.Key.Key_Escape):
            self.typed.emit(event)
        else:
            super().keyPressEvent(event)
        self._announce()

    def viewportEvent(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Leave:
            self._pointer = None
            self.viewport().update()
        elif event.type() == QEvent.Type.ToolTip and isinstance(event, QHelpEvent):
            shown, item, token = self._under(QPointF(event.pos()))
            text = item.tip if item else ""
            if (
                shown
                and token is not None
                and (logprob := (pick := shown.card.picks[token]).logprob) is not None
            ):
                text = f"{label(pick.piece)}   {percent(math.exp(logprob))}"
            QToolTip.showText(event.globalPos(), plain_tooltip(text), self)
            return True
        return super().viewportEvent(event)
