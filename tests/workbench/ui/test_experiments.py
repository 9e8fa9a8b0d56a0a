"""Files, modules and tools at launch; sweeps; the Results panel; repeating a run."""

import csv
import gc
import json
import shlex
import time
import tracemalloc
from pathlib import Path

import psutil
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtWidgets import QApplication, QInputDialog, QMessageBox

from engine.protocol import events
from tests.support import cli, in_main
from tests.workbench.ui.conftest import text_of
from workbench.client.programs import examples
from workbench.state.analysis.results_table import Sheet, View
from workbench.state.provenance import Provenance
from workbench.state.session.session import KEPT_RUNS, Session
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.results import ResultsPanel
from workbench.ui.panels.tokens import TokensPanel

SWEPT = """import inferlet
async def main(a: int = 1, word: str = "x"):
    if a == 0:
        raise ValueError("no zero")
    for n in (1, 2):
        inferlet.log(product=a * n, even=a * n % 2 == 0, **({"late": "=<b>x"} if a == 3 else {}))
"""
SUPPLIED = """import inferlet, random
import helper
async def main(data: inferlet.File):
    ctx = inferlet.Context()
    ctx.fill("Count: 1 2 3")
    await ctx.generate(2, 0)
    import late
    total = sum(int(row["n"]) for row in data.rows())
    return [await inferlet.call("double", n=total), helper.WORD, late.WORD, random.random()]
"""
TOOLS = """import pathlib
with pathlib.Path(__file__).with_suffix(".ran").open("a") as file:
    file.write("x")
def double(n: int) -> int:
    return 2 * n
"""


def form_of(user, *names):
    form = user.window.panel(LaunchPanel)
    user.wait(lambda: set(names) <= set(form.fields))
    return form


def sweep(user, **values):
    form = form_of(user, *values)
    for name, text in values.items():
        user.click(form.sweepers[name])
        form.fields[name].setText(text)
    return form


def finish(user):
    launcher = user.window.launcher
    user.wait(lambda: not (launcher.starting or user.window.hub.sweeps or user.session.live))
    user.window.hub.changed.emit()


def shown(panel):
    model = panel.table.model()
    across = range(model.columnCount())
    header = [model.headerData(column, Qt.Orientation.Horizontal) for column in across]
    return [
        header,
        *([model.index(row, column).data() for column in across] for row in range(model.rowCount())),
    ]


def open_file(user, path):
    user.window.hub.open_requested.emit(path)
    user.wait(lambda: user.editor.name == path.name)


def repeat(user, question=None):
    before = user.window.hub.selection.run
    user.command("Run: Run again")
    if question:
        assert question in user.agree()
    user.wait(lambda: user.window.hub.selection.run is not before)
    finish(user)
    return user.window.hub.selection.run


def copied(user, command="Run: Copy as command"):
    QApplication.clipboard().setText("")
    user.command(command)
    return shlex.split(user.wait(QApplication.clipboard().text), posix=not psutil.WINDOWS)


def fold(session, rows, run=1):
    if run not in session.live:
        session.apply([events.RunStarted("job.py", "", [], 1, launch=7, run=run, time=100)])
    session.apply([events.Logged(row, [], None, run=run) for row in rows])
    return session.live[run]


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    texts = {"job.py": SUPPLIED, "helper.py": "WORD = 'old'", "late.py": "WORD = 'late'", "tools.py": TOOLS}
    for name, text in {**texts, "data.csv": "n,name\n1,a\n20,b\n"}.items():
        (folder / name).write_text(text)
    return folder


def supplied_run(user, project):
    open_file(user, project / "job.py")
    form = form_of(user, "data")
    user.drop(form.fields["data"], project / "data.csv")
    user.click(form.tools_file.picker)
    user.choose_file(project / "tools.py")
    user.wait(form.tools_file.edit.text)
    assert not (project / "tools.ran").exists()
    run = user.run()
    assert json.loads(run.value)[:3] == [42, "old", "late"]
    return run


