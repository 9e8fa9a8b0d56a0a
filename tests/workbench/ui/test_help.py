"""The Help menu."""

import importlib.metadata

from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication, QTextCursor
from PySide6.QtWidgets import QDialog, QLabel, QPushButton

from workbench.ui.help.window import ManualWindow


def test_about_gives_the_versions_and_its_button_copies_the_diagnostics(open_window, tiny):
    user = open_window(tiny)
    user.wait(lambda: user.session.models)
    QGuiApplication.clipboard().clear()
    user.command("Help: About Pie Workbench")
    dialog = user.dialog(QDialog)
    shown = [label.text() for label in dialog.findChildren(QLabel)]
    assert shown[shown.index("wasmtime") + 1] == importlib.metadata.version("wasmtime")
    user.click(next(each for each in dialog.findChildren(QPushButton) if each.text() == "Copy diagnostics"))
    copied = user.wait(QGuiApplication.clipboard().text)
    for line in ("llama-cpp-python: ", "Backend: llama.cpp", "Engine: built in, ready", "tiny.gguf: llama"):
        assert line in copied


def test_the_manual_opens_at_what_has_the_focus_and_works_by_keys(open_window, tiny):
    user = open_window(tiny)
    user.editor.replace_text(
        "import inferlet\n\n\nasync def main():\n    ctx = inferlet.Context()\n    ctx.fork()\n"
    )
    user.editor.find("for")
    user.editor.moveCursor(QTextCursor.MoveOperation.Right)
    user.command("Help: Help on this")
    manual = user.dialog(ManualWindow)
    page = manual.page

    def marked():
        return [each.cursor.selectedText() for each in page.extraSelections()]

    def in_view(cursor):
        return page.viewport().rect().intersects(page.cursorRect(cursor))

    assert (page.place.page, marked()) == ("docs/sdk.md", ["fork()"])
    assert in_view(page.extraSelections()[0].cursor)
    manual.leave()

    user.wait(user.window.isActiveWindow)
    user.window.layouts.focus("Timeline")
    user.command("Help: Help on this")
    user.wait(lambda: page.place == ("docs/traffic.md", "timeline"))
    page.backward()
    assert page.place.page == "docs/sdk.md"

    user.command("Help: Search the manual")
    user.qtbot.keyClicks(manual.query, "write the loop yourself")
    assert page.place.page == "docs/tutorial.md"
    assert "yourself" in marked()
    user.press(manual.query, Qt.Key.Key_Return)
    user.press(page, Qt.Key.Key_Tab)
    assert page.textCursor().selectedText() == "Open in the editor"
    user.press(page, Qt.Key.Key_Return)
    assert not manual.isVisible()
    assert "async def doubt_after(" in user.editor.text

    user.command("Help: Manual")
    assert manual.isVisible()
    assert page.place.page == "docs/tutorial.md"
