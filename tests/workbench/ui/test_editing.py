import errno
import shutil

from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QColor, QDropEvent, QTextCursor
from PySide6.QtWidgets import QFileDialog, QMessageBox, QWidget

from tests.support import SAMPLES
from workbench.client.programs import examples
from workbench.state.colours import DARK, LIGHT
from workbench.state.workspace import settings
from workbench.ui.panels.library import LibraryPanel

CONTROL = Qt.KeyboardModifier.ControlModifier


def test_typing_indents_and_keys_shift_and_comment_lines(open_window):
    user = open_window()
    editor = user.editor
    editor.replace_text("")
    user.qtbot.keyClicks(editor, "def f(a):\rif a:  # yes\rreturn 1\rx = 2\r\by = 3")
    typed = "def f(a):\n    if a:  # yes\n        return 1\n    x = 2\ny = 3"
    assert editor.text == typed
    editor.selectAll()
    user.press(editor, Qt.Key.Key_Tab)
    user.press(editor, Qt.Key.Key_Slash, CONTROL)
    assert editor.text.split("\n")[:2] == ["    # def f(a):", "    #     if a:  # yes"]
    user.press(editor, Qt.Key.Key_Slash, CONTROL)
    user.press(editor, Qt.Key.Key_Backtab)
    assert editor.text == typed


def test_highlighting_follows_strings_across_lines_and_wide_characters(open_window):
    user = open_window()
    editor = user.editor

    def colours(line):
        formats = editor.document().findBlockByNumber(line).layout().formats()
        return [(span.start, span.length, span.format.foreground().color()) for span in formats]

    editor.replace_text("x = '😀' or 1\nreturn\n")
    user.wait(lambda: colours(1) == [(0, 6, QColor(LIGHT.keyword))])
    assert colours(0)[1] == (9, 2, QColor(LIGHT.keyword))
    editor.moveCursor(QTextCursor.MoveOperation.Start)
    editor.insertPlainText('"""\n')
    user.wait(lambda: colours(2) == [(0, 6, QColor(LIGHT.string))])
    user.command("Theme: Dark")
    assert colours(2) == [(0, 6, QColor(DARK.string))]
    assert not user.window.editors.new().unsaved


def test_find_and_replace(open_window):
    user = open_window()
    editor, bar = user.editor, user.window.editors.find_bar
    editor.replace_text("ab Ab ab")
    user.press(editor, Qt.Key.Key_F, CONTROL)
    user.qtbot.keyClicks(bar.wanted, "ab\r")
    assert (bar.count.text(), editor.textCursor().selectedText()) == ("2 of 3", "Ab")
    bar.replacement.setText("abab")
    user.click(bar.replace_button)
    assert editor.text == "ab abab ab"
    user.click(bar.replace_all_button)
    assert editor.text == "abab abababab abab"
    editor.undo()
    assert editor.text == "ab abab ab"


def test_a_dropped_file_opens_and_saving_keeps_its_form_and_other_peoples_changes(open_window, tmp_path):
    path = tmp_path / "R&D.PY"
    path.write_bytes("a = '\xa0é'\r\n".encode("utf-16"))
    user = open_window()
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(path)])
    user.wait(lambda: user.editor.name == "completion.py")
    user.window.dropEvent(
        QDropEvent(QPointF(), Qt.DropAction.CopyAction, data, Qt.MouseButton.LeftButton, CONTROL)
    )
    user.wait(lambda: user.editor.path == path)
    tree = user.window.panel(LibraryPanel).tree
    user.wait(lambda: tree.topLevelItem(0).child(0).text(0) == "R&D.PY")

    user.qtbot.keyClicks(user.editor, "#\r")
    user.press(user.editor, Qt.Key.Key_S, CONTROL)
    user.wait(lambda: not user.editor.unsaved)
    assert path.read_bytes() == "#\r\na = '\xa0é'\r\n".encode("utf-16")

    user.qtbot.keyClicks(user.editor, "b")
    path.write_text("theirs")
    user.command("File: Save")
    box = user.wait(lambda: user.window.findChild(QMessageBox))
    assert "has changed on disk" in box.text()
    box.button(QMessageBox.StandardButton.Cancel).click()
    user.wait(lambda: not user.window.findChild(QMessageBox))
    assert (path.read_text(), user.editor.unsaved) == ("theirs", True)


