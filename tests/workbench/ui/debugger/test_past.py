"""Stepping back, and going on from there."""

import json
from functools import partial

import pytest
from PySide6.QtCore import Qt

from tests.support import in_main
from tests.workbench.ui.conftest import cells
from workbench.state.session import tapes
from workbench.ui.panels.debug.calls import CallsPanel
from workbench.ui.panels.debug.evaluate import EvaluatePanel
from workbench.ui.panels.tokens import TokensPanel

pytestmark = pytest.mark.debugger

DICE = in_main("""
    import random, time
    ctx = inferlet.Context()
    ctx.fill("Once upon a")
    roll = random.random()
    began = time.time()
    word = await ctx.generate(2)
    inferlet.store["visits"] = inferlet.store.get("visits", "") + "x"
    factor = 2
    print("almost")
    return [roll * factor, word, inferlet.store["visits"]]
""")


def test_stepping_back_shows_the_locals_as_they_were_and_a_changed_one_starts_a_new_run(user, monkeypatch):
    user.write(DICE)
    user.click_gutter("roll = ")
    run = user.halt_after("F6").run
    forward = [(user.editor.arrow.line, user.values())]
    while user.editor.arrow.line < user.line_of("return"):
        user.halt_after("F10")
        forward.append((user.editor.arrow.line, user.values()))
    assert [line for line, _ in forward] == list(range(6, 13))
    assert (user.editor.arrow.past, user.variables.detail.text(), user.output()) == (
        False,
        "#1 now · main",
        "almost\n",
    )

    for seen in reversed(forward[2:-1]):
        user.halt_after("Shift+F10")
        assert (user.editor.arrow.line, user.values()) == seen
    assert (user.editor.arrow.past, user.variables.detail.text(), user.output()) == (
        True,
        "past of #1 · main",
        "",
    )
    assert user.band.heading.text() == "The past of #1 at line 8"
    user.halt_after("F10")
    assert (user.editor.arrow.line, user.values()) == forward[3]
    user.click_gutter("print(")
    user.halt_after("F5")
    assert (user.editor.arrow.line, user.values(), user.debugger.halted.past) == (*forward[-2], True)

    assert user.evaluate("factor * 3") == "6"
    assert "cannot be changed" in user.evaluate("factor = 10")
    assert user.values()["factor"] == "2"
    assert user.window.panel(EvaluatePanel).remedy.isVisible()
    user.click_button(user.variables.remedy, "Discard")
    assert not user.window.panel(EvaluatePanel).remedy.isVisible()
    assert "past" not in user.band.text.text()

    # The offer shows the change and has the focus. Enter accepts it, and so does the menu's command.
    user.key("Esc")
    user.assign("factor", "10")
    user.wait(user.variables.remedy.buttons[0].hasFocus)
    assert user.variables.note.text().endswith("factor = 10")
    accept = partial(user.press, user.variables.remedy.buttons[0], Qt.Key.Key_Return)
    branch = user.halt_after("Continue live from here" if user.hub.remote else accept).run
    user.wait(lambda: user.values() == {**forward[-2][1], "factor": "10"})
    assert (branch.number, user.band.heading.text()) == (2, "#2 is paused at line 11")
    user.finish("F5")

    user.halt_after(lambda: user.hub.select(run))
    user.halt_after(lambda: user.click_button(user.band.buttons, "Present"))
    assert (user.editor.arrow.line, user.values(), user.debugger.halted.past) == (*forward[-1], False)
    user.finish("F5")
    roll, word = float(forward[-1][1]["roll"]), json.loads(run.value)[1]
    assert [json.loads(each.value) for each in (run, branch)] == [
        [roll * 2, word, "x"],
        [roll * 10, word, "x"],
    ]

    # A run that failed under plain Run has its frames and its calls too.
    user.write(in_main("inferlet.store['key'] = 'stored'\nleft = 0\nreturn 1 / left"))
    failed = user.run()
    calls = user.show(CallsPanel)
    row = user.wait(lambda: [row for row, text in enumerate(cells(calls.table, "Call")) if "stored" in text])[
        0
    ]
    user.click_row(calls.table, row)
    assert user.halt_after(lambda: user.click(calls.go_button)).halt.line == 3
    user.key("Ctrl+F12")
    user.wait(
        lambda: user.variables.offer.isVisible() and user.variables.offer.text() == "Go to the exception"
    )
    user.halt_after(lambda: user.click(user.variables.offer))
    assert (user.editor.arrow.line, user.values()) == (5, {"left": "0"})

    # Once the program has been edited, F5 runs it again rather than replay on.
    user.halt_after("Shift+F10")
    user.editor.document().find("left = 0").insertText("left = 4")
    user.wait(lambda: not user.debugger.settling)
    user.key("F5")
    user.wait(lambda: user.selected.value == "0.25")

    # Once its tape has had to go, the window says so, and shows no variables.
    monkeypatch.setattr(tapes, "KEPT_BYTES", 1)
    user.run(in_main("pass"))
    user.hub.select(failed)
    user.do("Go to the run's end")
    assert "The tape of #3 is gone" in user.banner("debug").text.text()
    user.wait(lambda: user.values() is None and not user.band.isVisible())


STRAY = in_main("""
    ctx = inferlet.Context()
    ctx.fill("One, two,")
    await ctx.generate(2, temperature=0)
    ctx.rewind(1)
    inferlet.send("rewound")
    print([id(bytes(size)) for size in range(9, 900, 9)])
    return len(ctx.tokens)
""")


def test_steps_by_pass_and_message_and_a_past_that_cannot_be_repeated(user):
    user.write(STRAY)
    run = user.halt_after("Step by pass").run
    assert (len(run.passes), run.tree.generated) == (1, 0)
    assert user.halt_after("Step by message").halt.message.text == "rewound"
    tokens, last = user.show(TokensPanel), run.tree.branches[0].tokens[-1]
    assert tokens.look(last).struck
    user.halt_after("Shift+F7")
    assert not tokens.look(last).struck
    user.halt_after("Ctrl+F12")
    user.finish()

    user.run()  # without the debugger, whose own objects move the program's
    user.do("Go to the run's end")
    assert "left its record" in user.banner("debug").text.text()
    user.wait(lambda: user.values() is None)