def test_a_sweep_outlives_a_failure_and_ends_in_a_table_that_its_recording_keeps(
    open_window, exact_gguf, tmp_path
):
    user = open_window(exact_gguf)
    user.fill_laptop_screen()
    user.editor.replace_text(SWEPT)
    form = sweep(user, a="1, 0, many", word='"p, q"')
    user.command("Run: Run")
    user.wait(lambda: "a must be a whole number" in form.problem.text())
    form.fields["a"].setText("1, 0, 3")
    assert (form.detail.text(), user.session.runs) == ("sweep of 3 × 1 = 3 runs", [])
    user.start_run()
    finish(user)
    assert [run.status for run in user.session.runs] == ["finished", "failed", "finished"]
    assert len({run.seed for run in user.session.runs}) == 1
    assert "1 of 3 settings failed" in user.banner("sweep").text.text()
    panel = user.window.panel(ResultsPanel)
    assert panel.on_screen
    assert (user.window.height(), panel.width() > 600, panel.height() > 180) == (768, True, True)
    table = [
        ["a", "word", "product", "even", "late"],
        ["1", "p, q", "1", "false", ""],
        ["1", "p, q", "2", "true", ""],
        ["3", "p, q", "3", "false", "=<b>x"],
        ["3", "p, q", "6", "true", "=<b>x"],
    ]
    assert shown(panel) == table
    assert {"a=1, 0, 3", 'word="p, q"'} <= set(
        copied(user, "Run: Copy its sweep as command")
    ) or psutil.WINDOWS

    header = panel.table.horizontalHeader()
    for _ in range(2):
        user.click(header.viewport(), QPoint(header.sectionViewportPosition(2) + 12, 8))
    panel.filter.setText("product>1 even=true")
    user.wait(lambda: shown(panel) == [table[0], table[4], table[2]])
    (target := tmp_path / "rows.csv").write_text("mine")
    for choice in (QMessageBox.StandardButton.Cancel, QMessageBox.StandardButton.Yes):
        assert target.read_text() == "mine"
        user.command("Export: Results as CSV or JSON Lines…")
        user.choose_file(target)
        assert "exists" in user.agree(choice)
        user.qtbot.wait(50)
    user.wait(lambda: target.read_text() != "mine")
    assert list(csv.reader(target.read_text().splitlines())) == [
        table[0],
        [*table[4][:4], "'=<b>x"],
        table[2],
    ]

    panel.filter.clear()
    user.click(panel.means)
    user.click(panel.plot_button)
    user.wait(lambda: panel.sheet.matched == 4)
    assert shown(panel) == [
        ["a", "word", "rows", "mean even", "95% CI", "mean product", "95% CI"],
        ["1", "p, q", "2", "0.5", "0.09 to 0.91", "1.5", "-5 to 8"],  # 1.5 ± 12.706 * 0.5
        ["3", "p, q", "2", "0.5", "0.09 to 0.91", "4.5", "-15 to 24"],
    ]
    user.pick(panel.plot.up, "mean product")
    assert [list(each) for each in panel.plot.series[0].getData()] == [[1, 3], [1.5, 4.5]]

    user.window.hub.select(user.session.runs[0])
    user.command("Run: Notes on this run…")
    (dialog := user.dialog(QInputDialog)).setTextValue("<i>two\nlines")
    dialog.accept()
    user.wait(lambda: user.session.runs[0].pinned)
    user.save("Run: Save its recording as…", saved := tmp_path / "sweep.pierec")
    user.window.hub.open_requested.emit(saved)
    old = user.wait(lambda: (run := user.window.hub.selection.run).recording and run)
    user.wait(lambda: not user.window.recordings.seeking)
    panel.refresh()
    user.click(panel.means)
    user.click(header.viewport(), QPoint(header.sectionViewportPosition(2) + 12, 8))
    user.wait(lambda: shown(panel) == table)
    assert (old.provenance.notes, panel.notes.text()) == ("<i>two\nlines", "<i>two↵lines")
    height = user.editor.height()
    user.window.layouts.docks["Results"].close()
    user.wait(lambda: user.editor.height() > height + 150)


