"""Completion, signatures, docstrings and syntax errors in the editor, and the templates."""

import os
import signal

import psutil
import pytest
from PySide6.QtCore import QEvent, QPoint, Qt
from PySide6.QtGui import QHelpEvent, QTextCharFormat, QTextCursor, QTextDocumentFragment
from PySide6.QtWidgets import QApplication, QToolTip

from tests.support import MODEL
from workbench.state.workspace.templates import TEMPLATES

CONTROL = Qt.KeyboardModifier.ControlModifier
START = "import inferlet  # 😀\n\nasync def main():\n    ctx = inferlet.Context()\n    "


def plain(markup):
    return QTextDocumentFragment.fromHtml(markup).toPlainText()


def write(user, keys, start=START):
    """Type after `start`, and return the names that are offered."""
    editor, completer = user.editor, user.window.assistance.completer
    if start is not None:
        completer.close()
        editor.replace_text(start)
        editor.moveCursor(QTextCursor.MoveOperation.End)
    user.qtbot.keyClicks(editor, keys)
    user.wait(lambda: not completer.waiting)
    return completer.list.names if completer.list.isVisible() else []


def hover(user, widget, point):
    QToolTip.hideText()
    user.wait(lambda: not QToolTip.isVisible())
    QApplication.sendEvent(widget, QHelpEvent(QEvent.Type.ToolTip, point, widget.mapToGlobal(point)))
    user.wait(QToolTip.isVisible)
    return plain(QToolTip.text())


def test_a_dot_offers_the_sdk_with_signatures_and_docstrings(open_window):
    user = open_window()
    names = write(user, "ctx.")
    assert {"fork", "generate", "tokens"} <= set(names)
    assert not any(name.startswith("_") for name in names)
    assert write(user, "gen", None) == ["generate"]
    details = user.window.assistance.completer.details
    user.wait(lambda: details.isVisible() and "async generate(max_tokens" in plain(details.text()))
    assert "Continue the context" in plain(details.text())
    assert user.editor.hasFocus()
    assert write(user, "\r", None) == []
    assert user.editor.text == START + "ctx.generate"

    assert "__enter__" in write(user, "ctx._")
    assert {"ids", "logprobs", "upper"} <= set(write(user, "(await ctx.generate())."))
    assert "entropy" in write(user, "d = await ctx.distribution(); d.")
    assert write(user, "ctx.generate(temp") == ["temperature="]


def test_only_what_the_sandbox_has_is_offered_and_only_in_code(open_window):
    user = open_window()
    assert write(user, "import inferl", "") == ["inferlet"]
    assert write(user, "import num", "") == ["numbers"]
    assert "fork" in write(user, 'f"{ctx.')
    assert {"Context", "send", "sys"} & set(write(user, "inferlet.")) == {"Context", "send"}
    for keys in ("import PySi", "import workb", "# ct", "'ct", "open('/us", "x = 1.", "x = ...", "AbstractS"):
        assert write(user, keys) == [], keys
    user.editor.replace_text(START)
    user.editor.moveCursor(QTextCursor.MoveOperation.End)
    user.press(user.editor, Qt.Key.Key_Space, CONTROL)
    assert "ctx" in write(user, "", None)


def test_enter_after_a_whole_word_breaks_the_line_unless_an_item_was_chosen(open_window):
    user = open_window()
    start = "step = step_size = 1\n"
    assert write(user, "x = step", start) == ["step", "step_size"]
    write(user, "\r", None)
    assert user.editor.text == start + "x = step\n"

    write(user, "x = step", start)
    user.press(user.editor, Qt.Key.Key_Down)
    write(user, "\r", None)
    assert user.editor.text == start + "x = step_size"

    write(user, "x = st", start)
    user.press(user.editor, Qt.Key.Key_Escape)
    assert write(user, "e", None) == []
    write(user, "\r", None)
    assert user.editor.text == start + "x = ste\n"

    write(user, "x = ste", start)
    names = user.window.assistance.completer.list
    user.click(names.viewport(), names.visualItemRect(names.item(1)).center())
    assert user.editor.text == start + "x = step_size"