def test_saving_an_example_makes_a_copy(open_window, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = examples()["completion"].read_text()
    user = open_window()
    user.qtbot.keyClicks(user.editor, "#\r")
    user.command("File: Save")
    user.wait(lambda: user.window.findChild(QFileDialog)).accept()
    user.wait(lambda: not user.editor.unsaved)
    assert (tmp_path / "my_completion.py").read_text() == "#\n" + original
    assert examples()["completion"].read_text() == original


def test_a_crash_right_after_a_save_does_not_bring_older_text_back(open_window, tmp_path, home):
    path, settings = tmp_path / "mine.py", home / "config" / "window.json"
    path.write_text("saved\n")
    user = open_window(files=[path])
    user.qtbot.keyClicks(user.editor, "first ")
    user.wait(lambda: settings.exists() and "first saved" in settings.read_text())
    user.qtbot.keyClicks(user.editor, "second ")
    user.command("File: Save")
    user.command("File: Save")
    user.wait(lambda: "second" in path.read_text())
    at_the_crash = settings.read_bytes()
    user.qtbot.wait(100)
    assert not user.window.findChild(QMessageBox)
    user.window.close()
    settings.write_bytes(at_the_crash)

    user = open_window()
    assert (user.editor.text, user.editor.unsaved) == ("first second saved\n", False)
    user.editor.replace_text("third")
    user.command("File: Save")
    user.wait(lambda: path.read_text() == "third")


def test_unsaved_text_and_the_layout_survive_a_restart_even_if_the_file_has_gone(open_window, tmp_path, home):
    path = tmp_path / "mine.py"
    path.write_text("saved\n")
    user = open_window(files=[path])
    user.qtbot.keyClicks(user.editor, "un")
    user.wait(lambda: (file := home / "config" / "window.json").exists() and "unsaved" in file.read_text())
    first = user.window.editors.new()
    user.window.editors.new("never saved")
    user.window.hub.spawn(user.window.editors.close_tab(first))
    user.wait(lambda: len(user.window.editors.tabs) == 2)
    user.command("View: Inspect layout")
    user.window.layouts.docks["Runs"].close()
    user.window.close()
    path.unlink()

    user = open_window()
    user.wait(lambda: len(user.window.editors.tabs) == 2)
    assert [(tab.name, tab.text) for tab in user.window.editors.tabs] == [
        ("mine.py", "unsaved\n"),
        ("untitled-2.py", "never saved"),
    ]
    assert [user.window.editors.new().name for _ in range(2)] == ["untitled.py", "untitled-3.py"]
    user.window.editors.show_copy("", "rules/pick.py of #1")
    assert user.window.windowTitle() == "rules/pick.py of #1 – Pie Workbench"
    assert [name for name, dock in user.window.layouts.docks.items() if dock.isVisible()] == [
        *("Console", "Tokens", "Distribution"),
        *("Curves", "Branches", "Why", "Attention", "Lens", "Compare", "Text"),
    ]


def test_a_floating_panel_comes_back_and_a_reset_docks_it(open_window):
    user = open_window()
    user.wait(lambda: user.editor)
    user.window.layouts.docks["Tokens"].setFloating(True)
    user.window.close()
    user = open_window()
    dock = user.window.layouts.docks["Tokens"]
    user.wait(lambda: dock.isFloating() and dock.isVisible())
    for layout in ("Traffic", "Write", "Inspect", "Write"):
        user.command(f"View: {layout} layout")
        assert dock.isFloating() == (layout == "Write")
    user.command("View: Reset this layout")
    assert (dock.isFloating(), dock.isVisible()) == (False, True)


def test_settings_in_format_1_open_whole(open_window, home):
    (home / "config").mkdir()
    shutil.copy(SAMPLES / "window-v1.json", home / "config" / "window.json")
    user = open_window()
    user.wait(lambda: len(user.window.editors.tabs) == 3 and user.editor.name == "chat.py")
    assert [tab.text for tab in user.window.editors.tabs][::2] == ["x = 'é'\n", "draft"]
    assert user.window.hub.theme.colours is DARK
    assert user.window.layouts.docks["Passes"].isVisible()
    assert "Model not found: gone.gguf" in user.banner("model").text.text()


def test_the_window_warns_before_losing_text_that_it_cannot_keep(open_window, home):
    (home / "config").write_text("a file where the folder should be")
    user = open_window()
    user.qtbot.keyClicks(user.editor, "#")
    assert not user.window.close()
    assert "would be lost" in user.banner("file").text.text()
    assert user.window.close()


def test_the_palette_finds_and_runs_a_command(open_window):
    user = open_window()
    user.press(user.editor, Qt.Key.Key_P, CONTROL | Qt.KeyboardModifier.ShiftModifier)
    palette = user.window.commands.palette
    assert palette.isVisible()
    user.qtbot.keyClicks(palette.query, "example best\r")
    user.wait(lambda: user.editor.name == "best_of_n.py")
    assert not palette.isVisible()


def test_two_windows_lose_none_of_each_others_text(open_window):
    first, second = open_window(), open_window()
    for user, text in ((second, "two"), (first, "one")):
        user.editor.replace_text(text)
        user.window.close()
    for _ in range(2):
        user = open_window()
        user.wait(lambda user=user: [tab.text for tab in user.window.editors.tabs] == ["one", "two"])
        user.window.close()


def test_a_window_that_cannot_make_its_lock_loses_nobodys_text(open_window, home):
    first, second = open_window(), open_window()
    second.editor.replace_text("two")
    second.window.close()
    first.editor.replace_text("one")
    lock = home / "config" / "window.2.lock"
    lock.unlink(missing_ok=True)
    lock.mkdir()
    third = open_window()
    assert third.editor.text == "two"
    third.window.editors.new("three")
    first.window.close()
    third.window.close()
    lock.rmdir()
    user = open_window()
    user.wait(lambda: [tab.text for tab in user.window.editors.tabs] == ["one", "two", "three"])


def texts_of(user):
    return [(tab.text, tab.unsaved) for tab in user.window.editors.tabs]


def test_unsaved_text_gets_a_second_tab_if_another_program_has_written_its_file(open_window, tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("saved\n")
    user = open_window(files=[path])
    user.qtbot.keyClicks(user.editor, "un")
    user.window.close()
    user = open_window()
    user.wait(lambda: texts_of(user) == [("unsaved\n", True)])
    user.window.close()
    path.write_text("newer\n")
    for _ in range(2):
        user = open_window()
        user.wait(lambda user=user: texts_of(user) == [("newer\n", False), ("unsaved\n", True)])
        assert user.editor.text == "newer\n"
        user.window.close()
    assert path.read_text() == "newer\n"


def test_a_disk_that_takes_a_save_but_not_the_settings_brings_no_older_text_back(
    open_window, tmp_path, home, monkeypatch
):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path, stored = tmp_path / "mine.py", home / "config" / "window.json"
    path.write_text("saved\n")
    user = open_window(files=[path])
    mine, editors = user.editor, user.window.editors
    mine.replace_text("old draft\n")
    discarded = editors.new("")
    discarded.replace_text("unwanted")
    editors.new("wanted")
    user.wait(lambda: stored.exists() and '"wanted"' in stored.read_text())
    with monkeypatch.context() as disk:
        disk.setattr(settings, "replacing", full)
        user.window.hub.spawn(editors.close_tab(discarded))
        user.agree(QMessageBox.StandardButton.Discard)
        editors.show_tab(mine)
        mine.replace_text("new\n")
        user.command("File: Save")
        user.wait(lambda: not mine.unsaved)
        user.window.quit()
        assert ("old draft" in stored.read_text(), path.read_text()) == (True, "new\n")
        user = open_window()
        user.wait(lambda: texts_of(user) == [("new\n", False), ("wanted", True)])
        assert "restored" not in user.window.banners.shown

    user.window.editors.tabs[0].replace_text("next draft\n")  # The disk has room again.
    user.window.close()
    user = open_window()
    user.wait(lambda: texts_of(user) == [("next draft\n", True), ("wanted", True)])


def test_backspace_takes_the_indent_of_a_line_that_begins_in_hebrew(open_window):
    user = open_window()
    user.editor.replace_text("    # שלום עולם")
    (cursor := user.editor.textCursor()).setPosition(4)
    user.editor.setTextCursor(cursor)
    user.press(user.editor, Qt.Key.Key_Backspace)
    assert user.editor.text == "# שלום עולם"


def test_a_file_that_the_editor_would_alter_is_refused_with_the_line(open_window, tmp_path):
    (tmp_path / "a.py").write_text("\nx = 'a\u2029b'\n", "utf-8")
    text = open_window(files=[tmp_path / "a.py"]).banner("file").text.text()
    assert text.endswith(r"line 2 holds a character that the editor cannot keep; write it as '\u2029'.")


def test_switching_layouts_leaves_no_invisible_separator_over_the_panels(open_window):
    user = open_window()
    user.fill_laptop_screen()
    counts = []
    for _ in range(3):
        for name in ("Inspect", "Traffic", "Debug", "Write"):
            user.command(f"View: {name} layout")
            user.qtbot.wait(20)
        grips = user.window.findChildren(QWidget, "qt_qmainwindow_extended_splitter")
        counts.append(sum(grip.isVisible() for grip in grips))
    assert counts == [6] * 3  # the three sides, and one within each
