"""The traffic's panels and recordings in the window, against what the guests are known to do."""

import json
import re

import numpy as np
import pytest
from PySide6.QtCore import QCoreApplication, QEvent, QPoint, Qt
from PySide6.QtGui import QHelpEvent, QTextDocumentFragment
from PySide6.QtWidgets import QInputDialog, QToolTip

from engine.protocol.commands import AnswerTool, Launch, Stop
from engine.protocol.values import Supplies, Tool
from tests.support import MODEL, in_main, program
from tests.workbench.state.test_findings import TWICE
from tests.workbench.ui.conftest import cells, text_of
from workbench.ui.panels.console import ConsolePanel
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.findings import FindingsPanel
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.lens import LensPanel
from workbench.ui.panels.messages import MessagesPanel
from workbench.ui.panels.metrics import MetricsPanel
from workbench.ui.panels.pages import PagesPanel
from workbench.ui.panels.queues import QueuesPanel
from workbench.ui.panels.recordings import RecordingsPanel
from workbench.ui.panels.shared import SharedPanel
from workbench.ui.panels.timeline import TimelinePanel
from workbench.ui.panels.timeline.painting import coverage

FORKS = in_main("""
    ctx = inferlet.Context()
    ctx.fill("One two three four five six seven eight nine ten. " * 2)
    ctx.hide(2, 5)
    with inferlet.span("forks"):
        forks = [ctx.fork(), ctx.fork()]
        await asyncio.gather(*(fork.generate(4, 0) for fork in forks))
    await inferlet.receive()
""")


@pytest.fixture
def user(open_window, quantized_gguf):
    user = open_window(MODEL)
    user.fill_laptop_screen()
    user.command("View: Traffic layout")
    return user


def waiting(user, source):
    run = user.start_run(source)
    user.wait(lambda: run.activity.waits or not run.live)
    assert run.failure is None, run.failure.traceback
    user.window.hub.changed.emit()
    return run


def test_from_a_token_to_its_pass_batch_pages_and_line_and_back(user):
    run, hub = waiting(user, FORKS), user.window.hub
    token = run.tree.branches[2].tokens[2]
    user.click_token(token)
    record, view = hub.record, user.show(TimelinePanel).view
    assert (record.queue.name, record.cached, user.editor.marked_line) == ("context 3", 24, 8)

    user.click(view.viewport(), QPoint(20, int(view.point_of(run, 0).y())))
    assert [track.title for track in view.tracks] == [
        "SmolLM2-135M-Instruct",
        "#1 completion.py",
        *(f"context {n}" for n in (1, 2, 3)),
    ]
    user.press(view, Qt.Key.Key_F)
    middle = view.point_of(record.queue, (record.batch.start + record.batch.end) / 2).toPoint()
    user.click(view.viewport(), middle)
    assert (hub.selection.token, hub.record) == (token, record)
    covered = coverage(
        run.activity.running.within(view.start, view.start + view.span, record.queue.id)[1], view.axis
    )
    assert covered.mean() == pytest.approx(
        sum(each.seconds for each in run.passes if each.queue is record.queue) / view.span, abs=0.02
    )
    assert [span.name for _, _, span in run.activity.spans] == ["forks"]
    assert run.activity.guest.items
    prefill = run.passes[0]

    span, shift = view.span, Qt.KeyboardModifier.ShiftModifier
    user.press(view, Qt.Key.Key_W)
    assert view.span == pytest.approx(0.7 * span)
    user.qtbot.mousePress(view.viewport(), Qt.MouseButton.LeftButton, shift, QPoint(300, 60))
    user.qtbot.mouseMove(view.viewport(), QPoint(500, 60))
    user.qtbot.mouseRelease(view.viewport(), Qt.MouseButton.LeftButton, shift, QPoint(500, 60))
    assert view.measured[1] - view.measured[0] == pytest.approx(200 * view.span / view.axis.width, abs=1e-5)

    queues = user.show(QueuesPanel)
    assert cells(queues.passes, "Pass") == [str(each.id) for each, _ in record.batch.passes]
    assert len(queues.passes.rows) == 2
    assert set(cells(queues.queues, "State")) == {"blocked: waits for a message"}

    pages = user.show(PagesPanel)
    assert (pages.map.read, len(record.pages)) == (set(record.pages), 2)
    assert pages.picture.seen.tolist() == [[not 2 <= slot < 5 for slot in range(25)]]
    assert pages.page.number == record.pages[1]
    user.click(pages.map.viewport(), pages.map.rect_of(record.pages[0]).center())
    assert text_of(pages.page.tokens).startswith("One two three")
    assert pages.about.text().endswith("Held by #1 context 1, #1 context 2, #1 context 3")
    assert hub.selection.token is run.tree.branches[0].tokens[0]
    assert cells(pages.history, "History")[-2:] == [f"written from pass {prefill.id} on", "allocated"]

    metrics = user.show(MetricsPanel)
    assert [cells(metrics.table, title)[1] for title in ("Tokens", "Pages", "Saved")] == ["8", "4 / 4", "23"]
    gaps = [
        b.time - a.time
        for branch in run.tree.branches[1:]
        for a, b in zip(branch.tokens, branch.tokens[1:], strict=False)
    ]
    assert metrics.table.rows[1].tally.gap(0.5) == pytest.approx(sorted(gaps)[2], rel=0.03)
    assert metrics.table.rows[1].first == pytest.approx(
        run.tree.branches[1].tokens[0].time - prefill.submitted, abs=0.01
    )


