"""Arranges one turn: its texts, its marks and its buttons. A card has no widgets, so a chat can have many."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from PySide6.QtCore import QPointF, QRectF
from PySide6.QtGui import QFontMetricsF

from workbench.state.chat import captions
from workbench.state.chat.markdown import parse, verbatim
from workbench.state.chat.picks import Pick, Places
from workbench.state.chat.tree import Turn
from workbench.state.spelling import counted
from workbench.ui.chat.line import Look, Owners, font_of
from workbench.ui.chat.prose import CODE_HEADING, Parser, Prose, Shape
from workbench.ui.style.theme import GAP, Colours

Deed = Literal[
    "previous",
    "next",
    "regenerate",
    "continue",
    "edit",
    "copy",
    "copy code",
    "pair",
    "choose",
    "fold",
    "more",
]

SMALL = Look(scale=0.88)
ROW = 6 * GAP  # This is the height of a row of buttons.
_PADDING = 3 * GAP
_FOLDED_LINES = {
    "user": 24,
    "system": 24,
    "tool": 6,
}  # A longer text shows so many lines until it is unfolded.
_LINE_LENGTH = 120


class Facts(NamedTuple):
    """All that a card's arrangement depends on."""

    turn: Turn
    width: int
    place: tuple[int, int] = (1, 1)  # The turn is this one of so many alternatives.
    can_turn: tuple[bool, bool] = (False, False)  # There is an earlier alternative, and a later one.
    partner: Turn | None = None  # This turn stands beside it.
    aside: bool = False  # The chat goes on with the partner.
    follows: bool = False  # It goes on from a tool's result, so it needs no name of its own.
    status: str = ""  # While the turn is being written, this says what is going on.
    waiting: str = ""  # If nothing follows the turn though something should, this is the button's text.
    unfolded: bool = False
    editor: int = 0  # While the turn is being edited, this is the editor's height.
    raw: bool = False  # The answer is shown as it was written, and not as Markdown.


class Item(NamedTuple):
    """A label, or a button if it has a `deed`."""

    rect: QRectF
    text: str = ""
    icon: str = ""
    deed: Deed | None = None
    tip: str = ""
    colour: str = "muted"
    framed: bool = False
    shy: bool = False  # It appears only while the pointer is over the turn.
    code: str = ""  # The button copies this.


class Part(NamedTuple):
    name: str
    prose: Prose
    corner: QPointF


