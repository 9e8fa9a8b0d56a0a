"""Sweeps in the window go on after Stop, the engine's death and a restart. So does looking back."""

import base64
import zlib

import psutil
import pytest
from PySide6.QtWidgets import QPushButton

from tests.support import SAMPLES
from tests.workbench.ui.test_experiments import finish, open_file, shown, sweep
from workbench.remote.addresses import Target
from workbench.ui.panels.results import ResultsPanel

JOB = """import inferlet, random
async def main(n: int = 1):
    inferlet.log(x=n * int(await inferlet.call("factor")))
    if n > 1:
        await inferlet.receive()
    inferlet.log(x=-n)
"""
WHOLE = [["1", "10"], ["1", "-1"], ["2", "20"], ["2", "-2"], ["3", "30"], ["3", "-3"]]


def begin(user, folder):
    (folder / "job.py").write_text(JOB)
    (folder / "tools.py").write_text("def factor(): return 10")
    open_file(user, folder / "job.py")
    sweep(user, n="1, 2, 3").tools_file.edit.setText("tools.py")
    user.command("Run: Run")


def waiting(user, n):
    runs = user.session.live.values()
    return user.wait(
        lambda: next((run for run in runs if (run.status, run.setting) == ("waiting", {"n": n})), None)
    )


def let_go(user, *settings):
    for n in settings:
        user.window.hub.message_entered.emit(waiting(user, n), "go")
    finish(user)


def take_offer(user, topic, text):
    user.click(next(each for each in user.banner(topic).findChildren(QPushButton) if each.text() == text))


def table(user):
    (panel := user.window.panel(ResultsPanel)).refresh()
    return shown(panel)[1:]


@pytest.mark.parametrize("served", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sweep_outlives_its_engine_and_resume_repeats_only_what_failed(
    open_window, serve, tiny, tmp_path, served
):
    server = served and serve(tiny)
    user = open_window(place=Target(server.url)) if server else open_window(tiny)
    begin(user, tmp_path)
    seed = waiting(user, 2).seed
    psutil.Process(server.engine.pid if server else user.window.link.pid).kill()
    let_go(user, 3)
    assert table(user) == [*WHOLE[:3], *WHOLE[4:]]
    assert "n=2: The engine stopped" in user.banner("sweep").text.text()

    take_offer(user, "sweep", "Resume")
    let_go(user, 2)
    assert table(user) == [*WHOLE[:2], *WHOLE[4:], *WHOLE[2:4]]
    series = user.window.hub.selection.run.series
    assert [(run.provenance.kept, run.seed) for run in series] == [(True, seed), (True, seed), (False, seed)]
    assert not user.window.panel(ResultsPanel).resume.isVisible()

    user.command("Run: Run again")
    let_go(user, 2, 3)
    assert table(user) == WHOLE
    assert [(run.provenance.kept, run.seed) for run in user.window.hub.selection.run.series] == [
        (False, seed)
    ] * 3
    user.command("Run: Run this setting again")
    let_go(user, 3)
    assert table(user) == WHOLE[4:]


def test_a_sweep_resumes_from_its_recording_unless_its_program_has_changed(open_window, tiny, tmp_path):
    user = open_window(tiny)
    begin(user, tmp_path)
    run = waiting(user, 2)
    path = user.wait(lambda: user.window.recordings.recorder.paths.get((run.id, run.started)))
    # The run's events can overtake the reply to its launch. Only that reply puts its setting on record.
    user.wait(lambda: user.window.hub.selection.run is run and user.window.panel(ResultsPanel).isVisible())
    user.window.quit()

    later = open_window(tiny, files=[path])
    panel = later.window.panel(ResultsPanel)
    later.wait(lambda: table(later) == WHOLE[:3] and panel.resume.isVisible())
    open_file(later, tmp_path / "job.py")
    later.editor.replace_text(JOB + "# edited")
    later.click(panel.resume)
    assert "job.py has changed" in later.banner("run").text.text()

    later.editor.replace_text(JOB)
    later.click(panel.resume)
    assert "tools" in later.agree()
    let_go(later, 2, 3)
    assert table(later) == WHOLE


@pytest.mark.debugger
def test_a_run_of_an_earlier_release_is_offered_to_run_again_with_its_seed(open_window, tiny, tmp_path):
    (path := tmp_path / "old.pierec").write_bytes(
        zlib.decompress(base64.b64decode((SAMPLES / "recording-v2.b64").read_text()))
    )
    user = open_window(tiny, files=[path])
    old = user.wait(lambda: (run := user.window.hub.selection.run) and not run.live and run)
    user.window.debugger.go_to(old, None)
    assert "another release" in user.banner("debug").text.text()
    take_offer(user, "debug", f"Run it again with seed {old.seed}")
    assert "the engine now has" in user.agree()
    again = user.wait(lambda: user.session.runs)[0]
    assert (again.seed, again.source) == (old.seed, old.source)
