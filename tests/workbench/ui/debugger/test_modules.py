"""Debugging a program of several files."""

import json

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication

from tests.workbench.ui.debugger.conftest import Debugging
from workbench.state.analysis.exports import token_dicts
from workbench.ui.panels.debug.breakpoints import BreakpointsPanel
from workbench.ui.panels.debug.intervene import IntervenePanel
from workbench.ui.panels.debug.stack import StackPanel
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.passes import PassesPanel

pytestmark = pytest.mark.debugger
Key = Qt.Key

MAIN = """\
import inferlet

SCALE = 1


async def main(prompt: str = "The capital of France is"):
    ctx = inferlet.Context()
    ctx.fill(prompt)
    from decode.pick import extend
    best, text = await extend(ctx)
    return [best, text]
"""
PICK = """\
SCALE = 20


async def extend(ctx):
    top = await ctx.distribution(3)
    best = top.ids[0]
    width = 300
    rare_ids = ctx.model.tokenize(" zebra crossing")
    for turn in range(4):
        width += turn
    text = await ctx.generate(max_tokens=2, temperature=0)
    return best, text
# the end
"""
SPARE = "def unused():\n    return 1\n"


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def open_file(user, path):
    user.hub.open_requested.emit(path)
    user.wait(lambda: user.editor.path == path)
    return user.editor


def type_key(user, key):
    """Presses a key in whatever has the focus."""
    user.press(QApplication.focusWidget(), key)
    user.settle()


def arrow(user):
    return user.editor.title, user.editor.arrow.line


def test_breakpoints_steps_variables_and_what_if_work_in_a_packages_module(user, tmp_path, reference):
    prompt = reference.encode("The capital of France is")
    best, second = reference.next_probs(prompt).argsort()[::-1][:2].tolist()
    files = {"prog.py": MAIN, "decode/__init__.py": "", "decode/pick.py": PICK, "spare.py": SPARE}
    write_files(tmp_path, files)
    main, spare = open_file(user, tmp_path / "prog.py"), open_file(user, tmp_path / "spare.py")
    spare.toggle_breakpoint(2)
    main.toggle_breakpoint(8)
    pick = open_file(user, tmp_path / "decode" / "pick.py")
    user.set_breakpoint("width += turn", condition="turn % 2", hits=2)
    user.set_breakpoint("best = ", log="scale {SCALE}")
    pick.toggle_breakpoint(13)
    pick.replace_text(PICK.replace("SCALE = 20", "SCALE = 21"))  # It stays unsaved.

    # No open program imports one module. Exactly one imports the other, so Debug starts that program.
    user.window.editors.show_tab(spare)
    user.key("F6")
    assert "No program has imported it yet" in user.banner("run").text.text()
    assert not user.hub.runs
    user.window.editors.show_tab(pick)
    run = user.halt_after("F6").run
    assert arrow(user) == ("prog.py", 8)
    assert "has not imported decode/pick.py so far" in pick.why_hollow(10)

    # The breakpoints were set before the import. Line 10 of the program is no stop.
    user.halt_after("F5")
    assert (arrow(user), user.values()["turn"]) == (("pick.py", 10), "3")
    assert user.band.heading.text() == "#1 is paused at line 10 of decode/pick.py"
    assert (main.arrow.line, main.arrow.innermost) == (10, False)
    assert "◆ line 6 of decode/pick.py: scale 21" in user.output()
    assert [pick.why_hollow(10), pick.why_hollow(13)] == ["", "There is no code on this line or after it."]
    listed = user.show(BreakpointsPanel).tree
    notes = [listed.topLevelItem(row).child(0) for row in range(listed.topLevelItemCount())]
    assert any(note and "has not imported spare.py" in note.text(0) for note in notes)
    assert user.point_at("SCALE = ", "SCALE") == "SCALE = 21\nint"

    # Token ids have their text, even those that the run has never used. Other integers have none.
    word = reference.tokenizer.decode(best).replace(" ", "·")
    rare = reference.tokenizer.encode(" zebra crossing", add_special_tokens=False)
    spelled = " ".join(reference.tokenizer.decode(each).replace(" ", "·") for each in rare)
    user.wait(lambda: user.values()["rare_ids"] == f"“{spelled}”  {rare}")
    assert (user.values()["best"], user.values()["width"]) == (f"{best}  “{word}”", "303")
    assert user.evaluate("top.ids[0]") == f"{best}  “{word}”"

    # The keyboard chooses a frame, opens a value, overrules the guess, and changes a variable.
    user.show(StackPanel).tree.setFocus()
    type_key(user, Key.Key_Down)
    assert (arrow(user), "prompt" in user.values()) == (("prog.py", 10), True)
    type_key(user, Key.Key_Up)
    type_key(user, Key.Key_Return)
    assert (QApplication.focusWidget(), pick.cursor_line) == (pick, 10)
    user.click_variable("Locals", "ctx")  # Its last token is from the program.
    assert (user.editor, main.marked_line) == (pick, 8)
    tree = user.variables.tree
    tree.setFocus()
    tree.setCurrentItem(tree.rows["Locals", "rare_ids"])
    type_key(user, Key.Key_Right)
    assert user.values("Locals", "rare_ids")["0"] == f"{rare[0]}  “{spelled.split()[0]}”"
    type_key(user, Key.Key_NumberSign)
    assert user.values()["rare_ids"] == str(rare)
    type_key(user, Key.Key_Up)
    type_key(user, Key.Key_Return)
    user.qtbot.keyClicks(QApplication.focusWidget(), "7\r")
    user.wait(lambda: user.values()["width"] == "7")

    # Steps cross between the files, in both directions.
    pick.go_to(12)
    user.halt_after("Ctrl+F10")
    assert arrow(user) == ("pick.py", 12)
    user.halt_after("Shift+F11")
    assert arrow(user) == ("prog.py", 11)
    user.halt_after("Shift+F10")
    assert (arrow(user), user.debugger.halted.past) == (("prog.py", 10), True)
    user.halt_after("F11")
    assert arrow(user) == ("pick.py", 5)
    user.halt_after("Shift+F10")
    assert arrow(user) == ("prog.py", 10)
    user.halt_after("Ctrl+F12")
    user.finish("F5")
    assert json.loads(run.value) == [best, reference.tokenizer.decode(reference.greedy(prompt, 2))]
    user.wait(lambda: spare.why_hollow(2) == "Run #1 did not import spare.py.")

    # A token's line is in the module, and a what-if from that token stops there.
    token = next(each for each in run.tree.branches[0].tokens if each.kind == "generated")
    user.hub.select_token(token)
    assert (user.editor, pick.marked_line) == (pick, 11)
    pick.toggle_breakpoint(12)
    table = user.show(IntervenePanel).table
    table.setFocus()
    table.setCurrentIndex(table.model().index(1, 0))
    user.press(table, Key.Key_Return)
    user.wait(lambda: (halted := user.debugger.halted) and halted.halt.line == 12)
    user.settle()
    assert (user.selected is not run, arrow(user)) == (True, ("pick.py", 12))
    assert user.values()["text"].startswith(repr(reference.tokenizer.decode(second))[:-1])


