"""Every turn of a chat, its buttons and its tokens can be reached without the pointer."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication

from tests.workbench.ui.chat.conftest import Chatter
from tests.workbench.ui.inspector.test_by_keys import menu_of

Key = Qt.Key


def test_the_keys_reach_an_earlier_turn_its_buttons_and_its_tokens(open_window, exact_gguf):
    chatter = Chatter(user := open_window(exact_gguf), temperature=0, max_tokens=3)
    first = chatter.ask("Name a fruit.")
    chatter.ask("And another?")

    def press(*keys):
        for key in keys:
            user.press(user.window.focusWidget(), key)

    chatter.view.field.setFocus()
    press(Key.Key_Backtab)
    assert user.window.focusWidget() is chatter.transcript
    press(*[Key.Key_Up] * 3, Key.Key_Right, Key.Key_Right, Key.Key_Return)
    assert chatter.transcript.accessibleDescription() == "Button: Copy"
    assert QApplication.clipboard().text() == "Name a fruit."

    press(Key.Key_Down, Key.Key_Return, Key.Key_Right)
    menu_of(user.window.focusWidget())["Copy its id"].trigger()
    assert QApplication.clipboard().text() == str(first.ids[1])
    press(Key.Key_Down)
    rival = chatter.transcript.rivals.table.rows[1].id
    press(Key.Key_Return)
    assert (chatter.settle().ids[:2], len(chatter.path)) == ([first.ids[0], rival], 2)