@pytest.mark.slow
def test_a_row_selects_its_tokens_and_stop_ends_a_sweep_but_keeps_its_rows(user):
    user.editor.replace_text(
        "import inferlet\n"
        "async def main(n: int = 1):\n"
        "    ctx = inferlet.Context()\n"
        "    ctx.fill('Count: 1 2 3')\n"
        "    inferlet.log(text=await ctx.generate(2, 0))\n"
        "    inferlet.log(text=(await ctx.generate(3, 0))[:])\n"
        "    ctx.rewind(4)\n"
        "    inferlet.progress(2, 8)\n"
        "    await inferlet.receive()\n"
    )
    sweep(user, n="1, 2")
    run, hub, panel = user.start_run(), user.window.hub, user.window.panel(ResultsPanel)
    user.wait(lambda: user.window.statusBar().progress.text().startswith("#1 · setting 1 of 2 · 2 of 8"))
    user.wait(lambda: panel.on_screen and len(shown(panel)) == 3)
    for index, count in enumerate((2, 3)):
        user.click_row(panel.table, index)
        tokens = sorted(hub.marked, key=lambda token: token.position)
        assert (text_of(tokens), len(tokens)) == (shown(panel)[index + 1][1], count)
        assert hub.selection.token is tokens[0]
    user.command("Run: Stop")
    finish(user)
    assert (user.session.runs, run.status) == ([run], "stopped")


def test_a_run_gets_its_file_modules_and_tools_and_repeats_as_it_was(on_either_engine, project):
    user = on_either_engine
    first = supplied_run(user, project)
    (project / "helper.py").write_text("WORD = 'new'")
    user.editor.replace_text(in_main("pass"))
    assert repeat(user).value == first.value
    (project / "data.csv").write_text("n,name\n5,a\n")
    assert json.loads(repeat(user, "data.csv has changed").value)[:2] == [10, "old"]
    (project / "data.csv").unlink()
    user.command("Run: Run again")
    assert "data.csv: No such file" in user.banner("run").text.text()
    assert len(user.session.runs) == 3


@pytest.mark.slow
def test_a_what_if_gets_modules_and_tools_and_a_recording_s_tools_need_consent(user, project, tmp_path):
    first, hub = supplied_run(user, project), user.window.hub
    user.window.debugger.what_if(first.tree.latest, first.tree.latest.distribution.ids[1], "continue")
    branch = user.wait(lambda: (run := hub.selection.run) is not first and run)
    user.wait(lambda: not branch.live)
    assert branch.value == first.value

    hub.select(first)
    user.save("Run: Save its recording as…", saved := tmp_path / "run.pierec")
    hub.open_requested.emit(saved)
    user.wait(lambda: hub.shown.recording and not user.window.recordings.seeking)
    (project / "helper.py").unlink()
    user.command("Run: Run again")
    assert str(project / "tools.py") in user.agree(QMessageBox.StandardButton.Cancel)
    finish(user)
    assert (project / "tools.ran").read_text() == "x"
    assert repeat(user, "with your rights").value == first.value


@pytest.mark.slow
@pytest.mark.skipif(psutil.WINDOWS, reason="it splits the command as a POSIX shell does")
def test_the_copied_command_repeats_a_run_whose_sources_have_changed(user, project):
    first = supplied_run(user, project)
    assert copied(user)[:3] == ["pie-workbench", "run", str(project / "job.py")]
    (project / "helper.py").write_text("WORD = 'new'")
    words = copied(user)
    assert Path(words[2]).parent != project
    assert json.loads(cli(*words[1:]).stdout) == json.loads(first.value)


