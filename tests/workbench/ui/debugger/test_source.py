"""Debugging an inferlet as one would any program."""

import json
import re

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QTextCursor

from tests.support import ROOT, in_main
from tests.workbench.ui.conftest import cells
from tests.workbench.ui.debugger.conftest import Debugging
from workbench.state.workspace.breakpoints import Rule
from workbench.ui.panels.debug.breakpoints import BreakpointsPanel
from workbench.ui.panels.debug.stack import StackPanel
from workbench.ui.panels.pages import PagesPanel
from workbench.ui.panels.queues import QueuesPanel

pytestmark = pytest.mark.debugger

FORKS = """\
import asyncio

import inferlet


def shout(text):
    loud = text.upper()
    return loud


async def ask(ctx, country):
    ctx.fill(f" {country} is")
    top = await ctx.distribution(3)
    city = ctx.model.detokenize(top.ids[:1])
    label = shout(city)
    return label + "!"


async def main():
    ctx = inferlet.Context()
    ctx.fill("The capital of")
    times = 1
    labels = await asyncio.gather(ask(ctx.fork(), "France"), ask(ctx.fork(), "Italy"))
    return labels * times
"""


def rows_of(tree):
    tops = [tree.topLevelItem(index) for index in range(tree.topLevelItemCount())]
    return [[item.text(0) for item in (top, *map(top.child, range(top.childCount())))] for top in tops]


def test_stop_in_a_forks_task_read_its_locals_step_and_change_the_result(user, reference):
    prompt = reference.encode("The capital of Italy is")
    probs = reference.next_probs(prompt)
    best = probs.argsort()[::-1][:3].tolist()
    city, paris = (
        reference.tokenizer.decode(each)
        for each in (best[0], *reference.greedy(reference.encode("The capital of France is"), 1))
    )
    user.write(FORKS)
    line = user.set_breakpoint("city = ", condition="country == 'Italy'")
    user.set_breakpoint("top = ", log="asking about {country}")

    run = user.halt_after("F6").run
    assert user.hub.settings.layout == "Debug"
    assert (user.editor.arrow.line, user.band.heading.text()) == (line, f"#1 is paused at line {line}")
    assert user.values().keys() == {"ctx", "country", "top"}
    assert user.values()["country"] == "'Italy'"
    assert "1 paused" in user.window.statusBar().summary.text()
    assert "◆ line 13: asking about France\n◆ line 13: asking about Italy" in user.output()
    assert user.point_at("async def ask", "country") == "country = 'Italy'\nstr"

    # A context and a distribution show as what they are.
    user.click_variable("Locals", "top")
    chart = user.variables.value.chart
    assert [rival.id for rival in chart.rows] == best
    assert [rival.probability for rival in chart.rows] == pytest.approx(probs[best], abs=2e-3)
    assert cells(chart, "Token")[0].strip() == city.replace(" ", "·")
    user.click_variable("Locals", "ctx")
    view, token = user.variables.value, user.hub.selection.token
    assert view.text.toPlainText() == "The capital of Italy is"
    assert (token.piece, token.branch.number, token.position) == (b" is", 3, len(prompt) - 1)
    assert view.summary.text() == f"Context 3 · {len(prompt)} tokens · page {view.pages[0]}"
    user.click(view.pages_button)
    assert user.show(PagesPanel).text.text().replace("\u200b", "") == "The·capital·of·Italy·is"
    assert set(cells(user.show(QueuesPanel).queues, "State")) == {"paused in the debugger"}

    # Steps follow this task, and mark what they change.
    user.watch("len(city)")
    assert "NameError" in user.values("Watches")["len(city)"]
    assert user.halt_after("F10").halt.line == line + 1
    assert (user.values()["city"], user.values("Watches")) == (repr(city), {"len(city)": str(len(city))})
    rows = user.variables.tree.rows
    assert [name for name in user.values() if rows["Locals", name].font(1).bold()] == ["city"]
    user.halt_after("F11")
    stack = user.window.panel(StackPanel)
    assert (user.values(), user.editor.arrow.line) == ({"text": repr(city)}, user.line_of("loud = "))
    assert ["shout", "ask"] in [task[1:] for task in rows_of(stack.tree)]
    (waiting,) = (task[0] for task in rows_of(stack.tree) if task[1:] == ["main"])
    assert "awaits" in waiting
    user.editor.go_to(user.line_of("return loud"))
    user.halt_after("Ctrl+F10")
    assert user.values()["loud"] == repr(city.upper())
    user.halt_after("Shift+F11")
    assert (user.debugger.frames.frame.function, user.values()["label"]) == ("ask", repr(city.upper()))

    # One change in this frame, and one in another task's.
    user.assign("label", "label.lower() + '?'")
    assert user.values()["label"] == repr(city.lower() + "?")
    user.assign("label", "1 / 0")
    assert "ZeroDivisionError" in user.variables.note.text()
    user.click_item(stack.tree, next(item for item in stack.items.values() if item.text(0) == "main"))
    user.settle()
    assert (user.editor.arrow.line, user.editor.arrow.innermost) == (user.line_of("labels = "), False)
    assert user.evaluate("times + 41") == "42"
    assert user.evaluate("times = 2") == ""
    assert user.values()["times"] == "2"

    assert user.finish("F5") is run
    assert json.loads(run.value) == [paris.upper() + "!", city.lower() + "?!"] * 2
    assert len(re.findall("^✎ ", user.output(), re.MULTILINE)) == 3
    user.wait(lambda: not (user.debugger.settling or user.band.isVisible() or user.editor.arrow))
    assert user.values() is None

    # With nothing paused F5 is Run, which passes the breakpoints by.
    user.key("F5")
    user.wait(lambda: user.selected is not run and not user.selected.live)
    assert json.loads(user.selected.value) == [paris.upper() + "!", city.upper() + "!"]


