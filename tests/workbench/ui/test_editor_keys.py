"""The editor's marks, definitions, brackets, zoom and modules, as a user works them from the keyboard."""

from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QTextCharFormat, QTextCursor, QWheelEvent
from PySide6.QtWidgets import QApplication, QInputDialog, QLineEdit

from tests.workbench.ui.test_assistance import hover, plain

Key, Modifier = Qt.Key, Qt.KeyboardModifier
CONTROL, ALT, SHIFT = Modifier.ControlModifier, Modifier.AltModifier, Modifier.ShiftModifier
PROGRAM = """import inferlet
import helper

async def main():
    ctx = inferlet.Context()
    print("😀", helper.pick(ctx), cxt)
    ctx.generate()
"""


def underlined(editor):
    wavy = QTextCharFormat.UnderlineStyle.WaveUnderline
    selections = editor.extraSelections()
    return [each.cursor.selectedText() for each in selections if each.format.underlineStyle() == wavy]


def put_cursor(editor, text):
    cursor = editor.document().find(text)
    cursor.setPosition(cursor.selectionStart())
    editor.setTextCursor(cursor)


def with_cursor(editor):
    at = editor.textCursor().position()
    return f"{editor.text[:at]}|{editor.text[at:]}"


def test_problems_are_read_and_definitions_visited_without_the_mouse(open_window, tmp_path):
    (tmp_path / "helper.py").write_text("\n\ndef pick(ctx):\n    return 1\n")
    (tmp_path / "program.py").write_text(PROGRAM, "utf-8")
    user = open_window(files=[tmp_path / "program.py"])
    editors, assistance = user.window.editors, user.window.assistance
    user.wait(lambda: editors.current and editors.current.name == "program.py")
    editor, card = user.editor, assistance.checks.card
    user.wait(lambda: user.session.engine == "ready")
    user.press(editor, Key.Key_Period, CONTROL)
    user.wait(card.isVisible)
    assert underlined(editor) == ["cxt", "ctx.generate()"]
    assert plain(card.text()) == "Problem 1 of 2\ncxt is not defined. Did you mean ctx?"
    assert "cxt is not defined" in hover(user, editor.viewport(), editor.cursorRect().center())
    for _ in "cxt":
        user.press(editor, Key.Key_Delete)
    assert (card.isVisible(), underlined(editor)) == (False, ["ctx.generate()"])
    user.qtbot.keyClicks(editor, "c")
    user.wait(lambda: not assistance.checks.waiting)
    assert underlined(editor) == ["ctx.generate()"], "a word that is being typed is no mistake yet"
    user.press(editor, Key.Key_Left)
    assert underlined(editor) == ["c", "ctx.generate()"]
    user.press(editor, Key.Key_Comma, CONTROL)
    assert (editor.cursor_line, plain(card.text())) == (7, "Problem 2 of 2\nThis call needs await")

    user.press(editor, Key.Key_F12)
    user.wait(lambda: editor.cursor_line == 5)
    put_cursor(editor, "pick")
    user.qtbot.mouseClick(editor.viewport(), Qt.MouseButton.LeftButton, CONTROL, editor.cursorRect().center())
    user.wait(lambda: editors.current.name == "helper.py" and "def |pick" in with_cursor(editors.current))
    user.press(editors.current, Key.Key_Left, ALT)
    user.wait(lambda: editors.current is editor and editor.cursor_line == 6)
    user.press(editor, Key.Key_Tab, CONTROL)
    assert (editors.current.name, editors.current.hasFocus()) == ("helper.py", True)
    user.press(editors.current, Key.Key_PageUp, CONTROL)
    assert editors.current is editor

    put_cursor(editor, "generate")
    user.press(editor, Key.Key_F12)
    library = user.wait(lambda: assistance.definitions.library)
    user.wait(library.code.hasFocus)
    assert (library.path.name, "def |generate(" in with_cursor(library.code)) == ("_context.py", True)
    user.qtbot.keyClicks(library.code, "x(\r")
    assert library.code.text == library.path.read_text("utf-8")
    user.press(library.code, Key.Key_Left, ALT)
    user.wait(lambda: library.isHidden() and editor.hasFocus())
    user.press(editor, Key.Key_Left, ALT)
    user.wait(lambda: editor.cursor_line == 7 and editor.textCursor().positionInBlock() == 4)


