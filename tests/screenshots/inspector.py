"""The inspector's panels, and Why."""

from PySide6.QtCore import Qt

from tests.screenshots.stage import finish, generated, run_example, scene, scroll_to, token_of
from tests.support import EXACT_MODEL
from workbench.ui.panels.attention import AttentionPanel
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.compare import ComparePanel
from workbench.ui.panels.curves import CurvesPanel
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.lens import LensPanel
from workbench.ui.panels.text import TextPanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.panels.why import WhyPanel

STORY = (
    "It was late in the evening when she came home from work. She put the kettle on, poured the water into a "
    "cup, and sat down by the window with a slice of zeppelin and the evening paper.\n\n"
    "Outside, the rain had stopped. The children next door were playing in the street, and their dog was "
    "barking at the algebra."
)


def inspecting(stage):
    return stage.open("Inspect")


def with_four_answers(stage):
    user = stage.open("Inspect")
    user.click_token(token := generated(run_example(user, "best_of_n", seed=2), 2)[2])
    scroll_to(user, token)
    return user


@scene(with_four_answers)
def curves_light(user):
    user.show(CurvesPanel)


@scene(with_four_answers)
def models_dark(user):
    panel = user.show(ComparePanel)
    user.pick(panel.mode, "Two models")
    page = panel.models
    page.source.setEditText(EXACT_MODEL)
    user.click(page.start_button)
    user.wait(lambda: page.found or page.inquiry.problem)
    assert page.found, page.inquiry.problem
    scroll_to(user, user.window.hub.selection.token, 4, page.view)


@scene(with_four_answers)
def runs_light(user):
    user.click_token(generated(run_example(user, "best_of_n", seed=3), 1)[0])
    panel = user.show(ComparePanel)
    user.pick(panel.mode, "Two runs")
    user.wait(lambda: panel.runs.blocks)
    user.click(panel.runs.jump_button)
    for view in (None, panel.runs.left.view):
        scroll_to(user, user.window.hub.selection.token, view=view)


@scene(inspecting)
def attention_dark(user):
    user.click_token(token := token_of(run_example(user, "json_schema"), "3"))
    scroll_to(user, token, 5)
    panel = user.show(AttentionPanel)
    user.wait(lambda: panel.inquiry.answer and panel.weights.size)
    user.click(panel.map, panel.map.cell(22, 4).center().toPoint())


@scene(inspecting)
def branches_dark(user):
    run = run_example(user, "beam_search")
    panel = user.show(BranchesPanel)
    tokens = (token for branch in run.tree.branches for token in branch.tokens)
    user.click_token(token := next(each for each in tokens if each.piece == b" immerse"), panel.view)
    panel.depth_box.setValue(3)
    panel.width_box.setValue(2)
    user.click(panel.expand_button)
    user.wait(lambda: user.session.runs[-1] is not run)
    finish(user)
    user.qtbot.wait(500)  # The tree scrolls to the exploration once it has drawn it.
    panel.view.zoom_by(0.8)
    panel.view.verticalScrollBar().setValue(0)
    across = panel.view.horizontalScrollBar()
    across.setValue(across.value() + panel.view.rect_of(token).left() - panel.width() // 3)


@scene(inspecting)
def text_light(user):
    panel = user.show(TextPanel)
    panel.editor.selectAll()
    panel.editor.insertPlainText(STORY)
    user.wait(panel.score_button.isEnabled)
    user.pick(user.window.panel(TokensPanel).measure, "Surprise")
    user.click(panel.score_button)
    user.wait(lambda: panel.words.rows)
    finish(user)
    user.click(panel.editor.viewport(), panel.editor.point_of(STORY.index("kettle") + 2))


@scene(inspecting)
def lens_light(user):
    user.pick(user.window.panel(TokensPanel).measure, "Probability")
    user.click_token(generated(run_example(user, "completion"))[0])
    lens, panel = user.show(LensPanel), user.window.panel(DistributionPanel)
    user.wait(lambda: lens.table.rows)
    user.click(panel.previewing)
    user.wait(lambda: panel.whole.answer)
    for name, position in (("temperature", 130), ("top_p", 90)):
        panel.sliders.sliders[name].setValue(position)
    user.click(panel.plotting)


def guided(stage):
    user = stage.open("Inspect")
    run_example(user, "guidance")
    return user


@scene(guided)
def combined_light(user):
    token = max(generated(user.session.runs[0])[:12], key=lambda each: each.distribution.entropy)
    user.click_token(token)
    scroll_to(user, token, 3)
    tokens, distribution = (
        user.window.layouts.docks[kind.title] for kind in (TokensPanel, DistributionPanel)
    )
    return tokens.geometry() | distribution.geometry()


def with_siblings(stage):
    return stage.open("Inspect", files=[stage.program("siblings.py")])


def with_gpt2(stage):
    return stage.open("Inspect", "openai-community/gpt2:F32", [stage.program("drink.py")])


def explained(user, panel):
    user.wait(lambda: (panel.study and panel.run_button.text() != "Stop") or panel.problem.text())
    assert not panel.problem.text(), panel.problem.text()


def wait_for_outcome(user, panel):
    user.wait(lambda: panel.study.outcome)
    finish(user)


@scene(with_siblings)
def why_dark(user):
    run = user.run()
    user.click_token(token_of(run, " Oslo"))
    user.command("Inspect: Why this token?")
    explained(user, panel := user.window.panel(WhyPanel))
    user.click_token(
        next(each for each in run.tree.branches[0].tokens if each.piece == b" Oslo"), panel.prompt
    )
    wait_for_outcome(user, panel)


@scene(with_gpt2)
def why_light(user):
    user.click_token(token_of(user.run(), " Mary"))
    panel = user.show(WhyPanel)
    bar = panel.bar
    user.wait(lambda: bar.subject)
    bar.tabs.setCurrentIndex(1)
    user.pick(bar.method, "Patch from a second prompt")
    bar.second.setPlainText(bar.second.toPlainText().replace("John gave", "Mary gave"))
    user.qtbot.keyClicks(bar.rival, "John")
    user.press(bar.rival, Qt.Key.Key_Return)
    explained(user, panel)
    user.click(panel.map, panel.map.cell(8, 10).center().toPoint())
    wait_for_outcome(user, panel)
