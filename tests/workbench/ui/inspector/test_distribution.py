"""The table of rivals, the whole vocabulary, and previews of other settings."""

import math

import numpy as np
import pytest
import torch
from PySide6.QtCore import QPoint
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support import in_main
from tests.workbench.ui.conftest import cells
from workbench.ui.panels.distribution import DistributionPanel

pytestmark = pytest.mark.inspector

PROMPT = "My favourite animal is the"


def select_first_draw(user, options):
    run = user.run(
        in_main(f"ctx = inferlet.Context()\nctx.fill({PROMPT!r})\nawait ctx.generate(1, {options})")
    )
    user.click_token(token := run.tree.branches[0].tokens[5])
    return user.window.panel(DistributionPanel), token


def filtered(logits, temperature, top_k, top_p, min_p):
    """The sampler's probabilities, and for each removed token the first of transformers' warpers that removed it."""
    scores, stages = torch.from_numpy(logits).double()[None] / temperature, {}
    for stage, warper in (
        ("top-k", TopKLogitsWarper(top_k)),
        ("top-p", TopPLogitsWarper(top_p)),
        ("min-p", MinPLogitsWarper(min_p)),
    ):
        scores = warper(None, scores)
        stages = dict.fromkeys(scores[0].isinf().nonzero()[:, 0].tolist(), stage) | stages
    return scores[0].softmax(0).numpy(), stages


def test_the_table_sorts_and_its_values_and_stages_are_transformers(user, reference):
    panel, token = select_first_draw(user, "temperature=0.9, top_k=20, top_p=0.8, min_p=0.3")
    logits, probs = (
        reference.logits(reference.encode(PROMPT))[-1],
        reference.next_probs(reference.encode(PROMPT)),
    )
    ids, (chances, stages) = np.argsort(-probs)[:32], filtered(logits, 0.9, 20, 0.8, 0.3)
    assert cells(panel.table, "Id") == list(map(str, ids))
    assert [rival.logit for rival in panel.rivals] == pytest.approx(logits[ids], abs=1e-3)
    assert [rival.probability for rival in panel.rivals] == pytest.approx(probs[ids], abs=1e-4)
    assert [rival.cumulative for rival in panel.rivals] == pytest.approx(probs[ids].cumsum(), abs=1e-4)
    assert [rival.chance for rival in panel.rivals] == pytest.approx(chances[ids], abs=1e-4)
    assert [rival.stage for rival in panel.rivals] == [stages.get(each) for each in ids]
    assert {"✕ top-k", "✕ top-p", "✕ min-p"} <= set(cells(panel.table, "Sampler"))
    assert cells(panel.table, "Bytes")[0] == reference.tokenizer.decode(ids[0]).encode().hex()
    entropy = -(probs * np.log(probs)).sum()
    assert token.distribution.entropy == pytest.approx(entropy, abs=1e-4)
    assert f"{entropy / math.log(2):.2f} bits" in panel.summary.text()
    assert not any(panel.table.isColumnHidden(column) for column in range(len(panel.table.columns)))

    header = panel.table.horizontalHeader()
    user.click(header.viewport(), QPoint(header.sectionViewportPosition(2) + 12, 8))
    assert [rival.id for rival in panel.rivals] == sorted(ids)


