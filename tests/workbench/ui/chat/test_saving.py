"""Chats outlive the window, a second window, and a damaged file."""

import json
import shutil
import sqlite3
from contextlib import closing

from PySide6.QtWidgets import QInputDialog

from tests.support import SAMPLES
from tests.workbench.ui.chat.conftest import Chatter
from tests.workbench.ui.conftest import cells
from workbench.state.chat.store import ChatStore

SLOW = """
    import asyncio, inferlet
    async def main():
        request = await inferlet.chat_request()
        request.send("content", "Half of an")
        await asyncio.sleep(600)
"""


def put_sample(home):
    (home / "data").mkdir(exist_ok=True)
    with closing(sqlite3.connect(home / "data" / "chats.sqlite")) as db:
        db.executescript((SAMPLES / "chats-v1.sql").read_text("utf-8"))


def test_chats_are_on_disk_as_they_grow_and_two_windows_lose_nothing(open_window, home, tiny, tmp_path):
    one = Chatter(open_window(tiny))
    one.answer_with(tmp_path / "slow.py", SLOW)
    one.send("First question")
    key = one.view.chat.head.id
    stored = one.wait(lambda: (chat := ChatStore().read(key)) and chat.path()[-1].content and chat)
    assert [(turn.content, turn.ending) for turn in stored.path()] == [
        ("First question", "typed"),
        ("Half of an", "unfinished"),
    ]

    two = Chatter(open_window())  # It finds what a window would find after a crash.
    two.user.click_row(two.wait(lambda: two.titles() and two.panel.list), 0)
    two.wait(lambda: two.path)
    assert "Interrupted.\nContinue" in two.reads(two.path[-1])
    two.user.command("Chat: Rename…")
    dialog = two.user.dialog(QInputDialog)
    dialog.setTextValue("<b>Named</b>")
    dialog.accept()
    two.edit(two.path[0], "Another question", "save")
    two.wait(lambda: two.titles() == ["<b>Named</b>"])
    one.view.field.insertPlainText("not sent yet")
    for each in (two, one):
        each.window.quit()

    chat = ChatStore().read(key)
    assert (chat.head.title, chat.head.draft) == ("<b>Named</b>", "not sent yet")
    assert [chat.turns[each].content for each in chat.children("")] == ["First question", "Another question"]
    assert chat.turns[stored.path()[-1].id].ending == "stopped"
    assert json.loads((home / "config" / "window.json").read_text("utf-8"))["chat"] == key


def test_chats_in_format_1_open_whole_and_are_searched_exported_and_deleted(open_window, home, tmp_path):
    put_sample(home)
    chatter = Chatter(user := open_window())
    user.wait(chatter.titles)
    user.qtbot.keyClicks(chatter.panel.search, "A FRUIT")  # That turn is not on the chosen path.
    user.wait(lambda: user.window.chats.query and user.window.chats.entries[0].turn)
    user.click_row(chatter.panel.list, 0)
    user.wait(lambda: chatter.texts[:1] == ["Name a fruit."])
    assert chatter.transcript.selected_text.lower() == "a fruit"
    assert (chatter.settings.system.toPlainText(), chatter.view.field.toPlainText()) == (
        "Be brief.",
        "And then?",
    )

    chatter.view.colour.setChecked(True)  # The rivals need no model.
    chatter.press(chatter.path[1], 0)
    assert len(cells(chatter.transcript.rivals.table, "Token")) == 10

    assert b"## User\n\n```\nName a fruit.\n```" in user.save("Chat: Export…", tmp_path / "chat.md")
    exported = json.loads(user.save("Chat: Export…", tmp_path / "chat.json"))
    assert (exported["version"], len(exported["turns"])) == (1, len(chatter.view.chat.turns))
    assert [each["content"] for each in exported["messages"]] == ["Be brief.", *chatter.texts]

    user.command("Chat: Delete…")
    user.agree()
    user.wait(lambda: not chatter.titles() and not chatter.path)
    assert b"fruit" not in (home / "data" / "chats.sqlite").read_bytes()


def test_the_playgrounds_rows_become_a_chat_once_even_beside_a_damaged_file(open_window, home):
    settings = json.loads((SAMPLES / "window-v1-playground.json").read_text("utf-8"))
    rows = [["system", "Be kind."], ["user", "Hi"], ["assistant", "Hello"], ["user", ""]]
    settings["playground"]["turns"] = rows
    (home / "config").mkdir()
    (home / "config" / "window.json").write_text(json.dumps(settings))
    (home / "data").mkdir()
    shutil.copy(SAMPLES / "window-v1.json", home / "data" / "chats.sqlite")

    chatter = Chatter(user := open_window())
    user.wait(lambda: chatter.texts == ["Hi", "Hello"])
    assert (chatter.titles(), chatter.settings.system.toPlainText()) == (["Playground"], "Be kind.")
    assert chatter.settings.samplers.chosen == {"temperature": 0.3, "seed": 7}
    (kept,) = (home / "data").glob("chats-damaged-*")
    assert kept.read_bytes() == (SAMPLES / "window-v1.json").read_bytes()
    assert str(kept) in user.banner("damaged chats").text.text()
    user.window.quit()
    assert json.loads((home / "config" / "window.json").read_text("utf-8"))["playground"]["turns"] == []


def test_a_chat_that_cannot_be_saved_holds_the_window_open_and_is_saved_once_it_can_be(open_window, home):
    (blocker := home / "data" / "chats.sqlite").mkdir(parents=True)
    chatter = Chatter(user := open_window())
    chatter.view.field.insertPlainText("Keep this")
    assert not user.window.close()
    assert "A chat would be lost" in user.banner("file").text.text()
    blocker.rmdir()
    user.wait(lambda: "chats" not in user.window.banners.shown)
    assert ChatStore().read(chatter.view.chat.head.id).head.draft == "Keep this"