def test_copies_a_change_of_priority_and_stopping_from_the_queues(user):
    form = user.window.panel(LaunchPanel)
    user.wait(lambda: form.fields)
    form.copies.setValue(3)
    form.seed.setText("10")
    user.start_run(
        in_main(
            "ctx = inferlet.Context()\nctx.fill('1, 2,')\nwhile True:\n    await ctx.generate(8, 0)\n    ctx.rewind(8)"
        )
    )
    panel = user.show(QueuesPanel)
    user.wait(lambda: cells(panel.queues, "Queue") == ["context 1"] * 3)
    runs = user.session.runs
    assert [run.seed for run in runs] == [10, 11, 12]
    user.click_row(panel.queues, 1)
    user.pick(panel.priority, "high")
    user.wait(lambda: cells(panel.queues, "Priority") == ["normal", "high", "normal"])
    user.wait(lambda: runs[1].passes[-1].trace.event.priority == "high")
    user.click(panel.stop_button)
    user.wait(lambda: [run.status for run in runs] == ["running", "stopped", "running"])


def test_messages_topics_blobs_exports_and_the_store(user, tmp_path):
    run = waiting(
        user,
        in_main("""
        full, ear = inferlet.subscribe("full"), inferlet.subscribe("<b>ear")
        for n in range(66):
            inferlet.broadcast("full", str(n))
        inferlet.store["long"], adapter = "x" * 999, inferlet.Adapter(rank=1)
        inferlet.export("pages", inferlet.Page.allocate(2))
        inferlet.send(await anext(ear))
        inferlet.send_blob(await inferlet.receive_blob())
        await inferlet.receive()
        return [dict(inferlet.store), inferlet.exports()]
    """),
    )
    panel = user.show(MessagesPanel)
    assert [cells(panel.topics, title) for title in ("Topic", "Subs", "Buffer", "Sent", "Lost")] == [
        ["full", "<b>ear"],
        ["1", "1"],
        ["64", "0"],
        ["66", "0"],
        ["2", "0"],
    ]
    user.pick(panel.kind, "Drops")
    assert len(panel.log.rows) == 2
    user.pick(panel.kind, "All kinds")
    user.click_row(panel.topics, 1)
    user.qtbot.keyClicks(panel.text, "<i>hi\r")
    user.wait(lambda: "a blob" in run.activity.waits)
    panel.filter.setText("<I>")
    user.wait(lambda: cells(panel.log, "From") == ["you", "#1"])
    user.pick(panel.mode, "Diagram")
    assert (list(panel.diagram.lifelines()), len(panel.diagram.visible())) == ([None, run], 2)
    user.pick(panel.mode, "Log")

    (tmp_path / "in").write_bytes(b"\0\xff")
    user.click(panel.attach)
    user.choose_file(tmp_path / "in")
    panel.filter.setText("2 bytes")
    user.wait(lambda: len(panel.log.rows) == 2)
    user.click_row(panel.log, 1)
    user.click(panel.save_button)
    user.choose_file(tmp_path / "out")
    assert user.wait((tmp_path / "out").exists)
    assert (tmp_path / "out").read_bytes() == b"\0\xff"

    shared = user.show(SharedPanel)
    assert cells(shared.holdings, "Export") == ["pages", "(adapter 1)"]
    user.click_row(shared.holdings, 0)
    user.click(shared.release_button)
    user.click_row(shared.store, 0)
    user.wait(lambda: shared.key.text() == "long")
    shared.value.setPlainText(shared.value.toPlainText() + "!")
    user.click(shared.set_button)
    user.wait(lambda: cells(shared.store, "Length") == ["1,000"])

    user.show(MessagesPanel).topic.clear()
    user.qtbot.keyClicks(panel.text, "go\r")
    user.wait(lambda: not run.live)
    assert json.loads(run.value) == [{"long": "x" * 999 + "!"}, {}]


