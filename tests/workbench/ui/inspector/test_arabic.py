"""Arabic letters join across tokens, and every token can still be pointed at."""

import pytest
from PySide6.QtCore import QPoint, QRect, Qt
from PySide6.QtGui import QColor, QFontMetrics, QImage, QPainter

from tests.support import in_main
from tests.workbench.ui.chat.conftest import Chatter
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.text import TextPanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.style.theme import code_font
from workbench.ui.text.token_painter import Chips, Look

pytestmark = pytest.mark.inspector

WORD = "الظلام"  # It has a ligature, and the tokenizer has no token for its third letter.
MIXED = f"He said {WORD} twice"


@pytest.fixture
def user(open_window, exact_gguf):
    return open_window(exact_gguf)


def inked(draw):
    """Returns the dark pixels of a drawing, counted from the corner of their bounding box."""
    image = QImage(200, 40, QImage.Format.Format_ARGB32_Premultiplied)
    image.fill(Qt.GlobalColor.transparent)
    with QPainter(image) as painter:
        draw(painter)
    dots = [(x, y) for x in range(200) for y in range(40) if image.pixelColor(x, y).alpha() > 100]
    left, top = (min(each) for each in zip(*dots, strict=True))
    return {(x - left, y - top) for x, y in dots}


def is_split(tokens):
    return any("\ufffd" in token.piece.decode(errors="replace") for token in tokens)


def test_a_word_looks_as_qt_draws_it_whole_and_its_tokens_run_from_the_right_in_every_view(user):
    user.fill_laptop_screen()
    user.command("View: Inspect layout")
    run, theme = user.run(in_main(f"inferlet.Context().fill({WORD!r})")), user.window.hub.theme
    tokens, chips = run.tree.branches[0].tokens, Chips(theme)
    assert is_split(tokens)

    def by_token(painter):
        left = 10
        for _, parts, width in chips.arrange(tokens):
            chips.paint(painter, parts, QRect(left, 10, width, chips.height), Look("template"))
            left += width

    def whole(painter):
        painter.setFont(code_font())
        painter.setPen(QColor(theme.colours.keyword))
        painter.drawText(10, 25, WORD)

    assert inked(by_token) == inked(whole)
    for view in (user.window.panel(TokensPanel).view, user.show(BranchesPanel).view):
        boxes = [view.rect_of(token) for token in tokens]
        assert [box.left() for box in boxes[:-1]] == [box.right() + 1 for box in boxes[1:]]
        assert sum(box.width() for box in boxes) <= QFontMetrics(code_font()).horizontalAdvance(WORD) + 4
        for token in tokens:
            user.click_token(token, view)
            assert user.window.hub.selection.token is token

    run = user.run(in_main(f"inferlet.Context().fill({f'{WORD} ({WORD})'!r})"))
    parts = [part for chip in chips.arrange(run.tree.branches[0].tokens) for part in chip.parts]
    assert [part[0] for part in parts if part[0] != WORD] == ["(", ")", "·"]

    user.run(in_main(f"inferlet.Context().fill({' '.join([WORD] * 30)!r})"))
    (section,) = user.window.panel(TokensPanel).view.text.sections
    assert len(section.starts) > 2
    assert all(section.tokens[start].piece.startswith(b" ") for start in section.starts[1:])

    panel = user.show(TextPanel)
    panel.editor.setPlainText(MIXED)
    user.click(panel.score_button)
    user.wait(lambda: panel.runner.last)
    tokens = [token for span in panel.passage.spans for token in span.tokens]
    y = panel.editor.point_of(0).y()
    found = dict.fromkeys(panel.editor.token_at(QPoint(x, y)) for x in range(panel.editor.width()))
    # The space before the word belongs to the English, so its token may come first as well as last.
    order = [token for token in found if token and token is not tokens[2]]
    assert order == [*tokens[:2], *tokens[-2:2:-1], tokens[-1]]

    chatter = Chatter(user, temperature=0, max_tokens=1)
    turn = chatter.edit(chatter.ask("Hi"), MIXED, "go_on")
    picks = chatter.card(turn).picks
    last = next(index for index, pick in enumerate(picks) if pick.piece == b" twice")
    assert is_split(picks[:last])
    order = sorted(range(3, last + 1), key=lambda index: chatter.transcript.rect_of(turn, index).center().x())
    assert order == [*range(last - 1, 2, -1), last]
    assert not any(chatter.transcript.rect_of(turn, index).isEmpty() for index in order)
