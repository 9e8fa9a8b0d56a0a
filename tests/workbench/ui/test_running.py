"""The main job: load a model, edit an inferlet, run it, and look at its tokens."""

import os
import signal

import psutil
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QInputDialog

from engine.protocol.values import STARTER_MODEL
from tests import tiny_models
from tests.support import EXACT_MODEL, MODEL, alive, in_main
from tests.workbench.ui.conftest import cells
from workbench.client.programs import examples
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.passes import PassesPanel
from workbench.ui.panels.runs import RunsPanel
from workbench.ui.panels.tokens import TokensPanel

pytestmark = pytest.mark.usefixtures("exact_gguf", "quantized_gguf")

ENDLESS = in_main(
    "ctx = inferlet.Context()\nctx.fill('1, 2, 3, 4,')\nwhile True: await ctx.fork().generate(50, 0)"
)


def test_load_edit_run_select_paris_and_find_its_probability_in_the_chart(open_window, reference):
    user = open_window()
    window = user.window
    assert "Workbench" in window.windowTitle()
    assert (window.isVisible(), user.session.engine) == (True, "starting")
    user.fill_laptop_screen()

    user.command("Model: Load from Hugging Face…")
    dialog = user.wait(lambda: window.findChild(QInputDialog))
    dialog.setTextValue(EXACT_MODEL)
    dialog.accept()
    user.wait(lambda: window.commands.picker.text() == "SmolLM2-135M-Instruct")

    assert user.editor.find("Travel guide. The capital of France is")
    user.qtbot.keyClicks(user.editor, "The Eiffel Tower stands in the city of")
    run = user.run()

    paris = next(token for token in run.tree.branches[0].tokens if token.piece == b" Paris")
    user.click_token(paris)
    assert window.hub.selection.token is paris
    chart = window.panel(DistributionPanel)
    expected = reference.next_probs(reference.encode("The Eiffel Tower stands in the city of"))
    assert cells(chart.table, "Token")[0] == "✓·Paris"
    bars = [rival.probability for rival in chart.rivals]
    assert bars[0] == pytest.approx(expected[reference.encode(" Paris")[0]], abs=1e-4)
    assert bars == pytest.approx(sorted(expected, reverse=True)[:32], abs=1e-4)
    assert cells(chart.table, "Sampler")[:2] == ["100.0%", "✕ greedy"]
    assert "ctx.stream(" in user.editor.text.split("\n")[user.editor.marked_line - 1]
    assert user.console.log.toPlainText().startswith("The Eiffel Tower stands in the city of Paris")

    user.press(window.panel(TokensPanel).view, Qt.Key.Key_Right)
    assert chart.token is run.tree.branches[0].tokens[paris.index + 1]


def test_on_the_first_start_run_alone_fetches_the_starter(open_window, hub, home, tmp_path):
    tiny_models.save(tmp_path / "tiny", tiny_models.byte_level())
    hub.repositories[STARTER_MODEL] = {file.name: file.read_bytes() for file in (tmp_path / "tiny").iterdir()}
    shared = (home / "cache").resolve()
    (home / "cache").unlink()  # this stand-in must not end up among the real models
    (home / "cache").mkdir()
    (shared / "runners").mkdir(exist_ok=True)
    (home / "cache" / "runners").symlink_to(shared / "runners")
    user = open_window()
    assert "724 MB" in user.banner("model").text.text()
    assert user.run().status == "finished"
    assert list(user.session.models) == ["SmolLM2-360M-Instruct"]
    user.wait(lambda: not user.window.banners.shown)


def test_the_engine_dies_mid_run_and_the_window_recovers(open_window):
    user = open_window(MODEL)
    run = user.start_run(ENDLESS)
    user.wait(lambda: run.tree.generated > 3)
    os.kill(user.window.link.pid, signal.SIGKILL)

    banner = user.banner("engine")
    assert "stopped unexpectedly (signal 9" in banner.text.text()
    assert (run.status, user.editor.text) == ("failed", ENDLESS)
    user.click(banner.button)
    user.wait(lambda: user.session.models)
    again = user.run(examples()["completion"].read_text())
    assert "France is Paris" in user.console.log.toPlainText()
    assert [run.number, again.number] == [1, 2]

    runs = user.window.panel(RunsPanel).tree
    user.click(runs.viewport(), runs.visualItemRect(runs.topLevelItem(1)).center())
    assert user.window.hub.selection.run is run
    assert user.window.panel(DistributionPanel).rivals


def test_a_token_leads_to_its_line_and_pass_under_gather_and_after_edits(open_window):
    user = open_window(MODEL)
    run = user.run(
        in_main("""
        ctx = inferlet.Context()
        ctx.fill("Once upon a")
        await asyncio.gather(
            ctx.fork().generate(3, temperature=0),
            ctx.fork().generate(3, temperature=0),
        )
    """)
    )
    prompt, first, second = (branch.tokens[-1] for branch in run.tree.branches)
    for token, line in ((prompt, 4), (first, 6), (second, 7)):
        user.click_token(token)
        assert user.editor.marked_line == line
    user.editor.replace_text("# new\n\n" + user.editor.text)
    user.click_token(first)
    assert user.editor.marked_line == 8

    user.command("View: Traffic layout")
    table = user.show(PassesPanel).table
    (row,) = (index.row() for index in table.selectionModel().selectedRows())
    assert [table.model().index(row, column).data() for column in (1, 2, 4, 6, 3)] == [
        "2",
        "6",
        "4",
        "1",
        "2",
    ]
    table.selectRow(row + 1)
    assert (user.window.hub.selection.token, user.editor.marked_line) == (second, 9)


