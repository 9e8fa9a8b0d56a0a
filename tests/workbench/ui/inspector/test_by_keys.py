"""Runs and tokens are told apart, chosen and acted on, with the keys and with a token's menu."""

import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QContextMenuEvent
from PySide6.QtWidgets import QApplication

from engine.protocol.commands import Program
from tests.support import in_main
from tests.workbench.ui.conftest import cells, inspecting
from workbench.state.analysis.run_captions import captions_of
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.compare import ComparePanel
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.runs import RunsPanel
from workbench.ui.panels.tokens import TokensPanel

pytestmark = pytest.mark.inspector
Key, Reason = Qt.Key, QContextMenuEvent.Reason
SUBJECT, MODEL = Qt.ItemDataRole.UserRole, Qt.ItemDataRole.UserRole + 1

ASKING = """import inferlet

async def main(question: str = "", heat: float = 0):
    ctx = inferlet.Context()
    ctx.system("Be brief.")
    ctx.user(question)
    await ctx.generate(1, temperature=heat)
"""


@pytest.fixture
def user(open_window, exact_gguf):
    return inspecting(open_window(exact_gguf))


def press(user, key):
    user.press(user.window.focusWidget(), key)


def menu_of(widget, point=None):
    """Returns the entries that a right click at a point opens, or else the Menu key."""
    reason, point = (Reason.Keyboard, QPoint()) if point is None else (Reason.Mouse, point)
    QApplication.sendEvent(widget, QContextMenuEvent(reason, point, point))
    menu = QApplication.activePopupWidget()
    menu.hide()
    return {each.text(): each for each in menu.actions() if each.text()}


def test_runs_show_their_model_and_what_differs_between_them(user, tmp_path):
    hub, start = user.window.hub, "What is the name of the capital of"
    (model,) = user.wait(lambda: user.session.models)
    for country, heat in (("France", 0), ("Spain", 0), ("Spain", 0.5)):
        arguments = [f"--question={start} {country}?", f"--heat={heat}"]
        task = hub.spawn(user.window.inspector.launch(Program("ask.py", ASKING.encode()), arguments))
        user.wait(lambda task=task: task.done() and not task.result().live)
    hub.select(hub.runs[-1])
    tree = user.show(RunsPanel).tree
    rows = [tree.topLevelItem(row) for row in (2, 1, 0)]
    assert [row.data(0, SUBJECT) for row in rows] == [
        "heat=0 · What is th…France?",
        "heat=0 · What is th…Spain?",
        "heat=0.5 · What is th…Spain?",
    ]
    assert {row.data(0, MODEL) for row in rows} == {model}

    sides = user.show(ComparePanel).runs
    assert sides.left.picker.currentText() == f"#3 ask.py · heat=0.5 · What is th…Spain? · {model}"
    assert all(side.model.text().startswith(f"{model} (") for side in (sides.left, sides.right))

    user.window.layouts.focus("Runs")
    press(user, Key.Key_Down)
    press(user, Key.Key_Return)
    assert (hub.selection.run.number, QApplication.focusWidget()) == (2, user.window.panel(TokensPanel).view)

    user.save("Run: Save its recording as…", path := tmp_path / "second.pierec")
    hub.open_requested.emit(path)
    user.wait(lambda: hub.playback and tree.topLevelItemCount() == 4)
    reopened = tree.topLevelItem(0)
    assert (reopened.data(0, SUBJECT), reopened.data(0, MODEL)) == (
        "heat=0 · What is th…Spain?",
        model,
    )


def test_a_caption_has_the_scored_text_or_the_docstring_and_begins_with_a_seed_that_alone_differs(user):
    def launch(name, source, *arguments):
        task = user.window.hub.spawn(
            user.window.inspector.launch(Program(name, source.encode()), [*arguments])
        )
        user.wait(lambda: task.done() and not task.result().live)
        return task.result()

    def subject(run):
        return captions_of(user.window.hub.runs)[run].subject

    user.wait(lambda: user.session.models)
    scoring = in_main("""
        ctx = inferlet.Context()
        first, *rest = ctx.model.tokenize("It was a dark night")
        ctx.append(first)
        await ctx.score(rest)
    """)
    assert subject(launch("score.py", scoring)) == "It was a dark night"
    again = launch("score.py", scoring)
    assert subject(again) == f"seed {again.seed} · It was a dark night"
    as_ids = in_main("""
        ctx = inferlet.Context()
        ctx.extend(ctx.model.tokenize("a") + [1, 2] + ctx.model.tokenize("system"))
        await ctx.generate(1)
    """)
    assert subject(launch("ids.py", f'"""Goes on from ids."""\n{as_ids}')) == "Goes on from ids."
    idle = '"""Does nothing.\n\nMore."""\nasync def main(max_tokens: int = 1): pass'
    assert subject(launch("idle.py", idle)) == "Does nothing."
    assert subject(launch("idle.py", idle, "--max-tokens=200")) == "max_tokens=200"


def test_the_keys_lead_from_the_editor_to_a_rare_token_its_menu_and_an_exploration(user):
    rare = 4321
    source = in_main(f"""
        ctx = inferlet.Context()
        ctx.fill("One, two, three, four,")
        await ctx.generate(1, temperature=0, allowed=[{rare}])
        await ctx.generate(2, temperature=0)
    """)
    run, hub, view = user.run(source), user.window.hub, user.window.panel(TokensPanel).view
    tokens = run.tree.branches[0].tokens
    *_, token, following, _ = tokens
    user.editor.setFocus()
    press(user, Key.Key_F8)
    assert (hub.selection.token, QApplication.focusWidget()) == (token, view)
    press(user, Key.Key_Right)
    assert hub.selection.token is following

    first = menu_of(view.viewport(), user.point_of(view, tokens[0]))
    assert [text for text, entry in first.items() if entry.isEnabled()] == [
        "Go to it in the debugger",
        "Go to its source line",
        "Copy its text",
        "Copy its id",
    ]
    tree = user.show(BranchesPanel).view
    entries = menu_of(tree.viewport(), user.point_of(tree, token))
    assert (list(entries), hub.selection.token) == (list(first), token)
    assert all(entry.isEnabled() for entry in entries.values())
    assert entries["Go to it in the debugger"].shortcut().toString() == "Ctrl+F7"
    entries["Copy its id"].trigger()
    assert QApplication.clipboard().text() == str(rare)
    menu_of(view)["Go to its source line"].trigger()
    assert "allowed=" in source.splitlines()[user.editor.cursor_line - 1]

    menu_of(view)["Show its distribution"].trigger()
    panel = user.window.panel(DistributionPanel)
    table, pinned = panel.table, panel.frame.pinned
    assert user.window.focusWidget() is table
    assert cells(table, "Token")[table.rowAt(0)] == " ·five"
    assert (pinned.isVisible(), table.rows[pinned.row].id) == (True, rare)
    press(user, Key.Key_Right)
    assert (hub.selection.token, pinned.isVisible()) == (following, False)
    press(user, Key.Key_Left)
    press(user, Key.Key_Down)
    rival = table.rows[1].id
    menu_of(table)["Copy its id"].trigger()
    assert QApplication.clipboard().text() == str(rival)
    press(user, Key.Key_Return)
    explored = user.wait(lambda: hub.runs[-1].tree.graft and hub.runs[-1])
    user.wait(lambda: explored.tree.latest)
    assert f"--rival={rival}" in explored.arguments