LOOP = in_main("""
    total = 0
    for number in range(10):
        total += number
    print(total)
    return total
""")


def type_at(user, code, text):
    cursor = user.editor.document().find(code)
    cursor.movePosition(QTextCursor.MoveOperation.StartOfBlock)
    cursor.insertText(text)


def test_editing_while_paused_keeps_marker_and_breakpoints_true_and_they_survive_quitting(user, open_window):
    editor = user.write(LOOP)
    user.set_breakpoint("total += number", hits=3)
    assert user.halt_after("F6").halt.line == 5
    assert user.values() == {"total": "1", "number": "2"}

    type_at(user, "total = 0", "    # one\n    # two\n")
    assert (editor.arrow.line, editor.arrow.runs, list(editor.spots.by_line)) == (7, "", [7])
    editor.document().find("+= number").insertText("-= number")
    assert (editor.arrow.line, editor.arrow.runs) == (7, "total += number")
    user.settle()
    assert user.band.heading.text() == "#1 is paused at line 5, now 7"

    # Breakpoints that are set now count from the source that runs.
    type_at(user, "print(total)", "    total = 99\n")
    newer, old = user.click_gutter("total = 99"), user.line_of("print(total)")
    editor.go_to(old)
    user.key("F9")
    user.click_gutter("total -= number")
    user.settle()
    assert editor.unreached == {newer: "This line is newer than the source that runs."}
    assert user.halt_after("F5").halt.line == 6
    assert (editor.arrow.line, user.values()["total"]) == (old, "45")

    editor.replace_text(editor.text.replace("    total = 99\n    print(total)\n", ""))
    user.settle()
    assert (editor.arrow, list(editor.spots.by_line)) == (None, [])
    assert user.band.text.text().startswith("print(total)")
    user.click_button(user.band.buttons, "Source that runs")
    assert (user.editor.text, user.editor.arrow.line) == (LOOP, 6)

    user.window.editors.show_tab(editor)
    last = user.set_breakpoint("return total", condition="total > 3", hits=2)
    user.break_when("entropy is above", "2.5")
    user.watch("total * 2")
    assert user.selected.status == "paused"
    user.window.quit()  # the fixture sees to it that the engine has gone

    again = Debugging(open_window())
    again.wait(lambda: again.editor.spots.by_line)
    assert (again.editor.text, again.hub.settings.watches) == (editor.text, ["total * 2"])
    tree = again.show(BreakpointsPanel).tree
    assert [(tree.topLevelItem(row).text(0), tree.topLevelItem(row).text(1)) for row in range(2)] == [
        ("When entropy is above", "2.5 bits"),
        (f"untitled.py, line {last}", "if total > 3, from hit 2"),
    ]


AWKWARD = """\
class Raises:
    def __repr__(self):
        raise KeyError("no repr")


class Hangs:
    def __repr__(self):
        while True:
            pass


async def main():
    huge = list(range(1_000_000))
    cycle = {"tag": "<b>bold</b>"}
    cycle["self"] = cycle
    raises = Raises()
    count = 0
    count += 1
    while count:
        count += 1
    return huge[len(huge)]
"""


