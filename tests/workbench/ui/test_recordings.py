"""Saving runs, the disk budget and quitting, in the window."""

from PySide6.QtWidgets import QDialog, QPlainTextEdit

from tests.support import in_main
from tests.workbench.recordings.test_saving import all_bytes
from tests.workbench.ui.conftest import cells
from workbench.recordings.format import read_contents
from workbench.ui.panels.recordings import RecordingsPanel

TOKENS = (
    "ctx = inferlet.Context()\nctx.fill('a')\nawait ctx.generate(40, regex='[a-z]{50}')\ninferlet.log(x=1)"
)


def test_one_run_is_saved_alone_a_whole_recording_is_listed_and_a_quit_cuts_nothing_off(
    open_window, tiny, tmp_path
):
    user = open_window(tiny)
    private = user.start_run(in_main("inferlet.send('SECRET')\nawait inferlet.receive()"))
    user.wait(lambda: private.status == "waiting")
    user.run(in_main(TOKENS))
    user.save("Run: Save its recording as…", saved := tmp_path / "one.pierec")
    assert user.banner("recording").text.text() == f"Saved 1 run to {saved}."
    assert b"SECRET" not in all_bytes(saved)
    assert b"SECRET" not in user.save("Export: Traffic as a Chrome trace…", tmp_path / "one.json")

    for command, name in (
        ("Export: All runs' traffic as a Chrome trace…", "all.json"),
        ("Run: Save the whole recording as…", "all.pierec"),
    ):
        user.command(command)
        dialog = user.dialog(QDialog)
        assert dialog.findChild(QPlainTextEdit).toPlainText().count("completion.py") == 2
        dialog.accept()
        user.choose_file(tmp_path / name)
        user.wait((tmp_path / name).exists)
        assert b"SECRET" in (tmp_path / name).read_bytes()

    path, _ = user.window.recordings.place_of(private)
    user.window.quit()
    contents = read_contents(path)
    assert (contents.whole, [run.status for run in contents.runs]) == (True, ["stopped", "finished"])
    again = open_window(files=[saved, path])
    again.wait(lambda: again.window.hub.playback and len(again.window.hub.playback.session.runs) == 2)
    assert "recording" not in again.window.banners.shown


def test_the_window_says_when_a_recording_has_become_a_summary(open_window, tiny):
    user = open_window(tiny)
    user.run(in_main(TOKENS))
    user.window.recordings.recorder.set_budget(1000)
    banner = user.banner("budget")
    assert "the recording of completion.py" in banner.text.text()
    user.click(banner.button)
    shelf = user.window.panel(RecordingsPanel)
    user.wait(lambda: cells(shelf.table, "Kept") == ["summary"])
    user.window.hub.open_requested.emit(shelf.table.rows[0].path)
    old = user.wait(lambda: (run := user.window.hub.selection.run).recording and not run.live and run)
    assert (old.summary, [row.values for row in old.results.rows]) == (True, [{"x": 1}])
