"""The tree of forks and drafts, and exploring from a token."""

import itertools

import numpy as np
import pytest
from PySide6.QtCore import Qt

from benchmarks.components import python_component
from tests.engine.api.pie.support import CURRENT, GUESTS
from tests.support import in_main
from tests.workbench.ui.conftest import text_of
from workbench.client.programs import examples
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.tokens import TokensPanel

pytestmark = pytest.mark.inspector


def lineage(token):
    return [*lineage(token.previous), token] if token else []


def leaves(nodes):
    return [leaf for node in nodes for leaf in (leaves(node.children) or [node])]


def explored(user, panel):
    """The ends of the newest exploration."""
    run = user.wait(lambda: (last := user.session.runs[-1]).tree.graft and not last.live and last)
    assert run.failure is None, run.failure.traceback
    user.wait(lambda: panel.view.tree.node_of(run.tree.latest) and "exploring" not in panel.detail.text())
    user.qtbot.wait(350)
    return [node.last for node in leaves(panel.view.tree.roots) if node.last.branch.run is run]


def test_beams_form_a_tree_with_their_log_probabilities_that_folds_zooms_and_selects(user, reference):
    run = user.run(examples()["beam_search"].read_text())
    panel = user.show(BranchesPanel)
    view, ends = panel.view, [node.last for node in leaves(panel.view.tree.roots)]
    parents = {token.previous for branch in run.tree.branches for token in branch.tokens}
    assert set(ends) == {token for branch in run.tree.branches for token in branch.tokens} - parents
    for end in ends[::5]:
        ids = [token.id for token in lineage(end)]
        assert end.total == pytest.approx(
            reference.logprobs(ids)[range(7, len(ids) - 1), ids[8:]].sum(), abs=1e-3
        )
    for row in view.layout_.rows:
        assert all(
            one.right < other.left
            for one, other in itertools.pairwise(sorted(row, key=lambda each: each.left))
        )

    user.click_token(ends[-1], view)
    assert user.window.hub.selection.token is ends[-1]
    assert user.window.panel(TokensPanel).view.text.sections[0].tokens == lineage(ends[-1])
    user.press(view, Qt.Key.Key_Left)
    assert user.window.hub.selection.token is ends[-1].previous

    (root,), width = view.tree.roots, view.rect_of(ends[0]).width()
    user.press(view, Qt.Key.Key_Minus)
    assert view.rect_of(ends[0]).width() == pytest.approx(0.8 * width, abs=1)
    view.reveal(root.last)
    user.click(view.viewport(), view.handle_of(root).center())
    assert (len(view.layout_.rows), view.rect_of(ends[0])) == (1, None)
    user.window.hub.select_token(ends[0])
    assert view.viewport().rect().contains(view.rect_of(ends[0]))


def test_rejected_drafts_hang_where_they_went_wrong(user, reference):
    run = user.run(
        in_main("""
        ctx = inferlet.Context()
        ctx.fill("Monday, Tuesday,")
        drafts = [ctx.model.tokenize(text) for text in (" Wednesday, Sunday, never", " banana split")]
        await ctx.generate(4, temperature=0, drafter=lambda tokens: drafts)
    """)
    )
    panel = user.show(BranchesPanel)
    ends = {text_of(lineage(node.last)[4:]): node for node in leaves(panel.view.tree.roots)}
    assert {text: node.last.origin for text, node in ends.items()} == {
        " Wednesday, Thursday,": "generated",
        " Wednesday, Sunday": "draft",
        " banana split": "draft",
    }
    sunday = ends[" Wednesday, Sunday"].first
    user.click_token(sunday, panel.view)
    expected = reference.next_probs(reference.encode("Monday, Tuesday, Wednesday,"))[sunday.id]
    assert sunday.probability == pytest.approx(expected, abs=1e-4)
    assert user.window.panel(DistributionPanel).token is sunday
    assert text_of(user.window.panel(TokensPanel).view.text.sections[0].tokens).endswith("Sunday")
    assert run.tree.generated == 4


def test_a_click_on_a_rival_explores_at_low_priority_and_leaves_the_original_alone(user, reference):
    run = user.start_run(
        in_main(
            "ctx = inferlet.Context()\nctx.fill('The sea 거')\nctx.rewind(1)\nawait ctx.generate(2, 0)\nawait inferlet.receive()"
        )
    )
    user.wait(lambda: run.status == "waiting")
    before, tabs = (
        [(each.id, each.rewound) for each in run.tree.branches[0].tokens],
        len(user.window.editors.tabs),
    )
    token = next(
        each for each in run.tree.branches[0].tokens if each.distribution
    )  # in the middle of a character
    user.click_token(token)
    table, panel = user.window.panel(DistributionPanel).table, user.window.panel(BranchesPanel)
    rival = table.rows[1]
    user.click(table.viewport(), table.visualRect(table.model().index(1, 1)).center())
    (end,) = explored(user, panel)
    assert panel.on_screen
    prefix = [each.id for each in lineage(token.previous)] + [rival.id]
    assert [each.id for each in lineage(end)] == prefix + reference.greedy(prefix, 15)
    assert {record.trace.event.priority for record in end.branch.run.passes} == {"low"}
    assert ([(each.id, each.rewound) for each in run.tree.branches[0].tokens], run.status) == (
        before,
        "waiting",
    )
    assert panel.view.tree.node_of(end).parent.last is token.previous

    user.click_token(end, panel.view)
    assert (user.window.hub.selection.token, len(user.window.editors.tabs)) == (end, tabs)
    assert panel.view.tree.node_of(token)
    assert [each.kind for each in lineage(end)[: token.position]] == [
        each.kind for each in lineage(token.previous)
    ]

    user.click_token(lineage(end)[1])  # one that the exploration has only repeated
    user.click(panel.expand_button)
    user.wait(lambda: len(user.session.runs) == 3)
    assert {lineage(each)[0].original for each in explored(user, panel)} == {run.tree.branches[0].tokens[0]}