def test_a_summary_keeps_rows_but_no_tokens_and_can_run_again_in_full(user):
    form, tokens = form_of(user, "prompt"), user.window.panel(TokensPanel)
    user.pick(form.level, "a summary")
    body = "ctx = inferlet.Context()\nctx.fill('Count: 1 2')\ninferlet.log(text=await ctx.generate(4, 0))"
    run = user.run(in_main(body))
    assert (run.tree.branches, run.passes, run.tape.size, run.tree.generated) == ([], [], 0, 4)
    assert "Only a summary of #1" in tokens.placeholder.text()
    user.click(tokens.offer)
    full = user.wait(lambda: user.session.runs[1:])[0]
    finish(user)
    assert text_of(full.results.rows[0].tokens()) == run.results.rows[0].values["text"]
    listing = user.window.hub.spawn(user.window.recordings.listing())
    user.wait(listing.done)
    large, small = listing.result()
    assert small.events < 10 < 30 < large.events


@pytest.mark.slow
def test_a_summary_can_be_paused_and_a_tools_file_that_hangs_can_be_stopped(user, tmp_path):
    form = form_of(user, "prompt")
    user.pick(form.level, "a summary")
    run = user.start_run(
        in_main("ctx = inferlet.Context()\nctx.fill('1 2')\nwhile True: await ctx.generate(2)")
    )
    user.wait(lambda: run.tree.generated)
    user.command("View: Debug layout")
    user.window.debugger.pause()
    user.wait(lambda: run.status == "paused")
    user.qtbot.wait(300)
    user.command("Run: Stop")
    finish(user)
    (tools := tmp_path / "slow.py").write_text(
        "import os, time\nwhile os.path.exists(__file__): time.sleep(0.05)\ndef late(): pass"
    )
    form.tools_file.show_path(str(tools))
    user.command("Run: Run")
    assert "Loading slow.py" in user.banner("tools").text.text()
    user.command("Run: Stop")
    finish(user)
    tools.unlink()
    assert (user.session.runs, user.window.banners.shown) == ([run], {})


@pytest.mark.slow
def test_a_summary_of_a_thousand_rows_holds_little_more_than_its_rows(user):
    user.pick(form_of(user, "prompt").level, "a summary")
    body = (
        "async def one(n):\n"
        "    with inferlet.Context() as ctx:\n"
        "        ctx.fill(str(n))\n"
        "        inferlet.log(n=n, text=await ctx.generate(1, 0))\n"
        "await inferlet.map(one, range(1000), limit=32)"
    )
    run = user.start_run(in_main(body))
    user.wait(lambda: len(run.results.rows) > 100)
    tracemalloc.start()
    try:
        for count in range(200, 1001, 100):
            user.wait(lambda count=count: len(run.results.rows) >= count)
        finish(user)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1_500_000
    assert [pool.used for pool in user.session.traffic.pools.values()] == [0]


def test_a_sheet_takes_new_rows_in_order_and_averages_what_is_there():
    session, sheet = Session(), Sheet()
    run = fold(session, [{"k": "b", "x": 10}, {"k": "a", "x": None}, {"k": "a", "x": "9"}])
    sheet.update([run], view := View(sort="x", descending=True))
    fold(session, [{"k": "a", "x": 12}, {"k": "b", "my words": "Two Words"}])
    sheet.update([run], view)
    fold(session, [{"k": "b", "x": 9.5}])
    sheet.update([run], view)
    assert [line.values.get("x") for line in sheet.lines] == [12, 10, 9.5, "9", None, None]
    sheet.update([run], View(groups=("k",)))
    assert [line.values for line in sheet.lines] == [
        {"k": "a", "rows": 3, "mean x": 10.5},
        {"k": "b", "rows": 3, "mean x": 9.75},
    ]
    counts = {"x >= 10": 2, "k!=a x<10": 1, '"two w"': 1, '"my words"="two words"': 1, 'x=""': 2, "y>1": 0}
    for text, count in counts.items():
        sheet.update([run], View(text))
        assert len(sheet.lines) == count, text


