"""The transcript's text and scrolling, and the Chat layout among the others."""

import random

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QToolBar

from tests.workbench.ui.chat.conftest import Chatter
from workbench.state.chat.markdown import parse
from workbench.state.chat.tree import ROOT, Turn
from workbench.state.colours import LIGHT
from workbench.ui.chat.line import Look
from workbench.ui.chat.prose import Prose

PIECES = [
    "word ",
    "**",
    "`",
    "\n",
    "\n\n",
    "- ",
    "1. ",
    "> ",
    "```py\n",
    "| a ",
    "|---|",
    "# ",
    "    ",
    "===",
    "😀",
]


def test_a_streamed_answer_looks_as_it_would_have_whole(qapp):
    def drawn(prose):
        return [(each.line.text, each.x, each.y) for each in prose.lines], prose.shapes, prose.height

    for seed in range(60):
        streamed, whole, text = *(Prose(parse, Look(), 300, LIGHT) for _ in range(2)), ""
        for piece in random.Random(seed).choices(PIECES, k=30):
            streamed.show(text := text + piece)
        whole.show(text)
        assert drawn(streamed) == drawn(whole), text


def test_a_long_chat_scrolls_evenly_and_keys_do_not_reach_the_hidden_editor(open_window):
    chatter = Chatter(user := open_window())
    transcript, last = chatter.transcript, ROOT
    for number in range(200):
        text = f"Turn {number}\n\n" + "- item\n" * (number % 7)
        last = chatter.view.chat.add(
            Turn(parent=last, role=("user", "assistant")[number % 2], content=text)
        ).id
    user.window.chats.note()
    assert transcript.shown[-1].card.turn.id == last
    assert len(transcript.shown) < 12

    bar = transcript.verticalScrollBar()
    for _ in range(100):  # The rows above have only estimated heights, and yet nothing jumps.
        card, before = transcript.shown[0]
        bar.setValue(bar.value() - 50)
        assert transcript.card_of(card.turn.id).rect.top() == before.top() + 50
    user.press(transcript, Qt.Key.Key_Home)
    assert transcript.shown[0].card.turn.content.startswith("Turn 0\n")
    user.click(chatter.view.to_end)
    assert transcript.shown[-1].card.turn.id == last

    assert user.banner("model").offers.buttons[0].text() == "Chat with it"
    bar = user.window.findChild(QToolBar, "Main")
    assert all(bar.widgetForAction(action).isVisible() for action in bar.actions())  # on a laptop's screen
    assert not user.editor.isVisible()
    assert not user.window.commands.actions["File: Close tab"].isEnabled()
    user.command("New: Chat")
    assert (user.editor.isVisible(), chatter.view.isVisible()) == (True, False)