FAILING = """\
import inferlet
import sums


async def child():
    return sums.mean([2, 4])


async def main(count: int = 0):
    print(await inferlet.launch(child))
    return sums.mean([1] * count)
"""
SUMS = "def mean(numbers):\n    total = sum(numbers)\n    return total / len(numbers)\n"


def test_a_pass_that_a_module_asked_for_names_that_module_everywhere(user, tmp_path):
    write_files(tmp_path, {"prog.py": MAIN, "decode/__init__.py": "", "decode/pick.py": PICK})
    open_file(user, tmp_path / "prog.py")
    run = user.run()
    last = token_dicts(run)[-1]
    assert (last["file"], last["line"]) == ("decode/pick.py", 11)
    table = user.show(PassesPanel).table.model()
    assert table.index(table.rowCount() - 1, 2).data() == "decode/pick.py:11"
    user.hub.line_requested.emit(run, run.passes[-1].site)
    assert (user.editor.title, user.editor.textCursor().blockNumber() + 1) == ("pick.py", 11)


def test_a_modules_exception_is_followed_and_fixed_there_and_its_recording_keeps_the_old_source(
    open_window, exact_gguf, tmp_path
):
    write_files(tmp_path, {"prog.py": FAILING, "sums.py": SUMS})
    user = Debugging(open_window(exact_gguf, [tmp_path / "prog.py"]))
    main = open_file(user, tmp_path / "prog.py")
    failed = user.run()
    assert (user.editor, main.marked_line) == (main, 11)

    # Enter in the Console follows the innermost frame, into a file that was not open.
    log = user.show(type(user.console)).log
    log.setFocus()
    user.press(log, Key.Key_Return)
    sums, form = user.editor, user.show(LaunchPanel)
    assert (sums.path, sums.cursor_line, sums.marked_line) == (tmp_path / "sums.py", 3, 3)
    assert form.note.text() == "sums.py is a module. Run and Debug start prog.py, which imports it."
    assert list(form.fields) == ["count"]

    # Debug in the module starts the program. Its child stops in the module, and so does its exception.
    sums.toggle_breakpoint(2)
    child = user.halt_after("F6").run
    assert (child.entry, arrow(user), user.values()) == ("child", ("sums.py", 2), {"numbers": "[2, 4]"})
    sums.toggle_breakpoint(2)
    user.key("F5")
    user.wait(lambda: (halted := user.debugger.halted) and halted.halt.reason == "exception")
    user.settle()
    frames = [(item.text(0), item.text(1)) for item in user.show(StackPanel).items.values()]
    assert (frames, arrow(user)) == ([("mean", "sums.py:3"), ("main", "line 11")], ("sums.py", 3))
    user.halt_after("Shift+F10")
    assert (arrow(user), user.values()["total"]) == (("sums.py", 3), "0")
    user.command("Run: Stop all")
    user.wait(lambda: not user.session.live)

    # Only a real error is marked in a module.
    sums.replace_text(SUMS + "def (\n")
    user.wait(lambda: sums.problem_line == 4)
    sums.replace_text(SUMS.replace("len(numbers)", "max(len(numbers), 1)"))
    user.wait(lambda: sums.problem_line is None)
    assert (user.run().value, user.editor) == ("0.0", sums)
    user.command("File: Save")
    user.wait(lambda: not sums.unsaved)
    user.hub.select(failed)
    user.save("Run: Save its recording as…", recording := tmp_path / "failed.pierec")
    user.window.editors.show_tab(sums)
    user.hub.spawn(user.window.editors.close_tab(main))
    user.wait(lambda: main not in user.window.editors.tabs)
    user.window.quit()

    # A later window still knows the module's program, and shows the recorded module as it was.
    user = Debugging(open_window(exact_gguf))
    user.wait(lambda: user.editor.path == tmp_path / "sums.py")
    assert (user.run().program, user.editor.name) == ("prog.py", "sums.py")
    user.hub.open_requested.emit(recording)
    recorded = user.wait(lambda: next((run for run in user.hub.runs if run.recording and run.failure), None))
    user.hub.select(recorded)
    user.halt_after("Go to the run's end")
    assert (user.editor.text, arrow(user)) == (SUMS, (f"sums.py of #{recorded.number}", 3))