@pytest.mark.parametrize("broken", ["1 / 0", "1 +"])
def test_an_error_shows_a_traceback_and_a_click_goes_to_its_line(open_window, broken):
    user = open_window(MODEL)
    run = user.run(in_main(f"x = 1\ny = {broken}\nz = 3"))
    log = user.console.log
    assert (run.status, user.editor.marked_line) == ("failed", 4)
    assert f"y = {broken}" in log.toPlainText()
    log.moveCursor(QTextCursor.MoveOperation.Start)
    assert log.find('File "completion')
    log.moveCursor(QTextCursor.MoveOperation.Left)
    user.click(log.viewport(), log.cursorRect().center() + QPoint(12, 0))
    assert user.editor.textCursor().blockNumber() + 1 == 4


def test_stop_ends_an_endless_loop_and_a_dialog_does_not_stop_a_stream(open_window):
    user = open_window(MODEL)
    spinner = user.start_run(in_main("while True: pass"))
    stream = user.start_run(ENDLESS)
    user.command("Model: Load from Hugging Face…")
    dialog = user.wait(lambda: user.window.findChild(QInputDialog))
    seen = stream.tree.generated
    user.wait(lambda: stream.tree.generated > seen + 5)
    dialog.reject()
    for run in (stream, spinner):
        user.command("Run: Stop")
        user.wait(lambda run=run: run.status == "stopped")
    assert user.session.traffic.pools["SmolLM2-135M-Instruct"].used == 0


def test_the_form_feeds_main_and_the_console_feeds_receive_as_plain_text(open_window):
    user = open_window(MODEL)
    user.editor.replace_text(
        "import inferlet\nasync def main(n: int = 1, tags: list[str] = [], on: bool = False, x: str | None = 'a'):\n"
        "    inferlet.Context().fill('<b><img src=x>')\n    return n, tags, on, x, await inferlet.receive()"
    )
    form = user.window.panel(LaunchPanel)
    user.wait(lambda: list(form.fields) == ["n", "tags", "on", "x"])
    form.fields["n"].setText("many")
    user.command("Run: Run")
    assert user.wait(form.problem.text) == "--n must be a whole number, not 'many'"
    assert not user.session.runs

    form.fields["n"].setText("3")
    form.fields["tags"].setPlainText("a b\n--c")
    form.fields["on"].setChecked(True)
    form.fields["x"].clear()
    form.seed.setText("42")
    run = user.start_run()
    user.wait(lambda: "waiting" in user.console.input.placeholderText())
    user.qtbot.keyClicks(user.console.input, "<i>hi</i>\r")
    user.wait(lambda: "Finished" in user.console.log.toPlainText())
    assert '⇒ [3, ["a b", "--c"], true, null, "<i>hi</i>"]' in user.console.log.toPlainText()
    assert run.seed == 42
    token = run.tree.branches[0].tokens[0]
    assert user.hover(user.window.panel(TokensPanel).view, token).startswith(token.piece.decode() + " ")


def test_a_broken_model_gets_one_message_and_the_old_one_stays(open_window, tmp_path):
    (tmp_path / "<b>.gguf").write_text("no")
    user = open_window(MODEL)
    user.wait(lambda: user.session.models)
    user.window.hub.open_requested.emit(tmp_path / "<b>.gguf")
    banner = user.banner("model")
    assert banner.text.text().endswith("<b>.gguf is not a GGUF file.")
    assert banner.text.textFormat() == Qt.TextFormat.PlainText
    assert user.run().status == "finished"


def test_a_download_shows_progress_and_can_be_cancelled(open_window, hub):
    hub.repositories["someone/slow"] = {"slow.gguf": bytes(30 << 20)}
    hub.finish_downloads.clear()
    user = open_window("someone/slow")
    banners = user.window.banners.shown
    (banner,) = user.wait(
        lambda: [banner for banner in banners.values() if " of 31 MB" in banner.text.text()]
    )
    user.click(banner.button)
    user.wait(lambda: banner not in banners.values())
    assert user.window.commands.picker.text() == "Choose a model"


def test_quitting_during_a_download_leaves_no_process(open_window, hub):
    hub.repositories["someone/slow"] = {"slow.gguf": bytes(30 << 20)}
    hub.finish_downloads.clear()
    user = open_window("someone/slow")
    user.wait(lambda: hub.downloads)
    processes = psutil.Process(user.window.link.pid).children(recursive=True)
    assert processes
    user.window.quit()
    user.qtbot.waitUntil(lambda: not any(map(alive, processes)), timeout=5000)


def test_a_failure_takes_no_tab_from_someone_typing_and_a_click_reopens_its_file(open_window):
    user = open_window(MODEL)
    source = in_main("await inferlet.receive()\n1 / 0")
    run = user.start_run(source)
    user.wait(lambda: run.status == "waiting")
    ran, notes = user.editor, user.window.editors.new("notes")
    user.window.models.load(MODEL)  # the model that is loaded already
    assert not user.window.models.loading
    user.window.hub.message_entered.emit(run, "")
    user.wait(lambda: ran.marked_line == 4)
    assert user.editor is notes

    ran.undo()
    user.window.hub.spawn(user.window.editors.close_tab(ran))
    user.wait(lambda: user.window.editors.tabs == [notes])
    user.window.hub.select(run)
    assert (user.editor.name, user.editor.text, user.editor.marked_line) == ("completion.py", source, 4)


@pytest.mark.parametrize("paused", [False, True])
def test_quitting_while_a_run_decodes_or_is_paused_leaves_no_process(open_window, paused):
    user = open_window(MODEL)
    run = user.start_run(ENDLESS)
    user.wait(lambda: run.tree.generated)
    if paused:
        user.command("Debug: Pause")
        user.wait(lambda: run.halted)
    engine = psutil.Process(user.window.link.pid)
    user.command("File: Quit")
    assert not user.window.isVisible()
    assert not alive(engine)
