"""Each program has its own launch values, and keeps them between starts."""

import json
import shutil

import pytest
from PySide6.QtWidgets import QMessageBox

from tests.support import SAMPLES
from workbench.ui.panels.launch import LaunchPanel

UNTOUCHED = ("1", "", 1, "", "everything")


@pytest.fixture
def files(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(f"async def main(n: int = 1, {name}: int = 0):\n    return n\n")
    (tmp_path / "tools.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef f() -> int: ...\n")
    return tmp_path / "a.py", tmp_path / "b.py"


def form_for(user, path):
    user.wait(lambda: user.editor)
    user.wait(user.window.hub.spawn(user.window.open(path)).done)
    form = user.window.panel(LaunchPanel)
    user.wait(lambda: user.editor.path == path and path.stem in form.fields)
    return form


def press_run(user):
    user.wait(user.window.commands.run_button.isEnabled)
    user.command("Run: Run")


def shown(form):
    fixed = form.seed.text(), form.copies.value(), form.tools_file.edit.text(), form.level.currentText()
    return form.fields["n"].text(), *fixed


def fill(user, form):
    form.fields["n"].setText("5")
    form.seed.setText("42")
    form.copies.setValue(3)
    form.tools_file.show_path("tools.py")
    user.pick(form.level, "a summary")
    return "5", "42", 3, "tools.py", "a summary"


def test_no_launch_value_carries_over_to_another_file(open_window, tiny, files):
    user = open_window(tiny, files)
    user.wait(lambda: len(user.window.editors.tabs) == 2)
    entered = fill(user, form := form_for(user, files[0]))
    assert form.detail.text() == "3 copies of a.py"
    assert shown(form_for(user, files[1])) == UNTOUCHED
    run = user.run()
    assert (user.session.runs, json.loads(run.value), run.seed == 42, run.summary) == ([run], 1, False, False)
    assert not (files[0].parent / "ran").exists()

    assert shown(form_for(user, files[0])) == entered
    press_run(user)
    user.window.editors.show_tab(user.window.editors.tabs[1])  # The launch is still being prepared.
    user.wait(lambda: len(user.session.runs) == 4 and not user.session.live)
    assert sorted((each.seed, each.value) for each in user.session.runs[1:]) == [
        (42, "5"),
        (43, "5"),
        (44, "5"),
    ]


def test_values_outlast_the_tab_and_the_window_and_kept_tools_run_only_once_named(open_window, tiny, files):
    user = open_window(files=files[:1])
    entered = fill(user, form_for(user, files[0]))
    user.window.hub.spawn(user.window.editors.close_tab(user.editor))
    user.wait(lambda: not user.window.editors.tabs)
    user.window.close()

    user = open_window(tiny, files[:1])
    assert shown(form_for(user, files[0])) == entered
    press_run(user)
    assert str(files[0].with_name("tools.py")) in user.agree(QMessageBox.StandardButton.Cancel)
    assert "Nothing was run" in user.banner("run").text.text()
    assert (user.session.runs, files[0].with_name("ran").exists()) == ([], False)
    press_run(user)
    user.agree()
    user.wait(lambda: len(user.session.runs) == 3 and not user.session.live)
    assert ({run.value for run in user.session.runs}, files[0].with_name("ran").exists()) == ({"5"}, True)
    user.start_run()  # It asks only once.


def test_save_as_copies_the_values_and_a_second_window_keeps_its_own(open_window, files):
    first, second = open_window(), open_window()  # A file that was still opening would take the focus later.
    form_for(second, files[1]).copies.setValue(9)
    second.window.close()
    entered = fill(first, form := form_for(first, files[0]))
    (folder := files[0].parent / "other").mkdir()
    first.window.hub.spawn(first.window.editors.save_as(first.editor))
    first.choose_file(folder / "a.py")
    first.wait(lambda: first.editor.path.parent == folder)
    form.fields["n"].setText("6")
    first.window.close()

    user = open_window()
    assert shown(form_for(user, files[0])) == entered
    assert shown(form_for(user, folder / "a.py")) == ("6", *entered[1:])
    assert form_for(user, files[1]).copies.value() == 9


def test_stored_launch_forms_open_whole_and_are_stored_again(open_window, home):
    (home / "config").mkdir()
    shutil.copy(SAMPLES / "window-v1-launch-forms.json", home / "config" / "window.json")
    for _ in range(2):
        user = open_window()
        editors, form = user.window.editors, user.window.panel(LaunchPanel)
        user.wait(lambda editors=editors: len(editors.tabs) == 2)
        editors.show_tab(editors.tabs[0])
        user.wait(lambda form=form: "prompt" in form.fields)
        assert (form.fields["prompt"].toPlainText(), form.detail.text()) == (
            "Größe",
            "sweep of 2 × 3 = 6 runs",
        )
        assert (form.seed.text(), form.tools_file.edit.text(), form.level.currentIndex()) == (
            "7",
            "example",
            1,
        )
        editors.show_tab(editors.tabs[1])
        user.wait(lambda form=form: "n" in form.fields)
        assert shown(form) == ("5", *UNTOUCHED[1:])
        user.window.close()