def test_any_token_has_its_exact_rank_and_sliders_preview_on_the_whole_vocabulary(user, reference):
    panel, _ = select_first_draw(user, "temperature=0")
    logits, probs = (
        reference.logits(reference.encode(PROMPT))[-1],
        reference.next_probs(reference.encode(PROMPT)),
    )
    (far,) = reference.encode(" molecules")
    user.qtbot.keyClicks(panel.search, "Molecules")
    rival = user.wait(lambda: next((each for each in panel.rivals if each.id == far), None))
    assert rival.rank == pytest.approx(
        (probs > probs[far]).sum() + 1, abs=2
    )  # neighbours are 1e-4 apart down there
    assert rival.rank > 2000
    assert rival.probability == pytest.approx(probs[far], rel=1e-3)
    assert (rival.stage, cells(panel.table, "Model")[0][0]) == ("greedy", "≈")
    assert "of the record" in panel.note.text()
    panel.search.setText(f"#{far}")
    assert panel.rivals[0].id == far
    panel.search.clear()

    user.click(panel.previewing)
    user.wait(lambda: panel.whole.answer)
    for name, position in (("temperature", 150), ("top_k", 200), ("top_p", 30), ("min_p", 80)):
        panel.sliders.sliders[name].setValue(position)
    chances, stages = filtered(logits, 1.5, 200, 0.3, 0.4)
    ids = [rival.id for rival in panel.rivals]  # with no wait
    assert [rival.chance for rival in panel.rivals] == pytest.approx(chances[ids], abs=1e-4)
    assert [rival.stage for rival in panel.rivals] == [stages.get(each) for each in ids]
    assert f"{np.count_nonzero(chances)} tokens can be drawn" in panel.note.text()

    user.click(panel.plotting)
    assert panel.plot.isVisible()
    x, y = panel.plot.model_line.getData()
    ranks = (10**x).round().astype(int)
    assert (ranks[0], ranks[-1]) == (1, len(probs))
    assert y == pytest.approx(np.log10(np.sort(probs)[::-1][ranks - 1]), abs=1e-3)


def test_penalties_masks_and_grammars_are_named_and_the_samplers_own_tokens_are_listed(user, reference):
    best, second = np.argsort(-reference.next_probs(reference.encode(PROMPT)))[:2]
    panel, _ = select_first_draw(user, f"top_k=3, logit_bias={{{best}: -9, {second}: -float('inf')}}")
    assert cells(panel.table, "Sampler")[:2] == ["✕ penalty", "✕ mask"]
    user.click(panel.previewing)
    panel.sliders.sliders["top_k"].setValue(0)
    assert "Approximate" in panel.note.text()
    user.click(panel.previewing)

    panel, token = select_first_draw(user, "choices=['7', '8']")
    probs, digits = reference.next_probs(reference.encode(PROMPT)), reference.encode("78")
    assert set(cells(panel.table, "Sampler")[:32]) == {"✕ grammar"}
    own = {rival.id: rival for rival in panel.rivals[32:]}
    assert [own[each].probability for each in digits] == pytest.approx(probs[digits], rel=1e-3)
    assert [own[each].chance for each in digits] == pytest.approx(
        probs[digits] / probs[digits].sum(), abs=1e-4
    )
    assert own[token.id].rank == pytest.approx((probs > probs[token.id]).sum() + 1, abs=2)


def test_dry_xtc_and_top_n_sigma_are_named(user):
    ctx = "ctx = inferlet.Context()\nctx.fill('One red fox, one red fox, one red')\n"
    options = "dry_multiplier=20, top_n_sigma=0.3, xtc_probability=1, xtc_threshold=0"
    run = user.run(in_main(f"{ctx}await ctx.generate(1, {options})"))
    user.click_token(run.tree.branches[0].tokens[-1])
    panel = user.window.panel(DistributionPanel)
    stages = cells(panel.table, "Sampler")
    assert list(dict.fromkeys(stages)) == ["✕ dry", "✕ xtc", "100.0%", "✕ top-nσ"]
    assert "DRY 20, T 1, top-n-sigma 0.3, XTC 1 from 0" in panel.note.text()


def test_a_pick_outside_the_record_says_so_until_it_has_been_computed(user, reference):
    run = user.run(
        in_main(
            f"ctx = inferlet.Context()\nctx.fill({PROMPT!r})\nawait ctx.distribution()\nctx.append(40000)"
        )
    )
    user.click_token(token := run.tree.branches[0].tokens[-1])
    panel = user.window.panel(DistributionPanel)
    assert "not among the recorded" in panel.summary.text()
    assert token.bounded
    user.click(panel.previewing)
    user.wait(lambda: "rank" in panel.summary.text())
    assert panel.rivals[-1].probability == pytest.approx(
        reference.next_probs(reference.encode(PROMPT))[40000], rel=1e-3
    )
    user.command("Inspect: Score the prompt")
    user.wait(lambda: not token.bounded)
    assert token.total == pytest.approx(math.log(panel.rivals[-1].probability), abs=1e-3)
