"""Prefix reuse, evictions and exact numbers, as the window shows them."""

import pytest
from PySide6.QtCore import QPoint

from engine.protocol.commands import Launch
from engine.protocol.values import ModelOptions
from tests.support import MODEL, in_main, program
from tests.workbench.state.test_reuse import X, prompt
from tests.workbench.ui.conftest import cells, inspecting
from workbench.remote.addresses import Target
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.findings import FindingsPanel
from workbench.ui.panels.metrics import MetricsPanel
from workbench.ui.panels.pages import PagesPanel
from workbench.ui.panels.passes import PassesPanel
from workbench.ui.panels.timeline import TimelinePanel
from workbench.ui.panels.tokens import TokensPanel


def in_traffic(user):
    user.fill_laptop_screen()
    user.command("View: Traffic layout")
    return user


def passes_of(user, title):
    model = user.show(PassesPanel).table.model()
    titles = [
        model.headerData(n, user.show(PassesPanel).table.horizontalHeader().orientation())
        for n in range(model.columnCount())
    ]
    return [model.index(row, titles.index(title)).data() for row in range(model.rowCount())]


@pytest.mark.parametrize("served", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_hit_and_a_miss_show_and_the_cache_can_be_forgotten(open_window, serve, tiny, served):
    user = in_traffic(open_window(place=Target(serve(tiny).url)) if served else open_window(tiny))
    user.run(in_main(prompt(X)))
    run = user.run(in_main(prompt([*X[:70], 45, *X[71:]])))
    panel, tokens = user.show(TokensPanel), run.tree.branches[0].tokens
    assert panel.reuse.text().startswith("Context 1 reused 64 tokens.")
    assert [panel.look(each).reused for each in tokens] == [True] * 64 + [False] * 36
    assert "Reused from the prefix cache" in user.hover(panel.view, tokens[3])
    user.click(panel.miss_button)
    assert user.window.hub.selection.token is tokens[70]
    assert "at position 70 departs" in user.hover(panel.view, tokens[70])
    assert (passes_of(user, "Reused"), passes_of(user, "New")) == (["64", ""], ["0", "36"])
    assert cells(user.show(MetricsPanel).table, "Saved") == ["64", "64", "0"]

    pages = user.show(PagesPanel)
    assert pages.detail.text().endswith("0 of 128 pages in use · 8 cached")
    assert "Cached" in pages.about.text()
    user.click(pages.forget_button)
    user.wait(lambda: pages.detail.text().endswith("pages in use"))
    assert user.run().tree.branches[0].reused == 0

    unrelated = user.run(in_main(prompt([X[0] + 1, *X[1:]] * 3))).tree.branches[0].tokens
    panel, view = user.show(TokensPanel), panel.view
    assert unrelated[0].miss == "token"
    assert (panel.reuse.isVisible(), panel.miss_button.isVisible()) == (False, False)
    assert not panel.look(unrelated[0]).departs

    user.window.hub.select_token(unrelated[-1])
    user.wait(lambda: view.viewport().rect().contains(view.rect_of(unrelated[-1])))
    view.resize(view.width(), view.height() // 2)
    assert view.viewport().rect().contains(view.rect_of(unrelated[-1]))


def test_a_click_on_an_eviction_or_a_wait_shows_who_held_the_pages(open_window, tiny):
    user = in_traffic(open_window(tiny, flags=ModelOptions(kv_tokens=256, threads=1)))
    hub, then = user.window.hub, "await inferlet.receive()\nawait ctx.generate(1)"
    run = user.start_run(in_main(prompt([45] * 200) + then))
    user.wait(lambda: run.awaited)
    user.window.link.command(
        Launch(program(in_main("p = inferlet.Page.allocate(16)\nawait inferlet.receive()")))
    )
    hog = user.wait(lambda: (last := user.session.runs[-1]) is not run and last.awaited and last)
    hub.message_entered.emit(run, "go")
    findings = user.show(FindingsPanel)
    user.wait(
        lambda: cells(findings.table, "Finding") == ["A short pool: a long wait", "A short pool: evictions"]
    )
    hub.message_entered.emit(hog, "go")
    user.wait(lambda: not run.live)
    assert passes_of(user, "Again") == ["", "200"]

    panel = user.show(TimelinePanel)
    user.click(panel.fit_button)
    view, ((start, end, _),), ((evicted, _, _),) = panel.view, run.activity.page_waits, run.activity.evictions
    user.click(view.viewport(), view.point_of(run, (start + end) / 2).toPoint() + QPoint(0, 8))
    assert panel.holders.text().endswith("16 of 16 pages of tiny were held: 16 by #2 test.py.")
    user.click(view.viewport(), view.point_of(run, evicted).toPoint() - QPoint(0, 6))
    assert panel.holders.text().endswith(f"13 of 16 pages of tiny were held: 13 by #1 {run.program}.")


@pytest.mark.inspector
def test_only_numbers_that_may_differ_from_the_runs_are_marked(open_window, quantized_gguf):
    user = inspecting(open_window(MODEL, flags=ModelOptions(kv_tokens=512)))
    panel = user.window.panel(DistributionPanel)

    def marks(token):
        user.click_token(token)
        user.wait(lambda: panel.token is token and panel.whole.answer and "omputed" in panel.note.text())
        return "≈" in cells(panel.table, "Model")[0], "≈" in panel.note.text(), bool(panel.note.toolTip())

    run = user.run(
        in_main("""
        ctx = inferlet.Context()
        ctx.extend(range(1000, 1070))
        await ctx.generate(3, 0, allowed=range(300, 9000))
        ctx.hide(2, 5)
        await ctx.generate(2, 0, allowed=range(300, 9000))
    """)
    )
    tokens = run.tree.branches[0].tokens
    panel.search.setText("#40000")
    assert (marks(tokens[71]), marks(tokens[74])) == ((False,) * 3, (True,) * 3)
    tokens[72].distribution.probs[5] *= 1.01  # Another machine might have recorded this.
    assert marks(tokens[72]) == (True,) * 3
    user.command("Inspect: Score the prompt")
    user.wait(lambda: tokens[5].choice)
    assert marks(tokens[5]) == (False,) * 3
