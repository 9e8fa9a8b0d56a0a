"""Runs that another run has launched."""

import time

import pytest

from engine.protocol import events
from engine.protocol.values import Site
from tests.support import MODEL, in_main
from workbench.state.session.session import KEPT_RUNS
from workbench.ui.panels.runs import RunsPanel


def launch(user, number, parent, source="", entry="worker"):
    started = events.RunStarted(
        parent.program if parent else "swarm.py",
        parent.source if parent else source,
        [],
        1,
        parent=parent and parent.id,
        entry=entry,
        run=number,
        time=time.time(),
    )
    user.session.apply([started])
    user.window.hub.changed.emit()
    return user.session.live[number]


def end(user, run):
    user.session.apply([events.RunEnded("finished", run=run.id, time=time.time())])


@pytest.mark.usefixtures("quantized_gguf")
def test_a_child_is_listed_under_its_parent_shares_its_tab_and_leaves_stop_to_it(open_window):
    user = open_window(MODEL)
    parent = user.start_run(in_main("x = 1\nawait inferlet.receive()"))
    source = user.editor
    child, sibling = launch(user, 100, parent), launch(user, 101, parent, entry="critic")
    grandchild = launch(user, 102, child)
    tree = user.window.panel(RunsPanel).tree
    top = tree.topLevelItem(0)
    assert (tree.topLevelItemCount(), top.isExpanded()) == (1, True)
    assert [top.child(row).text(0) for row in range(2)] == ["#2 worker()", "#3 critic()"]
    assert "launched by #2" in top.child(0).child(0).toolTip(0)

    site = Site(parent.program, 3)
    user.session.apply(
        [
            events.Vocabulary("m", [7], [b"hi"], [], run=grandchild.id),
            events.ContextOpened(1, "m", None, 0, site, run=grandchild.id),
            events.TokensAdded(1, [7], "text", site, run=grandchild.id),
        ]
    )
    notes = user.window.editors.new("notes")
    user.click(tree.viewport(), tree.visualItemRect(top.child(0).child(0)).center())
    user.click_token(grandchild.tree.branches[0].tokens[0])
    assert (user.editor, source.marked_line) == (source, 3)
    assert user.window.editors.tabs == [source, notes]

    end(user, grandchild)
    user.command("Run: Stop")
    user.wait(lambda: parent.status == "stopped")
    assert sibling.live


def test_children_stay_listed_when_their_parent_is_dropped(open_window):
    user = open_window()
    parent = launch(user, 1, None, entry="main")
    child = launch(user, 2, parent)
    launch(user, 3, child)
    end(user, parent)
    for number in range(4, KEPT_RUNS + 4):
        end(user, launch(user, number, None))
    tree = user.window.panel(RunsPanel).tree
    last = tree.topLevelItem(tree.topLevelItemCount() - 1)
    assert (last.text(0), last.childCount()) == ("#2 worker()", 1)
