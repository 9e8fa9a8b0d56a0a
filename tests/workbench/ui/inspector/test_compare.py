"""Two runs side by side, and one text under two models."""

import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from engine.models.sources import Folder
from tests import tiny_models
from tests.support import MODEL, in_main
from tests.workbench.ui.conftest import cells, text_of
from workbench.ui.panels.compare import ComparePanel

pytestmark = pytest.mark.inspector


def test_two_runs_line_up_again_after_they_diverge(user):
    ending = " and then they all went home for tea."
    texts = "The cat sat" + ending, "The cat slept " + "very, " * 30 + "soundly" + ending
    runs = [user.run(in_main(f"inferlet.Context().fill({text!r})")) for text in texts]
    sides = user.show(ComparePanel).runs
    user.wait(lambda: sides.blocks)
    assert (sides.left.run, sides.right.run) == (runs[1], runs[0])
    assert [(block.same, text_of(block.right)) for block in sides.blocks] == [
        (True, "The cat"),
        (False, " sat"),
        (True, ending),
    ]
    left, right = (
        side.view.rect_of(tokens[0])
        for side, tokens in zip((sides.left, sides.right), sides.blocks[2][1:], strict=True)
    )
    assert left == right
    assert left.y() > 3 * left.height()

    user.click(sides.jump_button)
    assert user.window.hub.selection.token.piece == b" slept"
    user.click_token(sides.blocks[1].right[0], sides.right.view)
    assert (user.window.hub.selection.run, sides.left.run) == (runs[0], runs[1])
    user.pick(sides.right.picker, sides.left.picker.currentText())
    user.wait(lambda: "are the same" in sides.summary.text())


@pytest.fixture
def conversions_removed(home, tmp_path):
    """They would pile up in the cache that all test runs share."""
    yield
    for config in tmp_path.glob("*/config.json"):
        shutil.rmtree(Folder(config.parent, None).converted.parent, ignore_errors=True)


def test_kl_and_agreement_under_two_models_are_transformers(user, reference, tmp_path, conversions_removed):
    other = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    other.model.layers, other.config.num_hidden_layers = other.model.layers[:27], 27
    other.save_pretrained(tmp_path / "shallow")
    reference.tokenizer.save_pretrained(tmp_path / "shallow")
    tiny_models.save(tmp_path / "tiny", tiny_models.byte_level())
    run = user.run(
        in_main(
            "ctx = inferlet.Context()\nctx.fill('1, 2, 3, 4, 5, 6, 7, 8, 9. ' * 3)\nawait ctx.generate(5, 0)"
        )
    )
    panel = user.show(ComparePanel)
    user.pick(panel.mode, "Two models")
    page = panel.models

    page.source.setEditText(str(tmp_path / "tiny"))
    user.click(page.start_button)
    user.wait(lambda: "has another vocabulary" in page.summary.text())
    page.source.setEditText(f"{tmp_path / 'shallow'}:F32")
    user.click(page.start_button)
    user.wait(lambda: page.found or page.inquiry.problem)
    assert page.inquiry.problem is None

    tokens = run.tree.branches[0].tokens
    ids = [token.id for token in tokens]
    with torch.no_grad():
        ours, theirs = (
            reference.logprobs(ids)[:-1],
            other(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1).numpy(),
        )
    kl, agreed = (np.exp(ours) * (ours - theirs)).sum(1), ours.argmax(1) == theirs.argmax(1)
    assert list(page.found) == tokens[1:]
    assert [each.kl for each in page.found.values()] == pytest.approx(kl, rel=1e-3, abs=1e-4)
    assert [cell == "=" for cell in cells(page.table, "Top-1")] == agreed.tolist()
    assert 0 < agreed.sum() < len(agreed)
    assert f"agrees on {agreed.sum()} of {len(agreed)} tokens" in page.summary.text()
    assert f"mean KL {kl.mean() / math.log(2):.4f}"[:-2] in page.summary.text()
    assert len(user.session.models) == 1