def test_a_finding_leads_to_its_evidence(user):
    run = user.run(in_main(TWICE.format(35)))
    panel = user.show(FindingsPanel)
    assert cells(panel.table, "Finding") == ["A prefix computed twice"]
    assert "computes 64 tokens" in panel.advice.text()
    assert "The prefix cache missed" in panel.advice.text()
    user.wait(lambda: user.window.layouts.docks["Findings"].windowTitle() == "Findings (1)")
    user.click(panel.evidence_button)
    assert user.window.hub.record is run.passes[1]
    user.wait(lambda: user.window.panel(TimelinePanel).on_screen)


def test_a_named_run_reopens_without_a_model_with_its_views_and_a_time_slider(user, open_window, tmp_path):
    run = user.run(FORKS.replace("await inferlet.receive()", ""))
    user.command("Run: Name this run…")
    dialog = user.wait(lambda: user.window.findChild(QInputDialog))
    dialog.setTextValue("<b>mine")
    dialog.accept()
    user.wait(lambda: run.name)
    user.run(in_main("pass"))
    user.command("File: Earlier runs")
    shelf = user.window.panel(RecordingsPanel)
    user.wait(lambda: cells(shelf.table, "Runs") == ["completion.py", "<b>mine"])
    shelf.budget.setValue(0)
    user.click(shelf.budget_button)
    user.window.hub.select(run)
    user.save("Run: Save its recording as…", saved := tmp_path / "copy.pierec")
    user.window.hub.settings.models.clear()
    user.window.quit()

    again = open_window(files=[saved])
    hub = again.window.hub
    again.fill_laptop_screen()
    old = again.wait(lambda: (each := hub.selection.run) and not each.live and each)
    assert (old.name, again.session.models, hub.settings.recording_budget) == ("<b>mine", {}, 0)
    assert [text_of(branch.tokens) for branch in old.tree.branches] == [
        text_of(branch.tokens) for branch in run.tree.branches
    ]
    hub.changed.emit()
    again.click_token(token := old.tree.branches[1].tokens[1])
    assert again.editor.text == run.source
    assert len(again.show(PagesPanel).map.read) == 2
    assert [each.probability for each in again.show(DistributionPanel).rivals] == pytest.approx(
        run.tree.branches[1].tokens[1].distribution.probs
    )
    lens = again.show(LensPanel)
    again.wait(lens.offer.isVisible)
    again.click(lens.offer)
    again.wait(lambda: lens.table.rows)
    assert lens.table.rows[0].choice.logprob == pytest.approx(token.logprob, abs=0.1)
    trace = json.loads(again.save("Export: Traffic as a Chrome trace…", tmp_path / "trace.json"))
    assert sum(each["name"].startswith("pass ") for each in trace["traceEvents"]) == len(run.passes)

    contents, slider = hub.playback.contents, again.window.time_bar.slider
    times = sorted(each.time for branch in old.tree.branches for each in branch.tokens if each.choice)
    slider.setValue(
        round(slider.maximum() * (np.mean(times[3:5]) - contents.start) / (contents.end - contents.start))
    )
    earlier = again.wait(
        lambda: not again.window.recordings.seeking and hub.selection.run is not old and hub.selection.run
    )
    assert (earlier.number, earlier.tree.generated, earlier.activity.pages) == (old.number, 4, 4)
    assert not again.window.commands.actions["Run: Stop"].isEnabled()

    (tmp_path / "bad.pierec").write_text("no")
    hub.open_requested.emit(tmp_path / "bad.pierec")
    assert again.banner("recording").text.text().endswith("bad.pierec is not a Pie Workbench recording.")