def test_broken_breakpoints_and_awkward_values_are_reported_and_the_run_stays_debuggable(user):
    editor = user.write(AWKWARD)
    user.set_breakpoint("cycle = ", condition="huge ==")
    user.wait(lambda: "SyntaxError" in editor.spots.problems.get(14, ""))
    user.click_gutter("cycle = ")
    line = user.set_breakpoint("count = 0", condition="missing > 1")
    user.break_when("entropy is above", "high")
    tree = user.break_when("the text matches", "(unclosed").tree
    user.wait(lambda: [len(rows) for rows in rows_of(tree)] == [2, 2, 1])
    assert "'high' is not an entropy" in rows_of(tree)[0][1]
    assert "missing )" in rows_of(tree)[1][1]

    assert user.halt_after("F6").halt.reason == "problem"
    assert "missing" in user.band.text.text()
    assert "missing" in rows_of(user.show(BreakpointsPanel).tree)[2][1]
    assert (user.editor.arrow.line, "KeyError" in user.values()["raises"]) == (line, True)

    user.click_item(tree, tree.topLevelItem(0))
    user.press(tree, Qt.Key.Key_Delete)
    user.click_item(tree, tree.topLevelItem(0))
    user.press(tree, Qt.Key.Key_Return)
    field = user.window.panel(BreakpointsPanel).value
    user.qtbot.keyClicks(field, "(closed)\r")
    user.wait(lambda: [len(rows) for rows in rows_of(tree)] == [1, 2])
    tree.topLevelItem(0).setCheckState(0, Qt.CheckState.Unchecked)
    assert user.hub.settings.model_breakpoints == [Rule("text", "(closed)", enabled=False)]

    assert len(user.values()["huge"]) <= 300
    first = user.unfold("Locals", "huge")
    assert (len(first), list(first)[-1]) == (101, "Show 100 more of the 999,900 left")
    user.click_item(user.variables.tree, user.variables.tree.rows["Locals", "huge"].child(100))
    user.settle()
    assert list(user.values("Locals", "huge").values())[:200] == list(map(str, range(200)))
    path = ["Locals", "cycle"]
    for _ in range(3):
        tag, own = user.unfold(*path).items()
        assert tag[1] == "'<b>bold</b>'"
        path.append(own[0])
    assert "&lt;b&gt;" in user.variables.tree.rows[(*path[:-1], tag[0])].toolTip(1)

    user.halt_after("F10")  # what was open stays open
    assert (len(user.values("Locals", "huge")), len(user.values(*path[:-1]))) == (201, 2)
    assert "did not return" in user.evaluate("Hangs()")
    assert user.evaluate("count") == "0"

    # Pause gets into a tight loop, and an uncaught exception stops with its frames alive.
    user.key("F5")
    user.wait(lambda: user.selected.status == "running")
    user.qtbot.wait(100)
    user.halt_after("Pause")
    assert int(user.values()["count"]) > 1
    user.assign("count", "-1")
    assert user.halt_after("F5").halt.reason == "exception"
    assert "IndexError" in user.band.text.text()
    assert (user.editor.arrow.line, user.values()["count"]) == (user.line_of("return huge"), "0")
    user.key("Shift+F5")
    user.wait(lambda: not user.selected.live)
    user.wait(lambda: user.values() is None and not user.editor.arrow)


def test_the_tutorials_bug_is_found_and_fixed_as_it_says(user):
    tutorial = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    section = tutorial.partition("Find a bug")[2].partition("\n## ")[0]
    source = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    condition, fix, start = (
        'country == "Japan"',
        "ctx.rewind(len(question) + 1)",
        "Travel guide. The capital of",
    )
    assert all(f"`{quoted}`" in section for quoted in (condition, fix, "of France Italy Japan is"))
    expected = {"France": " Paris", "Italy": " Rome", "Japan": " Tokyo"}
    user.write(source)
    wrong = json.loads(user.run().value)
    assert wrong["Japan"] != expected["Japan"]

    user.set_breakpoint("ctx.generate", condition=condition)
    user.halt_after("F6")
    user.click_variable("Locals", "ctx")
    seen = [(user.editor.arrow.line, user.variables.value.text.toPlainText())]
    for _ in range(4):
        user.halt_after("Shift+F10")
        seen.append((user.editor.arrow.line, user.variables.value.text.toPlainText()))
    assert seen == [
        (11, f"{start} France Italy Japan is"),
        *((line, f"{start} France Italy") for line in (10, 9, 8)),
        (12, f"{start} France Italy is{wrong['Italy']}"),
    ]
    assert user.evaluate("len(question)") == "2"
    user.key("Shift+F5")
    user.wait(lambda: not user.session.live and not user.debugger.halted)
    user.editor.replace_text(source.replace("ctx.rewind(len(question))", fix))
    assert json.loads(user.run().value) == expected