def test_the_hint_marks_the_current_parameter_until_the_call_ends(open_window):
    user = open_window()
    hint = user.window.assistance.hint

    def marked():
        return hint.help.signature[slice(*hint.help.marked)] if hint.isVisible() else ""

    for keys, start, name in (("ctx.generate(", START, "max_tokens"), ("8, top_p=", None, "top_p")):
        write(user, keys, start)
        user.wait(lambda name=name: marked().startswith(name))
    write(user, "1)", None)
    user.wait(hint.isHidden)

    write(user, "f(1, ", f"def f({', '.join(f'{name}: int = 0' for name in 'abcdefghi')}): ...\n")
    user.wait(lambda: plain(hint.text()) == "f(a=0, b: int = 0, c=0, d=0, e=0, f=0, g=0, h=0, i=0)")
    user.press(user.editor, Qt.Key.Key_Escape)
    assert hint.isHidden()

    write(user, "f(", 'def f(a="<i>"):\n    "<b>bold</b>"\n')
    user.wait(hint.isVisible)
    assert plain(hint.text()) == 'f(a="<i>")\n<b>bold</b>'
    user.window.editors.new()
    assert hint.isHidden()


def test_hovering_shows_a_docstring_even_after_the_assistant_has_died(open_window):
    user = open_window()
    editor, assistant = user.editor, user.window.assistance.assistant
    write(user, "ctx.fork")
    os.kill(assistant.pid, signal.SIGKILL)
    user.wait(lambda: "fork" in write(user, "ctx."))
    editor.replace_text(START + "ctx.fork()")
    user.wait(lambda: editor.problem_line is None)
    point = editor.cursorRect(editor.document().find("for")).center()
    assert "An independent copy" in hover(user, editor.viewport(), point)
    pid = assistant.pid
    user.window.close()
    assert pid not in [child.pid for child in psutil.Process().children()]


def test_a_syntax_error_is_marked_as_the_sandboxs_python_sees_it(open_window):
    user = open_window()
    editor = user.editor
    newer = "type Pair[T] = tuple[T, T]\nasync def main():\n    x = t'{1}'\n"
    editor.replace_text(newer + "    y = (1 <b> 2\n")
    user.wait(lambda: editor.problem_line == 4)
    wavy = QTextCharFormat.UnderlineStyle.WaveUnderline
    selections = editor.extraSelections()
    assert [each.cursor.selectedText() for each in selections if each.format.underlineStyle() == wavy] == [
        "y = (1 <b> 2"
    ]
    point = QPoint(8, editor.cursorRect(editor.document().find("y = (")).center().y())
    for widget in (editor.childAt(point), editor.viewport()):
        assert "'(' was never closed" in hover(user, widget, point)
    editor.replace_text(newer)
    user.wait(lambda: editor.problem_line is None)


@pytest.mark.usefixtures("quantized_gguf")
def test_each_template_runs_and_ctrl_n_gives_the_first(open_window):
    user = open_window(MODEL)
    user.press(user.editor, Qt.Key.Key_N, CONTROL)
    assert user.editor.text == TEMPLATES["Question and answer"]
    for name, text in TEMPLATES.items():
        user.command(f"New: {name}")
        assert user.editor.text == text
        run = user.start_run()
        if name == "Chat":
            user.wait(lambda run=run: run.status == "waiting")
            user.qtbot.keyClicks(user.console.input, "Hello\r")
            user.wait(lambda run=run: run.tree.generated)
            user.qtbot.keyClicks(user.console.input, "bye\r")
        user.wait(lambda run=run: not run.live)
        assert (run.status, run.tree.generated > 0) == ("finished", True), name