class Card:
    def __init__(self, colours: Colours, read_picks: Callable[[Turn], list[Pick]]) -> None:
        self.facts: Facts | None = None
        self.height = 0
        self.parts: list[Part] = []
        self.shapes: list[Shape] = []
        self.items: list[Item] = []
        self._colours, self._read_picks = colours, read_picks
        self._proses: dict[str, Prose] = {}
        self._tokens: tuple[list[Pick], Places] | None = None
        self._metrics = QFontMetricsF(font_of(SMALL))
        self._y = 0.0

    @property
    def turn(self) -> Turn:
        assert self.facts
        return self.facts.turn

    @property
    def picks(self) -> list[Pick]:
        return self._read_tokens()[0]

    def owners(self, part: Part) -> Owners:
        places = self._read_tokens()[1]
        return (
            places.content if part.name == "content" else places.reasoning if part.name == "reasoning" else ()
        )

    def unfinished_before(self, token: int) -> range:
        return self._read_tokens()[1].unfinished_before(token)

    def arrange(self, facts: Facts) -> None:
        if facts == self.facts:
            return
        if not self.facts or facts.turn is not self.facts.turn:
            self._tokens = None
        self.facts, self.parts, self.shapes, self.items, self._y = facts, [], [], [], 0
        if facts.editor:
            self._y = facts.editor + 3 * GAP
        elif facts.turn.role == "assistant":
            self._arrange_answer(facts)
        elif facts.turn.role == "tool":
            self._arrange_result(facts)
        else:
            self._arrange_question(facts)
        self.height = round(self._y)

    def _read_tokens(self) -> tuple[list[Pick], Places]:
        if not self._tokens:
            picks = self._read_picks(self.turn)
            self._tokens = picks, Places(picks, self.turn.reasoning, self.turn.content)
        return self._tokens

    def _prose(self, name: str, text: str, parser: Parser, look: Look, width: float) -> Prose:
        prose = self._proses.get(name)
        if not prose or (prose.look, prose.room) != (look, width):
            prose = self._proses[name] = Prose(parser, look, width, self._colours)
        prose.show(text)
        return prose

    def _put(self, name: str, prose: Prose, left: float) -> None:
        self.parts.append(Part(name, prose, corner := QPointF(left, self._y)))
        for shape in prose.shapes:
            self.shapes.append(shape._replace(rect=(rect := shape.rect.translated(corner))))
            if shape.kind == "code":
                strip = QRectF(
                    rect.left() + 2 * GAP, rect.top() + 2, rect.width() - 3 * GAP - ROW, CODE_HEADING
                )
                button = QRectF(strip.right(), strip.top(), ROW, CODE_HEADING)
                self.items.append(Item(strip, shape.language))
                self.items.append(
                    Item(button, "", "content-copy", "copy code", "Copy the code", code=shape.code)
                )
        self._y += prose.height

    def _row(self, items: Sequence[Item], left: float, right: float, to_right: bool = False) -> float:
        """Places items side by side, and returns where they end. A label is shortened if room is short."""
        widths = [
            (self._metrics.horizontalAdvance(item.text) + 1 + (2 + 2 * item.framed) * GAP if item.text else 0)
            + (ROW - GAP * bool(item.text)) * bool(item.icon)
            for item in items
        ]
        excess = max(sum(widths) - (right - left), 0)
        x = right - sum(widths) + excess if to_right else left
        longest = max(range(len(items)), key=lambda at: widths[at] * (not items[at].deed), default=0)
        for index, (item, width) in enumerate(zip(items, widths, strict=True)):
            width = max(width - excess, 0) if index == longest else width
            self.items.append(item._replace(rect=QRectF(x, self._y, width, ROW)))
            x += width
        return x

    def _arrows(self, facts: Facts) -> list[Item]:
        if not any(facts.can_turn):
            return []
        earlier, later = facts.can_turn
        return [
            _button("chevron-left", "previous" if earlier else None, "Previous alternative"),
            _label("{} / {}".format(*facts.place)),
            _button("chevron-right", "next" if later else None, "Next alternative"),
        ]

    def _folded(self, facts: Facts) -> tuple[str, list[Item]]:
        """Returns the text to show of a question or a result, and the button that unfolds the rest."""
        text, most = facts.turn.content, _FOLDED_LINES[facts.turn.role]
        short = "\n".join(text[: most * _LINE_LENGTH].split("\n")[:most])
        if len(short) >= len(text.rstrip()):
            return text, []
        if facts.unfolded:
            return text, [_button("chevron-up", "fold", text="Show less")]
        return short + " …", [
            _button("chevron-down", "fold", text=f"Show all {counted(len(text), 'character')}")
        ]

    def _arrange_question(self, facts: Facts) -> None:
        text, fold = self._folded(facts)
        prose = self._prose("text", text, verbatim, Look(), round(0.85 * facts.width) - 2 * _PADDING)
        left, self._y = facts.width - prose.width - 2 * _PADDING, 2 * GAP
        self._put("text", prose, left + _PADDING)
        self._y += 2 * GAP
        self.shapes.append(Shape("bubble", QRectF(left, 0, facts.width - left, self._y)))
        items = [item._replace(shy=True) for item in (_EDIT, _COPY, _MORE)] + fold + self._arrows(facts)
        self._row(items + [_label("System")] * (facts.turn.role == "system"), 0, facts.width, to_right=True)
        self._y += ROW
        self._add_marks(facts)

    def _arrange_result(self, facts: Facts) -> None:
        turn, (text, fold) = facts.turn, self._folded(facts)
        failed = turn.ending == "failed"
        verb = "is running…" if facts.status else "failed" if failed else "returned"
        title = _label(f"{turn.tool} {verb}", "error" if failed else "muted")._replace(
            icon="arrow-left-bottom"
        )
        self._row([title, *self._arrows(facts), *fold], GAP, facts.width - 4 * ROW)
        if not facts.status:
            self._row([item._replace(shy=True) for item in (_EDIT, _COPY, _MORE)], 0, facts.width - GAP, True)
        self._add_boxed("text", text, 0, facts.width)
        self._add_marks(facts)

    def _add_boxed(self, name: str, text: str, top: float, width: int) -> None:
        self._y += ROW
        if text:
            self._put(
                name, self._prose(name, text, verbatim, Look(code=True), width - 2 * _PADDING), _PADDING
            )
            self._y += 2 * GAP
        self.shapes.append(Shape("box", QRectF(0, top, width, self._y - top)))
        self._y += 2 * GAP

    def _arrange_answer(self, facts: Facts) -> None:
        turn, width = facts.turn, facts.width
        parser, look = (verbatim, Look(code=True)) if facts.raw else (parse, Look())
        self._add_heading(facts)
        if turn.reasoning.strip():
            self._add_thinking(facts, parser, look._replace(colour="muted"))
        if turn.content.strip():
            self._put("content", self._prose("content", turn.content, parser, look, width), 0)
            self._y += GAP
        speed = _label(captions.speed(turn))._replace(tip=captions.details(turn))
        buttons = [_button("refresh", "regenerate", "Regenerate"), _EDIT, _COPY, _MORE]
        for index, call in enumerate(turn.tool_calls):
            self._row([_label("Tool call")._replace(icon="wrench-outline")], GAP, width)
            if not (index or facts.status):  # A row of buttons below would part the calls from their results.
                self._row(
                    [item._replace(shy=True) for item in (speed, *buttons)], width / 3, width - GAP, True
                )
            self._add_boxed(f"call {index}", captions.spelled_call(call), self._y, width)
        if not (facts.status or turn.content.strip() or turn.tool_calls or captions.cut_mark(turn)):
            self._row([_label("The model ended its turn without an answer.")], -GAP, width)
            self._y += ROW
        self._add_marks(facts)
        if facts.status or not turn.tool_calls:
            self._row(
                [_label(facts.status, "accent"), speed] if facts.status else [*buttons, speed], -GAP, width
            )
            self._y += ROW + 3 * GAP

    def _add_heading(self, facts: Facts) -> None:
        name = _label(captions.author(facts.turn))
        items = [name._replace(tip=name.text)] * (not facts.follows) + self._arrows(facts)
        if facts.partner:
            items.append(_button("arrow-collapse-horizontal", "pair", "Show only this answer"))
            choose = _button("", "choose", "The chat then goes on from this answer", "Choose")
            chosen = _label("Chosen", "success")._replace(
                icon="check", tip="The chat goes on from this answer"
            )
            items.append(choose._replace(framed=True) if facts.aside else chosen)
        elif facts.place[1] > 1:
            items.append(_button("view-split-vertical", "pair", "Show two alternatives side by side"))
        self._row(items, -GAP, facts.width)
        self._y += (ROW + 2) * bool(items)
        if facts.partner and (text := captions.differences(facts.turn, facts.partner)):
            self._y -= GAP
            self._row([_label(text, "accent")._replace(tip=text)], -GAP, facts.width)
            self._y += ROW

    def _add_thinking(self, facts: Facts, parser: Parser, look: Look) -> None:
        turn = facts.turn
        thinking = bool(facts.status) and not (turn.content.strip() or turn.tool_calls)
        words = turn.reasoning.split()
        title = "Thinking…" if thinking else f"Thought for {counted(len(words), 'word')}"
        items = [_button("chevron-down" if facts.unfolded else "chevron-right", "fold", text=title)]
        items += [_label(" ".join(words[-8:]))] * (thinking and not facts.unfolded)
        self._row(items, -GAP - 2, facts.width)
        self._y += ROW + 2
        if facts.unfolded:
            top = self._y
            self._put(
                "reasoning",
                self._prose("reasoning", turn.reasoning, parser, look, facts.width - 4 * GAP),
                4 * GAP,
            )
            self.shapes.append(Shape("bar", QRectF(GAP, top, 2, self._y - top)))
            self._y += 2 * GAP

    def _add_marks(self, facts: Facts) -> None:
        """Says that the turn is not whole, and offers to go on."""
        turn, items = facts.turn, []
        if turn.note:
            look = SMALL._replace(colour="error" if turn.ending == "failed" else "warning")
            self._put("note", self._prose("note", turn.note, verbatim, look, facts.width), 0)
        if facts.status:
            return
        if mark := captions.cut_mark(turn):
            icon = "content-cut" if turn.ending == "length" else "alert-circle-outline"
            items.append(_label(mark, "error" if turn.ending == "failed" else "warning")._replace(icon=icon))
        if text := facts.waiting or "Continue" * bool(mark and turn.can_continue):
            text = "Try again" if turn.role == "assistant" and turn.empty else text
            items.append(_button("", "continue", text=text)._replace(framed=True, colour="text"))
        if items:
            self._y += 2
            self._row(items, -GAP * bool(mark), facts.width)
            self._y += ROW + GAP


def _label(text: str, colour: str = "muted") -> Item:
    return Item(QRectF(), text, colour=colour)


def _button(icon: str, deed: Deed | None, tip: str = "", text: str = "") -> Item:
    return Item(QRectF(), text, icon, deed, tip, "muted" if deed else "border")


_EDIT, _COPY = _button("pencil-outline", "edit", "Edit"), _button("content-copy", "copy", "Copy")
_MORE = _button("dots-horizontal", "more", "More")