def test_brackets_home_and_the_way_out_of_the_editor(open_window):
    user = open_window()
    editor = user.editor

    def typed(keys, start=""):
        editor.replace_text(start)
        editor.moveCursor(QTextCursor.MoveOperation.End)
        user.qtbot.keyClicks(editor, keys)
        return with_cursor(editor)

    assert typed("1([{'") == "1([{'|'}])"
    assert typed('f"') == 'f"|"'
    assert typed("1([\b") == "1(|)"
    assert typed("1(\r2") == "1(\n    2|\n)"
    assert typed("1(\r2,\r)") == "1(\n    2,\n)|"
    assert typed("1(\r2)") == "1(\n    2)|"
    for text in ("1([2], {'a': \"(\"})", '"""It\'s "a" (b"""', "# it's (a", r'"a\"b\\"', 'f"{1["a"]}"', "''"):
        assert typed(text) == text + "|"
    typed("", "1(2(3)")
    user.press(editor, Key.Key_Left)
    user.qtbot.keyClicks(editor, ")")
    assert with_cursor(editor) == "1(2(3)|)", "only a closer that the editor has added is typed over"
    editor.selectAll()
    user.qtbot.keyClicks(editor, "['")
    assert editor.text == "['1(2(3))']"
    editor.undo()
    assert editor.text == "[1(2(3))]"

    typed("", "    word")
    for expected in ("    |word", "|    word", "    |word"):
        user.press(editor, Key.Key_Home)
        assert with_cursor(editor) == expected
    user.press(editor, Key.Key_End)
    user.press(editor, Key.Key_Home, SHIFT)
    assert editor.textCursor().selectedText() == "word"

    user.wait(editor.hasFocus)
    user.press(editor, Key.Key_Escape)
    user.press(editor, Key.Key_Tab)
    assert (editor.hasFocus(), editor.text) == (False, "    word")


def test_a_new_module_lies_beside_a_copy_of_the_example_and_the_zoom_is_kept(open_window, tmp_path):
    user = open_window()
    editor, editors = user.editor, user.window.editors
    size = editor.font().pointSizeF()
    user.wait(editor.hasFocus)
    for key in (Key.Key_Plus, Key.Key_Plus, Key.Key_0, Key.Key_Equal, Key.Key_Plus, Key.Key_Minus):
        user.press(editor, key, CONTROL)
    turn = QPoint(), QPoint(0, 240), Qt.MouseButton.NoButton, CONTROL, Qt.ScrollPhase.NoScrollPhase, False
    QApplication.sendEvent(editor.viewport(), QWheelEvent(QPointF(9, 9), QPointF(9, 9), *turn))
    assert editor.font().pointSizeF() == size + 3

    (tmp_path / "taken.py").write_text("kept")
    user.press(editor, Key.Key_N, CONTROL | ALT)
    assert "Save a copy of" in user.agree()
    user.choose_file(tmp_path / "program.py")
    refusals = {"my-rules": "cannot import", "random": "standard library", "taken.py": "there already"}
    for name, reason in (refusals | {"rules.pick": ""}).items():
        field = user.dialog(QInputDialog).findChild(QLineEdit)
        field.selectAll()
        user.qtbot.keyClicks(field, name + "\r")
        assert not reason or reason in user.dialog(QInputDialog).labelText()
    user.wait(lambda: editors.current.path == tmp_path / "rules" / "pick.py" and editors.current.hasFocus())
    assert ((tmp_path / "rules" / "__init__.py").exists(), (tmp_path / "taken.py").read_text()) == (
        True,
        "kept",
    )
    user.window.close()
    user.wait(user.window.isHidden)
    assert open_window().editor.font().pointSizeF() == size + 3