def test_arrows_lead_from_a_pass_to_those_that_waited_for_it_and_from_a_sender_to_its_receiver(user):
    run = user.run(
        in_main("""
        one, other, pages = inferlet.Queue(), inferlet.Queue(), inferlet.Page.allocate(20)
        await asyncio.gather(one.forward([5] * 300, pages), other.forward([6], pages, 300))
        inferlet.send("done")
    """)
    )
    panel = user.show(TimelinePanel)
    panel.view.unfolded.add(run.number)
    user.click(panel.fit_button)
    view, (first, second) = panel.view, run.passes
    needed, sent = view.arrows()
    assert needed[0] == view.point_of(first.queue, first.batch.end)
    assert (needed[1].x(), needed[1].y()) == pytest.approx(
        view.point_of(second.queue, second.batch.start).toTuple(), abs=0.1
    )
    assert (sent[0].y(), sent[2]) == (view.point_of(run, 0).y(), True)
    panel.filter.setText("nothing")
    assert [track.run for track in view.tracks] == [None]


def test_tool_calls_show_in_the_messages_the_timeline_and_the_console(open_window):
    user = open_window()
    user.fill_laptop_screen()
    user.command("View: Traffic layout")
    hub, supplies = user.window.hub, Supplies(7, tools=[Tool("weather", "", {})])
    source = in_main("""
        calls = [inferlet.call("weather", city=city) for city in ("<b>Oslo", "Atlantis", "Rome")]
        await asyncio.gather(*calls, return_exceptions=True)
    """)
    user.wait(lambda: user.session.engine == "ready")
    user.window.link.command(Launch(program(source), [], supplies=supplies))
    (run,) = user.wait(lambda: user.session.runs)
    user.wait(lambda: len(run.activity.open_calls) == 3)
    hub.select(run)
    oslo, atlantis, _ = run.activity.open_calls
    user.qtbot.wait(200)
    user.window.link.command(AnswerTool(run.id, atlantis, "null", "KeyError: no such city"))
    user.window.link.command(AnswerTool(run.id, oslo, '{"degrees": 4}', None))
    user.wait(lambda: len(run.activity.open_calls) == 1)
    hub.changed.emit()
    assert cells(user.show(QueuesPanel).queues, "State") == ["blocked: waits for the tool 'weather'"]
    user.window.link.command(Stop(run.id))
    user.wait(lambda: not run.live)

    panel = user.show(MessagesPanel)
    user.pick(panel.kind, "Tools")
    assert cells(panel.log, "Kind") == ["tool call"] * 3 + ["tool error", "tool result"]
    assert "3 tool calls" in panel.detail.text()
    texts = cells(panel.log, "Message")
    assert re.fullmatch(r'weather\(\{"city": ?"<b>Oslo"\}\)', texts[0])
    assert re.fullmatch(r"weather failed after [\d.]+ m?s: KeyError: no such city", texts[3])
    assert re.fullmatch(r'weather returned after [\d.]+ m?s: \{"degrees": 4\}', texts[4])
    assert user.show(ConsolePanel).log.toPlainText().split("\n")[:5] == [f"⇄ {text}" for text in texts]

    (start, end, _), _, (_, _, last) = run.activity.calls
    assert end - start > 0.19
    assert last.answer == "The run ended before it returned."
    view = user.show(TimelinePanel).view
    point = view.point_of(run, (start + end) / 2).toPoint()
    QCoreApplication.sendEvent(
        view.viewport(), QHelpEvent(QEvent.Type.ToolTip, point, view.mapToGlobal(point))
    )
    assert QTextDocumentFragment.fromHtml(QToolTip.text()).toPlainText() == f"{texts[1]}\n{texts[3]}"
