"""The form for the samplers, which Text and Chat share."""

import pytest
from PySide6.QtCore import Qt

from tests.support import in_main
from workbench.state.workspace.samplers import CONTROLS, arguments_of
from workbench.ui.style.theme import Theme
from workbench.ui.widgets.sampler_form import SamplerForm

USUAL = {"max_tokens": 2048, "temperature": 0.8, "top_p": 0.95}


@pytest.fixture
def form(qtbot, qapp):
    theme = Theme("light", qapp)
    qtbot.addWidget(form := SamplerForm(theme))
    theme.setParent(form)
    form.show()
    return form


def enter(qtbot, box, text):
    box.selectAll()
    qtbot.keyClicks(box, text)
    qtbot.keyClick(box, Qt.Key.Key_Return)


def test_a_setting_follows_the_model_until_the_user_changes_it_and_again_after_a_reset(form, qtbot):
    assert form.arguments() == USUAL
    with qtbot.assertNotEmitted(form.changed):
        form.recommend({"temperature": 0.6, "top_k": 20})
    assert (form.arguments(), form.chosen) == (USUAL | {"temperature": 0.6, "top_k": 20}, {})
    assert form.note.text() == "The model recommends Temperature 0.6, Top-k 20."

    enter(qtbot, form.boxes["temperature"], "1.25")
    enter(qtbot, form.boxes["top_k"], "0")
    form.recommend({"temperature": 1.0, "top_k": 64, "min_p": 0.01})
    assert form.arguments() == USUAL | {"temperature": 1.25, "min_p": 0.01}
    assert (form.chosen, form.boxes["top_k"].text()) == ({"temperature": 1.25, "top_k": 0}, "off")

    with qtbot.waitSignal(form.changed):
        qtbot.mouseClick(form.resets["top_k"], Qt.MouseButton.LeftButton)
    assert (form.chosen, form.boxes["top_k"].text()) == ({"temperature": 1.25}, "64")


def test_a_sampler_that_is_on_is_never_folded_away_and_brings_its_settings(form, qtbot):
    assert not form.boxes["dry_multiplier"].isVisible()
    qtbot.mouseClick(form.more, Qt.MouseButton.LeftButton)
    assert not form.boxes["dry_base"].isEnabled()
    enter(qtbot, form.boxes["dry_multiplier"], "0.8")
    form.stop.setPlainText("a\\nb\n\n\\\\n")
    qtbot.mouseClick(form.more, Qt.MouseButton.LeftButton)
    dry = {"dry_multiplier": 0.8, "dry_base": 1.75, "dry_allowed_length": 2}
    assert form.arguments() == USUAL | dry | {"stop": ["a\nb", "\\n"]}
    assert [form.boxes[name].isVisible() for name in (*dry, "xtc_probability")] == [True, True, True, False]

    form.show_chosen(chosen := dict(form.chosen))
    assert (form.chosen, form.stop.toPlainText()) == (chosen, "a\\nb\n\\\\n")


def test_generate_takes_every_setting_at_both_ends_of_its_range_and_from_a_damaged_file(engine):
    lowest, highest = (dict.fromkeys(CONTROLS, sign * 1e30) for sign in (-1, 1))
    damaged = {"temperature": ["hot"], "top_k": 2.5, "stop": 3, "novel": 1}
    assert arguments_of(damaged, {}) == USUAL | {"top_k": 2}
    calls = [arguments_of(chosen, {}) | {"max_tokens": 1} for chosen in (lowest, highest, damaged)]
    assert {name for call in calls for name in call} == set(CONTROLS)
    body = "ctx = inferlet.Context()\nctx.fill('One, two,')\n"
    body += f"return [(await ctx.generate(**call)).finish_reason for call in {calls}]"
    assert len(engine.run(in_main(body)).value) == 3