def test_expanding_takes_depth_width_and_mass_under_the_runs_mask_while_it_goes_on(user, reference):
    run = user.start_run(
        in_main("""
        ctx = inferlet.Context()
        ctx.fill("The door is purple. The colour of the door is")
        ctx.hide(2, 4)
        await ctx.generate(2, temperature=0)
        while True:
            await ctx.fork().generate(40, temperature=0)
    """)
    )
    user.wait(lambda: run.tree.generated > 3)
    panel, token = user.show(BranchesPanel), run.tree.branches[0].tokens[12]
    user.window.hub.select_token(token)
    for box, value in ((panel.depth_box, 2), (panel.width_box, 3), (panel.mass_box, 0.3)):
        box.setValue(value)
    user.click(panel.expand_button)
    ends = explored(user, panel)
    assert run.live

    def rivals(ids):
        visible = np.tri(len(ids), dtype=bool)
        visible[11:, 2:4] = False
        logits = reference.logits(ids, None, visible)[-1].astype(float)
        logprobs = logits - np.logaddexp.reduce(logits)
        best = np.argsort(-logprobs)[:3]
        return [
            (int(each), logprobs[each])
            for rank, each in enumerate(best)
            if np.exp(logprobs[best[:rank]]).sum() < 0.3
        ]

    prefix = [each.id for each in lineage(token.previous)]
    expected = {
        (one, two): token.previous.total + first + second
        for one, first in rivals(prefix)
        for two, second in rivals([*prefix, one])
    }
    assert 1 < len(expected) < 9
    assert {(end.previous.id, end.id): end.total for end in ends} == pytest.approx(expected, abs=1e-3)


def test_an_exploration_has_the_adapter_and_the_embeddings_of_its_context(user):
    run = user.run(
        in_main("""
        adapter, queue = inferlet.Adapter(rank=1, sigma=0.1), inferlet.Queue()
        pages, (thought,) = inferlet.Page.allocate(1), inferlet.Embedding.allocate(1)
        queue.forward([504, 3575, 282], pages, hidden={-1: thought})
        inputs = [thought, 314]
        for start in (3, 5, 6):
            inputs = (await queue.forward(inputs, pages, start, sample=[-1], temperature=0, adapter=adapter, seed=5)).tokens
    """)
    )
    panel, drawn = user.show(BranchesPanel), run.tree.branches[0].tokens[-3:]
    user.click_token(drawn[0])
    panel.depth_box.setValue(3)
    panel.width_box.setValue(1)
    user.click(panel.expand_button)
    (end,) = explored(user, panel)
    assert [each.id for each in lineage(end)[-3:]] == [each.id for each in drawn]
    assert end.total == pytest.approx(drawn[-1].total, abs=1e-3)


def test_a_guest_built_from_the_wit_that_samples_for_itself_shows_its_text_and_branches(
    user, reference, tmp_path
):
    script = """
prompt, pages = tokenize.get_tokenizer(model).tokenize("The capital of France is"), allocate(PAGE, 1)
((ids, _),) = tops(ask(q, prompt, pages))
both = tops(ask(q, [ids[0], ids[2]], pages, 5, [5, 5], [[6], [5, 1, 1]], indices=[0, 1]))
tops(ask(q, [both[0][0][1], both[1][0][0]], pages, 7, [6, 6], [[6, 1, 1], [5, 1, 1, 1, 1]], indices=[0, 1]))
"""
    user.window.hub.open_requested.emit(python_component(GUESTS, *CURRENT))
    user.wait(lambda: user.editor.is_component)
    user.wait(lambda: user.window.panel(LaunchPanel).fields.get("arguments")).setPlainText(f"'{script}' {{}}")
    run = user.run()
    assert run.failure is None, run.failure.message

    prompt = reference.encode("The capital of France is")
    first = np.argsort(-reference.next_probs(prompt))[[0, 2]].tolist()
    paths = [
        [*prompt, one, int(np.argsort(-reference.next_probs([*prompt, one]))[rank])]
        for one, rank in zip(first, (1, 0), strict=True)
    ]
    panel = user.show(BranchesPanel)
    (root,) = panel.view.tree.roots
    assert text_of(root.tokens(0, 99)) == "The capital of France is"
    assert [[each.id for each in lineage(node.last)] for node in root.children] == paths
    for node, ids in zip(root.children, paths, strict=True):
        assert node.last.total == pytest.approx(reference.logprobs(ids)[[4, 5], ids[5:]].sum(), abs=1e-3)
        assert [each.kind for each in node.tokens(0, 2)] == ["generated"] * 2
        assert not any(each.branch.hides(each) for each in lineage(node.last))

    user.click_token(root.children[1].last, panel.view)
    user.click(panel.rival_buttons[0])
    (end,) = explored(user, panel)
    ids = [each.id for each in lineage(end)]
    assert ids[:6] == paths[1][:6]
    assert ids[7:10] == reference.greedy(ids[:7], 3)