def test_a_live_sorted_table_of_fifty_thousand_rows_takes_more_within_a_frame(open_window):
    user = open_window()
    user.fill_laptop_screen()
    hub, panel = user.window.hub, user.window.panel(ResultsPanel)
    panel.table.sort = "x", True
    hub.select(fold(user.session, ({"n": n, "x": n * 7919 % 50_000} for n in range(50_000))))
    user.show(ResultsPanel)
    panel.table.selectRow(1)
    spent = time.thread_time()
    for n in range(50_000, 50_010):
        fold(user.session, [{"n": n, "x": n}])
        panel.refresh()
        panel.table.viewport().repaint()
    assert (time.thread_time() - spent) / 10 < 0.05
    assert [panel.table.model().index(0, 1).data(), panel.table.model().rowCount()] == ["50009", 50_010]
    assert [index.data() for index in panel.table.selectionModel().selectedRows(1)] == ["49998"]


def test_a_sweep_that_logs_nothing_lists_what_it_returned_and_outlasts_the_limit_on_runs():
    session, sheet = Session(), Sheet()
    for n in range(1, KEPT_RUNS + 12):
        if n <= KEPT_RUNS + 10:
            session.expected[7] = Provenance(series="s", setting={"n": n}, place=(n, 999))
        fold(session, [], n)
        session.expected.clear()
        session.apply([events.RunEnded("finished", f'{{"n": {-n}}}', is_json=True, run=n)])
    sheet.update(session.runs[0].series, View())
    assert (sheet.total, sheet.lines[0].values) == (KEPT_RUNS + 10, {"n": 1, "n_logged": -1})


def test_the_estimate_counts_the_settings_to_come():
    session = Session()
    run = fold(session, [])
    session.apply([events.RunProgress(10, 40, run=1, time=120)])
    assert run.outlook(125) == ("10 of 40 · about 55 s left", 0.25)
    run.provenance = Provenance(series="s", place=(0, 5))
    assert run.outlook(120) == ("setting 1 of 5 · 10 of 40 · about 6 min left", 0.05)  # 60 s + 4 x 80 s


@pytest.mark.slow
def test_the_research_examples_run_from_the_window(user):
    panel = user.window.panel(ResultsPanel)
    for name in ("guidance", "contrastive", "steering", "dola", "heavy_hitters", "tool_agent"):
        open_file(user, examples()[name])
        if name == "tool_agent":
            form_of(user, "max_calls").tools_file.show_path("example")
        else:
            form_of(user, "max_tokens").fields["max_tokens"].setText("12" if name == "heavy_hitters" else "3")
        run = user.run()
        assert (name, run.status, bool(run.value)) == (name, "finished", True)
    assert shown(panel)[0] == ["tool", "arguments", "result"]


@pytest.mark.slow
def test_self_consistency_over_a_file_ends_in_an_accuracy_table(user, tmp_path):
    (questions := tmp_path / "questions.csv").write_text(
        "question;answer\nWhat is 1 + 1?;2\nWhat is 2 + 2?;77\n"
    )
    open_file(user, examples()["self_consistency"])
    form = sweep(user, samples="1, 2", temperature="0, 0.5")
    user.drop(form.fields["questions"], questions)
    form.fields["max_tokens"].setText("10")
    user.start_run()
    finish(user)
    user.click((panel := user.window.panel(ResultsPanel)).means)
    header, *lines = shown(panel)
    assert header[:4] == ["samples", "temperature", "rows", "mean correct"]
    assert [line[:3] for line in lines] == [[n, t, "2"] for n in "12" for t in ("0", "0.5")]
    assert [float(line[3]) for line in lines] == [
        json.loads(run.value)["accuracy"] for run in user.session.runs
    ]
